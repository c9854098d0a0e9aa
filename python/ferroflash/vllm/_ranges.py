"""The masks that are neither causal nor open, as key ranges: image tokens that see each other, and a batch in which
only some requests are causal."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges


class Reach(NamedTuple):
    """All that a layer's key ranges depend on."""

    # The keys in its sliding window, or None.
    window: int | None
    sees_images: bool
    # Whether the window also hides the earlier tokens of a query's own image.
    clamps_images: bool

    @staticmethod
    def of(layer: Any) -> "Reach":
        return Reach(layer.sliding_window, layer.use_mm_prefix, layer.mm_prefix_clamp_sliding_window)

    def without_images(self) -> "Reach":
        return Reach(self.window, sees_images=False, clamps_images=False)


def image_bounds(batch: Any) -> Tensor | None:
    """The first and the last position of each token's image, or -1. None if no token is in an image."""
    if not batch.mm_req_doc_ranges:
        return None
    bounds = np.full((batch.num_actual_tokens, 2), -1, np.int32)
    lists = batch.mm_req_doc_ranges, batch.query_start_loc_cpu, batch.seq_lens_cpu_upper_bound
    if not fill_mm_prefix_query_ranges(bounds, *lists):
        return None
    return torch.from_numpy(bounds).to(batch.seq_lens.device, non_blocking=True)


def write_ranges(ranges: dict[Reach, Tensor], batch: Any, images: Tensor | None) -> None:
    """Fills a (tokens, 2) tensor for each kind of layer. Only the device knows the lengths under speculation."""
    ends, device = batch.query_start_loc[1:], batch.seq_lens.device
    token = torch.arange(batch.num_actual_tokens, dtype=torch.int32, device=device)
    request = torch.searchsorted(ends, token, right=True).clamp_(max=len(ends) - 1)
    length = batch.seq_lens[request]
    position = length - (ends[request] - token)
    causal = (
        batch.causal[request].bool() if isinstance(batch.causal, Tensor) else torch.full_like(token, batch.causal) != 0
    )
    for (window, sees_images, clamps_images), out in ranges.items():
        first = torch.zeros_like(position) if window is None else (position - (window - 1)).clamp_(min=0)
        end = torch.where(causal, position + 1, length if window is None else position + window)
        if images is not None and sees_images:
            end = torch.maximum(end, images[:, 1] + 1)
            if not clamps_images:
                first = torch.where(images[:, 0] < 0, first, torch.minimum(first, images[:, 0]))
        torch.stack([first, torch.minimum(end, length)], 1, out=out)
