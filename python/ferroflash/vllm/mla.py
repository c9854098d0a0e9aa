"""MLA. Short queries attend to the latent cache itself. For longer ones vLLM expands the cache to ordinary heads."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import ferroflash_vllm

from .. import flash_attn_varlen_func, flash_attn_with_kvcache, write_kvcache
from .._conform import LARGEST_DIM
from ._common import Capabilities, descales, holds_e4m3, other_cache_type, typed

# The most columns that a key may have beyond the latent.
_ROTARY_DIM = 64


@dataclass
class Decodes(MLACommonDecodeMetadata):
    query_start_loc: Tensor
    max_query_len: int


class Builder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    # Up to about so many queries, the wider heads cost less than expanding the cache.
    reorder_batch_threshold = 128

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        max_query_len: int,
        **_: Any,
    ) -> Decodes:
        return Decodes(block_table_tensor, seq_lens_device, None, query_start_loc_device, max_query_len)


class Impl(MLACommonImpl):
    supports_pcp = False

    def __init__(self, **arguments: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if arguments[name] is not None:
                raise NotImplementedError(f"{name} is {arguments[name]} in a layer with MLA; expected None")
        super().__init__(**arguments)
        if self.kv_lora_rank > LARGEST_DIM or self.qk_rope_head_dim > _ROTARY_DIM:
            dims = f"{self.kv_lora_rank} and {self.qk_rope_head_dim}"
            raise NotImplementedError(f"MLA's latent and rotary dims are {dims}; expected at most 512 and 64")
        model = get_current_vllm_config().model_config.hf_config.model_type
        if model == "kimi_k3" and holds_e4m3(self.kv_cache_dtype):  # Its code then insists on e4m3 queries.
            raise NotImplementedError(f"kv_cache_dtype is {self.kv_cache_dtype} in Kimi K3; expected auto")
        self.supports_quant_query_input = False
        self._is_invariant = envs.VLLM_BATCH_INVARIANT
        # The layer chooses its backend for prefill next. Ours is the default beside this one.
        config = get_current_vllm_config().attention_config
        config.mla_prefill_backend = config.mla_prefill_backend or ferroflash_vllm.member("mla_prefill")

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:
            return
        slots, (latents, rotary) = slot_mapping.flatten(), self._caches(kv_cache)
        latent, key = kv_c_normed[: len(slots), None], k_pe[: len(slots)]
        scales = {} if skip_scale else descales(kv_cache_dtype, k_scale, k_scale)
        write_kvcache(latent, key, latents, rotary, slots, **scales)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        qv, q = q if isinstance(q, tuple) else q.split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        decodes, (latents, rotary) = attn_metadata.decode, self._caches(kv_c_and_k_pe_cache)
        operands = {"q": q, "k_cache": rotary, "qv": qv} if self.qk_rope_head_dim else {"q": qv, "k_cache": latents}
        out = flash_attn_with_kvcache(
            v_cache=latents,
            cache_seqlens=decodes.seq_lens,
            block_table=decodes.block_table,
            cu_seqlens_q=decodes.query_start_loc,
            max_seqlen_q=decodes.max_query_len,
            softmax_scale=self.scale,
            causal=True,
            batch_invariant=self._is_invariant,
            **(operands | descales(self.kv_cache_dtype, layer._k_scale, layer._k_scale)),
        )
        return out, None

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM's cache is (pages, page size, dims), with each token's latent and then the rotary part of its key."""
        both = typed(kv_cache, self.kv_cache_dtype).unsqueeze(2)
        latents, rotary = both.split_with_sizes((self.kv_lora_rank, self.qk_rope_head_dim), -1)
        return latents, rotary


class MlaBackend(Capabilities, MLACommonBackend):
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(16, LARGEST_DIM + _ROTARY_DIM + 1, 16))

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        return other_cache_type(kv_cache_dtype, dtype)


class PrefillBackend(Capabilities, MLAPrefillBackend):
    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise NotImplementedError("output_scale is given; expected None, since the output is never quantised")
        offsets = self._prefill_metadata.query_start_loc
        return self._attend(q, k, v, offsets, offsets, causal=True, return_lse=return_softmax_lse, out=out)

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None) -> Any:
        return self._attend(q, k, v, chunk.query_start_loc, chunk.cu_seq_lens, return_lse=True, out=out)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, queries: Tensor, keys: Tensor, **options: Any) -> Any:
        return flash_attn_varlen_func(q, k, v, queries, keys, len(q), len(k), softmax_scale=self.scale, **options)
