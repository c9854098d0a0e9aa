"""The operators' autograd kernels. The forward operator has first derivatives in reverse mode, and all else is refused.

`torch.library.register_autograd` would not do: it fails under `torch.func.grad`, and drops tangents without a word.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _compat, _library
from ._arguments import Settings, Tensors, given
from ._library import Operator


def refuse_slopes(tensors: Tensors) -> None:
    if "alibi_slopes" in tensors and tensors["alibi_slopes"].requires_grad:
        raise ValueError("alibi_slopes requires a gradient, which is not computed; expected a detached tensor")


def save(ctx: Any, tensors: Tensors, settings: Settings, out: Tensor, lse: Tensor) -> None:
    """Keeps what the backward pass needs in a node's context."""
    ctx.save_for_backward(*tensors.values(), out, lse)
    # Checkpointing replaces saved tensors by recomputed ones. It may draw another seed while it keeps the output.
    ctx.call = (*tensors, "out", "lse"), tensors.get("rng_state"), settings


def saved(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensors, Settings]:
    """The arguments of the backward pass."""
    names, rng_state, settings = ctx.call
    tensors = dict(zip(names, ctx.saved_tensors, strict=False))
    tensors["dout"] = torch.zeros_like(tensors["out"]) if dout is None else dout
    if rng_state is not None or dlse is not None:
        tensors.update(given(rng_state=rng_state, dlse=dlse))
    return tensors, settings


def through_operator(tensors: Tensors, settings: Settings) -> Tensors:
    """The gradients, named as the tensors that they belong to."""
    dq, dk, dv, dsinks = _library.backward(tensors, settings, False, True)
    return given(q=dq, k=dk, v=dv, sinks=dsinks if "sinks" in tensors else None)


def _save_forward(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, Tensor]) -> None:
    tensors, settings, *_ = _library.forward.split(arguments)
    if any(ctx.needs_input_grad):
        refuse_slopes(tensors)
    save(ctx, tensors, settings, *results)
    ctx.set_materialize_grads(False)


def _forward_gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    gradients = through_operator(*saved(ctx, dout, dlse))
    scalars = len(ctx.needs_input_grad) - 1 - len(_library.forward.inputs)
    return None, *map(gradients.get, _library.forward.inputs), *[None] * scalars


def _refusal(name: str, reason: str) -> Callable[..., Any]:
    def backward(*_: object) -> None:
        raise RuntimeError(f"cannot run backward through ferroflash.{name}: {reason}")

    return backward


def _register(operator: Operator, backward: Callable[..., Any], keep: Callable[..., None] | None = None) -> None:
    def forward(ctx: Any, keys: Any, *arguments: Any) -> Any:
        results = _compat.below_node(operator.overload, keys, arguments)
        if keep:
            keep(ctx, arguments, results)
        return results

    def jvp(*_: object) -> None:
        raise NotImplementedError(f"ferroflash.{operator.name} has no forward-mode derivative (jvp); use reverse mode")

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
    node = type(f"Ferroflash_{operator.name}_", (_compat.Node,), methods)

    def kernel(keys: Any, *arguments: Any) -> Any:
        tensors = arguments[: len(operator.inputs)]
        learns = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
        if learns or _compat.is_forward_mode_on():
            return _compat.apply_node(node, keys, *arguments)
        return _compat.below_autograd(operator.overload, keys, arguments)

    _library.LIBRARY.impl(operator.name, kernel, "Autograd", with_keyset=True)


def register() -> None:
    _register(_library.forward, _forward_gradients, _save_forward)
    for operator, reason in [
        (_library.backward, "attention has no second derivative"),
        (_library.forward_fp8, "attention in e4m3 has no gradient"),
        (_library.cached, "attention over a cache has no gradient"),
        (_library.append, "attention over a cache has no gradient"),
    ]:
        _register(operator, _refusal(operator.name, reason))
