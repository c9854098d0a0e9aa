"""Times Ferroflash's forward or backward pass beside cuDNN, FlashAttention-2 and, when installed, FlashAttention-3.

Every contender gets N(0, 1) inputs of 16384 tokens a batch with heads * head_dim = 2048, one warm-up, the same rest
and the same number of launches, in one process, and samples of its result are checked. Writes forward.{csv,md,svg}
or backward.{csv,md,svg}. Needs torch, matplotlib and the ferroflash package.

In e4m3 the inputs are quantised for each sequence and head, the only peer is FlashAttention-3, and our bf16 kernel is
timed too.

A peer or a configuration can be limited to some types and head dimensions: --config auto:auto,sm80:auto@bf16+64+128
--peers cudnn,fa3@bf16. The extras run in the first type, with the first configuration, beside FlashAttention-3:
packed (64k tokens in sequences of 64 to 8k), window (1k keys of 32k, and the causal rate at 32k), paged (shuffled
pages of 16 at 4k and 16k, and the contiguous rates), and options (softcap, ALiBi and sinks one at a time, and head
dimensions 96, 192 and 192 with 128, at 4k).
"""

import argparse
import math
import os
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import product
from pathlib import Path

import scope
import table
import turns
from cases import GRID
from results import FP8, PEERS, Cell, Results, is_our_failure, write_whole

ROOT = Path(__file__).resolve().parent.parent
EXTRAS = ["packed", "window", "paged"]


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time of 0 seconds or more")
    return float(text)


def one_of(choices: Collection[str]) -> Callable[[str], str]:
    def check(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return check


def config(text: str) -> str:
    arch, _, softmax = text.partition(":")
    one_of(scope.ARCHS)(arch)
    one_of(scope.SOFTMAXES)(softmax)
    return text


def limited(name: Callable[[str], str]) -> Callable[[str], str]:
    """Accepts NAME, or NAME@PART+PART.. with types and head dims as the parts."""

    def check(text: str) -> str:
        name(scope.name(text))
        for part in scope.parts(text):
            if part not in scope.DTYPES and not part.isdecimal():
                raise argparse.ArgumentTypeError(
                    f"{part!r} in {text!r} is neither bf16, f16, e4m3 nor a head dimension"
                )
        return text

    return check


def listed(item: Callable[[str], object]) -> Callable[[str], list[object]]:
    return lambda text: list(dict.fromkeys(item(part) for part in text.split(",") if text))


def joined(values: Collection[object]) -> str:
    return ",".join(map(str, values))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shown = " (default: %(default)s)"
    add = parser.add_argument
    add("--backward", action="store_true", help="time the backward pass, counted as 2.5 forward ones")
    add("--head-dim", type=listed(count), default=joined(GRID["head_dims"]), help="head dimensions" + shown)
    add("--seqlen", type=listed(count), default=joined(GRID["lengths"]), help="sequence lengths" + shown)
    add("--dtype", type=listed(one_of(scope.DTYPES)), default="bf16", help="of bf16, f16, e4m3" + shown)
    add("--mask", type=listed(one_of(["none", "causal"])), default=joined(GRID["masks"]), help="masks" + shown)
    add("--extra", type=listed(one_of(scope.GROUPS)), help="see above (default: the first three; --backward: '')")
    add("--peers", type=listed(limited(one_of(PEERS))), help="of cudnn, fa2, fa3; '' for none (default: all installed)")
    add("--config", type=listed(limited(config)), default="auto:auto", help="ours as ARCH:SOFTMAX; '' for none" + shown)
    add("--runs", type=count, default=11, help="timed launches a cell" + shown)
    add("--rest", type=seconds, default=0.25, help="seconds of rest before them" + shown)
    add("--out", type=Path, default=ROOT / "docs/benchmark", help="folder for the results" + shown)
    add("--lock", type=Path, help="a file: runs that share it prepare at once, and then time one after another")
    add("--redraw", action="store_true", help="measure nothing: remake the table and chart from the CSV in --out")
    return parser


def choose_cells(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[Cell]:
    is_fp8_first = args.dtype[:1] == [FP8]
    usual = [group for group in EXTRAS if not (is_fp8_first and group == "paged")]
    groups = args.extra if args.extra is not None else [] if args.backward else usual
    if args.backward and FP8 in args.dtype:
        parser.error("--dtype e4m3 has no backward pass; with --backward, expected bf16 or f16")
    if is_fp8_first and "paged" in groups:
        parser.error("--extra paged has no kernel for e4m3 queries; expected bf16 or f16 first in --dtype")
    if args.backward and "paged" in groups:
        parser.error("--extra paged has no backward pass; with --backward, expected packed, window or options")
    grid = product(args.dtype, args.head_dim, args.mask, args.seqlen)
    cells = [Cell(dtype, head_dim, mask == "causal", seqlen) for dtype, head_dim, mask, seqlen in grid]
    cells += [cell for group in groups for dtype in args.dtype[:1] for cell in scope.extras(group, dtype)]
    return [replace(cell, backward=args.backward) for cell in dict.fromkeys(cells)]


def require_gpu(parser: argparse.ArgumentParser, alternative: str = "--redraw") -> None:
    """The modules that measure are imported after this, so that the rest works without them."""
    try:
        import torch

        import ferroflash  # noqa: F401
    except ImportError as error:
        parser.error(f"measuring needs PyTorch with CUDA and the ferroflash package: {error}")
    if not torch.cuda.is_available():
        sys.exit(f"error: PyTorch sees no CUDA device; only {alternative} works without one")


def measure(
    parser: argparse.ArgumentParser, args: argparse.Namespace, csv: Path, wait: Callable[[], None]
) -> tuple[Results, bool]:
    """Returns the results, and whether our side ran without a failure."""
    cells = choose_cells(parser, args)
    if not cells or not (args.peers is None or scope.jobs(cells, args.config, args.peers)):
        parser.error("the options leave nothing to time")
    require_gpu(parser)
    import contest
    import peers
    import timing

    args.out.mkdir(parents=True, exist_ok=True)
    names = args.peers
    if names is None:
        names, fa3 = list(PEERS), peers.flash_attention_3()
        if fa3 is None or (args.backward and not peers.has_backward(fa3)):
            # As the only peer in e4m3, it stays there, for the table to note the gap.
            names[names.index("fa3")] = f"fa3@{FP8}"
            reason = "has no backward pass in this build" if fa3 else "is not installed"
            print(f"FlashAttention-3 {reason}, and is left out.", file=sys.stderr)
    if not (jobs := scope.jobs(cells, args.config, names)):
        parser.error("the options leave nothing to time")
    if args.lock:
        contest.prepare(jobs, "cuda")
    wait()
    results = Results(f"{timing.describe('cuda')}; median of {args.runs} launches after {args.rest:g} s of rest")
    for result in contest.measure(jobs, "cuda", args.runs, args.rest):
        results.timings.append(result)
        results.save(csv)  # A contender that crashes the process costs only the cells after it.
    return results, not any(is_our_failure(t.contender, t.note) for t in results.timings)


def publish(results: Results, csv: Path) -> None:
    text = table.markdown(results)
    print(text, flush=True)
    write_whole(csv.with_suffix(".md"), text)
    if not results.grid().timings:
        csv.with_suffix(".svg").unlink(missing_ok=True)
        return
    try:
        import chart
    except ImportError as error:
        sys.exit(f"error: the chart needs matplotlib ({error}); install it and run again with --redraw")
    write_whole(csv.with_suffix(".svg"), chart.svg(results.grid()))
    print(f"Results are in {os.path.relpath(csv.parent)}.", file=sys.stderr)


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    csv = args.out / ("backward.csv" if args.backward else "forward.csv")
    try:
        if args.redraw:
            if vars(args) != vars(parser.parse_args(["--redraw", f"--out={args.out}"])) | {"backward": args.backward}:
                parser.error("--redraw draws the whole file, and takes no option but --out and --backward")
            try:
                results, passed = Results.load(csv, args.backward), True
            except ValueError as error:
                parser.error(f"{csv}: {error}")
        else:
            with turns.shared(args.lock) as wait:
                results, passed = measure(parser, args, csv, wait)
        publish(results, csv)
    except OSError as error:
        parser.error(str(error))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
