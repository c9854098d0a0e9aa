"""The zigzag layout. A sequence is cut into 2n chunks, and rank r of n holds chunks r and 2n - 1 - r.

Under a causal mask every rank then has the same work at every step of the ring.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from ._ring import Ring


def shard(x: Tensor, dim: int = 1, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """This rank's part of `x`, whose axis `dim` runs over the whole sequence. It is differentiable."""
    ring = Ring(group)
    chunks = _chunks(x, dim, 2 * ring.size)
    return torch.cat([chunks[ring.rank], chunks[-1 - ring.rank]], dim)


def gather(x: Tensor, dim: int = 1, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """The whole sequence on every rank, from each rank's part. The result has no gradient."""
    ring = Ring(group)
    _chunks(x, dim, 2)
    own = x.detach().contiguous()
    parts = [torch.empty_like(own) for _ in range(ring.size)]
    dist.all_gather(parts, own, group)
    early, late = zip(*(_chunks(part, dim, 2) for part in parts), strict=True)
    return torch.cat([*early, *reversed(late)], dim)


def spans(rank: int, size: int, length: int) -> tuple[range, range]:
    """The positions in the whole sequence of the two chunks that make up a rank's `length` tokens."""
    chunk = length // 2
    early, late = rank * chunk, (2 * size - 1 - rank) * chunk
    return range(early, early + chunk), range(late, late + chunk)


def to_chunks(parts: Tensor) -> Tensor:
    """From (ranks, batch, length, ...) to (2 * ranks, batch, length / 2, ...), in the order of the sequence."""
    early, late = parts.unflatten(2, (2, parts.shape[2] // 2)).unbind(2)
    return torch.cat([early, late.flip(0)])


def to_parts(chunks: Tensor) -> Tensor:
    """The inverse of `to_chunks`."""
    early, late = chunks.chunk(2)
    return torch.cat([early, late.flip(0)], 2)


def _chunks(x: Tensor, dim: int, count: int) -> tuple[Tensor, ...]:
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim is {dim}, but x has shape {tuple(x.shape)}")
    if x.shape[dim] % count:
        raise ValueError(f"x has length {x.shape[dim]} on dim {dim}; it must be a multiple of {count}")
    return tuple(x.tensor_split(count, dim))
