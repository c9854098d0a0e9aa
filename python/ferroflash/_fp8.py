"""Attention over e4m3 tensors, which has no gradient. Calls in 16 bits go straight to `_ops`."""

from typing import Any

import torch
from torch import Tensor

from . import _compat, _library, _ops, _passes
from ._arguments import DESCALES, E4M3, Serving, Settings, Tensors, require_tensors
from ._quantize import widen


def is_involved(tensors: Tensors, keys: Tensor) -> bool:
    """Whether a call has e4m3 or a descale."""
    has_descale = "q_descale" in tensors or "k_descale" in tensors or "v_descale" in tensors
    return has_descale or keys.dtype is E4M3 or tensors["q"].dtype is E4M3


def attend(
    tensors: Tensors, settings: Settings, with_lse: bool, out: Tensor | None, out_dtype: torch.dtype | None
) -> tuple[Tensor, Any]:
    is_direct = _ops.is_eager(tensors, out)
    tensors = _autocast(tensors, ("q", "k", "v"))
    dtype = _out_dtype(tensors["q"].dtype, out_dtype, out)
    if not _has_fp8(tensors):
        return _ops.attend(tensors, settings, with_lse, out=out)
    if settings.dropout_p:
        raise ValueError(f"dropout_p is {settings.dropout_p}; expected 0 with e4m3")
    _refuse_gradients(tensors)
    if out is not None:
        _ops.check_written(out, tensors, tensors["v"], dtype)
    if is_direct:
        return _passes.forward(tensors, settings, with_lse, out=out, dtype=dtype)
    result, lse = _library.forward_fp8(tensors, settings, dtype)
    return _ops.deliver(result, out), lse


def attend_to_cache(
    tensors: Tensors,
    settings: Settings,
    serving: Serving,
    with_lse: bool,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
) -> tuple[Tensor, Any]:
    """The kernels take 16-bit queries and new tokens, so those in e4m3 are widened."""
    require_tensors(**tensors)
    if _has_fp8(tensors):
        _refuse_gradients(tensors)
    q, cache = tensors["q"], tensors["k_cache"]
    if q.dtype is E4M3:
        if cache.dtype is not E4M3:
            raise TypeError(f"the type of k_cache is {cache.dtype}; expected {E4M3}, like q")
        tensors = _widened(tensors, _out_dtype(E4M3, out_dtype, out))
    elif "q_descale" in tensors:
        raise ValueError(f"q_descale is given for a tensor of {q.dtype}; expected it only for one of e4m3")
    elif cache.dtype is E4M3:
        tensors = _autocast(tensors, ("q", "qv", "k", "v", *_ops.narrow_tables(tensors)))
    is_cast = cache.dtype is not E4M3 and _ops.autocast_type(q) is not None
    _out_dtype(cache.dtype if is_cast else tensors["q"].dtype, out_dtype, out)
    return _ops.attend_to_cache(tensors, settings, serving, with_lse, out)


def _widened(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    cache, offsets = tensors["k_cache"], tensors.get("cu_seqlens_q")
    kv_heads = cache.shape[-2] if cache.dim() > 1 else 0
    wide = {name: tensor for name, tensor in tensors.items() if name != "q_descale"}
    for name in ("q", "qv", "k", "v"):
        if name in tensors and tensors[name].dtype is E4M3:
            wide[name] = widen(name, tensors[name], tensors.get(f"{name[0]}_descale"), kv_heads, offsets, dtype)
    return wide


def _has_fp8(tensors: Tensors) -> bool:
    """False if the call has only an `out_dtype`."""
    return any(name in DESCALES or tensor.dtype is E4M3 for name, tensor in tensors.items())


def _autocast(tensors: Tensors, names: tuple[str, ...]) -> Tensors:
    dtype = _ops.autocast_type(tensors["q"])
    return tensors if dtype is None else _ops.cast(tensors, names, dtype)


def _out_dtype(queries: torch.dtype, asked: torch.dtype | None, out: Tensor | None) -> torch.dtype:
    if asked is None and queries is E4M3:
        return torch.float16 if isinstance(out, Tensor) and out.dtype is torch.float16 else torch.bfloat16
    if asked is None:
        return queries
    if queries is E4M3 and asked not in (torch.float16, torch.bfloat16):
        raise TypeError(f"out_dtype is {asked!r}; expected torch.float16 or torch.bfloat16")
    if queries is not E4M3 and asked != queries:
        raise TypeError(f"out_dtype is {asked!r}; expected the type of q, {queries}, unless that is e4m3")
    return asked


def _refuse_gradients(tensors: Tensors) -> None:
    if _ops.needs_gradient(tensors):
        cause = next(f"{name} requires a gradient" for name, tensor in tensors.items() if tensor.requires_grad)
    elif _compat.is_forward_mode_on():
        cause = "forward-mode differentiation is on"
    else:
        return
    raise ValueError(f"{cause}, but attention in e4m3 has none; expected torch.no_grad() or detached tensors")
