"""Ring attention's public function, and its place in autograd."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._arguments import Settings, Window, given, settle
from . import _ring_passes
from ._agreement import agree
from ._autograd import refuse_batches, uncompiled
from ._call import Call, checked
from ._ring import Ring

_INPUTS = ("q", "k", "v", "sinks", "cu_seqlens")


@uncompiled
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
    group: "dist.ProcessGroup | None" = None,
    check_ranks: bool = True,
) -> Tensor | Any:
    """This rank's part of attention over the whole sequence. Returns `out`, or `(out, lse)`; both are differentiable.

    The tensors are (batch, local length, heads, dim). With `causal`, a window or `cu_seqlens` they must be the parts
    that `shard` gives. `cu_seqlens` has the offsets of packed documents in the whole sequence; the batch is then 1, or
    its axis is left out. The gradient of `sinks` is the share of this rank's rows, and has to be summed over the ranks.

    `sm_margin` leaves so many multiprocessors free for the transfers, which then run beside the attention.

    Every rank of `group` must call with the same shapes and options. `check_ranks` compares them on the host.
    """

    def prepare() -> Call:
        settings = settle(0.0, softmax_scale, causal, window_size, softcap, "auto", "auto", sm_margin)
        call = checked(q, k, v, settings, sinks=sinks, cu_seqlens=cu_seqlens)
        has_window = max(settings.window_left, settings.window_right) >= 0
        reason = "causal" if causal else "window_size" if has_window else None if cu_seqlens is None else "cu_seqlens"
        queries, keys = q.shape[-3], k.shape[-3]
        if reason and (queries != keys or queries % 2):
            raise ValueError(f"q and k have lengths {queries} and {keys}; with {reason}, expected one even length")
        return call

    ring, call = agree(group, check_ranks, prepare, function="ring_attention")
    tensors = call.tensors | {name: x.float() for name, x in given(sinks=sinks).items()}
    out, lse = _RingAttention.apply(ring, call.settings, *map(tensors.get, _INPUTS))
    return call.results(out, lse, return_lse)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, settings: Settings, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        # A backward pass over a part of the keys cannot correct an LSE that comes from a rounded P.
        is_exact = ring.size > 1 and any(ctx.needs_input_grad)
        tensors = given(**dict(zip(_INPUTS, inputs, strict=True)))
        out, lse = _ring_passes.forward(tensors, ring, settings._replace(softmax="vector") if is_exact else settings)
        ctx.save_for_backward(*inputs, out, lse)
        ctx.call = ring, settings
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_batches(dout, dlse)
        *inputs, out, lse = ctx.saved_tensors
        dout = torch.zeros_like(out) if dout is None else dout
        return None, None, *_Gradients.apply(*ctx.call, *inputs, out, lse, dout, dlse)


class _Gradients(torch.autograd.Function):
    """Refuses the second derivative. `once_differentiable` would drop it without a word where `dout` is a constant."""

    @staticmethod
    def forward(ctx: Any, ring: Ring, settings: Settings, *inputs: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = given(**dict(zip((*_INPUTS, "out", "lse", "dout", "dlse"), inputs, strict=True)))
        return tuple(map(_ring_passes.backward(tensors, ring, settings).get, _INPUTS))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError("cannot run backward through ring_attention's gradients: attention has no second derivative")
