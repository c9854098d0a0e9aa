"""FlashAttention-2's call over a KV cache."""

from typing import Any

import torch
from torch import Tensor

from . import _routing
from ._arguments import Serving, Tensors, Window, integer, require_tensors, settle
from ._block_mask import BlockMask, mask_tensors


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    batch_invariant: bool = False,
    qv: Tensor | None = None,
    indices: Tensor | None = None,
    key_ranges: Tensor | None = None,
    mask: Tensor | None = None,
    block_mask: BlockMask | None = None,
    bias: Tensor | None = None,
    relative_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    softmax: str = "auto",
    arch: str = "auto",
    sm_margin: int = 0,
) -> Tensor | Any:
    """Writes `k` and `v`, if given, into the caches after `cache_seqlens`, then attends to the caches.

    The caches are (rows, capacity, kv_heads, dim) or, with `block_table`, (pages, page size, kv_heads, dim). The caller
    advances the lengths. With `cu_seqlens_q`, the tensors `q`, `k`, `v` and the results are packed, so each sequence
    has its own number of queries. Returns the output, or it and the LSE. There is no backward pass. A tensor given
    as `out` receives the output.

    The caches may be `torch.float8_e4m3fn`, with descales as in `flash_attn_func`. Appending divides by them.
    Masks and bias are as there too. Their keys count from each sequence's first, and those past their end are hidden.

    For MLA, `v_cache` is a view of the first columns of `k_cache`. Or `qv` is the part of the query that meets the
    values, and `q` and `k_cache` have only the other columns. `indices` (batch, seqlen_q, places) lists the slots that
    each query sees, counted through all pages, with -1 for none. It takes the place of the lengths and the table.
    """
    if not (isinstance(q, Tensor) and isinstance(k_cache, Tensor) and isinstance(v_cache, Tensor)):
        require_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    tensors = {
        name: tensor
        for name, tensor in (
            ("q", q),
            ("k_cache", k_cache),
            ("v_cache", v_cache),
            ("k", k),
            ("v", v),
            ("rotary_cos", rotary_cos),
            ("rotary_sin", rotary_sin),
            ("cache_batch_idx", cache_batch_idx),
            ("cache_leftpad", cache_leftpad),
            ("block_table", block_table),
            ("cu_seqlens_q", cu_seqlens_q),
            ("qv", qv),
            ("indices", indices),
            ("alibi_slopes", alibi_slopes),
            ("sinks", sinks),
            ("q_descale", q_descale),
            ("k_descale", k_descale),
            ("v_descale", v_descale),
        )
        if tensor is not None
    }
    if not (key_ranges is None and mask is None and block_mask is None and bias is None and relative_bias is None):
        tensors.update(mask_tensors(key_ranges, mask, block_mask, bias, relative_bias))
    is_list = isinstance(cache_seqlens, Tensor) and cache_seqlens.dim()
    if indices is None or cache_seqlens is not None:
        tensors["cache_seqlens"] = cache_seqlens if is_list else _equal_lengths(cache_seqlens, tensors)
    settings = settle(0.0, softmax_scale, causal, window_size, softcap, softmax, arch, sm_margin)
    # Reading a tensor's value would wait for the device.
    longest = None if isinstance(max_seqlen_q, Tensor) else max_seqlen_q
    serving = Serving(bool(rotary_interleaved), num_splits, bool(batch_invariant), longest)
    with_lse = return_softmax_lse or return_lse
    results = _routing.attend_to_cache(tensors, settings, serving, with_lse, out, out_dtype)
    return results if with_lse else results[0]


def _equal_lengths(length: Any, tensors: Tensors) -> Tensor:
    """The same length for every sequence. None is the whole cache."""
    q, k, offsets, table = tensors["q"], tensors.get("k"), tensors.get("cu_seqlens_q"), tensors.get("block_table")
    batch = _extent(q, 0) if offsets is None else max(_extent(offsets, 0) - 1, 0)
    if isinstance(length, Tensor) and length.device == q.device:
        return length.expand(batch).contiguous()
    if length is None and k is not None:
        raise ValueError("cache_seqlens is None; expected the lengths at which to append k and v")
    capacity = _extent(tensors["k_cache"], 1) * (1 if table is None else _extent(table, 1))
    new = 0 if offsets is not None else _extent(k, 1)
    length = capacity if length is None else integer("cache_seqlens", length, "a tensor, an integer or None")
    if length < 0 or length + new > capacity:
        raise ValueError(f"cache_seqlens is {length}; expected a length that leaves {new} of {capacity} slots free")
    return torch.full((batch,), length, dtype=torch.int32, device=q.device)


def _extent(tensor: Any, axis: int) -> Any:
    """0 if there is no such axis, which the later checks refuse."""
    return tensor.shape[axis] if isinstance(tensor, Tensor) and axis < tensor.dim() else 0
