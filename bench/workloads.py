"""Times Ferroflash beside its peers on what the square grid hides. The cases are in cases.json, in these groups:

  models     the shapes of well-known models
  scores     large logits and NaNs, in all heads and in one
  layers     layers of trained models, which capture_layers.py saves, alone and repeated to fill the GPU
  host       the host's time for a tiny eager call, beside PyTorch's own
  sustained  the second half of 1.2 s of launches

Every result is checked. Writes workloads.csv and workloads.md as it goes. Needs torch and the ferroflash package,
and for the layers safetensors.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import case_cells
import case_table
from case_cells import GROUPS, PASSES, Job
from compare import ROOT, config, count, joined, limited, listed, one_of, require_gpu, seconds
from results import PEERS, Results, is_our_failure, write_whole

SAVING_SECONDS = 2


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shown = " (default: %(default)s)"
    add = parser.add_argument
    add("--groups", type=listed(one_of(GROUPS)), default=joined(GROUPS), help="see above" + shown)
    add("--match", type=listed(str.lower), help="only the cases whose names contain one of these, in any case")
    add("--passes", type=listed(one_of(PASSES)), help="of forward, backward (default: both; scores: forward)")
    add("--dtype", type=listed(one_of(["bf16", "f16"])), help="of bf16, f16 (default: bf16; scores: both)")
    add("--layers", type=Path, default=ROOT / "target/layers", help="folder of the captured layers" + shown)
    add("--peers", type=listed(limited(one_of(PEERS))), help="of cudnn, fa2, fa3; '' for none (default: all installed)")
    add("--config", type=listed(limited(config)), default="auto:auto", help="ours as ARCH:SOFTMAX" + shown)
    add("--runs", type=count, default=7, help="timed launches, or bursts of short ones, a case" + shown)
    add("--rest", type=seconds, default=0.03, help="seconds of rest before them" + shown)
    add("--workers", type=count, default=min(8, os.cpu_count() or 1), help="processes that compile at once" + shown)
    add("--timeout", type=count, default=60, help="seconds after which a contender counts as hung" + shown)
    add("--device", type=one_of(["cuda", "cpu"]), default="cuda", help="cuda, or cpu for the emulator" + shown)
    add("--out", type=Path, default=ROOT / "docs/benchmark", help="folder for the results" + shown)
    return parser


def choose_jobs(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[Job]:
    for name in ("groups", "match", "passes", "dtype", "config"):
        if getattr(args, name) == []:
            parser.error(f"--{name} is empty; expected a list with commas between its items")
    try:
        cells = [
            cell for group in args.groups for cell in case_cells.cells(group, args.passes, args.dtype, args.layers)
        ]
    except (ImportError, ValueError) as error:
        parser.error(f"--layers {args.layers}: {error}. Run capture_layers.py, or leave layers out of --groups")
    names = list(dict.fromkeys(map(case_table.title, cells)))
    for word in args.match or []:
        if not any(word in name.lower() for name in names):
            parser.error(f"--match {word!r} is in no case's name; expected a part of one of: {', '.join(names)}")
    cells = [cell for cell in cells if any(word in case_table.title(cell).lower() for word in args.match or [""])]
    jobs = case_cells.jobs(cells, args.config, list(PEERS) if args.peers is None else args.peers)
    return jobs or parser.error("the options leave nothing to time")


def measure(args: argparse.Namespace, jobs: list[Job]) -> Results:
    import case_contest
    import workers

    begin, crew = time.monotonic(), [workers.Worker(args.timeout) for _ in range(args.workers)]
    owners = workers.deal(jobs, crew)
    try:
        workers.prepare(jobs, owners, args.device)
        print(f"Prepared in {time.monotonic() - begin:.0f} s.", file=sys.stderr)
        machine, *fa3_passes = owners[0].call(case_contest.survey, args.device)
        if args.peers is None:
            jobs = [(cell, [n for n in names if n != "fa3" or fa3_passes[cell.backward]]) for cell, names in jobs]
            for direction in (direction for direction, has in zip(PASSES, fa3_passes, strict=True) if not has):
                print(f"FlashAttention-3 has no {direction} pass here, and is left out of it.", file=sys.stderr)
        results = Results(f"{machine}; median of {args.runs} launches after {args.rest:g} s of rest")
        saved = begin
        try:
            for timing in workers.measure(jobs, owners, args.device, args.runs, args.rest):
                results.timings.append(timing)
                if time.monotonic() - saved > SAVING_SECONDS:
                    save(results, args.out)
                    saved = time.monotonic()
        finally:
            save(results, args.out)
    except workers.Lost as reason:
        sys.exit(f"error: cannot use the device: {reason}")
    finally:
        for worker in crew:
            worker.stop()
    print(f"Done in {time.monotonic() - begin:.0f} s. Results are in {os.path.relpath(args.out)}.", file=sys.stderr)
    return results


def save(results: Results, folder: Path) -> None:
    case_table.save(results, folder / "workloads.csv")
    write_whole(folder / "workloads.md", case_table.markdown(results))


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    jobs = choose_jobs(parser, args)
    if args.device == "cuda":
        require_gpu(parser, "--device cpu")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        results = measure(args, jobs)
    except OSError as error:
        parser.error(f"--out {args.out}: {error}")
    print(case_table.markdown(results), flush=True)
    return int(any(is_our_failure(timing.contender, timing.note) for timing in results.timings))


if __name__ == "__main__":
    sys.exit(main())
