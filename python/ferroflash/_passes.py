"""The passes on real tensors, without autograd: allocates their results and runs them.

Each is first tried on the tensors as they are, so that the usual call pays for no check in Python.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._arguments import Serving, Settings, Tensors
from ._conform import conform
from ._engines import log, run
from ._layout import CONTIGUOUS, Layout, empty_gradients, empty_lse, empty_out
from ._native import Engine, OverlapError

_CACHES = ("k_cache", "v_cache")


def forward(
    tensors: Tensors,
    settings: Settings,
    with_lse: bool = True,
    layout: Layout = CONTIGUOUS,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Any]:
    """The LSE is None unless it is asked for."""
    tensors = _with_results(tensors, tensors["v"], with_lse, layout, out, dtype)
    _run(Engine.forward, tensors, (settings, layout.heads_first), ("out",))
    return tensors["out"], tensors.get("lse")


def cached(
    tensors: Tensors, settings: Settings, serving: Serving, with_lse: bool = True, out: Tensor | None = None
) -> tuple[Tensor, Any]:
    tensors, appends = _with_results(tensors, tensors["v_cache"], with_lse, CONTIGUOUS, out, None), "k" in tensors
    _run(Engine.cached, tensors, (settings, serving), ("out",), _CACHES if appends else ())
    if appends:
        torch.autograd.graph.increment_version((tensors["k_cache"], tensors["v_cache"]))
    return tensors["out"], tensors.get("lse")


def backward(tensors: Tensors, settings: Settings, partial: bool, layout: Layout, with_dbias: bool = False) -> Tensors:
    """Returns dq, dk and dv; with sinks, dsinks; and dbias if that is asked for."""
    gradients = empty_gradients(tensors, layout, with_dbias)
    tensors = tensors | gradients
    if 0 in tensors["dout"].stride():  # The gradient of a sum, which is too common for a second try.
        tensors["dout"] = tensors["dout"].contiguous()
    results = "dq", "dk", "dv"
    try:
        _run(Engine.backward, tensors, (settings, layout.heads_first, partial, False), results)
    except torch.OutOfMemoryError:
        if torch.are_deterministic_algorithms_enabled():
            raise
        message = "Ferroflash has too little memory for its fastest backward pass; a slower one rounds differently"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        _run(Engine.backward, tensors, (settings, layout.heads_first, partial, True), results)
    return gradients


def _with_results(
    tensors: Tensors, v: Tensor, with_lse: bool, layout: Layout, out: Tensor | None, dtype: torch.dtype | None
) -> Tensors:
    q = tensors["q"]
    if out is None:
        out = empty_out(q, v, layout, dtype)
    else:
        torch.autograd.graph.increment_version(out)
    return {**tensors, "out": out, "lse": empty_lse(q, layout)} if with_lse else {**tensors, "out": out}


def _run(
    method: Callable[..., None],
    tensors: Tensors,
    arguments: tuple[Settings, Any] | tuple[Settings, Any, Any] | tuple[Settings, Any, Any, Any],
    results: tuple[str, ...],
    changed: tuple[str, ...] = (),
) -> None:
    """The call writes all of its `results`, and a part of the tensors that are `changed`."""
    try:
        return run(method, tensors, arguments)
    except (TypeError, ValueError) as error:
        log.debug("trying copies, since %s", error)
    usable = conform(tensors, results)
    arguments_of_copies = (_with_scale(arguments[0], tensors["q"], tensors.get("qv")), *arguments[1:])
    try:
        run(method, usable, arguments_of_copies)
    except OverlapError:
        usable["out"] = torch.empty_like(usable["out"])
        run(method, usable, arguments_of_copies)
    for name in (*changed, *results):
        if usable[name] is not tensors[name]:
            tensors[name].copy_(usable[name][..., : tensors[name].shape[-1]])


def _with_scale(settings: Settings, q: Tensor, qv: Tensor | None) -> Settings:
    """Spells out the default scale, which padding would change."""
    if settings.softmax_scale is None and q.dim() and q.shape[-1]:
        return settings._replace(softmax_scale=(q.shape[-1] + (0 if qv is None else sum(qv.shape[-1:]))) ** -0.5)
    return settings
