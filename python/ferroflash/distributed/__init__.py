"""Context-parallel attention: each rank of a `torch.distributed` group holds a part of every sequence."""

from ._attention import ring_attention
from ._ulysses import ulysses_attention
from ._zigzag import gather, shard

__all__ = ["gather", "ring_attention", "shard", "ulysses_attention"]
