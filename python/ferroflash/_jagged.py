"""`scaled_dot_product_attention` on jagged nested tensors, which are a packed batch."""

from typing import Any

import torch
from torch import Tensor

from . import _routing
from ._arguments import Settings, require_tensors


def attend(query: Any, key: Any, value: Any, attn_mask: object, settings: Settings, enable_gqa: bool) -> Tensor:
    """The tensors are (batch, heads, jagged length, dim), or have no heads. `causal` is anchored at the top left."""
    require_tensors(key=key, value=value)
    if attn_mask is not None:
        raise ValueError("attn_mask is given beside nested tensors; expected None")
    q, k, v = _tokens("query", query), _tokens("key", key), _tokens("value", value)
    if not enable_gqa and k.shape[1] != 1 and k.shape[1] != q.shape[1]:
        raise ValueError(
            f"the number of heads of key is {k.shape[1]}; expected query's {q.shape[1]}, or enable_gqa=True"
        )
    queries, keys = query.offsets(), key.offsets()
    tensors = {"q": q, "k": k, "v": v, "cu_seqlens_q": queries.int(), "cu_seqlens_k": keys.int()}
    if settings.causal and queries is not keys:
        tensors["key_ranges"] = _from_the_top_left(queries, keys, q.shape[0])
        settings = Settings(settings.dropout_p, settings.softmax_scale)
    out = _routing.attend(tensors, settings, False)[0]
    nested = torch.nested.nested_tensor_from_jagged(out if query.dim() == 4 else out.squeeze(1), queries)
    return nested.transpose(1, 2) if query.dim() == 4 else nested


def _tokens(name: str, tensor: Any) -> Tensor:
    """As (tokens, heads, dim)."""
    if tensor.layout != torch.jagged:
        raise ValueError(f"the layout of {name} is {tensor.layout}; expected torch.jagged, if any tensor is nested")
    if tensor.lengths() is not None:
        raise ValueError(f"{name} is a nested tensor with gaps between its sequences; expected one without lengths")
    if tensor.dim() not in (3, 4) or not torch.fx.experimental.symbolic_shapes.is_nested_int(tensor.shape[-2]):
        raise ValueError(f"the shape of {name} is {list(tensor.shape)}; expected batch, heads, jagged length, dim")
    tokens: Tensor = tensor.transpose(1, 2).values() if tensor.dim() == 4 else tensor.values().unsqueeze(1)
    return tokens


def _from_the_top_left(queries: Tensor, keys: Tensor, tokens: int) -> Tensor:
    """The key ranges under which a sequence's query i sees the keys up to i."""
    token = torch.arange(tokens, device=queries.device)
    sequence = torch.searchsorted(queries[1:-1].contiguous(), token, right=True)
    ends = (token + 1 - queries[sequence]).minimum(keys.diff()[sequence])
    return torch.stack([torch.zeros_like(ends), ends], 1).int()
