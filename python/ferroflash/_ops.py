"""Attention in 16 bits with autograd and autocast, in eager mode and under tracing.

Dispatching a Python operator costs more than all the rest of a call, so plain eager calls go around it.
"""

from typing import Any

import torch
from torch import Tensor

from . import _compat, _derivatives, _library, _passes, _vmap
from ._arguments import E4M3, Serving, Settings, Tensors, bias_of, require_tensors
from ._layout import CONTIGUOUS, HEADS_FIRST, KEPT, Layout, check_out

_derivatives.register()
_vmap.register()

_PLAIN = (Tensor, torch.nn.Parameter)
# The tensors whose axes a heads-first layout exchanges.
_WITH_HEADS = ("q", "k", "v", "out", "dout")


def attend(
    tensors: Tensors, settings: Settings, with_lse: bool, layout: Layout = CONTIGUOUS, out: Tensor | None = None
) -> tuple[Tensor, Any]:
    """The output and the LSE, which may be None unless it is asked for. Both are differentiable."""
    is_direct = is_eager(tensors, out)
    if dtype := autocast_type(tensors["q"]):
        tensors = cast(tensors, ("q", "k", "v"), dtype)
    if settings.dropout_p and "rng_state" not in tensors:
        tensors = {**tensors, "rng_state": draw_rng_state(tensors["q"].device)}
    learns = needs_gradient(tensors)
    if learns:
        _derivatives.refuse_missing_gradients(tensors)
    if out is not None:
        check_written(out, tensors, tensors["v"], tensors["q"].dtype)

    if not is_direct:
        result, lse = _library.forward(_heads_last(tensors, layout), settings, layout.is_kept)
        return deliver(result.transpose(1, 2) if layout.heads_first else result, out), lse
    if not learns:
        return _passes.forward(tensors, settings, with_lse, layout, out)
    call = tensors, settings, with_lse, layout
    results = _Attention.apply(tensors["q"], tensors["k"], tensors["v"], tensors.get("sinks"), bias_of(tensors), call)
    return (results[0], results[1]) if with_lse else (results, None)


def attend_to_cache(
    tensors: Tensors, settings: Settings, serving: Serving, with_lse: bool, out: Tensor | None
) -> tuple[Tensor, Any]:
    """Has no backward pass: a gradient that reaches it raises."""
    is_direct = is_eager(tensors, out)
    if autocast_type(tensors["q"]) and tensors["k_cache"].dtype is not E4M3:
        tensors = cast(tensors, ("q", "qv", "k", "v", *narrow_tables(tensors)), tensors["k_cache"].dtype)
    if out is not None:
        check_written(out, tensors, tensors["v_cache"], tensors["q"].dtype)
    if is_direct and not needs_gradient(tensors):
        return _passes.cached(tensors, settings, serving, with_lse, out)
    result, lse = (_library.append if "k" in tensors else _library.cached)(tensors, settings, *serving)
    return deliver(result, out), lse


def backward(tensors: Tensors, settings: Settings, partial: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Returns dq, dk and dv, from the inputs, `out`, `lse`, `dout` and perhaps `dlse`.

    `partial` says that `out` and `lse` cover more keys than `k`, as after a merge; dq is then these keys' share.
    """
    if is_eager(tensors) and not needs_gradient(tensors):
        dq, dk, dv, *_ = _passes.backward(tensors, settings, partial, CONTIGUOUS).values()
    else:
        dq, dk, dv, _ = _library.backward(tensors, settings, partial)
    return dq, dk, dv


def draw_rng_state(device: torch.device) -> Tensor:
    """Dropout's seed and offset. They are drawn on the device, so each replay of a graph gets new ones."""
    return torch.randint(1 << 62, (2,), dtype=torch.int64, device=device)


def autocast_type(q: Tensor) -> torch.dtype | None:
    device_type = "cuda" if q.is_cuda else "cpu"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def narrow_tables(tensors: Tensors) -> list[str]:
    """The rotary tables that must have the queries' type. Those in f32 stay as they are."""
    names = [name for name in ("rotary_cos", "rotary_sin") if name in tensors]
    return [] if all(tensors[name].dtype == torch.float32 for name in names) else names


def cast(tensors: Tensors, names: tuple[str, ...], dtype: torch.dtype) -> Tensors:
    """As autocast does, which leaves f64 alone. So does this with e4m3."""
    result = dict(tensors)
    for name in names:
        x = tensors.get(name)
        if x is not None and x.dtype not in (dtype, torch.float64, E4M3) and x.is_floating_point():
            result[name] = x.to(dtype)
    return result


def is_eager(tensors: Tensors, out: Tensor | None = None) -> bool:
    """Whether the tensors hold real memory, and nothing is watching the operators that run."""
    is_plain = out is None or type(out) in _PLAIN
    for name, tensor in tensors.items():
        if type(tensor) not in _PLAIN:
            require_tensors(**{name: tensor})
            is_plain = False
    return is_plain and not (_compat.is_watched() or next(iter(tensors.values())).is_meta)


def needs_gradient(tensors: Tensors) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors.values():
            if tensor.requires_grad:
                return True
    return False


def check_written(out: Tensor, tensors: Tensors, v: Tensor, dtype: torch.dtype) -> None:
    """As with PyTorch's own `out=`, there is no gradient."""
    check_out(out, tensors["q"], v, dtype)
    if needs_gradient(tensors := {**tensors, "out": out}):
        name = next(name for name, tensor in tensors.items() if tensor.requires_grad)
        raise ValueError(f"out is given while {name} requires a gradient; expected torch.no_grad(), or no out")


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """The operators allocate their results."""
    return result if out is None else out.copy_(result)


def _heads_last(tensors: Tensors, layout: Layout) -> Tensors:
    """Its own inverse."""
    if not layout.heads_first:
        return tensors
    return {name: tensor.transpose(1, 2) if name in _WITH_HEADS else tensor for name, tensor in tensors.items()}


class _Attention(_compat.Node):
    """The forward operator's twin for eager mode. Only the tensors that have gradients are inputs of its node."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        bias: Tensor | None,
        call: tuple[Tensors, Settings, bool, Layout],
    ) -> Tensor | tuple[Tensor, Tensor]:
        tensors, settings, with_lse, layout = call
        out, lse = _passes.forward(tensors, settings, True, layout)
        _derivatives.save(ctx, tensors, settings, out, lse)
        ctx.layout = HEADS_FIRST if layout.heads_first else KEPT
        if not with_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        tensors, settings = _derivatives.saved(ctx, dout, dlse)
        is_batch = _compat.is_batch_of_gradients(tensors["dout"] if dout is not None else dlse)
        with_dbias = ctx.needs_input_grad[4]
        # With gradients on, the operator's node refuses the second derivative.
        if is_eager(tensors) and not (torch.is_grad_enabled() or is_batch):
            found = _passes.backward(tensors, settings, False, ctx.layout, with_dbias)
            return found["dq"], found["dk"], found["dv"], found.get("dsinks"), found.get("dbias"), None
        found = _derivatives.through_operator(_heads_last(tensors, ctx.layout), settings, with_dbias)
        found = _heads_last(found, ctx.layout)
        return found["q"], found["k"], found["v"], found.get("sinks"), bias_of(found), None
