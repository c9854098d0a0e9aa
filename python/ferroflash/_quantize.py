"""To and from e4m3, in plain operators that never wait for the device."""

import torch
from torch import Tensor

from ._arguments import require_tensors

_LARGEST = 448.0


def quantize(
    x: Tensor, kv_heads: int | None = None, *, cu_seqlens: Tensor | None = None, whole: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns `x` in `torch.float8_e4m3fn` and its f32 descales, which put each scope's largest finite number at 448.

    A scope is one KV head of one sequence, and the descales are (batch, kv_heads). `x` is (batch, length, heads, dim)
    or, with `cu_seqlens`, (tokens, heads, dim); tokens outside all sequences become zeros. With `whole`, as a paged
    cache needs, a scope is one KV head of all of `x`, and the descales are (kv_heads).

    Give `kv_heads` for queries with more heads than the keys. Infinities become ±448, and a NaN stays one.
    """
    groups = _grouped(x, kv_heads, cu_seqlens, whole)
    largest = groups.detach().abs().nan_to_num(0.0, 0.0, 0.0).amax((-2, -1)).float()
    if cu_seqlens is None:
        rows = largest.flatten(0, -2) if whole else largest
        # A row of zeros gives an empty sequence a maximum.
        descale = _descale(torch.nn.functional.pad(rows, (0, 0, 0, 1)).amax(-2))
        scaled = groups.float() / _spread(descale, None)
    else:
        places, count = _places(cu_seqlens, x.shape[0]), cu_seqlens.shape[0]
        table = largest.new_zeros(count + 1, largest.shape[1])
        table = _descale(table.scatter_reduce(0, places[:, None].expand_as(largest), largest, "amax"))
        is_outside = ((places == 0) | (places == count))[:, None, None, None]
        descale, scaled = table[1:-1], (groups.float() / _spread(table, places)).masked_fill(is_outside, 0.0)
    return scaled.clamp(-_LARGEST, _LARGEST).flatten(-3, -2).to(torch.float8_e4m3fn), descale


def widen(
    name: str, x: Tensor, descale: Tensor | None, kv_heads: int, cu_seqlens: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The numbers that the e4m3 argument `name` stands for."""
    if descale is None or x.dim() != (4 if cu_seqlens is None else 3) or not kv_heads or x.shape[-2] % kv_heads:
        return x.to(dtype)  # The library names a wrong shape.
    batch, places = x.shape[0] if cu_seqlens is None else cu_seqlens.numel() - 1, None
    if descale.numel() == 1:
        descale = descale.reshape(1)
    elif descale.shape not in ((kv_heads,), (batch, kv_heads)):
        shapes = f"[{kv_heads}] or [{batch}, {kv_heads}]"
        raise ValueError(f"the shape of {name}_descale is {list(descale.shape)}; expected {shapes}")
    elif descale.dim() == 2 and cu_seqlens is not None:
        descale, places = torch.nn.functional.pad(descale, (0, 0, 1, 1)), _places(cu_seqlens.flatten(), x.shape[0])
    groups = x.float().unflatten(-2, (kv_heads, x.shape[-2] // kv_heads))
    return (groups * _spread(descale, places)).flatten(-3, -2).to(dtype)


def _grouped(x: Tensor, kv_heads: int | None, cu_seqlens: Tensor | None, whole: bool) -> Tensor:
    """Checks the arguments, and returns `x` as (..., kv_heads, heads of each, dim)."""
    require_tensors(x=x)
    if x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"the type of x is {x.dtype}; expected f16, bf16 or f32")
    if cu_seqlens is not None:
        require_tensors(cu_seqlens=cu_seqlens)
        if whole:
            raise ValueError("cu_seqlens and whole are both given; expected one of them")
        if cu_seqlens.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"the type of cu_seqlens is {cu_seqlens.dtype}; expected torch.int32 or torch.int64")
        if cu_seqlens.dim() != 1 or not cu_seqlens.shape[0]:
            raise ValueError(f"the shape of cu_seqlens is {list(cu_seqlens.shape)}; expected batch + 1 offsets")
        if cu_seqlens.device != x.device:
            raise ValueError(f"the device of cu_seqlens is {cu_seqlens.device}; expected that of x, {x.device}")
    if x.dim() not in ((3, 4) if whole else (4,) if cu_seqlens is None else (3,)) or not (x.shape[-1] and x.shape[-2]):
        axes = "batch, length, heads, dim without cu_seqlens; or tokens, heads, dim with it or with whole"
        raise ValueError(f"the shape of x is {list(x.shape)}; expected {axes}; and heads and dim above 0")
    heads = x.shape[-2]
    kv_heads = heads if kv_heads is None else kv_heads
    if not isinstance(kv_heads, (int, torch.SymInt)) or kv_heads < 1 or heads % kv_heads:
        raise ValueError(f"kv_heads is {kv_heads!r}; expected a divisor of the {heads} heads")
    return x.unflatten(-2, (kv_heads, heads // kv_heads))


def _descale(largest: Tensor) -> Tensor:
    # A GPU divides by a Python number through its reciprocal, which rounds twice.
    descale = (largest / torch.full_like(largest, _LARGEST)).clamp(min=torch.finfo(torch.float32).tiny)
    return descale.masked_fill(largest == 0, 1.0)


def _places(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Each token's sequence, counted from 1. Those before all get 0, and those after all batch + 1."""
    return torch.searchsorted(
        cu_seqlens.long().contiguous(), torch.arange(tokens, device=cu_seqlens.device), right=True
    )


def _spread(descale: Tensor, places: Tensor | None) -> Tensor:
    """Descales that broadcast over grouped heads. A packed batch's `places` choose their rows."""
    if places is not None:
        return descale[places][..., None, None]
    return descale[:, None, :, None, None] if descale.dim() == 2 else descale[:, None, None]
