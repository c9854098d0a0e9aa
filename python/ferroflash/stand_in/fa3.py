"""`flash_attn_interface`: FlashAttention-3's functions, whose arguments have other positions than FlashAttention-2's.

`pack_gqa`, `scheduler_metadata` and, without a cache, `num_splits` only tune its kernels. Ours choose for themselves.
"""

from typing import Any

from torch import Tensor

import ferroflash
from ferroflash._arguments import Window

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache", "get_scheduler_metadata"]


def _refuse(attention_chunk: int, **others: object) -> None:
    if attention_chunk:
        raise ValueError(
            f"attention_chunk is {attention_chunk}; expected 0. Ferroflash's own functions take key_ranges"
        )
    for name, value in others.items():
        if value is not None:
            raise ValueError(f"{name} is given; expected None, since the stand-in does not take it in this function")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Any:
    """Returns the output, or with `return_attn_probs` it and the LSE."""
    _refuse(attention_chunk, qv=qv)
    descales: Any = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    options = 0.0, softmax_scale, causal, window_size, softcap
    return ferroflash.flash_attn_func(
        q, k, v, *options, **descales, sinks=s_aux, sm_margin=sm_margin, return_lse=return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Any:
    _refuse(attention_chunk, qv=qv, seqused_q=seqused_q, seqused_k=seqused_k)
    descales: Any = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    options = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, 0.0, softmax_scale, causal, window_size, softcap
    return ferroflash.flash_attn_varlen_func(
        q, k, v, *options, **descales, sinks=s_aux, sm_margin=sm_margin, return_lse=return_attn_probs
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: object = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    s_aux: Tensor | None = None,
) -> Any:
    _refuse(attention_chunk, rotary_seqlens=rotary_seqlens)
    if k is not None and cu_seqlens_k_new is not None and cu_seqlens_k_new is not cu_seqlens_q:
        raise ValueError(
            "cu_seqlens_k_new is a tensor of its own; expected cu_seqlens_q, for one new key for each query"
        )
    lists = cache_seqlens, cache_batch_idx, cache_leftpad, page_table
    options: Any = softmax_scale, causal, window_size, softcap, rotary_interleaved, None, num_splits, return_softmax_lse
    named: Any = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale, "qv": qv, "sinks": s_aux}
    named |= {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q, "sm_margin": sm_margin}
    return ferroflash.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, *lists, *options, **named
    )


def get_scheduler_metadata(*args: object, **kwargs: object) -> None:
    """Our kernels read the lengths themselves, so there is nothing to prepare."""
