"""Errors for inputs that the kernels cannot take."""

import torch
from torch import Tensor

from .._compat import is_capturing


def inexpressible(what: str) -> ValueError:
    return ValueError(f'ferroflash cannot express {what}. Use attn_implementation="sdpa" or "eager"')


def _checked(value: Tensor, failed: Tensor, message: str) -> Tensor:
    if is_capturing(failed):
        # A CUDA graph cannot wait for the answer, so an index out of bounds stops a replay that fails.
        return value[None].index_select(0, failed.long().reshape(1))[0]
    if failed:
        raise ValueError(message)
    return value.clone(memory_format=torch.contiguous_format)


# Returns `value`, unless `failed`. As an operator it raises from within a compiled graph, which it does not break.
checked = torch.library.custom_op("ferroflash_transformers::checked", _checked, mutates_args=())
checked.register_fake(lambda value, failed, message: value.new_empty(value.shape))
