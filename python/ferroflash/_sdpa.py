"""PyTorch's own interface."""

import torch
from torch import Tensor

from . import _compat, _routing
from ._arguments import E4M3, Settings, number, require_tensors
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
    """As `torch.nn.functional.scaled_dot_product_attention`, for f16 and bf16 and without `attn_mask`.

    The tensors are (..., heads, length, dim). Under `is_causal`, query i sees the keys up to i, whatever the lengths.
    The output's axes lie in memory in the order of the query's, and each gradient's in that of its tensor's.
    """
    if _compat.has_default_device():
        arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        return _compat.without_default_device(scaled_dot_product_attention, *arguments)
    if attn_mask is not None:
        raise ValueError("attn_mask is given; expected None. Use is_causal, or flash_attn_varlen_func for padding")
    q_shape, k_shape, v_shape = _shape("query", query), _shape("key", key), _shape("value", value)
    queries, keys, right = q_shape[-2], k_shape[-2], -1
    if keys != v_shape[-2]:
        raise ValueError(f"the length of value is {v_shape[-2]}; expected that of key, {keys}")
    # The kernels anchor their mask at the bottom right.
    if is_causal and queries < keys:
        key, value, right = key[..., :queries, :], value[..., :queries, :], 0
    elif is_causal:
        right = queries - keys

    outer = None
    if not (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (enable_gqa or q_shape[1] == k_shape[1])
    ):
        outer, (query, key, value) = _broadcast(query, key, value, enable_gqa)
    if type(dropout_p) is not float or not (scale is None or type(scale) is float):
        dropout_p, scale = number("dropout_p", dropout_p), number("scale", scale)
    settings = Settings(dropout_p, scale, False, -1, right)
    out = _routing.attend({"q": query, "k": key, "v": value}, settings, False, HEADS_FIRST)[0]
    return out if outer is None else out.reshape(*outer, *out.shape[-2:])


def _shape(name: str, tensor: Tensor) -> torch.Size:
    if not isinstance(tensor, Tensor):
        require_tensors(**{name: tensor})
    if tensor.is_nested:
        raise ValueError(f"{name} is a nested tensor; expected a dense one. Use flash_attn_varlen_func")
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
