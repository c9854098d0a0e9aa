"""The shapes and strides of a call's results."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._arguments import Tensors, bias_of, require_tensors


class Layout(NamedTuple):
    # Whether the results' axes lie in memory in the order of their inputs'. Otherwise the results are contiguous.
    is_kept: bool
    # Whether the axes are (batch, heads, length, dim), as PyTorch has them.
    heads_first: bool


CONTIGUOUS = Layout(is_kept=False, heads_first=False)
KEPT = Layout(is_kept=True, heads_first=False)
HEADS_FIRST = Layout(is_kept=True, heads_first=True)


def empty_out(q: Tensor, v: Tensor, layout: Layout, dtype: torch.dtype | None = None) -> Tensor:
    shape = out_shape(q, v)
    if layout.is_kept:
        return _in_order_of(q) if shape[-1] == q.shape[-1] else _with_other_dim(q, shape[-1])
    # PyTorch parses separate extents faster than a tuple, and this function is faster than `new_empty`.
    return torch.empty(*shape, dtype=dtype or q.dtype, device=q.device)


def empty_lse(q: Tensor, layout: Layout) -> Tensor:
    *batch, length, heads, _ = q.shape
    if layout.heads_first:
        heads, length = length, heads
    return torch.empty(*batch, heads, length, dtype=torch.float32, device=q.device)


def empty_gradients(tensors: Tensors, layout: Layout, with_dbias: bool = False) -> Tensors:
    empty = _in_order_of if layout.is_kept else _contiguous_like
    gradients = {"dq": empty(tensors["q"]), "dk": empty(tensors["k"]), "dv": empty(tensors["v"])}
    if "sinks" in tensors:
        gradients["dsinks"] = tensors["q"].new_empty(tensors["sinks"].shape, dtype=torch.float32)
    if with_dbias:
        bias = bias_of(tensors)
        if bias is None:
            raise ValueError("with_dbias is set without a bias; expected bias or relative_bias")
        gradients["dbias"] = bias.new_empty(
            bias.shape, dtype=bias.dtype if bias.dtype == tensors["q"].dtype else torch.float32
        )
    return gradients


def out_shape(q: Tensor, v: Tensor) -> tuple[int, ...]:
    shape, v_shape = q.shape, v.shape
    if len(shape) not in (3, 4) or not v_shape:
        name, wrong = ("q", shape) if v_shape else ("v", v_shape)
        accepted = "batch, length, heads, dim; or tokens, heads, dim"
        raise ValueError(f"the shape of {name} is {list(wrong)}; expected {accepted}")
    return shape if shape[-1] == v_shape[-1] else (*shape[:-1], v_shape[-1])


def check_out(out: Tensor, q: Tensor, v: Tensor, dtype: torch.dtype) -> None:
    """Checks the tensor that a caller gives for the output."""
    require_tensors(out=out)
    if out.dtype != dtype:
        raise TypeError(f"the type of out is {out.dtype}; expected {dtype}")
    if out.shape != (shape := out_shape(q, v)):
        raise ValueError(f"the shape of out is {list(out.shape)}; expected {list(shape)}")
    if out.device != q.device:
        raise ValueError(f"the device of out is {out.device}; expected that of q, {q.device}")
    if not out.is_contiguous() and any(extent > 1 and not out.stride(axis) for axis, extent in enumerate(shape)):
        raise ValueError(f"the list of strides of out is {list(out.stride())}; expected memory for each element")


def _contiguous_like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _in_order_of(x: Tensor) -> Tensor:
    """The kernels need the dim to be the innermost axis."""
    strides = x.stride()
    return torch.empty_like(x) if not strides or strides[-1] == 1 else _with_other_dim(x, x.shape[-1])


def _with_other_dim(x: Tensor, dim: int) -> Tensor:
    rows = torch.empty_like(x[..., :1]).stride()[:-1]
    return x.new_empty_strided((*x.shape[:-1], dim), (*[stride * dim for stride in rows], 1))
