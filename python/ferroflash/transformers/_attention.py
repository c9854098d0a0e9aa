"""The function that a model's attention layers call. Small models wait for the host, so it does little."""

from typing import Any

import torch
from torch import Tensor

from .. import flash_attn_func
from ._mask import Explicit, Mask
from ._refusals import inexpressible
from ._routes import OPEN, Dense, Masked, Packed, Route
from ._selection import selected
from ._tensor_masks import mask_for

# Layers also pass on the model's other keywords, which do not concern attention.
REFUSED = "head_mask", "layer_head_mask"
SELECTIONS = "indices", "block_indices"
HALVES = torch.bfloat16, torch.float16


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Explicit | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The function for `AttentionInterface`: takes (batch, heads, length, dim), gives (batch, length, heads, dim)."""
    selects = False
    for name in others:
        if name in REFUSED and others[name] is not None:
            raise inexpressible(name)
        if name == "read_index":
            raise inexpressible("continuous batching in this version of transformers")
        selects = selects or (name in SELECTIONS and others[name] is not None)
    if output_attentions:
        raise ValueError('output_attentions=True needs attn_implementation="eager": ferroflash keeps no weights')
    dtype = value.dtype
    if dtype not in HALVES or query.dtype != dtype or key.dtype != dtype:
        query, key, value = in_half(query, key, value)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    cap, sinks = softcap or 0.0, None if s_aux is None else s_aux.float()
    flag = getattr(module, "is_causal", None)
    if is_causal is None:
        is_causal = flag
    has_offsets = cu_seq_lens_q is not None or cu_seq_lens_k is not None
    if has_offsets:
        position_ids = None

    mask: Mask | Masked
    if selects:
        mask = selected(module, attention_mask, others, q, k)
    elif isinstance(attention_mask, Mask):
        mask = attention_mask
    elif isinstance(attention_mask, Explicit):
        mask = attention_mask.route_on(q.device)
    else:
        causal = is_causal is None or bool(is_causal)
        if attention_mask is None and sliding_window is None and position_ids is None and not has_offsets:
            return flash_attn_func(q, k, v, dropout, scaling, causal, OPEN, cap, sinks=sinks, bias=position_bias), None
        shape = q.shape[0], 1, q.shape[1], k.shape[1]
        mask = mask_for(module, attention_mask, position_ids, shape, causal, sliding_window, q.device)

    route = _route(mask, flag, is_causal, position_ids, q, k) if isinstance(mask, Mask) else mask
    if position_bias is not None:
        route = (mask.beside_bias(route.causal, q.device) if isinstance(mask, Mask) else mask).adding(position_bias)
    if has_offsets:
        route = _by_offsets(route, cu_seq_lens_q, cu_seq_lens_k, q, k)
    return route.attend(q, k, v, dropout, scaling, cap, sinks), None


def _route(
    mask: Mask, flag: bool | None, is_causal: bool | None, position_ids: Tensor | None, q: Tensor, k: Tensor
) -> Route:
    """`flag` is the layer's `is_causal`."""
    if mask.searchable and position_ids is not None:
        mask.find_sequences(position_ids)
    route = mask.route
    # The keyword alone overrules no mask: some causal layers pass False whenever they have one.
    overrules = flag is not None and flag != route.causal and is_causal == flag
    if overrules or q.device != mask.device:
        route = mask.route_for(route.causal != overrules, q.device)
    batch, _, queries, keys = mask.shape
    if batch != q.shape[0] or keys != k.shape[1] or queries != q.shape[1]:
        _check_shape(mask, route, (q.shape[0], 1, q.shape[1], k.shape[1]))
    return route


def in_half(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    if dtype not in HALVES:
        raise TypeError(f"the model computes in {dtype}; load it with dtype=torch.bfloat16 or float16, or use autocast")
    return query.to(dtype), key.to(dtype), value.to(dtype)


def _check_shape(mask: Mask, route: Route, needed: tuple[int, int, int, int]) -> None:
    """A mask that hides nothing fits any layer, and one that hides only keys fits any number of queries."""
    ties_queries = mask.positional or route.causal or isinstance(route, Packed)
    fits_keys = isinstance(route, Dense) or (mask.shape[0], mask.shape[3]) == (needed[0], needed[3])
    if ties_queries or not fits_keys:
        raise ValueError(f"attention_mask has shape {mask.shape}, but the layer's tensors need {needed}")


def _by_offsets(route: Route, queries: Tensor | None, keys: Tensor | None, q: Tensor, k: Tensor) -> Route:
    if queries is None or keys is None:
        raise ValueError("only one of cu_seq_lens_q and cu_seq_lens_k is given; pass both or neither")
    if route.padded or (route.causal and k.shape[1] != q.shape[1]):
        raise inexpressible("cu_seq_lens_q together with padding, a custom mask, a bias or a cache in use")
    return Packed(route.causal, route.window, queries.to(q.device, torch.int32), keys.to(q.device, torch.int32))
