"""`flash_attn.layers.rotary`, in PyTorch's own operators. The tables are (positions, rotated columns / 2)."""

import torch
from torch import Tensor

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of columns (a, b) into (-b, a)."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """`x` is (..., length, heads, dim), and the tables have a row for each of its tokens."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1]:
        raise ValueError(f"the shape of cos is {list(cos.shape)}; expected at most {x.shape[-1] // 2} columns")
    cos, sin = (table.repeat_interleave(2, -1) if interleaved else table.tile(2) for table in (cos, sin))
    part = x[..., :width].float()
    turned = part * cos.unsqueeze(-2) + rotate_half(part, interleaved) * sin.unsqueeze(-2)
    return torch.cat([turned.to(x.dtype), x[..., width:]], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`x` is (batch, length, heads, dim), or packed with `cu_seqlens`. A sequence starts at its offset's position."""
    positions = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        last = x.shape[-3] + seqlen_offsets if isinstance(seqlen_offsets, int) else 0
        if last > len(cos):
            raise ValueError(f"cos has {len(cos)} positions; expected at least {last}")
        positions = positions + (seqlen_offsets[:, None] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets)
    else:
        owners = torch.searchsorted(cu_seqlens[1:-1].long(), positions, right=True)
        positions = positions + (seqlen_offsets - cu_seqlens[:-1])[owners]
    positions = positions.clamp(0, len(cos) - 1)  # An index out of range would end the CUDA context.
    turned = apply_rotary_emb_torch(x, cos[positions], sin[positions], interleaved)
    return x.copy_(turned) if inplace else turned


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """In place, on (batch, length, 3, heads, dim), or on (batch, length, all heads, dim) with `num_heads_q`."""
    if qkv.dim() == 5:
        q, k = qkv[:, :, 0], qkv[:, :, 1]
    elif num_heads_q is None:
        raise ValueError(f"the shape of qkv is {list(qkv.shape)}; expected five axes, or num_heads_q")
    else:
        q, k = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q : (qkv.shape[2] + num_heads_q) // 2]
    apply_rotary_emb(q, cos, sin, interleaved, True, seqlen_offsets)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    apply_rotary_emb(k, cos_k, sin_k, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """In place, on (batch, length, 2, heads, dim)."""
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables. Subclasses read the private members, which therefore have the real package's names."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | None = None,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        if not pos_idx_in_fp32:
            raise ValueError("pos_idx_in_fp32 is False; expected True")
        if scale_base is not None:
            raise ValueError(f"scale_base is {scale_base}; expected None, since the stand-in has no XPos")
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale = dim, float(base), interleaved, None
        self._cos_cached = self._sin_cached = torch.empty(0)
        self.inv_freq: Tensor
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)

    def _compute_inv_freq(self, device: torch.device | None = None) -> Tensor:
        return torch.pow(self.base, -torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim)

    def _update_cos_sin_cache(self, seqlen: int, device: torch.device, dtype: torch.dtype) -> None:
        table = self._cos_cached
        if len(table) < seqlen or (table.device, table.dtype) != (device, dtype) or table.is_inference():
            # A model that was converted to 16 bits has rounded the buffer.
            is_exact = self.inv_freq.dtype == torch.float32 and not self.inv_freq.is_meta
            rates = self.inv_freq.to(device) if is_exact else self._compute_inv_freq(device)
            angles = torch.arange(seqlen, device=device)[:, None] * rates
            self._cos_cached, self._sin_cached = angles.cos().to(dtype), angles.sin().to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates in place. With `kv`, the first argument holds only the queries."""
        if max_seqlen is None:
            max_seqlen = qkv.shape[1] + int(torch.as_tensor(seqlen_offset).max())
        self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        tables = self._cos_cached, self._sin_cached
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *tables, None, None, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *tables, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *tables, self.interleaved, seqlen_offset)
