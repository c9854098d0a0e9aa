"""PyTorch's FlexAttention interface, without Triton and without a compile step."""

from typing import Any

from torch import Tensor

from .. import _routing
from .._arguments import Settings, number
from .._block_mask import BlockMask, mask_tensors
from .._layout import HEADS_FIRST
from .._sdpa import lengths, with_four_axes
from .reuse import converted


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: object = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
) -> Tensor | Any:
    """As `torch.nn.attention.flex_attention.flex_attention`, for f16 and bf16 and without a `score_mod`.

    The tensors are (batch, heads, length, dim). `block_mask` is PyTorch's `BlockMask`, which is converted on its first
    use, or a `ferroflash.BlockMask`. With `return_lse` the result is `(out, lse)`.
    """
    if score_mod is not None:
        raise ValueError(
            "score_mod is given; expected None. flash_attn_func has bias, relative_bias, softcap and alibi_slopes, "
            "and takes this mask as block_mask=ferroflash.BlockMask.from_flex(block_mask)"
        )
    queries, keys = lengths(query, key, value)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() != 4:
            raise ValueError(f"the shape of {name} is {list(tensor.shape)}; expected batch, heads, length, dim")
    _, tensors = with_four_axes(query, key, value, enable_gqa)
    if block_mask is not None and not isinstance(block_mask, BlockMask):
        _check(block_mask, (*tensors["q"].shape[:2], queries, keys))
        block_mask = converted(block_mask, *tensors["q"].shape[:2])
    tensors.update(mask_tensors(None, None, block_mask, None, None))
    out, lse = _routing.attend(tensors, Settings(0.0, number("scale", scale)), return_lse, HEADS_FIRST)
    return (out, lse) if return_lse else out


def _check(block_mask: Any, needed: tuple[int, ...]) -> None:
    if not hasattr(block_mask, "kv_num_blocks"):
        raise TypeError(f"block_mask is of type {type(block_mask).__name__}; expected a BlockMask")
    shape = (1, 1, *block_mask.shape)[-4:]
    if shape[2:] != needed[2:] or any(own != 1 and own != full for own, full in zip(shape, needed, strict=True)):
        accepted = f"{list(needed)}, or 1 for the batch or the heads"
        raise ValueError(f"the shape of block_mask is {list(block_mask.shape)}; expected {accepted}")
