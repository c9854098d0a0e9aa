"""One rank's arguments, checked and in the form that both kinds of attention work on."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _derivatives, _ops
from .._arguments import E4M3, Settings, Tensors, given, require_tensors


class Call(NamedTuple):
    # q, k and v have a batch axis here, even if the caller's have none.
    tensors: Tensors
    settings: Settings
    has_batch: bool

    def results(self, out: Tensor, lse: Any, return_lse: bool) -> Tensor | Any:
        if not return_lse:
            return out if self.has_batch else out.squeeze(0)
        return (out, lse) if self.has_batch else (out.squeeze(0), lse.squeeze(0))


def checked(q: Tensor, k: Tensor, v: Tensor, settings: Settings, **optional: Tensor | None) -> Call:
    """Refuses what slicing would hide from the kernels' own checks, and what could fail on one rank alone."""
    tensors = {"q": q, "k": k, "v": v, **given(**optional)}
    require_tensors(**tensors)
    for name, x in tensors.items():
        if type(x).__name__ == "DTensor":
            raise TypeError(f"{name} is a DTensor; expected a plain tensor")
        if x.device != q.device:
            raise ValueError(f"the device of {name} is {x.device}; expected that of q, {q.device}")
    if dtype := _ops.autocast_type(q):
        tensors |= {name: tensors[name].to(dtype) for name in ("q", "k", "v") if tensors[name].dtype is not E4M3}
    _check_types(tensors)
    _check_shapes(tensors)
    if torch.is_grad_enabled():
        _derivatives.refuse_missing_gradients(tensors)
    if q.ndim == 3:
        tensors |= {name: tensors[name].unsqueeze(0) for name in ("q", "k", "v")}
    return Call(tensors, settings, q.ndim == 4)


def _check_types(tensors: Tensors) -> None:
    for name, x in tensors.items():
        if name == "cu_seqlens":
            is_right, expected = x.dtype in (torch.int32, torch.int64), "torch.int32 or torch.int64"
        elif name in ("q", "k", "v"):
            is_right, expected = x.dtype in (torch.float16, torch.bfloat16), "f16 or bf16"
            if is_right:
                is_right, expected = x.dtype == tensors["q"].dtype, f"that of q, {tensors['q'].dtype}"
        else:
            is_right, expected = x.is_floating_point(), "a floating-point type"
        if not is_right:
            raise TypeError(f"the type of {name} is {x.dtype}; expected {expected}")


def _check_shapes(tensors: Tensors) -> None:
    def require(name: str, is_right: bool, expected: str) -> None:
        if not is_right:
            raise ValueError(f"the shape of {name} is {list(tensors[name].shape)}; expected {expected}")

    q, k, v, offsets = tensors["q"], tensors["k"], tensors["v"], tensors.get("cu_seqlens")
    if offsets is None:
        require("q", q.ndim == 4, "batch, length, heads, dim")
    else:
        require("cu_seqlens", offsets.ndim == 1 and len(offsets) > 0, "documents + 1 offsets")
        require("q", q.ndim >= 3 and q.shape[:-3] in ((), (1,)), "tokens, heads, dim, or a batch of 1, with cu_seqlens")
        require("k", k.shape[:-2] == q.shape[:-2], f"the tokens of q, {list(q.shape)}, with cu_seqlens")
    is_like_q = k.ndim == q.ndim and k.shape[:-3] == q.shape[:-3] and k.shape[-1] == q.shape[-1]
    require("k", is_like_q, f"the batch and the dim of q, {list(q.shape)}")
    require("v", v.shape[:-1] == k.shape[:-1], f"that of k, {list(k.shape)}, but for the dim")
    heads, sequences = q.shape[-2], len(q) if offsets is None else len(offsets) - 1
    require("k", k.shape[-2] > 0 and heads % k.shape[-2] == 0, f"a number of heads that divides the {heads} of q")
    if "sinks" in tensors:
        require("sinks", tensors["sinks"].shape == (heads,), f"[{heads}]")
    if "alibi_slopes" in tensors:
        is_right = tensors["alibi_slopes"].shape in ((heads,), (sequences, heads))
        require("alibi_slopes", is_right, f"[{heads}] or [{sequences}, {heads}]")
