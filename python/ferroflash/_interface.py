"""FlashAttention-2's functions for dense and packed batches.

Gradients always repeat bit for bit, so `deterministic` has nothing to switch on. The kernels read the offsets
themselves, so no result depends on a `max_seqlen`.
"""

from typing import Any

import torch
from torch import Tensor

from . import _routing
from ._arguments import Serving, Settings, Tensors, Window, given, require_tensors, settle
from ._block_mask import BlockMask, mask_tensors


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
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
    """Attention of `q` (batch, seqlen_q, heads, dim) over `k` and `v` (batch, seqlen_k, kv_heads, dim).

    With p = i + seqlen_k - seqlen_q, query i sees the keys from p - left to p + right of `window_size`, where -1 is
    open and `causal` sets right to 0. `sinks` (heads) adds one logit to each softmax's denominator. Returns `out` or,
    with `return_lse`, `(out, lse)`; the LSE is a differentiable f32 (batch, heads, seqlen_q).

    A query sees a key only if every mask agrees. `key_ranges` (batch, seqlen_q, 2) holds each query's first key and
    the end of its keys. `mask` is a boolean (batch, heads, seqlen_q, seqlen_k), and `block_mask` a `BlockMask`. `bias`
    has the shape of a mask, and is added to the scores; `relative_bias` (heads, 2 r + 1) adds its entry r + j - p for
    key j. Each of these broadcasts, and a bias gets its gradient.

    `k` and `v`, and on Hopper `q` with them, may be `torch.float8_e4m3fn`; there is then no gradient. Such a tensor
    stands for its numbers times its descale: (batch, kv_heads), (kv_heads) or one element, as `quantize` makes them.
    The output of e4m3 queries is `out_dtype`, by default bf16.

    A tensor given as `out` receives the output, and is returned. There is then no gradient.
    """
    settings = settle(dropout_p, softmax_scale, causal, window_size, softcap, softmax, arch, sm_margin)
    options = alibi_slopes, sinks, q_descale, k_descale, v_descale, key_ranges, mask, block_mask, bias, relative_bias
    tensors = _with_options({"q": q, "k": k, "v": v}, options)
    return _attend(tensors, settings, out, out_dtype, return_attn_probs, return_lse)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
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
    """As `flash_attn_func`, with `qkv` (batch, length, 3, heads, dim)."""
    settings = settle(dropout_p, softmax_scale, causal, window_size, softcap, softmax, arch, sm_margin)
    q, k, v = _unpack("qkv", qkv, 5, 3)
    options = alibi_slopes, sinks, q_descale, k_descale, v_descale, key_ranges, mask, block_mask, bias, relative_bias
    tensors = _with_options({"q": q, "k": k, "v": v}, options)
    return _attend(tensors, settings, out, out_dtype, return_attn_probs, return_lse)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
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
    """As `flash_attn_func`, with `kv` (batch, seqlen_k, 2, kv_heads, dim)."""
    settings = settle(dropout_p, softmax_scale, causal, window_size, softcap, softmax, arch, sm_margin)
    k, v = _unpack("kv", kv, 5, 2)
    options = alibi_slopes, sinks, q_descale, k_descale, v_descale, key_ranges, mask, block_mask, bias, relative_bias
    tensors = _with_options({"q": q, "k": k, "v": v}, options)
    return _attend(tensors, settings, out, out_dtype, return_attn_probs, return_lse)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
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
    """As `flash_attn_func`, for sequences laid end to end: tensors are (tokens, heads, dim), the LSE (heads, tokens).

    Sequence b has the tokens from entry b of the offsets up to entry b + 1. With `block_table`, `k` and `v` are
    (pages, page size, kv_heads, dim), and there is neither dropout nor a backward pass.
    """
    settings = settle(dropout_p, softmax_scale, causal, window_size, softcap, softmax, arch, sm_margin)
    options = alibi_slopes, sinks, q_descale, k_descale, v_descale, key_ranges, mask, block_mask, bias, relative_bias
    tensors = _with_options(_packed(q, k, v, cu_seqlens_q, cu_seqlens_k), options)
    if block_table is not None:
        tensors, with_lse = _paged(tensors, block_table, settings), _needs_lse(settings, return_attn_probs, return_lse)
        # Reading a tensor's value would wait for the device.
        serving = Serving(max_seqlen_q=None if isinstance(max_seqlen_q, Tensor) else max_seqlen_q)
        results = _routing.attend_to_cache(tensors, settings, serving, with_lse, out, out_dtype)
        return _results(*results, return_attn_probs, return_lse)
    return _attend(tensors, settings, out, out_dtype, return_attn_probs, return_lse)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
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
    """As `flash_attn_varlen_func`, with `qkv` (tokens, 3, heads, dim)."""
    settings = settle(dropout_p, softmax_scale, causal, window_size, softcap, softmax, arch, sm_margin)
    q, k, v = _unpack("qkv", qkv, 4, 3)
    options = alibi_slopes, sinks, q_descale, k_descale, v_descale, key_ranges, mask, block_mask, bias, relative_bias
    tensors = _with_options(_packed(q, k, v, cu_seqlens, cu_seqlens), options)
    return _attend(tensors, settings, out, out_dtype, return_attn_probs, return_lse)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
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
    """As `flash_attn_varlen_func`, with `kv` (tokens, 2, kv_heads, dim)."""
    settings = settle(dropout_p, softmax_scale, causal, window_size, softcap, softmax, arch, sm_margin)
    k, v = _unpack("kv", kv, 4, 2)
    options = alibi_slopes, sinks, q_descale, k_descale, v_descale, key_ranges, mask, block_mask, bias, relative_bias
    tensors = _with_options(_packed(q, k, v, cu_seqlens_q, cu_seqlens_k), options)
    return _attend(tensors, settings, out, out_dtype, return_attn_probs, return_lse)


def _packed(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None) -> Tensors:
    if cu_seqlens_q is None or cu_seqlens_k is None:
        return {"q": q, "k": k, "v": v, **given(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)}
    return {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}


def _with_options(tensors: Tensors, options: tuple[Any, ...]) -> Tensors:
    for option in options:
        if option is not None:
            alibi_slopes, sinks, q_descale, k_descale, v_descale, *masks = options
            descales = given(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
            return {**tensors, **given(alibi_slopes=alibi_slopes, sinks=sinks), **descales, **mask_tensors(*masks)}
    return tensors


def _paged(packed: Tensors, block_table: Tensor, settings: Settings) -> Tensors:
    """The tensors of the same call over a cache."""
    require_tensors(**{name: packed.get(name) for name in ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k")})
    tensors = dict(packed)
    k, v, offsets = tensors.pop("k"), tensors.pop("v"), tensors.pop("cu_seqlens_k")
    if settings.dropout_p:
        raise ValueError(f"dropout_p is {settings.dropout_p}; expected 0 beside block_table")
    if offsets.dim() != 1:
        raise ValueError(f"the shape of cu_seqlens_k is {list(offsets.shape)}; expected batch + 1 offsets")
    return {**tensors, "k_cache": k, "v_cache": v, "cache_seqlens": offsets.diff(), "block_table": block_table}


def _attend(
    tensors: Tensors,
    settings: Settings,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    return_attn_probs: bool,
    return_lse: bool,
) -> Tensor | Any:
    if not (return_attn_probs or return_lse):
        return _routing.attend(tensors, settings, False, out=out, out_dtype=out_dtype)[0]
    with_lse = _needs_lse(settings, return_attn_probs, return_lse)
    results = _routing.attend(tensors, settings, with_lse, out=out, out_dtype=out_dtype)
    return _results(*results, return_attn_probs, return_lse)


def _needs_lse(settings: Settings, return_attn_probs: bool, return_lse: bool) -> bool:
    if return_attn_probs and return_lse:
        raise ValueError("return_attn_probs and return_lse are both set; expected one of them")
    if return_attn_probs and settings.dropout_p:
        raise ValueError("return_attn_probs is set with dropout, whose mask is never stored; expected return_lse")
    return return_attn_probs or return_lse


def _results(out: Tensor, lse: Tensor, return_attn_probs: bool, return_lse: bool) -> Tensor | Any:
    if return_attn_probs:
        return out, lse, out.new_empty(0)
    return (out, lse) if return_lse else out


def _unpack(name: str, packed: Tensor, rank: int, count: int) -> tuple[Tensor, ...]:
    require_tensors(**{name: packed})
    if packed.dim() != rank or packed.shape[-3] != count:
        outer = "batch, length" if rank == 5 else "tokens"
        raise ValueError(f"the shape of {name} is {list(packed.shape)}; expected {outer}, {count}, heads, dim")
    return tuple(packed.unbind(-3))
