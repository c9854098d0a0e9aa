"""Writing a KV cache as serving engines do: by a slot for each token."""

import torch
from torch import Tensor

from . import _ops
from ._arguments import E4M3, Tensors, given, require_tensors
from ._conform import usable
from ._engines import checks_lists, engine_of
from ._library import LIBRARY

_NAMES = ("k", "v", "k_cache", "v_cache", "slot_mapping", "k_descale", "v_descale")
_CACHES = ("k_cache", "v_cache")


def write_kvcache(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slot_mapping: Tensor,
    *,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> None:
    """Writes `k` and `v` (tokens, kv_heads, dim) into the caches (pages, page size, kv_heads, dim).

    `slot_mapping` (tokens) has each token's slot, counted through all pages, or -1 to skip it. For an e4m3 cache the
    numbers are divided by their descale: (kv_heads), or one element. `v` and `v_cache` are None if the keys contain the
    values, as in MLA. No gradient flows into a cache.
    """
    require_tensors(k=k, k_cache=k_cache, slot_mapping=slot_mapping)
    if dtype := _ops.autocast_type(k):
        cast = _ops.cast(given(k=k, v=v), ("k", "v"), dtype if k_cache.dtype is E4M3 else k_cache.dtype)
        k, v = cast["k"], cast.get("v")
    arguments = k, v, k_cache, v_cache, slot_mapping, k_descale, v_descale
    if _ops.is_eager(tensors := _named(*arguments)):
        _write(tensors)
    else:
        with torch.no_grad():
            torch.ops.ferroflash.write_kvcache(*arguments)


def _named(*arguments: Tensor | None) -> Tensors:
    return given(**dict(zip(_NAMES, arguments, strict=True)))


def _check_slots(slots: Tensor, count: int) -> None:
    strays = ((slots < -1) | (slots >= count)).nonzero()
    if len(strays):
        token = int(strays[0])
        raise ValueError(f"slot_mapping[{token}] is {int(slots[token])}; expected -1, or one of the {count} slots")


def _write(tensors: Tensors) -> None:
    """Tokens and descales are copied if they need to be. A cache never is."""
    engine, kept = engine_of(tensors["k"].device), (*_CACHES, "slot_mapping")
    if checks_lists(tensors["slot_mapping"]):
        _check_slots(tensors["slot_mapping"].flatten(), tensors["k_cache"].shape[:2].numel())
    try:
        engine.write_cache(tensors)
    except (TypeError, ValueError):
        copies = {name: usable(name, x, x.dtype) for name, x in tensors.items() if name not in kept}
        engine.write_cache(tensors | copies | {"slot_mapping": tensors["slot_mapping"].contiguous()})
    torch.autograd.graph.increment_version([tensors[name] for name in _CACHES if name in tensors])


LIBRARY.define(
    "write_kvcache(Tensor k, Tensor? v, Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor slot_mapping, "
    "Tensor? k_descale, Tensor? v_descale) -> ()",
    tags=(torch.Tag.pt2_compliant_tag,),
)
torch.library.register_kernel("ferroflash::write_kvcache", None, lambda *x: _write(_named(*x)), lib=LIBRARY)
torch.library.register_fake("ferroflash::write_kvcache", lambda *_: None, lib=LIBRARY)
