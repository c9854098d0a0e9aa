"""Masks as lists of visible blocks, which can be built once and used by every layer."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ._arguments import BLOCK_LISTS, Tensors, given, require_tensors
from ._engines import engine_of
from ._library import LIBRARY

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask as FlexBlockMask

# The pattern of a block that hides nothing.
FULL = -1


class BlockMask(NamedTuple):
    """Which square blocks of scores are visible, in int32 tensors that only the kernels read.

    Each row of blocks has a list. Any of the first three axes may be 1, and packed queries have no batch axis.
    """

    # (batch, heads, rows of blocks): the length of each list.
    counts: Tensor
    # The same, then the room of a list: each entry's column of blocks.
    indices: Tensor
    # As `indices`: each entry's pattern in `bits`, or -1 if its block hides nothing.
    patterns: Tensor
    # (patterns, block size or 1, block size / 32): query i sees key j of a block if [i, j // 32] has bit j % 32.
    bits: Tensor

    @property
    def block_size(self) -> int:
        return 32 * int(self.bits.shape[-1])

    @staticmethod
    def from_mask(mask: Tensor, block_size: int = 128) -> "BlockMask":
        """From a boolean (..., queries, keys), where true is visible. It does not wait for the GPU."""
        require_tensors(mask=mask)
        _check_size(block_size)
        if mask.dtype != torch.bool:
            raise TypeError(f"the type of mask is {mask.dtype}; expected torch.bool")
        if not 2 <= mask.dim() <= 4 or 0 in mask.shape[-2:]:
            raise ValueError(f"the shape of mask is {list(mask.shape)}; expected 2 to 4 axes, with queries and keys")
        return BlockMask(*torch.ops.ferroflash.block_mask(mask if mask.dim() > 2 else mask[None], block_size))

    @staticmethod
    def from_lists(counts: Tensor, indices: Tensor, block_size: int = 128) -> "BlockMask":
        """From lists whose blocks all hide nothing. It keeps int32 tensors, so you can change those in place."""
        require_tensors(counts=counts, indices=indices)
        _check_size(block_size)
        patterns = torch.full(indices.shape[-1:], FULL, dtype=torch.int32, device=indices.device)
        return BlockMask(counts, indices, patterns.expand(indices.shape), patterns.new_empty(0, 1, block_size // 32))

    @staticmethod
    def from_flex(block_mask: "FlexBlockMask", batch: int | None = None, heads: int | None = None) -> "BlockMask":
        """From FlexAttention's. Give the call's `batch` and `heads` if its `mask_mod` reads an axis that it lacks."""
        from ._flex.convert import convert

        return convert(block_mask, batch, heads)


def mask_tensors(key_ranges: Any, mask: Any, block_mask: Any, bias: Any, relative_bias: Any) -> Tensors:
    """A public function's masks, by the names that the operators give them."""
    tensors = given(key_ranges=key_ranges, mask=mask, bias=bias, relative_bias=relative_bias)
    if block_mask is None:
        return tensors
    if not isinstance(block_mask, BlockMask):
        kind = f"{type(block_mask).__module__}.{type(block_mask).__name__}"
        raise TypeError(f"block_mask is of type {kind}; expected a ferroflash.BlockMask, as BlockMask.from_flex makes")
    return {**tensors, **dict(zip(BLOCK_LISTS, block_mask, strict=True))}


def _check_size(block_size: int) -> None:
    if block_size not in (64, 128):
        raise ValueError(f"block_size is {block_size!r}; expected 64 or 128")


def _empty_lists(mask: Tensor, size: int) -> tuple[Tensor, ...]:
    """With room for every block to be partial."""
    *outer, queries, keys = mask.shape
    indices = mask.new_empty(*outer, (queries + size - 1) // size, (keys + size - 1) // size, dtype=torch.int32)
    bits = indices.new_empty(indices.numel(), 1 if queries == 1 else size, size // 32)
    return indices.new_empty(indices.shape[:-1]), indices, torch.empty_like(indices), bits


def _build(mask: Tensor, size: int) -> tuple[Tensor, ...]:
    lists = _empty_lists(mask, size)
    engine_of(mask.device).build_block_mask({"mask": mask, **dict(zip(BLOCK_LISTS, lists, strict=True))})
    return lists


LIBRARY.define(
    "block_mask(Tensor mask, int block_size) -> (Tensor, Tensor, Tensor, Tensor)", tags=(torch.Tag.pt2_compliant_tag,)
)
torch.library.register_kernel("ferroflash::block_mask", None, _build, lib=LIBRARY)
torch.library.register_fake("ferroflash::block_mask", _empty_lists, lib=LIBRARY)
