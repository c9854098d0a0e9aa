"""Keeps a converted block mask for as long as nothing that it was made from has changed."""

import functools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .._block_mask import BlockMask
from .._compat import is_traced, version_of
from .convert import convert

_SCALARS = (int, float, str, type(None))


class _Conversion(NamedTuple):
    result: BlockMask
    # Holding them keeps their ids from being used again.
    sources: list[object]
    stamps: list[object]
    # Each tensor that has no version counter, with a copy.
    copies: list[tuple[Tensor, Tensor]]


_conversions: WeakKeyDictionary[Any, _Conversion] = WeakKeyDictionary()


def converted(flex: Any, batch: int, heads: int) -> BlockMask:
    if is_traced(flex.kv_num_blocks):
        return convert(flex, batch, heads)
    lists = flex.kv_num_blocks, flex.kv_indices, flex.full_kv_num_blocks, flex.full_kv_indices
    sources = list(
        _reachable((batch, heads, flex.seq_lengths, flex.BLOCK_SIZE, *lists, flex.mask_mod), frozenset(), set())
    )
    stamps = [_stamp(source) for source in sources]
    kept = _conversions.get(flex)
    if kept is None or kept.stamps != stamps or _differ(kept.copies):
        # The result may be saved for a backward pass later.
        with torch.inference_mode(False):
            result = convert(flex, batch, heads)
        copies = [(x, x.clone()) for x in sources if isinstance(x, Tensor) and version_of(x) is None]
        kept = _conversions[flex] = _Conversion(result, [x for x in sources if x is not flex], stamps, copies)
    return kept.result


def _stamp(source: object) -> object:
    if isinstance(source, Tensor):
        return id(source), version_of(source)
    return source if isinstance(source, _SCALARS) else id(source)


def _differ(pairs: list[tuple[Tensor, Tensor]]) -> bool:
    """It waits for the GPU, if there are any."""
    if any(now.shape != then.shape for now, then in pairs):
        return True
    flags = [(now != then).any().to(pairs[0][0].device) for now, then in pairs]
    return bool(flags) and bool(torch.stack(flags).any())


def _reachable(value: Any, names: frozenset[str], seen: set[object]) -> Iterator[object]:
    """What a function can read: its closure, its defaults, and the globals and the attributes that it names."""
    if not isinstance(value, (tuple, types.MethodType)):  # These are made anew, and only their parts count.
        yield value
        if isinstance(value, (*_SCALARS, Tensor)) or (id(value), names) in seen:
            return
        seen.add((id(value), names))
    for callee in (value, *(getattr(value, name, None) for name in ("__func__", "func", "forward", "__call__"))):
        if isinstance(code := getattr(callee, "__code__", None), types.CodeType):
            names |= _names(code)
    for part in _parts(value, sorted(names)):
        yield from _reachable(part, names, seen)


def _parts(value: Any, names: list[str]) -> list[Any]:
    if isinstance(value, types.FunctionType):
        held = [cell.cell_contents for cell in value.__closure__ or ()] + [value.__defaults__, value.__kwdefaults__]
        return held if _is_library(value.__module__) else held + [value.__globals__.get(name) for name in names]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, (list, tuple, dict)):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, types.BuiltinFunctionType) or (
        isinstance(value, types.ModuleType) and _is_library(value.__name__)
    ):
        return []
    return [getattr(value, name, None) for name in names]


def _is_library(module: str | None) -> bool:
    """One whose globals no mask depends on."""
    package = (module or "").partition(".")[0]
    return package in ("torch", "numpy") or package in sys.stdlib_module_names


def _names(code: types.CodeType) -> frozenset[str]:
    """The globals and the attributes that it names."""
    return frozenset(code.co_names).union(*(_names(x) for x in code.co_consts if isinstance(x, types.CodeType)))
