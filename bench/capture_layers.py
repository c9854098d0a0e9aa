"""Saves the queries, keys and values that a Hugging Face text or image model gives its attention.

Without --model it captures the layers that cases.json lists, for workloads.py. A layer's number counts the calls of
attention from 0, so a decoder's layers follow the encoder's, and cross-attention has numbers of its own. Each file has
q, k and v of (1, length, heads, dim), and the metadata scale and causal.

Needs torch, transformers and safetensors, and for images pillow. Models are downloaded on first use.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from cases import DATA, layer_file
from compare import ROOT, count, listed

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
RECORDING = "recording"
PAGE, PIXELS, TOKENS = ROOT / "scripts/page.txt", 224, 2048


@dataclass(frozen=True)
class Layer:
    """One call of attention, after any rotary embedding."""

    tensors: dict[str, Tensor]
    scale: float
    causal: bool
    has_other_mask: bool


def record(model: Any, inputs: dict[str, Tensor]) -> list[Layer]:
    """Runs a model that was loaded with the implementation `RECORDING`."""
    layers = []

    def attend(module: object, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> object:
        causal = getattr(module, "is_causal", False) if options.get("is_causal") is None else options["is_causal"]
        tensors = {name: x.transpose(1, 2) for name, x in zip("qkv", (q, k, v), strict=True)}
        layers.append(Layer(tensors, options.get("scaling") or q.shape[-1] ** -0.5, bool(causal), mask is not None))
        return sdpa_attention_forward(module, q, k, v, mask, **options | {"is_causal": bool(causal)})

    transformers.AttentionInterface.register(RECORDING, attend)
    with torch.no_grad():
        model(**inputs)
    return layers


def load(name: str) -> Any:
    transformers.AttentionInterface.register(RECORDING, sdpa_attention_forward)
    transformers.AttentionMaskInterface.register(RECORDING, sdpa_mask)
    try:
        return transformers.AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation=RECORDING)
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(f"cannot load --model {name} ({error}); expected a Hugging Face name or a folder") from error


def text_inputs(name: str, path: Path, tokens: int) -> dict[str, Tensor]:
    try:
        text = path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"cannot read --text {path} ({error}); expected a UTF-8 file") from error
    if not text.strip():
        raise ValueError(f"--text {path} is empty; expected some text")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = min(tokens, tokenizer.model_max_length)
    return {"input_ids": tokenizer(text, truncation=True, max_length=tokens, return_tensors="pt").input_ids}


def image_inputs(name: str, path: Path | None, pixels: int) -> dict[str, Tensor]:
    from PIL import Image

    try:
        if path is None:
            from skimage.data import chelsea  # A cat, by Stefan van der Walt, under CC0.
        image = Image.open(path) if path else Image.fromarray(chelsea())
    except ImportError as error:
        raise ValueError("--image is missing; expected a photo, or scikit-image for its sample") from error
    except OSError as error:
        raise ValueError(f"cannot read --image {path} ({error}); expected a photo") from error
    settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
    mean, deviation = (torch.tensor(settings.get(key, 0.5)) for key in ("image_mean", "image_std"))
    samples = torch.frombuffer(bytearray(image.convert("RGB").resize((pixels, pixels)).tobytes()), dtype=torch.uint8)
    return {"pixel_values": ((samples.view(1, pixels, pixels, 3) / 255 - mean) / deviation).permute(0, 3, 1, 2)}


def save(layer: Layer, path: Path, dtype: torch.dtype) -> None:
    partial = path.with_suffix(".partial")
    tensors = {name: tensor.to(dtype).contiguous().clone() for name, tensor in layer.tensors.items()}
    save_file(tensors, partial, {"scale": str(layer.scale), "causal": str(layer.causal).lower()})
    partial.replace(path)
    print(f"ferroflash run --input {path} --scale {layer.scale:.9g}" + (" --causal" if layer.causal else ""))
    if layer.has_other_mask:
        print(f"note: the layer has a mask of its own, which {path} does not hold", file=sys.stderr)


def capture(entry: dict[str, Any], args: argparse.Namespace) -> None:
    """Raises ValueError for bad input."""
    name, model = entry["model"], load(entry["model"])
    is_for_images = model.main_input_name == "pixel_values"
    if not is_for_images and model.main_input_name != "input_ids":
        raise ValueError(f"--model {name} reads {model.main_input_name}; expected a model of text or of images")
    for flag in ["text", "tokens"] if is_for_images else ["image", "pixels"]:
        if args.model and getattr(args, flag):
            raise ValueError(
                f"--{flag} is {getattr(args, flag)}, but {name} reads {model.main_input_name}; expected none"
            )
    if is_for_images:
        inputs = image_inputs(name, args.image, entry.get("pixels") or PIXELS)
    else:
        tokens = min(entry.get("tokens") or TOKENS, getattr(model.config, "max_position_embeddings", sys.maxsize))
        inputs = text_inputs(name, args.text or ROOT / entry.get("text", PAGE), tokens)
    layers = record(model, inputs)
    if not layers:
        raise ValueError(f"--model {name} makes no call of attention; expected one that uses AttentionInterface")
    numbers = entry["layers"] or range(len(layers))
    if max(numbers) >= len(layers):
        raise ValueError(f"--layers has {max(numbers)}; expected 0 to {len(layers) - 1} for {name}")
    for number in numbers:
        save(layers[number], layer_file(args.out, name, number), DTYPES[args.dtype])


def index(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer of 0 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--out", type=Path, default=ROOT / "target/layers", help="folder for the files (default: %(default)s)")
    add("--model", help="a Hugging Face name or a folder (default: those of cases.json)")
    add("--layers", type=listed(index), help="with --model: the layers to save (default: all)")
    add("--tokens", type=count, help=f"with --model: at most so many, and the model's limit (default: {TOKENS})")
    add("--pixels", type=count, help=f"with --model: the image's side (default: {PIXELS})")
    add("--text", type=Path, help="a UTF-8 file (default: that of cases.json; with --model, scripts/page.txt)")
    add("--image", type=Path, help="a photo (default: scikit-image's cat)")
    add("--dtype", choices=DTYPES, default="bf16", help="type of the tensors (default: %(default)s)")
    args = parser.parse_args()
    for flag in ("layers", "tokens", "pixels"):
        if not args.model and getattr(args, flag):
            parser.error(f"--{flag} is {getattr(args, flag)}; expected --model with it")
    own = {name: getattr(args, name) for name in ("model", "layers", "tokens", "pixels")}
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        for entry in [own] if args.model else DATA["layers"]:
            capture(entry, args)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
