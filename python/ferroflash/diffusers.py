"""Ferroflash as an attention backend of diffusers."""

import functools
from typing import Any

from diffusers.models import attention_dispatch
from torch import Tensor

from ._sdpa import scaled_dot_product_attention

NAME = "ferroflash"


@functools.cache
def register() -> None:
    """Makes "ferroflash" a name that `set_attention_backend` and `attention_backend` take. Further calls do nothing."""
    # diffusers has no hook for this: its names are a closed enum.
    names = attention_dispatch.AttentionBackendName
    member: Any = str.__new__(names, NAME)
    member._name_, member._value_ = NAME.upper(), NAME
    setattr(names, member._name_, member)
    names._member_map_[member._name_] = names._value2member_map_[NAME] = member
    names._member_names_.append(member._name_)
    attention_dispatch._AttentionBackendRegistry.register(member)(_attention)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Tensor:
    """Takes and gives (batch, length, heads, dim). diffusers drops any argument that is not named here."""
    if return_lse:
        raise ValueError('return_lse is True; expected False, as with the "native" backend')
    if _parallel_config is not None:
        raise ValueError(f'context parallelism is on; expected it off with the "{NAME}" backend')
    if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
        attn_mask = attn_mask[:, None, None]  # Padding, and not a mask over queries and keys.
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa).transpose(1, 2)
