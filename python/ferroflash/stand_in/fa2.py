"""`flash_attn` and `flash_attn.flash_attn_interface`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import ferroflash
from ferroflash import (
    _ops,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from ferroflash._arguments import Settings, given

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _with_s_aux(function: Callable[..., Any]) -> Callable[..., Any]:
    """transformers drops a model's sinks unless the signature has them under this name."""

    @functools.wraps(function)
    def call(*args: Any, s_aux: Tensor | None = None, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if s_aux is None else function(*args, sinks=s_aux, **kwargs)

    signature, s_aux = (
        inspect.signature(function),
        inspect.Parameter("s_aux", inspect.Parameter.KEYWORD_ONLY, default=None),
    )
    vars(call)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), s_aux])
    return call


flash_attn_func = _with_s_aux(ferroflash.flash_attn_func)
flash_attn_varlen_func = _with_s_aux(ferroflash.flash_attn_varlen_func)
flash_attn_with_kvcache = _with_s_aux(ferroflash.flash_attn_with_kvcache)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the LSE, an empty tensor and dropout's state. Context parallelism calls the two passes apart."""
    if return_softmax and dropout_p:
        raise ValueError("return_softmax is True with dropout; expected False, since no probabilities are kept")
    state = _ops.draw_rng_state(q.device) if dropout_p else q.new_zeros(2, dtype=torch.int64)
    tensors = given(q=q, k=k, v=v, alibi_slopes=alibi_slopes, rng_state=state if dropout_p else None)
    settings = Settings(float(dropout_p), softmax_scale, causal, window_size_left, window_size_right, float(softcap))
    return *_ops.attend(tensors, settings, True), q.new_empty(0), state


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    """Fills `dq`, `dk` and `dv`. The output and the LSE may be those over more keys than `k`."""
    tensors = given(q=q, k=k, v=v, alibi_slopes=alibi_slopes, rng_state=rng_state if dropout_p else None)
    tensors |= {"out": out, "lse": softmax_lse, "dout": dout}
    settings = Settings(float(dropout_p), softmax_scale, causal, window_size_left, window_size_right, float(softcap))
    for place, gradient in zip((dq, dk, dv), _ops.backward(tensors, settings, partial=True), strict=True):
        place.copy_(gradient)


_wrapped_flash_attn_forward, _wrapped_flash_attn_backward = _flash_attn_forward, _flash_attn_backward
