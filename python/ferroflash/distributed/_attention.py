"""Ring attention: the queries stay, and the keys and values visit every rank while it computes."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import _ops
from .._arguments import E4M3, Settings, given, require_tensors, settle
from ._ring import Ring
from ._zigzag import visible


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    return_lse: bool = False,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor | Any:
    """This rank's part of attention over the whole sequence. Returns `out`, or `(out, lse)`; both are differentiable.

    The tensors are (batch, local length, heads, dim), and every rank of `group` must call with the same shapes and
    options. With `causal` they must be the parts that `shard` gives.
    """
    require_tensors(q=q, k=k, v=v)
    for name, x in {"q": q, "k": k, "v": v}.items():
        if x.dtype is E4M3:
            raise TypeError(f"the type of {name} is {E4M3}; expected f16 or bf16")
        if x.ndim != 4:
            raise ValueError(f"the shape of {name} is {list(x.shape)}; expected batch, length, heads, dim")
    if causal and (q.shape[1] != k.shape[1] or q.shape[1] % 2):
        raise ValueError(f"q and k have lengths {q.shape[1]} and {k.shape[1]}; with causal, expected one even length")
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    settings = settle(0.0, softmax_scale, causal, (-1, -1), softcap, "auto", "auto")
    out, lse = _RingAttention.apply(q, k, v, Ring(group), settings)
    return (out, lse) if return_lse else out


def _visits(ring: Ring, k: Tensor, v: Tensor, causal: bool) -> Iterator[tuple[slice, slice, Tensor, Tensor, bool]]:
    """For each rank's keys: our rows that see them, their columns, those keys and values, and whether to mask.

    The next ones are on their way while the caller works on these.
    """
    for step in range(ring.size):
        arrival = ring.send([k, v] if step + 1 < ring.size else [])
        rows, columns = visible(ring.rank, (ring.rank - step) % ring.size, k.shape[1], causal)
        try:
            yield rows, columns, k[:, columns], v[:, columns], causal and step == 0
        finally:  # After an error too, which would otherwise leave a transfer pending.
            k, v = arrival() or (k, v)


def _merge(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """Adds attention over further keys to the f32 `out` and `lse`."""
    share = torch.sigmoid(part_lse - lse).masked_fill_(part_lse.isneginf(), 0).transpose(1, 2).unsqueeze(-1)
    out.mul_(1 - share).addcmul_(part, share)
    lse.copy_(torch.logaddexp(lse, part_lse))


def forward(q: Tensor, k: Tensor, v: Tensor, ring: Ring, settings: Settings) -> list[Tensor]:
    merged: list[Tensor] = []
    for rows, _, keys, values, masked in _visits(ring, k, v, settings.causal):
        part, part_lse = _ops.attend({"q": q[:, rows], "k": keys, "v": values}, settings._replace(causal=masked), True)
        if merged:
            _merge(merged[0][:, rows], merged[1][..., rows], part, part_lse)
        else:
            merged = [part.float(), part_lse]
    return [merged[0].to(q.dtype), merged[1]]


def backward(dout: Tensor, dlse: Tensor | None, saved: list[Tensor], ring: Ring, settings: Settings) -> list[Tensor]:
    """The f32 sums of dk and dv follow their keys one step behind, and a last step brings them home."""
    q, k, v, out, lse = saved
    dq, *sums = (torch.zeros(x.shape, dtype=torch.float32, device=x.device) for x in (q, k, v))
    arrival = None
    for rows, columns, keys, values, masked in _visits(ring, k, v, settings.causal):
        tensors = given(q=q[:, rows], k=keys, v=values, out=out[:, rows], dout=dout[:, rows])
        tensors |= {name: x[..., rows].contiguous() for name, x in given(lse=lse, dlse=dlse).items()}
        parts = _ops.backward(tensors, settings._replace(causal=masked), partial=ring.size > 1)
        dq[:, rows].add_(parts[0])
        sums = arrival() if arrival else sums
        for total, part in zip(sums, parts[1:], strict=True):
            total[:, columns].add_(part)
        arrival = ring.send(sums)
    return [x.to(q.dtype) for x in (dq, *(arrival() if arrival else sums))]


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: Ring, settings: Settings) -> tuple[Tensor, Tensor]:
        # A backward pass over a part of the keys cannot correct an LSE that comes from a rounded P.
        is_exact = ring.size > 1 and any(ctx.needs_input_grad)
        out, lse = forward(q, k, v, ring, settings._replace(softmax="vector") if is_exact else settings)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.call = ring, settings
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = list(ctx.saved_tensors)
        dout = torch.zeros_like(saved[3]) if dout is None else dout
        return *backward(dout, dlse, saved, *ctx.call), None, None
