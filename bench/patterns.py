"""Gives N(0, 1) inputs the large logits or the NaN of a pattern, and says which rows a NaN reaches."""

import math

import torch
from torch import Tensor

from cases import Pattern

# The first column of every query. That of a key then adds the same amount to all its logits.
LEVER = 16.0


def apply(pattern: Pattern, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Changes tensors of (batch, length, heads, dim) in place."""

    def token(tensor: Tensor) -> Tensor:
        return tensor[:, int(pattern.position * (tensor.shape[1] - 1))]

    if pattern.kind == "deviation":
        q *= pattern.logit
    elif pattern.kind == "nan":
        token({"q": q, "k": k, "v": v}[pattern.tensor])[..., 0] = math.nan
    else:
        q[..., 0], k[..., 0] = LEVER, 0
        {"key": token(k), "offset": k}[pattern.kind][..., 0] = pattern.logit * math.sqrt(q.shape[-1]) / LEVER


def rows_seeing_nan(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """Booleans of (batch, queries, heads)."""
    queries, keys = q.shape[1], k.shape[1]
    so_far = (k.isnan().any(3) | v.isnan().any(3)).cumsum(1) > 0
    last = torch.arange(keys - queries, keys, device=q.device) if causal else slice(-1, None)
    return q.isnan().any(3) | so_far[:, last].repeat_interleave(q.shape[2] // k.shape[2], 2)
