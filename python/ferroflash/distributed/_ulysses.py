"""Ulysses attention: the ranks trade their parts of the sequence for some of the heads, and trade the output back."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _ops, _routing
from .._arguments import Settings, Tensors, Window, settle
from ._agreement import agree
from ._autograd import refuse_batches, uncompiled
from ._call import Call, checked
from ._ring import Ring
from ._zigzag import to_chunks, to_parts


@uncompiled
def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    softmax: str = "auto",
    arch: str = "auto",
    sm_margin: int = 0,
    layout: str = "zigzag",
    group: "dist.ProcessGroup | None" = None,
    check_ranks: bool = True,
) -> Tensor | Any:
    """As `ring_attention`, but by all-to-all transfers. The number of ranks must divide the number of query heads.

    With the `layout` "zigzag" the parts are those of `shard`, and with "contiguous" rank r holds the r-th piece of the
    sequence. `alibi_slopes` and `sinks` cover all heads. The gradient of `sinks` is 0 for the heads that other ranks
    work on, and has to be summed over the ranks.
    """

    def prepare() -> Call:
        settings = settle(dropout_p, softmax_scale, causal, window_size, softcap, softmax, arch, sm_margin)
        call = checked(q, k, v, settings, alibi_slopes=alibi_slopes, sinks=sinks, cu_seqlens=cu_seqlens)
        if layout not in ("zigzag", "contiguous"):
            raise ValueError(f"layout is {layout!r}; expected 'zigzag' or 'contiguous'")
        queries, keys = q.shape[-3], k.shape[-3]
        if layout == "zigzag" and (queries % 2 or keys % 2):
            raise ValueError(f"q and k have lengths {queries} and {keys}; with layout 'zigzag', expected even lengths")
        return call

    options = {"function": "ulysses_attention", "layout": layout, "return_lse": bool(return_lse)}
    ring, call = agree(group, check_ranks, prepare, **options)
    if q.shape[-2] % ring.size:
        raise ValueError(f"q has {q.shape[-2]} heads; expected a multiple of the number of ranks, {ring.size}")
    is_zigzag = layout == "zigzag"

    outgoing = [_by_heads(call.tensors[name], ring.size) for name in ("q", "k", "v")]
    whole = [_join_tokens(parts, is_zigzag) for parts in _AllToAll.apply(ring, *outgoing)]
    tensors = call.tensors | dict(zip(("q", "k", "v"), whole, strict=True))
    out, lse = _attend(tensors, call.settings, return_lse, ring)

    # One node sends both, so the ranks stay in step even if only some of their losses use the LSE.
    results = [out, lse.mT] if return_lse else [out]
    incoming = _AllToAll.apply(ring, *(_by_tokens(x, ring.size, is_zigzag) for x in results))
    out, *lses = (parts.movedim(0, 2).flatten(2, 3) for parts in incoming)
    return call.results(out.contiguous(), lses[0].mT.contiguous() if lses else None, return_lse)


def _attend(tensors: Tensors, settings: Settings, with_lse: bool, ring: Ring) -> tuple[Tensor, Any]:
    """The one ordinary call. q, k and v already have only this rank's heads."""
    heads = tensors["q"].shape[2]
    for name in ("alibi_slopes", "sinks"):
        if name in tensors:
            tensors[name] = tensors[name].narrow(-1, ring.rank * heads, heads).contiguous()
    if settings.dropout_p:
        # Every rank numbers its heads from 0, so ranks with equal seeds would repeat each other's masks.
        tensors["rng_state"] = _ops.draw_rng_state(tensors["q"].device) + ring.rank
    if "cu_seqlens" not in tensors:
        return _routing.attend(tensors, settings, with_lse)
    tensors["cu_seqlens_q"] = tensors["cu_seqlens_k"] = tensors.pop("cu_seqlens")
    tensors |= {name: tensors[name].squeeze(0) for name in ("q", "k", "v")}
    out, lse = _routing.attend(tensors, settings, with_lse)
    return out.unsqueeze(0), lse.unsqueeze(0) if with_lse else None


def _by_heads(x: Tensor, size: int) -> Tensor:
    """(ranks, batch, length, heads, dim). KV heads are repeated until the ranks can share them evenly."""
    batch, length, heads, dim = x.shape
    copies = size // math.gcd(size, heads)
    if copies > 1:
        x = x.unsqueeze(3).expand(batch, length, heads, copies, dim).flatten(2, 3)
    return x.unflatten(2, (size, heads * copies // size)).movedim(2, 0)


def _join_tokens(parts: Tensor, is_zigzag: bool) -> Tensor:
    return (to_chunks(parts) if is_zigzag else parts).movedim(0, 1).flatten(1, 2)


def _by_tokens(x: Tensor, size: int, is_zigzag: bool) -> Tensor:
    """The inverse of `_join_tokens`."""
    count = 2 * size if is_zigzag else size
    chunks = x.unflatten(1, (count, x.shape[1] // count)).movedim(1, 0)
    return to_parts(chunks) if is_zigzag else chunks


class _AllToAll(torch.autograd.Function):
    """It exchanges the rank with the first axis, and so is its own transpose."""

    @staticmethod
    def forward(ctx: Any, ring: Ring, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.ring = ring
        return tuple(ring.all_to_all(x) for x in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_batches(*gradients)
        return None, *_AllToAll.apply(ctx.ring, *gradients)
