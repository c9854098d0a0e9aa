"""Attention on DTensors: each rank attends with its own sequences and heads, and needs nothing from the others.

An axis of the mesh that splits the queries in any other way, or unevenly, is gathered first.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ._arguments import DESCALES, Settings, Tensors, require_tensors
from ._layout import Layout, out_shape
from ._ops import draw_rng_state

_BATCH, _HEADS = "batch", "heads"
_BY_KV_HEAD = ("k", "v", *DESCALES)
# Where masks have their batch and heads, counted from the end. They may lack those axes, or broadcast along them.
_OF_MASKS = {name: {_BATCH: 4, _HEADS: 3} for name in ("mask", "bias", "block_indices", "block_patterns")}
_OF_MASKS |= {"block_counts": {_BATCH: 3, _HEADS: 2}, "key_ranges": {_BATCH: 3}, "relative_bias": {_HEADS: 2}}


class _Split(NamedTuple):
    # For each axis of the mesh: the batch, the heads, or None where its ranks all do the same.
    along: list[str | None]
    # Where ranks outnumber the KV heads, each of those is repeated so often.
    copies: int


def attend(
    local: Callable[[Tensors], tuple[Tensor, Any]], tensors: Tensors, settings: Settings, layout: Layout
) -> tuple[Tensor, Any]:
    """Runs `local` on this rank's parts. Plain tensors count as replicated."""
    require_tensors(**tensors)
    mesh = next(tensor.device_mesh for tensor in tensors.values() if isinstance(tensor, DTensor))
    tensors = {name: _on_mesh(name, tensor, mesh) for name, tensor in tensors.items()}
    out_shape(tensors["q"], tensors["v"])
    axes = {name: _axes(name, tensor, layout) for name, tensor in tensors.items()}
    split = _split(tensors, axes, mesh)

    parts = {}
    for name, tensor in tensors.items():
        if split.copies > 1 and name in _BY_KV_HEAD and _HEADS in axes[name]:
            tensor = _repeated(tensor, axes[name][_HEADS], split.copies, mesh)
        placements = _placements(axes[name], split)
        # Ranks that share a tensor but not their work each have a part of its gradient.
        pairs = zip(split.along, placements, strict=True)
        summed = [Partial() if along is not None and own.is_replicate() else own for along, own in pairs]
        parts[name] = _part(tensor, placements, summed)
    if settings.dropout_p:
        parts["rng_state"] = _rng_state(parts["q"], split, mesh)

    out, lse = local(parts)
    out = DTensor.from_local(out, mesh, _placements(axes["q"], split))
    if lse is not None:
        lse = DTensor.from_local(lse, mesh, _placements({_BATCH: 0, _HEADS: lse.dim() - 2}, split))
    return out, lse


def _on_mesh(name: str, tensor: Tensor, mesh: Any) -> Any:
    if not isinstance(tensor, DTensor):
        return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    if tensor.device_mesh != mesh:
        raise ValueError(f"the mesh of {name} is {tensor.device_mesh}; expected that of the other tensors, {mesh}")
    return tensor


def _axes(name: str, tensor: Tensor, layout: Layout) -> dict[str, int]:
    """Where a tensor has its batch and its heads."""
    rank = tensor.dim()
    if name in ("q", "k", "v") and rank in (3, 4):
        return {_HEADS: 1} if rank == 3 else {_BATCH: 0, _HEADS: 1 if layout.heads_first else 2}
    if name in ("alibi_slopes", "sinks") or (name in DESCALES and tensor.numel() > 1):
        return {1: {_HEADS: 0}, 2: {_BATCH: 0, _HEADS: 1}}.get(rank, {})
    from_end = _OF_MASKS.get(name, {}).items()
    return {role: rank - place for role, place in from_end if place <= rank and tensor.shape[-place] > 1}


def _split(tensors: Tensors, axes: dict[str, dict[str, int]], mesh: Any) -> _Split:
    q, k = tensors["q"], tensors["k"]
    kv_heads = k.shape[axes["k"][_HEADS]] if axes["k"] else 1
    along: list[str | None] = []
    ranks = {_BATCH: 1, _HEADS: 1}
    for index, placement in enumerate(q.placements):
        along.append(None)
        for role, axis in axes["q"].items():
            count = ranks[role] * mesh.size(index)
            fits_groups = role == _BATCH or kv_heads % count == 0 or count % kv_heads == 0
            if placement == Shard(axis) and q.shape[axis] % count == 0 and fits_groups:
                along[index], ranks[role] = role, count
    return _Split(along, max(ranks[_HEADS] // max(kv_heads, 1), 1))


def _placements(axes: dict[str, int], split: _Split) -> list[Any]:
    return [Shard(axes[along]) if along is not None and along in axes else Replicate() for along in split.along]


def _part(tensor: Any, placements: list[Any], of_gradient: list[Any]) -> Tensor:
    # Where there is nothing to do, the backward pass of `redistribute` can fail in PyTorch 2.7.
    if list(tensor.placements) != placements or of_gradient != placements:
        tensor = tensor.redistribute(tensor.device_mesh, placements)
    return tensor.to_local(grad_placements=of_gradient)


def _repeated(tensor: Any, axis: int, copies: int, mesh: Any) -> Any:
    whole = [own if own.is_shard() and own != Shard(axis) else Replicate() for own in tensor.placements]
    repeated = _part(tensor, whole, whole).repeat_interleave(copies, axis)
    shape = [extent * copies if index == axis else extent for index, extent in enumerate(tensor.shape)]
    like = repeated.new_empty(shape, device="meta")
    return DTensor.from_local(repeated, mesh, whole, shape=like.shape, stride=like.stride())


def _rng_state(q: Tensor, split: _Split, mesh: Any) -> Tensor:
    """The same on ranks that do the same work, and different on others, however their generators were seeded."""
    common = DTensor.from_local(draw_rng_state(q.device), mesh, [Partial()] * mesh.ndim).full_tensor()
    part = 0
    for index, along in enumerate(split.along):
        if along is not None:
            part = part * mesh.size(index) + mesh.get_local_rank(index)
    return common + part
