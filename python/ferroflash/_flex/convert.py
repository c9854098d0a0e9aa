"""Turns FlexAttention's block mask into ours. Its `mask_mod` is evaluated once, on the partial blocks alone."""

import math
from typing import Any

import torch
from torch import Tensor

from .._block_mask import FULL, BlockMask
from .._compat import indexing_by_tensors, is_traced

# What FlexAttention's lists say of a block.
_UNLISTED, _PARTIAL, _WHOLE = range(3)
# In place of a pattern: the block is in no list.
_EMPTY = -2
# The scores that are evaluated at once. A `mask_mod` makes several int64 tensors of this size.
_CHUNK = 1 << 25


def convert(flex: Any, batch: int | None, heads: int | None) -> BlockMask:
    """It waits for the GPU once, to count the partial blocks. A graph cannot wait, so there it evaluates all blocks."""
    states = _states(flex)
    states = states.expand(*_varying(flex, batch or states.shape[0], heads or states.shape[1], states), -1, -1)
    size = 128 if all(side % 128 == 0 for side in flex.BLOCK_SIZE) else 64
    least, most = _regridded(states, flex, size)
    cells = torch.where(least == _WHOLE, FULL, _EMPTY).int().flatten()
    if is_traced(cells):
        partial = torch.arange(cells.shape[0], device=cells.device)
    else:
        partial = ((most != _UNLISTED) & (least != _WHOLE)).flatten().nonzero().flatten()

    step = _CHUNK // size**2
    bits = [cells.new_empty(0, size, size // 32)]
    for first in range(0, partial.shape[0], step):
        chunk = partial[first : first + step]
        built = BlockMask.from_mask(_evaluated(flex, states, _places(chunk, least.shape), size), size)
        patterns = built.patterns.flatten()
        cells[chunk] = torch.where(built.counts.flatten() == 0, _EMPTY, patterns.where(patterns < 0, patterns + first))
        bits.append(built.bits)
    cells = cells.view(least.shape)
    indices = (cells == _EMPTY).to(torch.uint8).argsort(dim=-1, stable=True)
    return BlockMask((cells != _EMPTY).sum(-1).int(), indices.int(), cells.gather(-1, indices), torch.cat(bits))


def _states(flex: Any) -> Tensor:
    """(batch, heads, rows, columns) of FlexAttention's own blocks."""
    rows, columns = (-(-length // side) for length, side in zip(flex.seq_lengths, flex.BLOCK_SIZE, strict=True))
    # What follows the end of a list goes to a spare column.
    states = flex.kv_num_blocks.new_zeros(*flex.kv_num_blocks.shape, columns + 1, dtype=torch.uint8)
    lists = [(flex.kv_num_blocks, flex.kv_indices, _PARTIAL), (flex.full_kv_num_blocks, flex.full_kv_indices, _WHOLE)]
    for counts, indices, state in lists:
        if counts is not None:
            is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            states.scatter_(-1, indices.long().where(is_listed & (indices >= 0), columns).clamp(max=columns), state)
    if states.dim() > 4 or states.shape[-2] < rows:
        shape = list(flex.kv_num_blocks.shape)
        raise ValueError(f"the shape of block_mask.kv_num_blocks is {shape}; expected batch, heads, {rows}")
    states = states.view(*(1, 1, *states.shape)[-4:])
    return states[:, :, :rows, :columns]


def _varying(flex: Any, batch: int, heads: int, states: Tensor) -> list[int]:
    """The extents of the batch and the heads. As in FlexAttention, `mask_mod` may read one that the lists lack."""
    # vmap does not copy a result along an axis that it does not depend on.
    sample = _create_mask(flex.mask_mod, (batch, heads, 1, 1), states.device)
    return [extent if sample.stride(axis) else states.shape[axis] for axis, extent in enumerate((batch, heads))]


def _regridded(states: Tensor, flex: Any, size: int) -> tuple[Tensor, Tensor]:
    """The least and the greatest state under each of our blocks."""
    least = most = states
    for axis, side, length in zip((2, 3), flex.BLOCK_SIZE, flex.seq_lengths, strict=True):
        if side != size:
            step = math.gcd(side, size)
            positions = torch.arange(0, -(-length // size) * size, step, device=states.device).clamp(max=length - 1)
            least = least.index_select(axis, positions // side).unflatten(axis, (-1, size // step)).amin(axis + 1)
            most = most.index_select(axis, positions // side).unflatten(axis, (-1, size // step)).amax(axis + 1)
    return least, most


def _places(cells: Tensor, shape: torch.Size) -> list[Tensor]:
    """The batch, head, row and column of each."""
    return [cells // math.prod(shape[axis + 1 :]) % shape[axis] for axis in range(4)]


def _evaluated(flex: Any, states: Tensor, places: list[Tensor], size: int) -> Tensor:
    """The booleans of these blocks, one under another. Past an end the last query or key is repeated."""
    (batches, heads, rows, columns), (queries, keys), (tall, wide) = places, flex.seq_lengths, flex.BLOCK_SIZE

    def shows(block: Tensor, _: Tensor, i: Tensor, j: Tensor) -> Tensor:
        batch, head = batches[block], heads[block]
        query, key = (rows[block] * size + i).clamp(max=queries - 1), (columns[block] * size + j).clamp(max=keys - 1)
        state = states[batch, head, query // tall, key // wide]
        shown: Tensor = (state == _WHOLE) | (state == _PARTIAL) & flex.mask_mod(batch, head, query, key)
        return shown

    return _create_mask(shows, (batches.shape[0], 1, size, size), states.device).reshape(-1, size)


def _create_mask(rule: Any, extents: tuple[int, int, int, int], device: torch.device) -> Tensor:
    """As FlexAttention's `create_mask`, which PyTorch 2.7 cannot compile with a local function."""
    for axis in reversed(range(4)):
        rule = torch.vmap(rule, tuple(0 if other == axis else None for other in range(4)))
    with indexing_by_tensors():
        mask: Tensor = rule(*(torch.arange(extent, device=device) for extent in extents))
    return mask
