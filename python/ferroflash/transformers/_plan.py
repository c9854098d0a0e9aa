"""Chooses the route for a mask. It waits for the GPU at most once."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._offsets import offsets_of
from ._pattern import Pattern
from ._refusals import checked, describe, is_capturing
from ._routes import OPEN, Dense, Gathered, Packed, Refused, Route, Runs, Window, packing_of

Shape = tuple[int, int, int, int]

HOLES = describe("a sliding window over an attention_mask with padding between tokens")


def plan(pattern: Pattern, shape: Shape, used: int | Tensor, padding: Tensor | None, device: torch.device) -> Route:
    """`used` counts the keys up to the last query, which a static cache knows only on the device.

    `padding` is (batch, keys), and true for the keys that count.
    """
    batch, _, queries, keys = shape
    causal = pattern.causal
    left = pattern.left if pattern.left < keys - 1 else -1
    window = left, pattern.right if pattern.right < keys - 1 and not causal else -1
    if not causal and window != OPEN and used != keys:
        return Refused(describe(f"a two-sided window whose queries end at key {used} of {keys}"))
    if pattern.sequences is not None:
        if padding is not None or pattern.sequences.shape != (batch, keys) or queries != keys:
            return Refused(describe("packed sequences together with padding or a cache"))
        offsets = offsets_of(pattern.sequences.to(device).diff() != 0)
        return Packed(causal, window, offsets, offsets)
    if isinstance(used, Tensor):
        used = used.to(device)
        if not causal:
            padding, used = _filled(padding, shape, used, device), keys
    if padding is not None:
        return _around_padding(causal, window, shape, used, padding.to(device))
    if isinstance(used, Tensor):
        return Runs(causal, window, None, _for_each_row(used, batch, device))
    return Dense(causal, window, None if used == keys else used)


def is_traced(tensor: Tensor) -> bool:
    """Whether what is done now will be repeated on other values."""
    return bool(torch.compiler.is_compiling() or torch.jit.is_tracing() or is_capturing(tensor))


def _around_padding(causal: bool, window: Window, shape: Shape, used: int | Tensor, padding: Tensor) -> Route:
    batch, _, queries, keys = shape
    device, is_static = padding.device, isinstance(used, Tensor)
    end = keys if is_static else used
    flags = _on_host(padding)
    if flags is None:
        if window == OPEN:
            return _gathered(causal, window, shape, used, padding)
        padding = checked(padding, ((pad(padding, (1, 0)).diff() & padding).sum(1) > 1).any(), HOLES)
        starts = padding.to(torch.uint8).argmax(1).int()
        ends = _for_each_row(used, batch, device) if causal else starts + padding.sum(1, dtype=torch.int32)
    elif not is_static and 0 not in flags:
        return Dense(causal, window, None if used == keys else used)
    else:
        runs = _runs(flags, keys, end)
        if runs is None:
            return _gathered(causal, window, shape, used, padding) if window == OPEN else Refused(HOLES)
        if causal and not is_static and not any(runs[0]):
            return Dense(causal, window, None if used == keys else used, padded=min(runs[1]) < end)
        # Causal queries stay in line with their keys only if the run ends where they do.
        bounds = torch.tensor((runs[0], [end] * batch if causal else runs[1]), dtype=torch.int32, device="cpu")
        starts, ends = bounds.to(device, non_blocking=True).unbind()
        if is_static:
            ends = _for_each_row(used, batch, device)
    if causal or window == OPEN:
        return Runs(causal, window, starts, ends)
    if queries != keys:
        return _gathered(causal, window, shape, used, padding)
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


def _for_each_row(used: int | Tensor, batch: int, device: torch.device) -> Tensor:
    if isinstance(used, Tensor):
        return used.int().expand(batch).contiguous()
    return torch.full((batch,), used, dtype=torch.int32, device=device)


def _filled(padding: Tensor | None, shape: Shape, used: int | Tensor, device: torch.device) -> Tensor:
    filled = (torch.arange(shape[3], device=device) < used).expand(shape[0], -1)
    return filled if padding is None else padding.to(device) & filled


def _gathered(causal: bool, window: Window, shape: Shape, used: int | Tensor, padding: Tensor) -> Gathered:
    kept = _filled(padding, shape, used, padding.device)
    keys = packing_of(kept)
    if not causal and window == OPEN:
        return Gathered(causal, window, None, keys)
    if shape[2] == shape[3]:
        return Gathered(causal, window, keys, keys)
    slots = torch.arange(-shape[2], 0, device=kept.device) + used
    return Gathered(causal, window, packing_of(kept[:, slots]), keys)
