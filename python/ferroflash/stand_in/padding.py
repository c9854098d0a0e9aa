"""`flash_attn.bert_padding`: between padded batches and packed ones."""

import torch
from torch import Tensor

__all__ = ["index_first_axis", "index_put_first_axis", "pad_input", "unpad_input"]


def index_first_axis(tensor: Tensor, indices: Tensor) -> Tensor:
    return tensor.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """The rows that `indices` leaves out are zeros."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_copy(0, indices.long(), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens of either mask, their places, their offsets, the longest length, and each sequence's used tokens."""
    is_used = attention_mask.bool()
    is_kept = is_used if unused_mask is None else is_used | unused_mask.bool()
    lengths, places = is_kept.sum(1), is_kept.flatten().nonzero()[:, 0]
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    longest = int(lengths.max()) if len(lengths) else 0
    return hidden_states.flatten(0, 1)[places], places, offsets, longest, is_used.sum(1).int()


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
