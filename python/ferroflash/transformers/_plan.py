"""Chooses the route for a mask. It waits for the GPU at most once."""

import torch
from torch import Tensor

from .. import BlockMask
from .._compat import is_traced
from ._offsets import offsets_of
from ._pattern import Pattern
from ._routes import OPEN, Dense, Masked, Packed, Route, Runs, Window

Shape = tuple[int, int, int, int]

# From so many queries on, a boolean mask is turned into lists of blocks once, and not by every layer.
MANY_QUERIES = 256


def plan(pattern: Pattern, shape: Shape, used: int | Tensor, padding: Tensor | None, device: torch.device) -> Route:
    """`used` counts the keys up to the last query, which a static cache knows only on the device.

    `padding` is (batch, keys), and true for the keys that count. A pattern with sequences has none, and no cache.
    """
    (batch, _, _, keys), causal, window = shape, pattern.causal, window_of(pattern, shape)
    if not causal and window != OPEN and (isinstance(used, Tensor) or used != keys):
        return masked(causal, window, shape, used, padding, device)
    if pattern.sequences is not None:
        offsets = offsets_of(pattern.sequences.to(device).diff() != 0)
        return Packed(causal, window, offsets, offsets)
    if isinstance(used, Tensor):
        used = used.to(device)
        if not causal:
            padding, used = _filled(padding, shape, used, device), keys
    if padding is not None:
        return _around_padding(causal, window, shape, used, padding.to(device))
    if isinstance(used, Tensor):
        return Runs(causal, window, None, _for_each_row(used, batch))
    return Dense(causal, window, None if used == keys else used)


def window_of(pattern: Pattern, shape: Shape) -> Window:
    left = pattern.left if pattern.left < shape[3] - 1 else -1
    return left, pattern.right if pattern.right < shape[3] - 1 and not pattern.causal else -1


def masked(
    causal: bool, window: Window, shape: Shape, used: int | Tensor, padding: Tensor | None, device: torch.device
) -> Masked:
    """The route that serves every plan without sequences, and reads nothing on the host."""
    masks = {} if padding is None else {"mask": padding.to(device)[:, None, None]}
    if isinstance(used, Tensor) or used != shape[3]:
        masks["key_ranges"] = key_ranges(causal, window, shape, used, device)
    return Masked(causal, window, masks)


def key_ranges(causal: bool, window: Window, shape: Shape, used: int | Tensor, device: torch.device) -> Tensor:
    (_, _, queries, keys), (left, right) = shape, (window[0], 0 if causal else window[1])
    position = torch.arange(-queries, 0, device=device) + (used.to(device) if isinstance(used, Tensor) else used)
    first = position - left if left >= 0 else torch.zeros_like(position)
    end = position + right + 1 if right >= 0 else position[-1:].expand(queries) + 1
    return torch.stack([first, end], 1).clamp(0, keys).int()


def explicit(tensor: Tensor, is_reused: bool) -> Masked:
    """The route for a tensor that says all: booleans, or numbers to add."""
    if tensor.dtype != torch.bool:
        return Masked(False, OPEN, {"bias": tensor})
    if is_reused and tensor.shape[-2] >= MANY_QUERIES and tensor.shape[-1] > 1:
        return Masked(False, OPEN, {"block_mask": BlockMask.from_mask(tensor)})
    return Masked(False, OPEN, {"mask": tensor})


def _around_padding(causal: bool, window: Window, shape: Shape, used: int | Tensor, padding: Tensor) -> Route:
    batch, _, queries, keys = shape
    device, is_static = padding.device, isinstance(used, Tensor)
    end = keys if is_static else used
    flags = _on_host(padding)
    if flags is not None and not is_static and 0 not in flags:
        return Dense(causal, window, None if used == keys else used)
    runs = None if flags is None else _runs(flags, keys, end)
    if runs is None or (not causal and window != OPEN and queries != keys):
        return masked(causal, window, shape, used, padding, device)
    if causal and not is_static and not any(runs[0]):
        return Dense(causal, window, None if used == keys else used, padded=min(runs[1]) < end)
    # Causal queries stay in line with their keys only if the run ends where they do.
    bounds = torch.tensor((runs[0], [end] * batch if causal else runs[1]), dtype=torch.int32, device="cpu")
    starts, ends = bounds.to(device, non_blocking=True).unbind()
    if isinstance(used, Tensor):
        ends = _for_each_row(used, batch)
    if causal or window == OPEN:
        return Runs(causal, window, starts, ends)
    # Under a two-sided window the queries must be cut as the keys are, so the padding attends to itself.
    rows = torch.arange(batch, dtype=torch.int32, device=device) * keys
    offsets = torch.stack([rows + starts, rows + ends, rows + keys], 1).flatten()
    return Packed(causal, window, offsets, offsets, padded=True)


def _on_host(padding: Tensor) -> bytes | None:
    """A byte for each key, if they may be read. One copy costs less than the launches that would examine them."""
    if is_traced(padding):
        return None
    padding = padding.cpu()
    try:
        return bytes(padding.numpy().tobytes())
    except RuntimeError:  # The tensors of `torch.func` and fake tensors show no memory.
        return None


def _runs(flags: bytes, keys: int, used: int) -> tuple[list[int], list[int]] | None:
    """Where each row's kept keys start and end, or None if some row has padding between them."""
    starts, ends = [], []
    for row in range(0, len(flags), keys):
        start = max(flags.find(1, row, row + used), row)
        end = flags.find(0, start, row + used)
        if end < 0:
            end = row + used
        elif flags.find(1, end, row + used) >= 0:
            return None
        starts.append(start - row)
        ends.append(end - row)
    return starts, ends


def _for_each_row(used: Tensor, batch: int) -> Tensor:
    return used.int().expand(batch).contiguous()


def _filled(padding: Tensor | None, shape: Shape, used: int | Tensor, device: torch.device) -> Tensor:
    filled = (torch.arange(shape[3], device=device) < used).expand(shape[0], -1)
    return filled if padding is None else padding.to(device) & filled
