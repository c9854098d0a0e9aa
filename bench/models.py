"""Runs Hugging Face models with Ferroflash and with PyTorch's attention, and writes models.md.

training: a small Llama's loss curve. perplexity: that of --model, also on a left-padded batch. prefill: the time of
a few layers of Llama 8B's shape. host: the host's time for one eager call. eager: the time of uncompiled generate, BERT
and ViT. step: the time of a Llama's whole training step. Exits with 1 if a perplexity is more than 0.5% off, or a timed
model's result more than 10%. Needs torch, transformers and the ferroflash package.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from compare import ROOT, count, listed, one_of, seconds
from results import write_whole

PARTS = ["training", "perplexity", "prefill", "host", "eager", "step"]
TRAINED = "trained"


@dataclass(frozen=True)
class Sizes:
    steps: int = 200
    batch: int = 16
    length: int = 256
    width: int = 256
    context: int = 512
    prefill_tokens: int = 32768
    prefill_layers: int = 2
    prefill_width: int = 4096


TINY = Sizes(steps=6, batch=2, length=32, width=64, context=32, prefill_tokens=64, prefill_layers=1, prefill_width=512)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shown = " (default: %(default)s)"
    add = parser.add_argument
    add("--parts", type=listed(one_of(PARTS)), default=",".join(PARTS), help="what to run" + shown)
    model = f"a name on the hub, a folder, or `{TRAINED}` for the small Llama, which needs no download"
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help=model + shown)
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is the emulator" + shown)
    add("--tiny", action="store_true", help="sizes that the emulator runs in seconds")
    add("--runs", type=count, default=5, help="timed runs" + shown)
    add("--rest", type=seconds, default=0.25, help="seconds of rest before a prefill's runs" + shown)
    add("--out", type=Path, default=ROOT / "docs/benchmark", help="folder for the results" + shown)
    return parser


def sections(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    """Each section of the report, and whether its check passed."""
    try:
        import torch

        import ferroflash.transformers
        import model_eager
        import model_quality as quality
        import model_speed as speed
        import timing
        from host_time import host_time
        from model_step import training_steps
    except ImportError as error:
        parser.error(f"it needs torch, transformers and the ferroflash package: {error}")
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: PyTorch sees no CUDA device; `--device cpu --tiny` runs on the emulator")
    ferroflash.transformers.register()
    sizes, device = TINY if args.tiny else Sizes(), args.device
    name, context = args.model, sizes.context
    if "perplexity" in args.parts and name != TRAINED:
        try:
            model, tokens = quality.pretrained(name, device)
        except (OSError, ValueError) as error:
            parser.error(f"--model {name} does not load ({str(error).splitlines()[0]}); `{TRAINED}` needs no download")

    yield f"{timing.describe(device)}.", True
    if "training" in args.parts:
        text, trained = quality.training(device, sizes.steps, sizes.batch, sizes.length, sizes.width)
        yield text, True
    if "perplexity" in args.parts:
        if name == TRAINED:
            model, tokens = trained.bfloat16(), list(quality.PAGE.read_bytes())
            name, context = "that Llama after its training", sizes.length
        yield quality.perplexities(model, name, tokens[:context] if args.tiny else tokens, context)
    if "prefill" in args.parts:
        shape = sizes.prefill_tokens, sizes.prefill_layers, sizes.prefill_width
        yield speed.prefill(device, *shape, args.runs, args.rest), True
    if "host" in args.parts:
        yield host_time(device, args.runs), True
    if "eager" in args.parts:
        yield model_eager.eager_models(device, args.tiny, args.runs)
    if "step" in args.parts:
        yield training_steps(device, args.tiny, args.runs)


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    if not args.parts:
        parser.error(f"--parts is empty; expected some of {', '.join(PARTS)}")
    if args.model == TRAINED and "perplexity" in args.parts and "training" not in args.parts:
        parser.error(f"--model {TRAINED} needs training among the --parts")
    texts, status = [], 0
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        for text, passed in sections(parser, args):
            print(text, end="\n\n", flush=True)
            texts.append(text)
            write_whole(args.out / "models.md", "\n\n".join(texts) + "\n")
            status |= not passed
    except OSError as error:
        parser.error(str(error))
    if status:
        print("error: a perplexity is over 0.5%, or a model's result over 10%, from that with sdpa", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
