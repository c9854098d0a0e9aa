"""Refuses, on import, a transformers that is too old."""

import transformers

OLDEST = 4, 57

if tuple(map(int, transformers.__version__.split(".")[:2])) < OLDEST:
    raise ImportError(
        f"transformers is version {transformers.__version__}; ferroflash.transformers needs "
        f"{OLDEST[0]}.{OLDEST[1]} or later (pip install --upgrade transformers)"
    )
