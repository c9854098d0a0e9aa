"""Times each cell's contenders back to back, by one function, and checks what they computed."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch

import ours
import peers
from case_problem import CaseProblem
from problem import Problem
from results import OURS, PEERS, Cell, Timing
from timing import refusal, timed


def attention(contender: str, problem: Problem | CaseProblem) -> Callable[[], torch.Tensor]:
    if contender in PEERS:
        return peers.attention(contender, problem)
    return ours.attention(contender.removeprefix(f"{OURS} "), problem)


def spoil(results: list[torch.Tensor]) -> None:
    """The next contender gets this memory, and must not find the answer in it."""
    for result in results:
        result.fill_(math.nan)


def timed_call(forward: Callable[[], torch.Tensor], problem: Problem | CaseProblem) -> Callable[[], list[torch.Tensor]]:
    """The forward pass, or else the backward pass of one result of it."""
    if not problem.cell.backward:
        return lambda: [forward()]
    out = forward()
    return lambda: list(torch.autograd.grad(out, problem.inputs, problem.dout, retain_graph=True))


def run(contender: str, problem: Problem, device: str, runs: int, rest: float) -> Timing:
    try:
        milliseconds, results = timed(timed_call(attention(contender, problem), problem), device, runs, rest)
    except Exception as error:
        return Timing(contender, problem.cell, None, refusal(error, contender not in PEERS))
    reason = problem.verdict(results)
    spoil(results)
    return Timing(contender, problem.cell, None if reason else milliseconds, reason)


def prepare(jobs: list[tuple[Cell, list[str]]], device: str) -> None:
    """Has cuDNN compile its kernel for each cell, which takes longer than timing it."""
    for cell in (cell for cell, contenders in jobs if "cudnn" in contenders):
        problem = Problem(cell, device)
        with suppress(Exception):  # `run` meets it again, and notes it.
            problem.verdict(timed_call(peers.attention("cudnn", problem), problem)())


def measure(jobs: list[tuple[Cell, list[str]]], device: str, runs: int, rest: float) -> Iterator[Timing]:
    for cell, contenders in jobs:
        problem = Problem(cell, device)
        for contender in contenders:
            yield run(contender, problem, device, runs, rest)
