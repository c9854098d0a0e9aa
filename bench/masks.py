"""Times attention under masks and with a bias, beside FlexAttention, cuDNN and PyTorch's efficient kernel.

Every timed result is checked. Writes masks.md. Needs torch, with Triton for FlexAttention, and the ferroflash package.
"""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import scope
from compare import ROOT, count, one_of, require_gpu, seconds
from contest import spoil
from mask_cases import BOOLEANS, CASES, CUDNN, Case, Problem
from results import write_whole
from timing import describe, refusal, timed

# The TFLOP/s of each pass, or the reason why there is no figure.
Rates = list[float | str]


def rates(problem: Problem, contender: str, device: str, runs: int, rest: float) -> Rates:
    found: Rates = []
    try:
        forward = problem.forward(contender)
        for backward in (False, True):
            gradients = partial(torch.autograd.grad, forward(), problem.leaves, problem.dout, retain_graph=True)
            milliseconds, results = timed(gradients if backward else lambda: [forward()], device, runs, rest)
            found.append(problem.verdict(results, backward) or problem.flops(backward) / milliseconds / 1e9)
            spoil([result.detach() for result in results])
    except Exception as error:
        found += [refusal(error, contender in problem.case.ours)] * (2 - len(found))
    return found


def rows(case: Case, measured: dict[str, Rates]) -> Iterator[str]:
    """A boolean mask is compared with cuDNN, which takes the same tensor, and all else with the best peer."""
    for contender, own in measured.items():
        peers = [CUDNN] if contender == BOOLEANS else case.peers if contender in case.ours else []
        cells = [rate if isinstance(rate, str) else f"{rate:.0f}" for rate in own]
        for index, rate in enumerate(own):
            rivals = [other for peer in peers if peer in measured and isinstance(other := measured[peer][index], float)]
            cells.append(f"{rate / max(rivals):.2f}" if rivals and isinstance(rate, float) else "")
        name = f"Ferroflash, {contender}" if contender in case.ours else contender
        yield f"| {' | '.join([case.name, name, *cells])} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, shown = parser.add_argument, " (default: %(default)s)"
    add("--arch", type=one_of(scope.ARCHS), default="auto", help="our kernel family" + shown)
    add("--no-peers", action="store_true", help="time only Ferroflash")
    add("--runs", type=count, default=11, help="timed launches a cell" + shown)
    add("--rest", type=seconds, default=0.25, help="seconds of rest before them" + shown)
    add("--out", type=Path, default=ROOT / "docs/benchmark", help="folder for the results" + shown)
    args = parser.parse_args()
    require_gpu(parser)

    lines = [
        f"# Masks and bias\n\n{describe('cuda')}; median of {args.runs} launches after {args.rest:g} s of rest.\n",
        "Rates are TFLOP/s of the visible pairs. [Benchmarking](../benchmarking.md#masks-and-bias) has the method.\n",
        "| Case | Contender | Forward | Backward | Forward over the peer | Backward over the peer |",
        "|---|---|--:|--:|--:|--:|",
    ]
    passed = True
    for case in CASES:
        problem = Problem(case, "cuda", args.arch)
        contenders = case.ours if args.no_peers else case.ours + case.peers
        measured = {contender: rates(problem, contender, "cuda", args.runs, args.rest) for contender in contenders}
        passed &= all(isinstance(rate, float) for contender in case.ours for rate in measured[contender])
        print(*(found := list(rows(case, measured))), sep="\n", flush=True)
        lines += found
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        write_whole(args.out / "masks.md", "\n".join(lines) + "\n")
    except OSError as error:
        parser.error(str(error))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
