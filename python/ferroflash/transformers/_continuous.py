"""Continuous batching, as `generate_batch` does it. It switches a model to the implementation "paged|" + its own."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.generation import continuous_batching

from .. import flash_attn_varlen_func, flash_attn_with_kvcache
from ._attention import REFUSED, SELECTIONS, in_half
from ._flash_paths import QUESTION
from ._refusals import inexpressible

PAGED = "paged|"


def register_paged(name: str) -> None:
    """Versions of transformers without this way of switching are left alone, and their batches refused."""
    manager = continuous_batching.ContinuousBatchingManager
    if not hasattr(manager, "switch_to_cb_friendly_attn"):
        return
    AttentionInterface.register(PAGED + name, paged_attention)
    original = manager.switch_to_cb_friendly_attn

    @functools.wraps(original)
    def switch(self: Any, model: Any) -> None:
        """transformers would change to any flash attention that is installed."""
        if model.config._attn_implementation != name:
            return original(self, model)  # type: ignore[no-any-return]
        model.set_attn_implementation(PAGED + name)
        self._original_attn_impl = name

    manager.switch_to_cb_friendly_attn = switch
    # Only for flash attention does it leave out the masks, and use block tables and CUDA graphs.
    for module in (continuous_batching.cache, continuous_batching.initialization):
        _answer(module, QUESTION, lambda config: getattr(config, "_attn_implementation", None) == PAGED + name, True)
    functions = flash_attn_varlen_func, flash_attn_with_kvcache
    _answer(continuous_batching.initialization, "lazy_import_paged_flash_attention", (PAGED + name).__eq__, functions)


def _answer(module: Any, function: str, is_ours: Any, answer: Any) -> None:
    original = getattr(module, function)
    setattr(module, function, lambda first, **rest: answer if is_ours(first) else original(first, **rest))


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    cache: Any,
    cu_seq_lens_q: Tensor,
    cu_seq_lens_k: Tensor | dict[str, Tensor],
    block_table: Tensor | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, dim), gives (tokens, heads, dim), and writes the new keys and values into the cache."""
    for name in (*REFUSED, *SELECTIONS, "position_bias"):
        if others.get(name) is not None:
            raise inexpressible(f"{name} with continuous batching")
    query, key, value = in_half(query, key, value)
    window = cache.sliding_windows[module.layer_idx]  # 1 stands for none.
    if isinstance(cu_seq_lens_k, dict):
        cu_seq_lens_k = cu_seq_lens_k["full_attention" if window == 1 else "sliding_attention"]
    options: dict[str, Any] = {
        "softmax_scale": scaling,
        "causal": True,
        "window_size": (-1 if window == 1 else window - 1, 0),
        "softcap": softcap or 0.0,
        "sinks": None if s_aux is None else s_aux.float(),
    }
    if block_table is not None:
        return _decode((query, key, value), cache, module.layer_idx, cu_seq_lens_k, block_table, options), None
    k, v = cache.update(key, value, module.layer_idx, others["read_index"], others["write_index"])
    q = query[0].transpose(0, 1)
    return flash_attn_varlen_func(q, k, v, cu_seq_lens_q, cu_seq_lens_k, q.shape[0], k.shape[0], **options), None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _decode(
    new: tuple[Tensor, ...], cache: Any, layer: int, offsets: Tensor, tables: Tensor, options: dict[str, Any]
) -> Tensor:
    """One token for each request, straight over the pages. A padding request has no keys, and its pages are -1."""
    group, index = cache.layer_index_to_group_indices[layer]
    q, k, v = (tensor.permute(2, 0, 1, 3) for tensor in new)
    keys, values = (
        tensors[index].unflatten(0, (-1, cache.block_size)) for tensors in (cache.key_cache, cache.value_cache)
    )
    lengths = offsets[: len(q) + 1].diff().sub_(1).clamp_(min=0)
    out = flash_attn_with_kvcache(q, keys, values, k, v, cache_seqlens=lengths, block_table=tables[group], **options)
    return out[:, 0]
