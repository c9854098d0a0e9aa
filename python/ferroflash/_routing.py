"""Sends the calls of the public functions to the code for their kind of tensor."""

from typing import Any

import torch
from torch import Tensor

from . import _compat, _fp8, _ops
from ._arguments import Serving, Settings, Tensors, require_tensors
from ._layout import CONTIGUOUS, Layout


def attend(
    tensors: Tensors,
    settings: Settings,
    with_lse: bool,
    layout: Layout = CONTIGUOUS,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Any]:
    """The output and the LSE, which may be None unless it is asked for."""
    if _compat.has_default_device():
        return _compat.without_default_device(attend, tensors, settings, with_lse, layout, out, out_dtype)
    q, k, v = tensors["q"], tensors["k"], tensors["v"]
    if not type(q) is type(k) is type(v) is Tensor:
        require_tensors(q=q, k=k, v=v)
        if _is_distributed(q) or _is_distributed(k) or _is_distributed(v):
            return _attend_by_rank(tensors, settings, with_lse, layout, out, out_dtype)
    if out_dtype is not None or _fp8.is_involved(tensors, k):
        return _fp8.attend(tensors, settings, with_lse, out, out_dtype)
    return _ops.attend(tensors, settings, with_lse, layout, out)


def attend_to_cache(
    tensors: Tensors,
    settings: Settings,
    serving: Serving,
    with_lse: bool,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
) -> tuple[Tensor, Any]:
    if _compat.has_default_device():
        return _compat.without_default_device(attend_to_cache, tensors, settings, serving, with_lse, out, out_dtype)
    if not type(tensors["q"]) is type(tensors["k_cache"]) is Tensor:
        for name, tensor in tensors.items():
            if _is_distributed(tensor):
                raise TypeError(f"{name} is a DTensor in a call over a cache; expected its to_local()")
    if out_dtype is not None or _fp8.is_involved(tensors, tensors["k_cache"]):
        return _fp8.attend_to_cache(tensors, settings, serving, with_lse, out, out_dtype)
    return _ops.attend_to_cache(tensors, settings, serving, with_lse, out)


def _is_distributed(tensor: Tensor) -> bool:
    """Importing `DTensor` takes half a second, and some builds of PyTorch lack it."""
    return type(tensor).__name__ == "DTensor"


def _attend_by_rank(
    tensors: Tensors,
    settings: Settings,
    with_lse: bool,
    layout: Layout,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
) -> tuple[Tensor, Any]:
    from . import _dtensor

    if out is not None:
        raise ValueError("out is given beside DTensors; expected None")
    return _dtensor.attend(
        lambda parts: attend(parts, settings, with_lse, layout, None, out_dtype), tensors, settings, layout
    )
