"""The host's time for one tiny eager call, beside PyTorch's own and the least that Python allows."""

import statistics
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

import ferroflash
from cases import DATA, Shape
from table import MISSING, aligned
from timing import host_us

THEIRS, CACHED = "PyTorch's own", "flash_attn_with_kvcache"


class Floor(torch.autograd.Function):  # type: ignore[misc]
    """Allocates and saves what attention does, and launches nothing."""

    @staticmethod
    def forward(ctx: FunctionCtx, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, lse = torch.empty_like(q), torch.empty(*q.shape[:3], dtype=torch.float32, device=q.device)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: FunctionCtx, _: Tensor) -> tuple[Tensor, ...]:
        q, k, v, *_rest = ctx.saved_tensors
        return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)


def with_backward(function: Callable[..., Tensor], inputs: list[Tensor]) -> Callable[[], object]:
    leaves, dout = [x.detach().requires_grad_() for x in inputs], torch.randn_like(inputs[0])
    return lambda: torch.autograd.grad(function(*leaves), leaves, dout)


def host_time(device: str, runs: int) -> str:
    shape = Shape.of(DATA["host"][0]["shape"])
    extents = shape.batch, shape.queries, shape.heads, shape.head_dim
    inputs = [torch.randn(extents, device=device, dtype=torch.bfloat16) for _ in range(3)]
    heads_first = [x.transpose(1, 2) for x in inputs]
    lengths = torch.full((shape.batch,), shape.keys, device=device, dtype=torch.int32)
    functions: dict[str, tuple[Callable[..., Tensor], list[Tensor]]] = {
        THEIRS: (partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True), heads_first),
        "scaled_dot_product_attention": (partial(ferroflash.scaled_dot_product_attention, is_causal=True), heads_first),
        "flash_attn_func": (partial(ferroflash.flash_attn_func, causal=True), inputs),
        CACHED: (partial(ferroflash.flash_attn_with_kvcache, cache_seqlens=lengths), [inputs[0][:, :1], *inputs[1:]]),
        "an empty autograd.Function": (Floor.apply, inputs),
    }
    forward = {name: partial(function, *tensors) for name, (function, tensors) in functions.items()}
    both = {name: with_backward(*functions[name]) for name in functions if name != CACHED}
    columns = [medians(forward, device, runs), medians(both, device, runs)]

    rows = [["call", "forward, us", "/PyTorch", "with backward, us", "/PyTorch"]]
    for name in functions:
        cells = [[f"{us[name]:.1f}", f"{us[name] / us[THEIRS]:.2f}"] if name in us else [MISSING] * 2 for us in columns]
        rows.append([name, *cells[0], *cells[1]])
    note = ", which here includes the work itself" if device == "cpu" else ""
    return f"**Host time** of an eager call{note}; median of {runs} turns. Less is better.\n\n{aligned(rows)}"


def medians(calls: Mapping[str, Callable[[], object]], device: str, runs: int) -> dict[str, float]:
    """The calls take turns, since a host's speed drifts."""
    turns = [{name: host_us(call, device, 1) for name, call in calls.items()} for _ in range(runs)]
    return {name: statistics.median(turn[name] for turn in turns) for name in calls}
