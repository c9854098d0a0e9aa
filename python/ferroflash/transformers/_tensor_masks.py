"""Masks for the layers that are given a tensor, or nothing, in place of a `Mask`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .._compat import is_traced
from ._mask import Mask
from ._pattern import Pattern
from ._plan import Shape, explicit
from ._refusals import inexpressible
from ._routes import Masked

# Models hide a key by adding at least -10000, which bf16 rounds to -9984.
HIDDEN = -9984
LAYER_DROPS = "layerdrop", "encoder_layerdrop", "decoder_layerdrop"


@dataclass
class _Readings:
    """What the layers of one forward pass have made of a tensor."""

    first_layer: int
    config: int
    # None is the tensor as it is. Holding that would keep it alive.
    masks: dict[object, Mask | Masked | None] = field(default_factory=dict)


_readings = WeakTensorKeyDictionary()


def mask_for(
    layer: torch.nn.Module,
    given: Any,
    position_ids: Tensor | None,
    shape: Shape,
    causal: bool,
    window: int | None,
    device: torch.device,
) -> Mask | Masked:
    if given is not None and not isinstance(given, Tensor):
        raise inexpressible(f"an attention_mask of type {type(given).__name__}")
    source = position_ids if given is None else given
    if source is None or torch.compiler.is_compiling():
        mask = _build(given, shape, causal, window, device)
    else:
        masks, key = _masks_of(source, layer), (shape, causal, window, device, given is None)
        if key not in masks:
            masks[key] = _build(given, shape, causal, window, device)
        mask = masks[key]
    return explicit(_fitted(given, shape).to(device), False) if mask is None else mask


def _masks_of(source: Tensor, layer: torch.nn.Module) -> dict[object, Mask | Masked | None]:
    """The tensor may be overwritten between passes. A new one begins when its first layer, or another model, asks."""
    config = getattr(layer, "config", None)
    if layer.training and any(getattr(config, name, 0) for name in LAYER_DROPS):
        return {}  # The first layer may be skipped.
    readings: _Readings | None = _readings.get(source)
    if readings is None or readings.first_layer == id(layer) or readings.config != id(config):
        readings = _readings[source] = _Readings(id(layer), id(config))
    return readings.masks


def _build(
    given: Tensor | None, shape: Shape, causal: bool, window: int | None, device: torch.device
) -> Mask | Masked | None:
    batch, _, _, keys = shape
    if given is None or (given.shape == (batch, keys) and not (given.is_floating_point() and (given < 0).any())):
        reach = -1 if window is None else window - 1
        return Mask(Pattern(causal, reach, reach), shape, keys, None if given is None else given != 0, device)
    given = _fitted(given, shape)
    if given.shape[1] > 1 or given.requires_grad or is_traced(given):
        return None
    if (mask := _find_pattern(given, shape, device)) is not None:
        return mask
    route = explicit(given.to(device), True)
    return route if "block_mask" in route.masks else None


def _fitted(given: Tensor, shape: Shape) -> Tensor:
    """With four axes, and no more keys than the layer has."""
    if 2 <= given.ndim <= 4 and (given.dtype == torch.bool or given.is_floating_point()):
        fitted = given.view(*(1, 1, *given.shape)[-4:])[..., : shape[3]]
        if all(fitted.shape[axis] == 1 or fitted.shape[axis] == shape[axis] for axis in (0, 2, 3)):
            return fitted
    raise inexpressible(f"this attention_mask of shape {tuple(given.shape)} and type {given.dtype}")


def _find_pattern(given: Tensor, shape: Shape, device: torch.device) -> Mask | None:
    """Takes the first guess that gives the tensor back. A pattern's routes are the fastest."""
    batch, _, queries, keys = shape
    seen = given
    if given.dtype != torch.bool:
        if not ((seen == 0) | (seen <= HIDDEN)).all():
            return None
        seen = seen == 0
    seen = seen[:, 0].expand(-1, queries, keys)
    kept, sees = seen.any(1), seen.any(2)
    for pattern, used in _guesses(seen, sees):
        wrong = (seen != _as_tensor(pattern, used, kept, queries)).any(2)
        if pattern.causal or queries == keys:
            # A padding token that sees nothing may be given any result.
            wrong &= sees | kept[:, used - queries : used]
        if given.dtype != torch.bool:
            # A finite number hides nothing in a row that has no larger one. Only padding may get any result.
            wrong |= ~sees & (kept[:, used - queries : used] if pattern.causal or queries == keys else True)
        if wrong.any():
            continue
        if pattern.sequences is not None:
            pattern.sequences = pattern.sequences.expand(batch, -1)
        mask = Mask(pattern, shape, used, kept.expand(batch, -1) if pattern.sequences is None else None, device)
        mask.searchable = False  # The tensor says all.
        return mask
    return None


def _guesses(seen: Tensor, sees: Tensor) -> Iterator[tuple[Pattern, int]]:
    """Patterns with their numbers of used keys, from the first and last key that each query sees."""
    _, queries, keys = seen.shape
    yield Pattern(), keys
    rows, flags = torch.arange(queries, device=seen.device), seen.view(torch.uint8)
    first, last = flags.argmax(2), keys - 1 - flags.flip(2).argmax(2)
    behind, ahead = torch.stack([rows - first, last - rows]).where(sees, -keys).amax((1, 2)).tolist()
    if 0 <= ahead <= keys - queries:
        yield Pattern(True), queries + ahead
    if queries == keys:
        sequences = first.where(sees, rows)
        if (sequences.diff() >= 0).all():
            yield Pattern(ahead == 0, sequences=sequences), keys
    if 0 <= ahead <= keys - queries:
        yield Pattern(True, behind + ahead), queries + ahead
    if queries == keys and min(behind, ahead) >= 0:
        yield Pattern(False, behind, ahead), keys


def _as_tensor(pattern: Pattern, used: int, kept: Tensor, queries: int) -> Tensor:
    seen = kept[:, None].expand(-1, queries, -1)
    if pattern.causal or pattern.right >= 0:
        seen = seen.tril(used - queries + (0 if pattern.causal else pattern.right))
    if pattern.left >= 0:
        seen = seen.triu(used - queries - pattern.left)
    if pattern.sequences is not None:
        # No padding is passed on with sequences, so none may be needed here.
        same = pattern.sequences[:, :, None] == pattern.sequences[:, None]
        seen = same.tril() if pattern.causal else same
    return seen
