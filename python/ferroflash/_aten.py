"""Ferroflash behind PyTorch's flash attention operators, for `torch.nn.attention.activate_flash_attention_impl`."""

from typing import Any

import torch
from torch import Tensor

from . import _compat, _ops, _passes
from ._arguments import Serving, Settings, given
from ._layout import HEADS_FIRST, KEPT

NAME = "FERROFLASH"


def _settings(dropout_p: float, is_causal: bool, scale: float | None, left: int | None, right: int | None) -> Settings:
    return Settings(dropout_p, scale, is_causal, -1 if left is None else left, -1 if right is None else right)


def _extras(query: Tensor, dropout_p: float, return_debug_mask: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The last three results: dropout's state, an unused number and an empty mask."""
    if return_debug_mask:
        raise ValueError("return_debug_mask is True; expected False, since Ferroflash keeps no probabilities")
    state = _ops.draw_rng_state(query.device) if dropout_p else query.new_empty(2, dtype=torch.int64)
    return state.view(torch.uint64), query.new_empty((), dtype=torch.uint64), query.new_empty(0)


def _state(state: Tensor, dropout_p: float) -> Tensor | None:
    return state.view(torch.int64) if dropout_p else None


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Without a block table it makes no splits of a packed batch, which keeps any bound that `num_splits` sets."""
    extras, settings = (
        _extras(query, dropout_p, return_debug_mask),
        _settings(dropout_p, is_causal, scale, window_size_left, window_size_right),
    )
    tensors = given(q=query, cu_seqlens_q=cum_seq_q, alibi_slopes=alibi_slopes)
    if block_table is None and seqused_k is None:
        tensors |= given(k=key, v=value, cu_seqlens_k=cum_seq_k, rng_state=_state(extras[0], dropout_p))
        return *_passes.forward(tensors, settings, layout=KEPT, out=out), *extras
    if block_table is None or seqused_k is None or dropout_p:
        raise ValueError("only one of seqused_k and block_table is given, or dropout; expected both, without dropout")
    tensors |= given(k_cache=key, v_cache=value, cache_seqlens=seqused_k, block_table=block_table)
    return *_passes.cached(tensors, settings, Serving(False, num_splits or 0, False, max_q), out=out), *extras


def _forward_in_place(out: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return _forward(*arguments, **options, out=out)[1]


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    tensors = given(q=query, k=key, v=value, out=out, lse=logsumexp, dout=grad_out)
    tensors |= given(cu_seqlens_q=cum_seq_q, cu_seqlens_k=cum_seq_k, rng_state=_state(rng_state, dropout_p))
    settings = _settings(dropout_p, is_causal, scale, window_size_left, window_size_right)
    return tuple(_passes.backward(tensors, settings, False, KEPT).values())


def _heads_first_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    extras = _extras(query, dropout_p, return_debug_mask)
    tensors = given(q=query, k=key, v=value, rng_state=_state(extras[0], dropout_p))
    out, lse = _passes.forward(tensors, Settings(dropout_p, scale, is_causal), layout=HEADS_FIRST)
    return out, lse, None, None, query.shape[2], key.shape[2], *extras


def _heads_first_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    tensors = [tensor.transpose(1, 2) for tensor in arguments[:5]]
    return tuple(gradient.transpose(1, 2) for gradient in _backward(*tensors, *arguments[5:], scale=scale))


_KERNELS = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_in_place,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _heads_first_forward,
    "_scaled_dot_product_flash_attention_backward": _heads_first_backward,
}


class Override:
    """Replaces those operators' kernels for one kind of device, until it is removed."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        self._library = torch.library.Library("aten", "IMPL")
        for name, kernel in _KERNELS.items():
            if hasattr(torch.ops.aten, name):
                self._library.impl(name, kernel, dispatch_key)

    def remove(self) -> None:
        _compat.destroy(self._library)


def register() -> None:
    """PyTorch has the registry from version 2.10 on."""
    if enter := getattr(torch.nn.attention, "register_flash_attention_impl", None):
        enter(NAME, register_fn=Override)
