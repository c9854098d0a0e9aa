"""Exact attention for PyTorch, with the interfaces of FlashAttention-2 and of PyTorch's own functions."""

from . import _compat  # noqa: F401 (first, since it checks PyTorch's version)
from ._aten import register as _register_with_pytorch
from ._block_mask import BlockMask
from ._engines import EmulatorWarning, check_lists
from ._flex import flex_attention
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
from ._patch import Patch, patch_torch
from ._quantize import quantize
from ._sdpa import scaled_dot_product_attention
from ._write import write_kvcache

__all__ = [
    "BlockMask",
    "EmulatorWarning",
    "Patch",
    "__version__",
    "check_lists",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "patch_torch",
    "quantize",
    "scaled_dot_product_attention",
    "write_kvcache",
]

_register_with_pytorch()
