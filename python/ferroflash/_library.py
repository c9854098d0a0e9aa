"""The passes as `torch.ops.ferroflash` operators, which compilers, modes and tensor subclasses can see.

An operator takes tensors, then the settings, then scalars of its own. A schema may only gain arguments that come last
and have defaults, so the last of the settings, `sm_margin`, follows those scalars. Each operator has a
twin named NAME_masked, which takes masks and a bias after the other tensors, and over a cache `qv` and `indices` too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _passes
from ._arguments import DESCALES, MASKS, Serving, Settings, Tensors
from ._layout import CONTIGUOUS, KEPT, Layout, empty_gradients, empty_lse, empty_out

LIBRARY = torch.library.Library("ferroflash", "FRAGMENT")

_DENSE = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "alibi_slopes", "sinks")
_CACHED = (
    *("q", "k_cache", "v_cache", "cache_seqlens", "k", "v", "rotary_cos", "rotary_sin"),
    *("cache_batch_idx", "cache_leftpad", "block_table", "cu_seqlens_q", "alibi_slopes", "sinks", *DESCALES[1:]),
)
_OF_TWINS = (*MASKS, "qv", "indices")
_SCHEMA_TYPES = {float: "float", float | None: "float?", int: "SymInt", int | None: "SymInt?", bool: "bool", str: "str"}


def _fields(scalars: type) -> str:
    fields = scalars.__annotations__.items()
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in fields if name != "sm_margin")


class Operator:
    """Defines an operator. `real` and `fake` take its tensors, its settings and its own scalars."""

    # The twin that takes a call with masks or a bias.
    masked: "Operator | None" = None

    def __init__(
        self,
        name: str,
        inputs: tuple[str, ...],
        *,
        required: tuple[str, ...],
        scalars: str,
        real: Callable[..., object],
        fake: Callable[..., object],
        results: int = 2,
        mutated: tuple[str, ...] = (),
    ) -> None:
        types = dict.fromkeys(required, "Tensor") | {name: f"Tensor(a{index}!)" for index, name in enumerate(mutated)}
        tensors = ", ".join(f"{types.get(name, 'Tensor?')} {name}" for name in inputs)
        arguments = f"{tensors}, {_fields(Settings)}, {scalars}, SymInt sm_margin=0"
        schema = f"{name}({arguments}) -> ({', '.join(['Tensor'] * results)})"
        LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.name, self.inputs, self.overload = name, inputs, getattr(torch.ops.ferroflash, name).default
        self.margin_place = arguments.count(",")
        torch.library.register_kernel(self.overload, None, lambda *given: real(*self.split(given)), lib=LIBRARY)
        torch.library.register_fake(self.overload, lambda *given: fake(*self.split(given)), lib=LIBRARY)

    def __call__(self, tensors: Tensors, settings: Settings, *scalars: object) -> Any:
        if self.masked is not None and any(name in _OF_TWINS for name in tensors):
            return self.masked(tensors, settings, *scalars)
        *others, margin = settings  # PyTorch 2.7's compiler cannot slice a named tuple.
        return self.overload(*[tensors.get(name) for name in self.inputs], *others, *scalars, sm_margin=margin)

    def split(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """The inverse of a call. The dispatcher leaves out last arguments that have their default."""
        count, end = len(self.inputs), len(self.inputs) + len(Settings._fields) - 1
        tensors = {name: tensor for name, tensor in zip(self.inputs, arguments, strict=False) if tensor is not None}
        scalars, margin = arguments[end : self.margin_place], arguments[self.margin_place :]
        return tensors, Settings(*arguments[count:end], *margin), *scalars


def _with_twin(name: str, inputs: tuple[str, ...], of_twin: dict[str, Any] | None = None, **options: Any) -> Operator:
    operator = Operator(name, inputs, **options)
    operator.masked = Operator(f"{name}_masked", **{"inputs": (*inputs, *MASKS)} | options | (of_twin or {}))
    return operator


def both(operator: Operator) -> list[Operator]:
    return [operator] if operator.masked is None else [operator, operator.masked]


def _layout(keep_layout: bool) -> Layout:
    return KEPT if keep_layout else CONTIGUOUS


def _forward(tensors: Tensors, settings: Settings, keep_layout: bool = False) -> tuple[Tensor, Tensor]:
    return _passes.forward(tensors, settings, layout=_layout(keep_layout))


def _fake_forward(tensors: Tensors, _: Settings, keep_layout: bool = False) -> tuple[Tensor, Tensor]:
    return _fake_results(tensors["q"], tensors["v"], _layout(keep_layout))


def _fake_results(q: Tensor, v: Tensor, layout: Layout, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    return empty_out(q, v, layout, dtype), empty_lse(q, layout)


def _backward(
    tensors: Tensors, settings: Settings, partial: bool, keep_layout: bool = False, with_dbias: bool = False
) -> tuple[Tensor, ...]:
    return _in_order(_passes.backward(tensors, settings, partial, _layout(keep_layout), with_dbias))


def _fake_backward(
    tensors: Tensors, _: Settings, partial: bool, keep_layout: bool = False, with_dbias: bool = False
) -> tuple[Tensor, ...]:
    return _in_order(empty_gradients(tensors, _layout(keep_layout), with_dbias))


def _in_order(gradients: Tensors) -> tuple[Tensor, ...]:
    """An operator cannot return None."""
    names, dq = ("dq", "dk", "dv", "dsinks", "dbias"), gradients["dq"]
    return tuple(gradients[name] if name in gradients else dq.new_empty(0, dtype=torch.float32) for name in names)


def _over_cache(name: str, mutated: tuple[str, ...]) -> Operator:
    def real(tensors: Tensors, settings: Settings, *serving: Any) -> tuple[Tensor, Tensor]:
        if "k" in tensors and not mutated:
            raise ValueError(f"k is given to ferroflash::{name}; expected None, or a call of ferroflash::append")
        return _passes.cached(tensors, settings, Serving(*serving))

    def fake(tensors: Tensors, *_: object) -> tuple[Tensor, Tensor]:
        return _fake_results(tensors["q"], tensors["v_cache"], CONTIGUOUS)

    options: dict[str, Any] = {"scalars": _fields(Serving), "real": real, "fake": fake, "mutated": mutated}
    of_twin = {"inputs": (*_CACHED, *_OF_TWINS), "required": _CACHED[:3]}
    return _with_twin(name, _CACHED, of_twin, required=_CACHED[:4], **options)


forward = _with_twin(
    "forward",
    (*_DENSE, "rng_state"),
    required=("q", "k", "v"),
    scalars="bool keep_layout=False",
    real=_forward,
    fake=_fake_forward,
)
forward_fp8 = _with_twin(
    "forward_fp8",
    (*_DENSE, *DESCALES),
    required=("q", "k", "v"),
    scalars="ScalarType out_dtype",
    real=lambda tensors, settings, dtype: _passes.forward(tensors, settings, dtype=dtype),
    fake=lambda tensors, _, dtype: _fake_results(tensors["q"], tensors["v"], CONTIGUOUS, dtype),
)
backward = _with_twin(
    "backward",
    (*forward.inputs, "out", "lse", "dout", "dlse"),
    required=("q", "k", "v", "out", "lse", "dout"),
    scalars="bool partial, bool keep_layout=False",
    real=lambda *arguments: _backward(*arguments)[:4],
    fake=lambda *arguments: _fake_backward(*arguments)[:4],
    results=4,
    of_twin={
        "scalars": "bool partial, bool keep_layout=False, bool with_dbias=False",
        "real": _backward,
        "fake": _fake_backward,
        "results": 5,
    },
)
cached = _over_cache("cached", ())
append = _over_cache("append", ("k_cache", "v_cache"))
