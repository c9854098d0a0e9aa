"""Times one contender on a case, by its group's clock, and checks what it computed."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial

import torch
from torch import Tensor

import contest
import ferroflash
import peers
import timing
from case_problem import CaseProblem
from results import OURS, TORCH, Cell, Timing

SUSTAINED_SECONDS = 1.2
# A short call is timed in bursts of about this many operations, since the events around it take microseconds too.
BURST_FLOPS, LONGEST_BURST = 4e10, 8

problem_of = lru_cache(maxsize=1)(CaseProblem)


def eager_call(contender: str, problem: CaseProblem) -> Callable[[], list[Tensor]]:
    """`scaled_dot_product_attention` as a model calls it, and perhaps its backward pass. Results are heads first."""
    library = torch.nn.functional if contender == TORCH else ferroflash
    inputs = [x.detach().transpose(1, 2).requires_grad_(x.requires_grad) for x in problem.inputs]
    options = {"is_causal": problem.shape.causal, "enable_gqa": problem.group > 1}
    forward = partial(library.scaled_dot_product_attention, *inputs, **options)
    if problem.dout is None:
        return lambda: [forward()]
    dout = problem.dout.transpose(1, 2)
    return lambda: list(torch.autograd.grad(forward(), inputs, dout))


def time_and_check(contender: str, problem: CaseProblem, device: str, runs: int, rest: float) -> tuple[float, str]:
    if problem.case.group == "host":
        eager = eager_call(contender, problem)
        return timing.host_us(eager, device, runs) / 1e3, problem.verdict([x.transpose(1, 2) for x in eager()])
    forward = contest.attention(contender, problem)
    call = timing.Kept(contest.timed_call(forward, problem))
    if problem.case.group == "sustained":
        milliseconds = timing.sustained_ms(call, device, SUSTAINED_SECONDS)
    else:
        burst = min(LONGEST_BURST, math.ceil(BURST_FLOPS / problem.cell.flops))
        milliseconds = timing.median_ms(call, device, runs, rest, burst)
    if problem.shape.dropout_p:
        return milliseconds, problem.dropout_verdict(forward)
    reason = problem.verdict(call.result, may_spread_nan=not contender.startswith(OURS))
    contest.spoil(call.result)
    return milliseconds, reason


def run(contender: str, cell: Cell, device: str, runs: int, rest: float) -> Timing:
    """Raises only if the device is lost to this process."""
    try:
        milliseconds, reason = time_and_check(contender, problem_of(cell, device), device, runs, rest)
    except Exception as error:
        if device != "cpu":
            torch.cuda.synchronize()
        return Timing(contender, cell, None, timing.refusal(error, contender.startswith(OURS)))
    if reason:
        return Timing(contender, cell, None, f"{reason}, after {milliseconds:.4g} ms")
    return Timing(contender, cell, milliseconds)


def prepare(contender: str, cell: Cell, device: str) -> None:
    """Has a contender's kernels compiled and loaded, and the check's, which takes longer than timing them."""
    with suppress(Exception):  # `run` meets it again, and notes it.
        problem = problem_of(cell, device)
        if contender == TORCH:
            eager_call(contender, problem)()
        else:
            problem.verdict(contest.timed_call(contest.attention(contender, problem), problem)())


def release() -> None:
    """Leaves the device idle, and its memory to other processes."""
    problem_of.cache_clear()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def survey(device: str) -> tuple[str, bool, bool]:
    """Describes the device, and says whether FlashAttention-3 has a forward and a backward pass there."""
    fa3 = peers.flash_attention_3() if device != "cpu" else None
    return timing.describe(device), fa3 is not None, fa3 is not None and peers.has_backward(fa3)
