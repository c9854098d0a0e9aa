"""What the stand-in for the flash_attn package imports. `python -m ferroflash stand-in install` installs that."""
