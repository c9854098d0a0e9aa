"""Ordinary attention: decoders and cross-attention over paged caches, and encoders."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

from .. import flash_attn_varlen_func, flash_attn_with_kvcache, write_kvcache
from .._conform import LARGEST_DIM
from ._common import Capabilities, descales, holds_e4m3, other_cache_type, typed
from ._ranges import Reach, image_bounds, write_ranges

_ENCODERS = AttentionType.ENCODER, AttentionType.ENCODER_ONLY


@dataclass
class Step:
    """One batch. vLLM's wrappers read and set some fields, so they have its names."""

    num_actual_tokens: int
    # None if a CUDA graph will replay the step with any lengths.
    max_query_len: int | None
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool | Tensor
    # If there are any, they take the place of `causal` and of the window.
    key_ranges: dict[Reach, Tensor]
    # Gemma 4 in vLLM 0.32 sets this to None for the layers in which image tokens stay causal.
    mm_prefix_range: bool | None = True


class Builder(AttentionMetadataBuilder):
    """The kernels read every length on the device, so a usual step needs no work here."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._has_images = vllm_config.model_config.is_mm_prefix_lm
        self.supports_draft_decode_metadata_update = not self._has_images
        # A replayed graph reads these, so each is allocated once.
        self._ranges: dict[Reach, Tensor] = {}

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        batch = common_attn_metadata
        return Step(
            batch.num_actual_tokens,
            batch.max_query_len,
            batch.query_start_loc,
            batch.seq_lens,
            batch.block_table_tensor,
            batch.slot_mapping,
            batch.causal,
            self._key_ranges(batch),
        )

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Step:
        step = self.build(0, common_attn_metadata)
        if self._replays_mixed_batches():
            step.max_query_len = None
        return step

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A draft's step has only tensors that vLLM updates in place."""

    def _replays_mixed_batches(self) -> bool:
        return bool(self.vllm_config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL)

    def _key_ranges(self, batch: Any) -> dict[Reach, Tensor]:
        images = image_bounds(batch)
        # Under these the kernel must not depend on what else is in the batch.
        is_always = self._has_images and (envs.VLLM_BATCH_INVARIANT or self._replays_mixed_batches())
        if images is None and not is_always and not isinstance(batch.causal, Tensor):
            return {}
        if not self._ranges:
            layers = self.vllm_config.compilation_config.static_forward_context
            shape = self.vllm_config.scheduler_config.max_num_batched_tokens, 2
            kinds = {Reach.of(layers[name]) for name in self.layer_names}
            kinds |= {kind.without_images() for kind in kinds}
            self._ranges = {kind: torch.zeros(shape, dtype=torch.int32, device=self.device) for kind in kinds}
        ranges = {kind: room[: batch.num_actual_tokens] for kind, room in self._ranges.items()}
        write_ranges(ranges, batch, images)
        return ranges


class Impl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.attn_type = float(scale), kv_cache_dtype, attn_type
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        # A causal mask closes the right side.
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        self.logits_soft_cap, self.sinks = float(logits_soft_cap or 0), sinks
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self._is_invariant = envs.VLLM_BATCH_INVARIANT

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type not in _ENCODERS:
            tokens = min(len(key), len(slot_mapping))
            scales = descales(self.kv_cache_dtype, layer._k_scale, layer._v_scale)
            k, v, slots = _first(tokens, key, value, slot_mapping)
            write_kvcache(k, v, *self._caches(kv_cache), slots, **scales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("output_scale is given; expected None, since the output is never quantised")
        if (step := attn_metadata) is None:  # The engine is measuring its memory.
            return output.zero_()
        q, out = _first(step.num_actual_tokens, query, output)
        offsets, options = step.query_start_loc, self._options(layer, step, q.device)
        if self.attn_type in _ENCODERS:
            k, v = _first(step.num_actual_tokens, key, value)
            flash_attn_varlen_func(q, k, v, offsets, offsets, len(q), len(q), out=out, **options)
        else:
            keys, values = self._caches(kv_cache)
            flash_attn_with_kvcache(
                q,
                keys,
                values,
                cache_seqlens=step.seq_lens,
                block_table=step.block_table,
                cu_seqlens_q=offsets,
                max_seqlen_q=step.max_query_len,
                batch_invariant=self._is_invariant,
                out=out,
                **descales(self.kv_cache_dtype, layer._k_scale, layer._v_scale),
                **options,
            )
        return output

    def _options(self, layer: Any, step: Step, device: torch.device) -> dict[str, Any]:
        options: dict[str, Any] = {"softmax_scale": self.scale, "softcap": self.logits_soft_cap}
        if self.attn_type in _ENCODERS:  # Whatever the step says.
            options["window_size"] = self.sliding_window
        elif step.key_ranges:
            reach = Reach.of(layer)
            options["key_ranges"] = step.key_ranges[reach if step.mm_prefix_range else reach.without_images()]
        else:
            options |= {"causal": step.causal, "window_size": self.sliding_window}
        if self.alibi_slopes is not None:
            options["alibi_slopes"] = self.alibi_slopes = self.alibi_slopes.to(device)
        if self.sinks is not None:
            options["sinks"] = self.sinks.float()  # Weights may be loaded again, so no copy is kept.
        return options

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM's cache is (pages, KV heads, page size, dims), with a token's key and value side by side."""
        both = typed(kv_cache, self.kv_cache_dtype).transpose(1, 2)
        keys, values = both.split_with_sizes((self.head_size, both.shape[-1] - self.head_size), -1)
        return keys, values


def _first(tokens: int, *tensors: Tensor) -> list[Tensor]:
    """Without the padding of a piecewise graph. Slicing takes longer than looking."""
    return [tensor if tensor.shape[0] == tokens else tensor[:tokens] for tensor in tensors]


class PagedBackend(Capabilities, AttentionBackend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= LARGEST_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *_ENCODERS)

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        if holds_e4m3(kv_cache_dtype) and head_size % 16:
            return f"head_size is {head_size} with an fp8 cache; expected a multiple of 16"
        return other_cache_type(kv_cache_dtype, dtype)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True
