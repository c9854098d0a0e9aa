"""Keeps a converted block mask for as long as nothing that it was made from has changed."""

import functools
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
    sources = list(_reachable((batch, heads, flex.seq_lengths, flex.BLOCK_SIZE, *lists, flex.mask_mod), (), set()))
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


def _reachable(value: Any, names: tuple[str, ...], seen: set[int]) -> Iterator[object]:
    """What a function can read: its closure, its defaults, the globals that it names, and such attributes of those."""
    if not isinstance(value, (tuple, types.MethodType)):  # These are made anew, and only their parts count.
        yield value
    if isinstance(value, (*_SCALARS, Tensor, types.ModuleType)) or id(value) in seen:
        return
    if not isinstance(value, (tuple, types.MethodType)):
        seen.add(id(value))
    if isinstance(value, types.FunctionType):
        names = (*_names(value.__code__), *names)
        parts = [cell.cell_contents for cell in value.__closure__ or ()]
        parts += [value.__defaults__, value.__kwdefaults__, *map(value.__globals__.get, _names(value.__code__))]
    elif isinstance(value, types.MethodType):
        names, parts = _names(value.__func__.__code__), [value.__func__, value.__self__]
    elif isinstance(value, functools.partial):
        names = _names(value.func.__code__) if isinstance(value.func, types.FunctionType) else names
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, (list, tuple, dict)):
        parts = list(value.values() if isinstance(value, dict) else value)
    else:
        call = getattr(type(value), "forward", type(value).__call__)
        names = (*_names(call.__code__), *names) if isinstance(call, types.FunctionType) else names
        parts = [getattr(value, name, None) for name in names]
    for part in parts:
        yield from _reachable(part, names, seen)


def _names(code: types.CodeType) -> tuple[str, ...]:
    """The globals and the attributes that it names."""
    inner = [name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant)]
    return (*code.co_names, *inner)
