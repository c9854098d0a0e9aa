"""Reads the files that `capture_layers.py` writes."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from cases import Shape


def shape(path: Path) -> Shape:
    """Raises ValueError if the file is not a captured layer."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            q, k, v = (file.get_slice(name).get_shape() for name in "qkv")
        (_, queries, heads, head_dim), (_, keys, kv_heads, _), (_, _, _, value_dim) = q, k, v
        causal, scale = metadata["causal"].lower() == "true", float(metadata["scale"])
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        wanted = "q, k and v of (1, length, heads, dim), and the metadata scale and causal"
        raise ValueError(f"cannot read {path} ({error}); expected a safetensors file with {wanted}") from error
    return Shape(1, queries, keys, heads, kv_heads, head_dim, value_dim, causal, scale=scale)


def tensors(path: Path, device: str) -> list[Tensor]:
    """The q, k and v of its first sequence."""
    file = load_file(path)
    return [file[name][:1].to(device) for name in "qkv"]
