"""The passes of ring attention, without autograd: the queries stay, and the keys and values visit the ranks."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._arguments import Settings, Tensors
from . import _block_passes
from ._blocks import Step, plan
from ._ring import Ring


def forward(tensors: Tensors, ring: Ring, settings: Settings) -> tuple[Tensor, Tensor]:
    q = tensors["q"]
    merged: list[Tensor] = []
    for step, visiting in _visits(ring, tensors, settings):
        for block in step.blocks:
            part, part_lse = _block_passes.forward(block, visiting, settings)
            if not merged and part.shape[1] == q.shape[1]:
                merged = [part.float(), part_lse]
                continue
            merged = merged or _over_no_keys(q, part.shape[-1])
            _merge(merged[0][:, block.rows], merged[1][..., block.rows], part, part_lse)
    return merged[0].to(q.dtype), merged[1]


def backward(tensors: Tensors, ring: Ring, settings: Settings) -> Tensors:
    """The f32 sums of dk and dv follow their keys one step behind, and a last step brings them home."""
    names = [name for name in ("q", "k", "v", "sinks") if name in tensors]
    sums = {name: tensors[name].new_zeros(tensors[name].shape, dtype=torch.float32) for name in names}
    arrival = ring.send([sums["k"], sums["v"]], 0)
    for step, visiting in _visits(ring, tensors, settings):
        shares = [_block_passes.backward(block, visiting, settings, ring.size > 1) for block in step.blocks]
        sums["k"], sums["v"] = arrival()
        for block, share in zip(step.blocks, shares, strict=True):
            for name, part in share.items():
                total = sums[name] if name == "sinks" else sums[name][:, block.rows if name == "q" else block.columns]
                total.add_(part)
        arrival = ring.send([sums["k"], sums["v"]], step.hop)
    sums["k"], sums["v"] = arrival()
    return {name: total.to(tensors[name].dtype) for name, total in sums.items()}


def _visits(ring: Ring, tensors: Tensors, settings: Settings) -> Iterator[tuple[Step, Tensors]]:
    """Each step, and the tensors with its keys and values. The next ones are on their way while the caller works."""
    k, v = tensors["k"], tensors["v"]
    steps = plan(
        ring.rank, ring.size, k.shape[1], settings.window_left, 0 if settings.causal else settings.window_right
    )
    for count, step in enumerate(steps, 1):
        arrival = ring.send([k, v], step.hop if count < len(steps) else 0)
        try:
            yield step, tensors | {"k": k, "v": v}
        finally:  # After an error too, which would otherwise leave a transfer pending.
            k, v = arrival()


def _over_no_keys(q: Tensor, value_dim: int) -> list[Tensor]:
    batch, length, heads, _ = q.shape
    out = q.new_zeros(batch, length, heads, value_dim, dtype=torch.float32)
    return [out, out.new_full((batch, heads, length), -torch.inf)]


def _merge(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """Adds attention over further keys to the f32 `out` and `lse`."""
    share = torch.sigmoid(part_lse - lse).masked_fill_(part_lse.isneginf(), 0).transpose(1, 2).unsqueeze(-1)
    out.mul_(1 - share).addcmul_(part, share)
    lse.copy_(torch.logaddexp(lse, part_lse))
