"""The ways from a layer's tensors to a kernel. A route holds whatever can be worked out ahead of the layers.

Tensors are (batch, length, heads, dim). The calls pass most arguments by position, which is cheaper.
"""

from typing import Any

import torch
from torch import Tensor

from .. import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

Window = tuple[int, int]
OPEN = -1, -1


class Route:
    # Whether the batch may have padding, or a cache unused slots.
    padded = True

    def __init__(self, causal: bool, window: Window) -> None:
        self.causal, self.window = causal, window

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None, cap: float, sinks: Tensor | None
    ) -> Tensor:
        raise NotImplementedError


class Dense(Route):
    """All keys count, or the first `used`. Padding behind a causal sequence needs no work."""

    def __init__(self, causal: bool, window: Window, used: int | None = None, padded: bool = False) -> None:
        super().__init__(causal, window)
        self.used, self.padded = used, padded

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None, cap: float, sinks: Tensor | None
    ) -> Tensor:
        if self.used is not None:
            k, v = k[:, : self.used], v[:, : self.used]
        return flash_attn_func(q, k, v, dropout, scale, self.causal, self.window, cap, sinks=sinks)


class Packed(Route):
    """Offsets cut the flattened batch into sequences."""

    def __init__(self, causal: bool, window: Window, queries: Tensor, keys: Tensor, padded: bool = False) -> None:
        super().__init__(causal, window)
        self.queries, self.keys, self.padded = queries, keys, padded

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None, cap: float, sinks: Tensor | None
    ) -> Tensor:
        batch, length, heads, _ = q.shape
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        keys, _, dim = v.shape
        out = flash_attn_varlen_func(
            q, k, v, self.queries, self.keys, batch * length, keys, dropout, scale, self.causal, self.window, cap,
            sinks=sinks,
        )  # fmt: skip
        return out.view(batch, length, heads, dim)


class Runs(Route):
    """All of a row's queries see one run of its keys. No token is moved."""

    def __init__(self, causal: bool, window: Window, starts: Tensor | None, ends: Tensor) -> None:
        super().__init__(causal, window)
        self.starts, self.ends = starts, ends
        self.packed: dict[int, Packed] = {}

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None, cap: float, sinks: Tensor | None
    ) -> Tensor:
        learns = torch.is_grad_enabled() and (
            q.requires_grad or k.requires_grad or v.requires_grad or (sinks is not None and sinks.requires_grad)
        )
        if learns or dropout:
            return self._as_packed(q.shape[1], k.shape[1]).attend(q, k, v, dropout, scale, cap, sinks)
        # This call reads any layout in place, but has neither dropout nor a backward pass.
        return flash_attn_with_kvcache(
            q, k, v, cache_seqlens=self.ends, cache_leftpad=self.starts, softmax_scale=scale, causal=self.causal,
            window_size=self.window, softcap=cap, sinks=sinks,
        )  # fmt: skip

    def _as_packed(self, queries: int, keys: int) -> Packed:
        """The padding between two runs becomes a sequence without queries."""
        # A compiled checkpoint must not change what lies outside it.
        remembers = not torch.compiler.is_compiling()
        if remembers and queries in self.packed:
            return self.packed[queries]
        starts = torch.zeros_like(self.ends) if self.starts is None else self.starts.minimum(self.ends)
        steps = torch.arange(2 * len(starts) + 1, dtype=torch.int32, device=starts.device) // 2
        offsets = torch.stack([starts, self.ends], 1).flatten().add(steps[:-1], alpha=keys)
        packed = Packed(self.causal, self.window, steps[1:] * queries, offsets)
        if remembers:
            self.packed[queries] = packed
        return packed


class Masked(Route):
    """Serves any mask, and a bias. `masks` are keywords of `flash_attn_func`."""

    def __init__(self, causal: bool, window: Window, masks: dict[str, Any]) -> None:
        super().__init__(causal, window)
        self.masks = masks

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None, cap: float, sinks: Tensor | None
    ) -> Tensor:
        # Key ranges hold the window too.
        causal, window = (False, OPEN) if "key_ranges" in self.masks else (self.causal, self.window)
        return flash_attn_func(q, k, v, dropout, scale, causal, window, cap, sinks=sinks, **self.masks)

    def adding(self, bias: Tensor) -> "Masked":
        own = self.masks.get("bias")
        return Masked(self.causal, self.window, {**self.masks, "bias": bias if own is None else own + bias})
