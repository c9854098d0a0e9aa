"""Turns a call that the ranks do not agree on into an error on all of them, before any tensor is sent.

Every call is compared. With a cache of calls that passed, a rank whose shapes changed would wait here alone, while the
others found theirs in the cache and began to send.
"""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.distributed as dist

from ._call import Call
from ._ring import Ring

_REFUSAL = "refusal"


def agree(
    group: "dist.ProcessGroup | None", check_ranks: bool, prepare: Callable[[], Call], **options: object
) -> tuple[Ring, Call]:
    """`prepare` checks this rank's own arguments. The `options` are what must agree besides its result."""
    try:
        call = prepare()
        facts = {name: repr(value) for name, value in options.items()} | _facts(call)
    except Exception as error:
        if check_ranks:
            with suppress(ValueError):  # Without a group there is nobody to tell.
                _differing(Ring(group), {_REFUSAL: f"{type(error).__name__}: {error}"})
        raise
    ring = Ring(group)
    if check_ranks and (everyone := _differing(ring, facts)):
        raise ValueError(_complaint(everyone))
    return ring, call


def _facts(call: Call) -> dict[str, str]:
    scalars = call.settings._asdict()
    facts = {"window_size": str((scalars.pop("window_left"), scalars.pop("window_right")))}
    facts |= {name: str(float(x)) if isinstance(x, int | float) else repr(x) for name, x in scalars.items()}
    facts["causal"] = str(call.settings.causal)
    for name, x in call.tensors.items():
        shape = x.shape[1:] if name in ("q", "k", "v") and not call.has_batch else x.shape
        # A rank without a gradient would miss the transfers of the backward pass.
        gradient = " with a gradient" if x.requires_grad and torch.is_grad_enabled() else ""
        facts[name] = f"{list(shape)} of {x.dtype} ({x.device.type}){gradient}"
    return facts


def _differing(ring: Ring, facts: dict[str, str]) -> list[dict[str, str]]:
    """Every rank's facts, or nothing if they are all the same."""
    if ring.size == 1:
        return []
    text = json.dumps(facts).encode()
    summaries = ring.gather_on_host(hashlib.sha256(text).digest()[:12] + len(text).to_bytes(4, "little"))
    if len(set(summaries)) == 1:
        return []
    longest = max(int.from_bytes(summary[12:], "little") for summary in summaries)
    return [json.loads(each) for each in ring.gather_on_host(text.ljust(longest))]


def _complaint(everyone: list[dict[str, str]]) -> str:
    for rank, facts in enumerate(everyone):
        if _REFUSAL in facts:
            return f"the arguments of rank {rank} were refused with {facts[_REFUSAL]}"
    first = everyone[0]
    rank, other = next((rank, facts) for rank, facts in enumerate(everyone) if facts != first)
    name = next(name for name in first | other if first.get(name) != other.get(name))
    return f"{name} is {first.get(name)} on rank 0 and {other.get(name)} on rank {rank}; expected the same on all ranks"
