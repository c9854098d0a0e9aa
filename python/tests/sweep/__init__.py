"""Builds any model type of transformers tiny, and compares its results under Ferroflash with those of "eager"."""
