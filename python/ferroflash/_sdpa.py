"""PyTorch's own interface."""

from typing import Any

import torch
from torch import Tensor

from . import _compat, _jagged, _routing
from ._arguments import E4M3, Settings, Tensors, number, require_tensors
from ._layout import HEADS_FIRST


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`, for f16 and bf16.

    The tensors are (..., heads, length, dim). Under `is_causal`, query i sees the keys up to i, whatever the lengths.
    `attn_mask` is boolean, where true is visible; or numbers to add, which get their gradient; or a `CausalBias`.
    The output's axes lie in memory in the order of the query's, and each gradient's in that of its tensor's.
    """
    if _compat.has_default_device():
        arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        return _compat.without_default_device(scaled_dot_product_attention, *arguments)
    if type(dropout_p) is not float or not (scale is None or type(scale) is float):
        dropout_p, scale = number("dropout_p", dropout_p), number("scale", scale)
    if isinstance(query, Tensor) and query.is_nested:
        return _jagged.attend(query, key, value, attn_mask, Settings(dropout_p, scale, bool(is_causal)), enable_gqa)
    queries, keys, right = *lengths(query, key, value), -1
    if type(attn_mask).__name__ == "CausalBias":  # Importing it would import the compiler.
        is_causal, right, attn_mask = *_alignment(attn_mask, is_causal, queries, keys), None
    elif attn_mask is not None:
        _check_mask(attn_mask, queries, keys)
    # The kernels anchor their mask at the bottom right.
    if is_causal and queries < keys:
        key, value, right = key[..., :queries, :], value[..., :queries, :], 0
        attn_mask = attn_mask if attn_mask is None or not attn_mask.dim() else attn_mask[..., :queries]
    elif is_causal:
        right = queries - keys

    outer, tensors = with_four_axes(query, key, value, enable_gqa)
    if attn_mask is not None:
        shape = tensors["q"].shape[:2] if outer is None else outer
        tensors["mask" if attn_mask.dtype == torch.bool else "bias"] = _flattened(attn_mask, shape)
    out = _routing.attend(tensors, Settings(dropout_p, scale, False, -1, right), False, HEADS_FIRST)[0]
    return out if outer is None else out.reshape(*outer, *out.shape[-2:])


def lengths(query: Tensor, key: Tensor, value: Tensor) -> tuple[int, int]:
    """Checks the three tensors, and returns the numbers of queries and of keys."""
    q_shape, k_shape, v_shape = _shape("query", query), _shape("key", key), _shape("value", value)
    if k_shape[-2] != v_shape[-2]:
        raise ValueError(f"the length of value is {v_shape[-2]}; expected that of key, {k_shape[-2]}")
    return q_shape[-2], k_shape[-2]


def with_four_axes(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[tuple[int, ...] | None, Tensors]:
    """The result's axes before the length, or None if they are its own; and the tensors as the kernels take them."""
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    if (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (enable_gqa or q_shape[1] == k_shape[1])
    ):
        return None, {"q": query, "k": key, "v": value}
    outer, (query, key, value) = _broadcast(query, key, value, enable_gqa)
    return outer, {"q": query, "k": key, "v": value}


def _alignment(bias: Any, is_causal: bool, queries: int, keys: int) -> tuple[bool, int]:
    """`is_causal` and the window's right bound, for a `CausalBias`."""
    if is_causal:
        raise ValueError("is_causal is set beside a CausalBias; expected one of them")
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"attn_mask is for the lengths {[bias.seq_len_q, bias.seq_len_kv]}; expected {[queries, keys]}"
        )
    return (True, -1) if bias.variant.name == "UPPER_LEFT" else (False, 0)


def _check_mask(mask: Tensor, queries: int, keys: int) -> None:
    require_tensors(attn_mask=mask)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"the type of attn_mask is {mask.dtype}; expected torch.bool or a floating-point type")
    if mask.is_nested:
        raise ValueError("attn_mask is a nested tensor; expected a dense one")
    if not _broadcasts(mask.shape[-2:], (queries, keys)):
        raise ValueError(f"the shape of attn_mask is {list(mask.shape)}; expected it to end in {queries}, {keys}, or 1")


def _broadcasts(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    # PyTorch 2.7's compiler takes `zip(strict=False)` to be strict.
    return len(shape) <= len(full) and all(shape[-n] == 1 or shape[-n] == full[-n] for n in range(1, len(shape) + 1))


def _flattened(mask: Tensor, outer: tuple[int, ...]) -> Tensor:
    """With at most four axes. It is copied only if it has some of several batch axes."""
    if not _broadcasts(mask.shape[:-2], outer):
        raise ValueError(
            f"the shape of attn_mask is {list(mask.shape)}; expected it to broadcast to {list(outer)}, ..."
        )
    if len(outer) <= 2 or mask.dim() <= 3:
        return mask
    is_shared = all(extent == 1 for extent in mask.shape[:-3])
    return (mask if is_shared else mask.expand(*outer[:-1], -1, -1, -1)).flatten(0, -4)


def _shape(name: str, tensor: Tensor) -> torch.Size:
    if not isinstance(tensor, Tensor):
        require_tensors(**{name: tensor})
    if tensor.is_nested:
        raise ValueError(f"{name} is a nested tensor; expected a dense one here")
    if tensor.dtype is E4M3:
        raise TypeError(f"the type of {name} is {E4M3}; expected f16 or bf16. Use flash_attn_func, with descales")
    shape = tensor.shape
    if len(shape) < 2:
        raise ValueError(f"the shape of {name} is {list(shape)}; expected (..., length, dim)")
    return shape


def _broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[tuple[int, ...], list[Tensor]]:
    """The result's axes before the length, and the three tensors as (batch, heads, length, dim)."""
    has_heads = max(query.dim(), key.dim(), value.dim()) > 2
    tensors = [tensor if tensor.dim() > 2 else tensor[None] for tensor in (query, key, value)]
    q_heads, k_heads, v_heads = [tensor.shape[-3] for tensor in tensors]
    kv_heads = v_heads if k_heads == 1 else k_heads
    heads = kv_heads if q_heads == 1 else q_heads
    if v_heads != 1 and v_heads != kv_heads:
        raise ValueError(f"the number of heads of value is {v_heads}; expected 1 or that of key, {k_heads}")
    if not enable_gqa and kv_heads != 1 and kv_heads != heads:
        raise ValueError(f"the number of heads of key is {kv_heads}; expected 1 or query's {heads}, or enable_gqa=True")
    batches = [tensor.shape[:-3] for tensor in tensors]
    try:
        batch = torch.broadcast_shapes(*batches)
    except RuntimeError:
        shapes = [list(shape) for shape in batches]
        raise ValueError(f"the batch axes of query, key and value are {shapes}; expected them to broadcast") from None
    flat = [
        tensor.expand(*batch, count, -1, -1)[None].flatten(0, -4)
        for tensor, count in zip(tensors, (heads, kv_heads, kv_heads), strict=True)
    ]
    return ((*batch, heads) if has_heads else ()), flat
