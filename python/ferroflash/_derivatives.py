"""The operators' autograd kernels. The forward operator has first derivatives in reverse mode, and all else is refused.

`torch.library.register_autograd` would not do: it fails under `torch.func.grad`, and drops tangents without a word.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _compat, _library
from ._arguments import BIASES, Settings, Tensors, bias_of, given
from ._library import Operator


def refuse_missing_gradients(tensors: Tensors) -> None:
    if "alibi_slopes" in tensors and tensors["alibi_slopes"].requires_grad:
        raise ValueError("alibi_slopes requires a gradient, which is not computed; expected a detached tensor")
    if "cu_seqlens_q" in tensors and (bias := bias_of(tensors)) is not None and bias.requires_grad:
        accepted = "a detached tensor, or a dense batch whose key_ranges keep the documents apart"
        raise ValueError(f"the bias of a packed batch requires a gradient, which is not computed; expected {accepted}")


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


def through_operator(tensors: Tensors, settings: Settings, with_dbias: bool) -> Tensors:
    """The gradients, named as the tensors that they belong to."""
    dq, dk, dv, dsinks, *dbias = _library.backward(tensors, settings, False, True, *[True] * with_dbias)
    of_bias = {name: dbias[0] for name in BIASES if with_dbias and name in tensors}
    return given(q=dq, k=dk, v=dv, sinks=dsinks if "sinks" in tensors else None, **of_bias)


def _save_forward(operator: Operator, ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, Tensor]) -> None:
    tensors, settings, *_ = operator.split(arguments)
    if any(ctx.needs_input_grad):
        refuse_missing_gradients(tensors)
    save(ctx, tensors, settings, *results)
    ctx.set_materialize_grads(False)


def _gradients_of(operator: Operator) -> Callable[..., Any]:
    """Compiled autograd needs a plain function."""
    names = operator.inputs

    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        _, *needs = ctx.needs_input_grad
        with_dbias = any(is_needed and name in BIASES for name, is_needed in zip(names, needs, strict=False))
        gradients = through_operator(*saved(ctx, dout, dlse), with_dbias)
        return None, *map(gradients.get, names), *[None] * (len(needs) - len(names))

    return backward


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
    for operator in _library.both(_library.forward):
        _register(operator, _gradients_of(operator), partial(_save_forward, operator))
    for plain, reason in [
        (_library.backward, "attention has no second derivative"),
        (_library.forward_fp8, "attention in e4m3 has no gradient"),
        (_library.cached, "attention over a cache has no gradient"),
        (_library.append, "attention over a cache has no gradient"),
    ]:
        for operator in _library.both(plain):
            _register(operator, _refusal(operator.name, reason))
