"""Hugging Face transformers: after `register()`, models take `attn_implementation="ferroflash"`."""

from . import _oldest  # noqa: F401  It comes first, since the others need a recent transformers.
from ._register import register

__all__ = ["register"]
