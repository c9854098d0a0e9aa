"""Exact attention for PyTorch, with the interfaces of FlashAttention-2 and of `scaled_dot_product_attention`."""

from . import _compat  # noqa: F401 (first, since it checks PyTorch's version)
from ._engines import EmulatorWarning
from ._interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from ._kvcache import flash_attn_with_kvcache
from ._native import __version__
from ._quantize import quantize
from ._sdpa import scaled_dot_product_attention

__all__ = [
    "EmulatorWarning",
    "__version__",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "quantize",
    "scaled_dot_product_attention",
]
