"""Sparse attention, in which an indexer has selected each query's keys, as in DeepSeek-V3.2."""

from typing import Any

import torch
from torch import Tensor

from ._plan import explicit
from ._routes import Masked


def selected(layer: Any, given: Any, keywords: dict[str, Any], q: Tensor, k: Tensor) -> Masked:
    """The layer's mask, less the keys that its `indices` or `block_indices` leave out."""
    queries, keys = q.shape[1], k.shape[1]
    if given is None:
        given = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    elif not isinstance(given, Tensor):
        given = given.tensor()
    if (indices := keywords.get("indices")) is None:
        added = layer.indexer.build_block_mask(keywords["block_indices"], given, keys, q.dtype, q.device, None)
        return explicit(added == 0, False)
    chosen = indices.new_zeros(*indices.shape[:-1], keys, dtype=torch.bool).scatter_(-1, indices.long(), True)[:, None]
    return explicit(given & chosen if given.dtype == torch.bool else given.where(chosen, -torch.inf), False)
