"""Sends other code's calls of PyTorch's `scaled_dot_product_attention` to our kernels."""

import sys
from collections import Counter
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from . import _compat, _ops
from ._conform import LARGEST_DIM
from ._sdpa import scaled_dot_product_attention as ours

_ORIGINAL = _compat.builtin_attention
_HALVES = torch.float16, torch.bfloat16
_patches: list["Patch"] = []
# Restores PyTorch when the last patch goes.
_undo = ExitStack()
_is_counting = ContextVar("ferroflash.is_counting", default=True)


class Patch:
    """What `patch_torch` returns. It counts the calls, and a compiled one only when it is traced.

    `served` is the number that ran on our kernels. `fallbacks` counts the others by the reason why they did not.
    """

    def __init__(self, emulate: bool) -> None:
        self.emulate, self.served, self.fallbacks = emulate, 0, Counter[str]()
        if not _patches:
            _replace(_undo)
        _patches.append(self)

    def remove(self) -> None:
        """Undoes the patch. Further calls do nothing."""
        if self in _patches:
            _patches.remove(self)
            if not _patches:
                _undo.close()

    def report(self) -> str:
        total = self.served + self.fallbacks.total()
        lines = [f"{count} went to PyTorch: {reason}" for reason, count in self.fallbacks.most_common()]
        return "\n".join([f"{self.served} of {total} attention calls ran on Ferroflash", *lines])

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def patch_torch(*, emulate: bool = False) -> Patch:
    """From now on `torch.nn.functional.scaled_dot_product_attention` runs on Ferroflash, in every thread.

    Calls that Ferroflash cannot serve go to PyTorch as before. So do CPU tensors, unless `emulate` sends them to the
    slow emulator. The result has a report, and undoes the patch at the end of a `with` block or by its `remove`.
    """
    return Patch(emulate)


def _replace(undo: ExitStack) -> None:
    """Also in the modules that have imported the function by name, other than PyTorch's own and this package's."""
    others = [module for name, module in list(sys.modules.items()) if name.split(".")[0] not in ("torch", __package__)]
    for module in (torch.nn.functional, *(module for module in others if isinstance(module, type(sys)))):
        names = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
        for name in [name for name, value in names.items() if value is _ORIGINAL]:
            names[name] = scaled_dot_product_attention
            undo.callback(names.__setitem__, name, _ORIGINAL)
    _compat.script_as(scaled_dot_product_attention, "aten::scaled_dot_product_attention")
    # The fast path of `nn.MultiheadAttention` never returns to Python.
    undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    # The compiler does not look into that module, so its cache would mix up the graphs with and without the patch.
    config = torch.compiler.config
    undo.callback(setattr, config, "cache_key_tag", config.cache_key_tag)
    config.cache_key_tag += "ferroflash"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """PyTorch's function, which runs on Ferroflash while `ferroflash.patch_torch` is in force."""
    arguments, options = (
        (query, key, value, attn_mask, dropout_p, is_causal),
        {"scale": scale, "enable_gqa": enable_gqa},
    )
    if _patches:
        reason = _obstacle((query, key, value), attn_mask, dropout_p, _patches[-1].emulate)
        if not reason:
            try:
                out = ours(*arguments, scale, enable_gqa)
            except (TypeError, ValueError):
                reason = "Ferroflash refuses the arguments"
        _count(reason)
        if not reason:
            return out
    if type(attn_mask).__name__ == "CausalBias":  # It knows the function only by its public name.
        public = torch.nn.functional.scaled_dot_product_attention
        _set_counting(False)  # It may call that again.
        try:
            return type(attn_mask).__torch_function__(public, (), arguments, options)  # type: ignore[union-attr]
        finally:
            _set_counting(True)
    return _ORIGINAL(*arguments, **options)


def _obstacle(tensors: tuple[Tensor, ...], mask: Tensor | None, dropout_p: float, emulate: bool) -> str:
    """Empty if there is none."""
    query, dense_mask = tensors[0], () if mask is None or type(mask).__name__ == "CausalBias" else (mask,)
    for tensor in (*tensors, *dense_mask):
        if not _compat.is_ordinary(tensor):
            return "an argument is a nested tensor, a subclass or no tensor"
    if not (query.is_cuda or (emulate and query.is_cpu)):
        return f"the device is {query.device.type}"
    dtype = query.dtype if query.dtype == torch.float64 else _ops.autocast_type(query) or query.dtype
    if dtype not in _HALVES:
        return f"the type is {dtype}"
    if query.dim() < 2 or tensors[2].dim() < 2 or max(query.shape[-1], tensors[2].shape[-1]) > LARGEST_DIM:
        return f"the head dim is above {LARGEST_DIM}"
    if dropout_p == 1:
        return "dropout_p is 1"
    if _compat.is_forward_mode_on():
        return "forward-mode differentiation is on"
    return _obstacle_of_settings(query.device.index if query.is_cuda else None)


@_compat.once_when_compiled
def _obstacle_of_settings(gpu: int | None) -> str:
    backends = torch.backends.cuda
    if not (backends.flash_sdp_enabled() or backends.mem_efficient_sdp_enabled() or backends.cudnn_sdp_enabled()):
        return "only the math backend is allowed"  # As one does to get second derivatives.
    if gpu is not None and (torch.version.hip or torch.cuda.get_device_properties(gpu).major < 8):
        return "the GPU is not NVIDIA's Ampere or later"
    return ""


@_compat.once_when_compiled
def _set_counting(is_on: bool) -> None:
    _is_counting.set(is_on)


@_compat.once_when_compiled
def _count(reason: str) -> None:
    for patch in _patches if _is_counting.get() else ():
        if reason:
            patch.fallbacks[reason] += 1
        else:
            patch.served += 1
