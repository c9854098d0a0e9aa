"""Gives tensors to the native engine of their device, and launches on PyTorch's stream."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from logging import DEBUG, getLogger

import torch

from ._arguments import E4M3, Tensors
from ._compat import current_stream, is_capturing
from ._native import Engine

log = getLogger("ferroflash")

_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", E4M3: "e4m3", torch.float32: "f32"}
_TYPES |= {torch.int32: "i32", torch.int64: "i64", torch.bool: "bool"}
_engines: dict[torch.device, Engine] = {}
_checks = ContextVar("ferroflash.check_lists", default=False)


class EmulatorWarning(UserWarning):
    """Given once, when CPU tensors first send a call to the emulator."""


def _open(device: torch.device) -> Engine:
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"the device of q is {device}; expected cuda, or cpu for the emulator")
    ordinal = device.index if device.type == "cuda" else None
    allocate = partial(torch.empty, dtype=torch.uint8, device=device)
    stream = (lambda: 0) if ordinal is None else partial(current_stream, ordinal)
    engine = _engines[device] = Engine(ordinal, device, _TYPES, allocate, stream)
    if device.type == "cpu":
        message = "Ferroflash runs CPU tensors on its GPU emulator, which is meant for tests and is very slow"
        warnings.warn(message, EmulatorWarning, stacklevel=1)
    return engine


def engine_of(device: torch.device) -> Engine:
    return _engines.get(device) or _open(device)


def run(method: Callable[..., None], tensors: Tensors, arguments: tuple[object, ...]) -> None:
    """Launches with this method of `Engine`. A TypeError or a ValueError means that nothing has run."""
    device = tensors["q"].device
    report = partial(_report, tensors) if log.isEnabledFor(DEBUG) or _checks.get() else None
    method(_engines.get(device) or _open(device), tensors, report, *arguments)


@contextmanager
def check_lists() -> Iterator[None]:
    """Within it, each call waits for the GPU and raises a ValueError for a number that is out of range.

    That covers offsets, lengths, pages, slots, key ranges and block lists, which the kernels would force into range.
    """
    token = _checks.set(True)
    try:
        yield
    finally:
        _checks.reset(token)


def _report(tensors: Tensors, kernels: list[str]) -> bool:
    """Logs a call, and says whether to check its lists."""
    shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
    log.debug("%s on %s: %s", ", ".join(kernels), tensors["q"].device, shapes)
    return checks_lists(tensors["q"])


def checks_lists(tensor: torch.Tensor) -> bool:
    """Whether a call on this tensor's device is to check its lists."""
    if _checks.get() and is_capturing(tensor):
        raise RuntimeError("check_lists() is on while a CUDA graph is captured, which cannot wait; expected it off")
    return _checks.get()
