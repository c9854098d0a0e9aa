"""The masks and the bias that `masks.py` times, and each contender's call for them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import ferroflash
from check import verdict

# Takes queries and keys, as positions in a sequence of 8192.
Rule = Callable[[Tensor, Tensor], Tensor]

DOCUMENT_ENDS, PREFIX = (700, 2900, 3100, 6000, 7500), 2500
RANGES, BLOCKS, BOOLEANS, BIAS = "key ranges", "block mask", "boolean mask", "bias"
FLEX, CUDNN, EFFICIENT = "FlexAttention", "cuDNN", "efficient"


def _documents(q: Tensor, k: Tensor) -> Tensor:
    shown = q >= k
    for end in DOCUMENT_ENDS:
        shown = shown & ((q < end) == (k < end))
    return shown


def _video(frame: int, q: Tensor, k: Tensor) -> Tensor:
    """The neighbouring frames, and in the others the neighbouring places."""
    return ((q // frame - k // frame).abs() <= 1) | ((q % frame // 128 - k % frame // 128).abs() <= 1)


@dataclass(frozen=True)
class Case:
    name: str
    # Batch, heads, length and head dim.
    shape: tuple[int, int, int, int]
    ours: tuple[str, ...]
    peers: tuple[str, ...]
    # None is a bias that the batch shares.
    rule: Rule | None = None
    is_learned: bool = False


_MASKED, _BIASED = (2, 16, 8192, 128), (8, 16, 2048, 64)
CASES = [
    Case("documents", _MASKED, (RANGES, BLOCKS, BOOLEANS), (FLEX, CUDNN), _documents),
    Case("prefix", _MASKED, (RANGES, BLOCKS, BOOLEANS), (FLEX, CUDNN), lambda q, k: (q >= k) | (k < PREFIX)),
    Case("video, frames of 1024", _MASKED, (BLOCKS, BOOLEANS), (FLEX, CUDNN), partial(_video, 1024)),
    Case("video, frames of 1170", _MASKED, (BLOCKS, BOOLEANS), (FLEX, CUDNN), partial(_video, 1170)),
    Case("bias", _BIASED, (BIAS,), (CUDNN, EFFICIENT)),
    Case("bias with its gradient", _BIASED, (BIAS,), (CUDNN, EFFICIENT), is_learned=True),
]


class Problem:
    """A case's tensors, as (batch, heads, length, dim) views of (batch, length, heads, dim)."""

    def __init__(self, case: Case, device: str, arch: str) -> None:
        (batch, heads, length, dim), self.case, self.arch = case.shape, case, arch
        draw = partial(torch.randn, dtype=torch.bfloat16, device=device)
        *inputs, self.dout = (draw(batch, length, heads, dim).transpose(1, 2) for _ in range(4))
        self.inputs = [x.requires_grad_() for x in inputs]
        if case.rule is None:
            self.mask = draw(1, heads, length, length).requires_grad_(case.is_learned)
        else:
            positions = torch.arange(length, device=device)
            self.mask = case.rule(positions[:, None], positions)[None, None]
        self.leaves = self.inputs + [self.mask] * case.is_learned

    def flops(self, backward: bool) -> float:
        """Of the visible pairs."""
        batch, heads, length, dim = self.case.shape
        pairs = length**2 if self.case.rule is None else int(self.mask.sum())
        return (10 if backward else 4) * pairs * batch * heads * dim

    def forward(self, contender: str) -> Callable[[], Tensor]:
        """Block masks and key ranges are made once. A boolean mask is converted in every call."""
        q, k, v = self.inputs
        if contender in (CUDNN, EFFICIENT):
            return partial(
                self._pytorchs, SDPBackend.CUDNN_ATTENTION if contender == CUDNN else SDPBackend.EFFICIENT_ATTENTION
            )
        if contender == FLEX:
            torch.compiler.reset()
            return partial(torch.compile(flex_attention, dynamic=False), q, k, v, block_mask=self._flex_mask)
        if contender == RANGES:
            first = self.mask[0].byte().argmax(-1)
            masks = {"key_ranges": torch.stack([first, first + self.mask[0].sum(-1)], -1).int()}
        elif contender == BLOCKS:
            masks = {"block_mask": ferroflash.BlockMask.from_flex(self._flex_mask)}
        else:
            masks = {"mask" if contender == BOOLEANS else "bias": self.mask}
        q, k, v = (x.transpose(1, 2) for x in self.inputs)
        return lambda: ferroflash.flash_attn_func(q, k, v, arch=self.arch, **masks).transpose(1, 2)

    def verdict(self, results: list[Tensor], backward: bool) -> str:
        """Compares the last head of every sequence with attention in f32."""
        pairs = zip(results, self._expected[1:] if backward else self._expected[:1], strict=True)
        return verdict([(result[:, -1].flatten(0, 1), expected.flatten(0, 1)) for result, expected in pairs])

    def _pytorchs(self, backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*self.inputs, attn_mask=self.mask)

    @cached_property
    def _flex_mask(self) -> object:
        rule, length = self.case.rule, self.case.shape[2]
        assert rule is not None
        return create_block_mask(lambda b, h, q, k: rule(q, k), None, None, length, length, self.mask.device)

    @cached_property
    def _expected(self) -> list[Tensor]:
        q, k, v, *bias = leaves = [x.detach()[:, -1].float().requires_grad_() for x in self.leaves]
        scores, mask = q @ k.mT * q.shape[-1] ** -0.5, bias[0] if bias else self.mask[:, -1]
        out = (scores + mask if self.case.rule is None else scores.where(mask, -torch.inf)).softmax(-1) @ v
        return [out.detach(), *torch.autograd.grad(out, leaves, self.dout[:, -1].float())]
