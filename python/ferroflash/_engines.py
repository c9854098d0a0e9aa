"""Gives tensors to the native engine of their device, and launches on PyTorch's stream."""

import logging
import warnings
from collections.abc import Callable

import torch

from ._arguments import E4M3, Tensors
from ._compat import current_stream
from ._native import Call, Engine

log = logging.getLogger("ferroflash")

_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", E4M3: "e4m3", torch.float32: "f32"}
_TYPES |= {torch.int32: "i32", torch.int64: "i64"}
_engines: dict[torch.device, Engine] = {}


class EmulatorWarning(UserWarning):
    """Given once, when CPU tensors first send a call to the emulator."""


def _open(device: torch.device) -> Engine:
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"the device of q is {device}; expected cuda, or cpu for the emulator")
    engine = _engines[device] = Engine(device.index if device.type == "cuda" else None, device, _TYPES)
    if device.type == "cpu":
        message = "Ferroflash runs CPU tensors on its GPU emulator, which is meant for tests and is very slow"
        warnings.warn(message, EmulatorWarning, stacklevel=1)
    return engine


def run(method: Callable[..., Call], tensors: Tensors, arguments: tuple[object, ...]) -> None:
    """Plans with this method of `Engine`, and launches. A TypeError or a ValueError means that nothing has run."""
    q = tensors["q"]
    device = q.device
    call = method(_engines.get(device) or _open(device), tensors, *arguments)
    if log.isEnabledFor(logging.DEBUG):
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        log.debug("%s on %s: %s", ", ".join(call.kernels()), device, shapes)
    stream = current_stream(device.index) if q.is_cuda else 0
    if size := call.workspace_bytes:
        # The allocator hands it out again only to later work on this stream.
        workspace = q.new_empty(size, dtype=torch.uint8)
        call.launch(workspace.data_ptr(), stream)
    else:
        call.launch(0, stream)
