"""The forward and backward operators under `torch.vmap`. PyTorch runs the others once for each sample."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _library
from ._library import Operator

# The tensors whose first axis is the batch, unless that is packed.
_BATCHED = ("q", "k", "v", "out", "lse", "dout", "dlse")


def _rule(operator: Operator, info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Any, Any]:
    samples = info.batch_size
    tensors, settings, *scalars = operator.split(arguments)
    mapped = {name: axis for name, axis in zip(operator.inputs, axes, strict=False) if axis is not None}
    stacked = {
        name: tensor.movedim(mapped[name], 0) if name in mapped else tensor.expand(samples, *tensor.shape)
        for name, tensor in tensors.items()
    }
    results: tuple[Tensor, ...]
    if all(name in _BATCHED for name in tensors) and stacked["q"].dim() == 5:
        batch = stacked["q"].shape[1]
        joined = operator({name: tensor.flatten(0, 1) for name, tensor in stacked.items()}, settings, *scalars)
        # Only the placeholder for the sinks' gradient has a single axis.
        results = tuple(x.unflatten(0, (samples, batch)) if x.dim() > 1 else x.expand(samples, 0) for x in joined)
    elif not samples:
        raise ValueError("vmap has 0 samples beside offsets, masks, dropout, ALiBi or sinks; expected at least 1")
    else:
        # A sample has offsets, masks, or a gradient of the sinks or the bias of its own.
        each = [operator({name: x[i] for name, x in stacked.items()}, settings, *scalars) for i in range(samples)]
        results = tuple(torch.stack(parts) for parts in zip(*each, strict=True))
    return results, (0,) * len(results)


def register() -> None:
    for operator in (*_library.both(_library.forward), *_library.both(_library.backward)):
        torch.library.register_vmap(operator.overload, partial(_rule, operator), lib=_library.LIBRARY)
