"""Copies, converts and pads the tensors that the kernels cannot take as they are."""

import torch
from torch import Tensor

from ._arguments import BIASES, BLOCK_LISTS, DESCALES, E4M3, Tensors

LARGEST_DIM = 512
# Addresses, strides and dims are multiples of this many bytes.
_ALIGNMENT = 16

_KEY_WIDE = ("q", "k", "k_cache", "dq", "dk")
_VALUE_WIDE = ("v", "v_cache", "qv", "out", "dout", "dv")
_INDICES = (
    *("cu_seqlens_q", "cu_seqlens_k", "cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table"),
    *("indices", "key_ranges", *BLOCK_LISTS[:-1]),
)
_PER_HEAD = ("alibi_slopes", "sinks", *DESCALES)


def conform(tensors: Tensors, results: tuple[str, ...]) -> Tensors:
    """Whatever is wrong beyond repair stays as it is, for the library to name. The `results` hold nothing yet."""
    _check_rotary(tensors)
    conformed = dict(tensors)
    for group in (_KEY_WIDE, _VALUE_WIDE):
        conformed |= _padded({name: tensors[name] for name in group if name in tensors}, results)
    return {name: usable(name, tensor, tensors["q"].dtype) for name, tensor in conformed.items()}


def _check_rotary(tensors: Tensors) -> None:
    """After padding, the library could not tell that the tables are too wide."""
    cos, q = tensors.get("rotary_cos"), tensors["q"]
    if cos is not None and cos.dim() == 2 and cos.shape[1] > (half := q.shape[-1] // 2):
        raise ValueError(f"the shape of rotary_cos is {list(cos.shape)}; expected positions, then at most {half}")


def _padded(group: Tensors, results: tuple[str, ...]) -> Tensors:
    dims = {tensor.shape[-1] if tensor.dim() else 0 for tensor in group.values()}
    step = _ALIGNMENT if any(tensor.dtype is E4M3 for tensor in group.values()) else _ALIGNMENT // 2
    if len(dims) != 1 or (dim := dims.pop()) > LARGEST_DIM or dim % step == 0:
        return {}
    more = -dim % step
    return {
        name: x.new_empty(*x.shape[:-1], dim + more) if name in results else torch.nn.functional.pad(x, (0, more))
        for name, x in group.items()
    }


def usable(name: str, tensor: Tensor, of_queries: torch.dtype) -> Tensor:
    if name == "mask":
        if tensor.dtype != torch.bool:
            raise TypeError(f"the type of mask is {tensor.dtype}; expected torch.bool. Pass numbers to add as bias")
        return tensor
    if name in BIASES:
        if not tensor.is_floating_point():
            raise TypeError(f"the type of {name} is {tensor.dtype}; expected a floating-point type")
        return tensor if tensor.dtype == of_queries else tensor.float()
    if name == "block_bits" and tensor.dtype != torch.int32:
        raise TypeError(f"the type of block_bits is {tensor.dtype}; expected torch.int32")
    if name == "dbias":
        return tensor
    if name in _INDICES:
        if tensor.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"the type of {name} is {tensor.dtype}; expected torch.int32 or torch.int64")
        # A number that wrapped could name another sequence's page.
        return (tensor if tensor.dtype == torch.int32 else tensor.clamp(-2, 2**31 - 1).int()).contiguous()
    if name in _PER_HEAD:
        if not tensor.is_floating_point():
            raise TypeError(f"the type of {name} is {tensor.dtype}; expected a floating-point type")
        return tensor.float().contiguous()
    if tensor.dtype not in (torch.float16, torch.bfloat16, E4M3) or not tensor.dim():
        return tensor.contiguous()
    (*outer, last), step = tensor.stride(), _ALIGNMENT // tensor.element_size()
    strays = any(stride % step and extent > 1 for stride, extent in zip(outer, tensor.shape, strict=False))
    if strays or last != 1 or tensor.data_ptr() % _ALIGNMENT:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor
