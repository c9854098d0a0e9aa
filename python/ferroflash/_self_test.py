"""Describes the machine, checks the kernels on it, and times them beside PyTorch."""

import ctypes
import logging.handlers
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from . import _compat
from ._engines import EmulatorWarning, log
from ._native import __version__
from ._sdpa import scaled_dot_product_attention as ours

theirs = torch.nn.functional.scaled_dot_product_attention

# In norm. Rounding to bf16 alone gives about 0.003.
TOLERANCE = 0.01
# The batch, heads, KV heads, queries, keys and head dim, and whether it is causal.
Shape = tuple[int, int, int, int, int, int, bool]
CHECKED: Shape = 1, 2, 1, 150, 150, 64, True
TIMED: dict[str, Shape] = {
    "Llama 8B, 4k tokens": (2, 32, 8, 4096, 4096, 128, True),
    "Flux": (1, 24, 24, 4608, 4608, 128, False),
    "BERT, 512 tokens": (32, 12, 12, 512, 512, 64, False),
    "Decoding, 8k keys": (16, 32, 8, 1, 8192, 128, False),
}


def run() -> bool:
    """Whether the check passed."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"Ferroflash {__version__}, PyTorch {torch.__version__}")
    print(f"GPU      {_describe_gpu() if device == 'cuda' else 'none that PyTorch can use; checking on the emulator'}")
    try:
        kernels, error = _check(device)
    except (RuntimeError, ValueError) as failure:
        print(f"check    FAILED: {failure}")
        return False
    passed = error <= TOLERANCE
    print(f"kernels  {', '.join(kernels)}")
    print(f"check    {'passed' if passed else 'FAILED'}: the output and gradients are within {error:.2%} of f32")
    if passed and device == "cuda":
        print(f"\n{'bf16, in µs':22}{'pass':10}{'Ferroflash':>11}{'PyTorch':>10}{'speed-up':>10}")
        for name, shape in TIMED.items():
            _time(name, shape)
    return passed


def _describe_gpu() -> str:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    major, minor = torch.cuda.get_device_capability()
    driver = f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    return f"{torch.cuda.get_device_name()}, compute capability {major}.{minor}, driver for {driver}"


def _inputs(shape: Shape, device: str) -> list[Tensor]:
    batch, heads, kv_heads, queries, keys, dim, _ = shape
    extents = [(queries, heads), (keys, kv_heads), (keys, kv_heads)]
    tensors = [torch.randn(batch, *own, dim, device=device, dtype=torch.bfloat16) for own in extents]
    return [tensor.transpose(1, 2).requires_grad_(queries > 1) for tensor in tensors]


def _check(device: str) -> tuple[list[str], float]:
    """The kernels that ran, and the largest error."""

    def results(function: Any, inputs: list[Tensor]) -> list[Tensor]:
        out = function(*inputs, is_causal=CHECKED[-1], enable_gqa=True)
        return [out.detach(), *torch.autograd.grad(out, inputs, inputs[0].detach())]

    inputs, records, level = _inputs(CHECKED, device), logging.handlers.BufferingHandler(100), log.level
    log.addHandler(records)
    log.setLevel(logging.DEBUG)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", EmulatorWarning)
            found = results(ours, inputs)
    finally:
        log.removeHandler(records)
        log.setLevel(level)
    expected = results(theirs, [tensor.detach().float().requires_grad_() for tensor in inputs])
    errors = torch.stack([(own - right).norm() / right.norm() for own, right in zip(found, expected, strict=True)])
    return [record.getMessage().partition(" on ")[0] for record in records.buffer], float(errors.max())


def _microseconds(call: Callable[[], object]) -> float:
    """The calls queue up behind a spin, so the host's time does not count."""
    call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    _compat.keep_gpu_busy(40_000_000)
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(float(a.elapsed_time(b)) for a, b in pairwise(events))


def _time(name: str, shape: Shape) -> None:
    inputs = _inputs(shape, "cuda")
    options = {"is_causal": shape[-1], "enable_gqa": shape[1] != shape[2]}
    passes: dict[str, list[Any]] = {"forward": [partial(function, *inputs, **options) for function in (ours, theirs)]}
    if inputs[0].requires_grad:
        outputs, upstream = [call() for call in passes["forward"]], torch.randn_like(inputs[0])
        passes["backward"] = [partial(torch.autograd.grad, out, inputs, upstream, retain_graph=True) for out in outputs]
    for kind, calls in passes.items():
        own, other = map(_microseconds, calls)
        print(f"{name:22}{kind:10}{own:11.0f}{other:10.0f}{other / own:10.2f}")
