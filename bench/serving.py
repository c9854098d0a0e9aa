"""Times MLA, sparse MLA, decoding and prefill over paged caches, beside FlashMLA and vLLM's FlashAttention-3.

Every timed result is checked. Writes serving.md. Needs torch and the ferroflash package; the peers need Hopper,
PyTorch 2.11 or later and CUDA 13.
"""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import ferroflash
import scope
import serving_peers
from compare import ROOT, count, one_of, require_gpu, seconds
from decode_contest import replayable
from results import write_whole
from serving_cases import CASES, FA3, FLASHMLA, GROUPS, Batch, Case
from timing import describe, refusal, timed

US = "Ferroflash"
CALLS_PER_GRAPH = 8  # At least.
# The µs of each contender, or the reason why there is no figure.
Times = dict[str, float | str]


def ours(batch: Batch, arch: str) -> serving_peers.Call:
    q, options = batch.q, dict[str, Any](cache_seqlens=batch.lengths, block_table=batch.table, causal=True)
    if len(batch.case.runs) == 1:
        q = q.unflatten(0, (len(batch.keys), -1))
    else:
        options |= {"cu_seqlens_q": batch.offsets, "max_seqlen_q": max(batch.queries)}
    options = {"indices": batch.indices} if batch.case.places else options
    return partial(ferroflash.flash_attn_with_kvcache, q, **options, arch=arch)


def microseconds(batch: Batch, contender: str, arch: str, runs: int, rest: float) -> float | str:
    """Of the fastest way to call it."""
    turns = batch.caches * (1 if batch.device == "cpu" else -(-CALLS_PER_GRAPH // len(batch.caches)))
    times = []
    try:
        for call in [ours(batch, arch)] if contender == US else serving_peers.calls(contender, batch):
            milliseconds, out = timed(replayable(call, turns, batch.device), batch.device, runs, rest)
            if reason := batch.verdict(out, contender == FA3 and batch.case.is_e4m3):
                return reason
            times.append(1e3 * milliseconds / len(turns))
    except Exception as error:
        return refusal(error, contender == US)
    return min(times)


def ratio(times: Times) -> float | None:
    own, others = times[US], [time for name, time in times.items() if name != US and isinstance(time, float)]
    return min(others) / own if others and isinstance(own, float) else None


def row(case: Case, times: Times) -> str:
    cells = [time if isinstance(time := times.get(name, ""), str) else f"{time:.1f}" for name in (US, FLASHMLA, FA3)]
    own, lead = times[US], ratio(times)
    cells += (
        [f"{case.cache_bytes / own / 1e3:.0f}", f"{case.flops / own / 1e6:.0f}"] if isinstance(own, float) else ["", ""]
    )
    return f"| {' | '.join([*case.cells(), *cells, f'{lead:.2f}' if lead else ''])} |"


def section(group: str, args: argparse.Namespace) -> Iterator[str]:
    columns = [
        "Sequences x queries over keys",
        "Heads",
        "Dim",
        "Page",
        "Cache",
        US,
        FLASHMLA,
        FA3,
        "GB/s",
        "TFLOP/s",
        "Ratio",
    ]
    yield from ["", f"## {group}", "", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    ratios: list[float] = []
    for case in (case for case in CASES if case.group == group):
        batch, names = Batch(case, "cuda"), [US, *(case.peers if args.peers else [])]
        times = {name: microseconds(batch, name, args.arch, args.runs, args.rest) for name in names}
        ratios += filter(None, [ratio(times)])
        yield row(case, times)
    if ratios:
        yield from ["", f"The geometric mean is {geometric_mean(ratios):.3f}, and the worst case {min(ratios):.3f}."]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, shown = parser.add_argument, " (default: %(default)s)"
    add("--groups", type=one_of(GROUPS), nargs="+", default=GROUPS, help="the cases to time" + shown)
    add("--peers", type=Path, metavar="FOLDER", help="as given to serving_peers.py; without it, only Ferroflash runs")
    add("--arch", type=one_of(scope.ARCHS), default="auto", help="our kernel family" + shown)
    add("--runs", type=count, default=9, help="timed replays a cell" + shown)
    add("--rest", type=seconds, default=0.1, help="seconds of rest before them" + shown)
    add("--out", type=Path, default=ROOT / "docs/benchmark", help="folder for the results" + shown)
    args = parser.parse_args()
    if args.peers and not (args.peers / serving_peers.ARCHIVE).is_file():
        parser.error(
            f"--peers {args.peers} has no {serving_peers.ARCHIVE}; expected a folder that serving_peers.py filled"
        )
    require_gpu(parser)
    if args.peers:
        serving_peers.load(args.peers)

    lines = [
        "# Serving",
        "",
        f"{describe('cuda')}, peers from {serving_peers.WHEEL}. Times are in µs. The rates are ours, and",
    ]
    lines.append("the ratio is our speed over the faster peer's.")
    for line in (line for group in args.groups for line in section(group, args)):
        print(line, flush=True)
        lines.append(line)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        write_whole(args.out / "serving.md", "\n".join(lines) + "\n")
    except OSError as error:
        parser.error(str(error))
    return int(any("failed: " in line for line in lines))


if __name__ == "__main__":
    sys.exit(main())
