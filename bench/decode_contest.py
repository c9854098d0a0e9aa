"""Times each decoding batch's contenders back to back, by one function, and checks what they computed."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product

import torch

import ferroflash
import peers
from cases import DATA
from decode_problem import Case, Problem
from decode_results import Timing
from results import OURS, PEERS
from timing import host_us, refusal, timed

CASES: list[Case] = [(entry["name"], [tuple(run) for run in entry["runs"]]) for entry in DATA["decode"]]
Attention = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def attention(contender: str, problem: Problem, splits: int | None) -> Attention:
    if contender in PEERS:
        return partial(peers.sdpa, contender, problem.q)
    arch = contender.removeprefix(f"{OURS} ").partition(":")[0]
    return partial(ferroflash.flash_attn_with_kvcache, problem.q, **problem.options, num_splits=splits or 0, arch=arch)


def replayable(
    attend: Attention, caches: list[tuple[torch.Tensor, torch.Tensor]], device: str
) -> Callable[[], torch.Tensor]:
    """A call for each cache, which on a GPU are one graph. Returns the last one's output."""

    def calls() -> torch.Tensor:
        for k, v in caches[:-1]:
            attend(k, v)
        return attend(*caches[-1])

    if device == "cpu":
        return calls
    attend(*caches[0])  # Loads the kernels.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = calls()
    out.fill_(math.nan)

    def replay() -> torch.Tensor:
        graph.replay()
        return out

    return replay


def prepare(cases: list[Case], device: str) -> None:
    """Has cuDNN compile its kernel for each batch, which takes longer than timing it."""
    for case in (case for case in cases if case[0] == "uniform"):
        problem = Problem(case, "contiguous", device)
        with suppress(Exception):  # `measure` meets it again, and notes it.
            problem.verdict(attention("cudnn", problem, None)(*problem.caches[0]))


def measure(
    cases: list[Case], caches: list[str], contenders: list[str], splits: int | None, device: str, runs: int, rest: float
) -> Iterator[Timing]:
    """The peers run the uniform batches over contiguous bf16 caches. The host's time is taken on the first batch."""
    for case, cache in product(cases, caches):
        problem = Problem(case, cache, device)
        for contender in contenders:
            is_ours = contender not in PEERS
            if not is_ours and (case[0], cache) != ("uniform", "contiguous"):
                continue
            attend = attention(contender, problem, splits)
            try:
                milliseconds, out = timed(replayable(attend, problem.caches, device), device, runs, rest)
            except Exception as error:
                yield Timing(contender, cache, problem.batch, None, None, refusal(error, is_ours))
                continue
            reason = problem.verdict(out)
            microseconds = None if reason else 1e3 * milliseconds / len(problem.caches)
            host = host_us(partial(attend, *problem.caches[0]), device, runs) if is_ours and case is cases[0] else None
            yield Timing(contender, cache, problem.batch, microseconds, host, reason)
