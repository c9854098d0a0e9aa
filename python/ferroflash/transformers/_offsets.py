"""The offsets of packed sequences, whose number depends on the data."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._compat import is_capturing, unknown_size
from ._refusals import checked

# A CUDA graph has room for a fixed number of sequences. The kernels visit the empty ones too, so a place for each
# token would cost several times the attention itself.
TOKENS_PER_SEQUENCE, FEWEST_SEQUENCES = 16, 64


def offsets_of(starts: Tensor) -> Tensor:
    """The offsets of the sequences that begin with each row, and where `starts` (batch, length - 1) is set after it."""
    return _operator(starts) if torch.compiler.is_compiling() else _offsets(starts)


def _offsets(starts: Tensor) -> Tensor:
    batch, starts = starts.shape[0], pad(starts, (1, 0), value=True).flatten()
    if not is_capturing(starts):
        return pad(starts, (0, 1), value=True).nonzero().flatten().int()
    tokens, numbers = starts.shape[0], starts.cumsum(0)
    room = min(tokens, batch + max(tokens // TOKENS_PER_SEQUENCE, FEWEST_SEQUENCES))
    offsets = torch.searchsorted(numbers, torch.arange(1, room + 2, device=starts.device), out_int32=True)
    return checked(offsets, numbers[-1] > room, "position_ids start too many sequences for a CUDA graph")


_operator = torch.library.custom_op("ferroflash_transformers::offsets", _offsets, mutates_args=())
_operator.register_fake(lambda starts: starts.new_empty(unknown_size(starts, 2), dtype=torch.int32))
