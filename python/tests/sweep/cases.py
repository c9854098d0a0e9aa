"""The inputs that a model is tried on, guessed from the arguments that it takes."""

import contextlib
import inspect
from dataclasses import dataclass, replace

import torch

LENGTH, PADDING = 20, 7
PACKED_LENGTHS = [12, 8]


@dataclass
class Case:
    inputs: dict
    # The positions whose outputs count, as (batch, length); None for all.
    kept: torch.Tensor | None = None
    # For padded sound, whose outputs are fewer than its samples: the first half is surely no padding.
    first_half: bool = False
    generates: bool = False
    learns: bool = False


def cases(model):
    torch.manual_seed(1)
    names = inspect.signature(model.forward).parameters
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", None) or 200
    ids = torch.randint(4, min(200, vocabulary), (2, LENGTH))
    decoder = {"decoder_input_ids": ids[:, :11].flip(0)} if "decoder_input_ids" in names else {}
    if "input_ids" in names:
        found = _text(model, names, ids, decoder)
    elif model.main_input_name in ("input_values", "input_features"):
        found = _sound(model, names, decoder)
    else:
        found = {"plain": Case(_pictures(model, names))}
    return found | {"gradients": replace(found.get("right", found["plain"]), learns=True)}


def _text(model, names, ids, decoder):
    right = torch.ones_like(ids)
    right[1, -PADDING:] = 0
    left = right.flip(1)
    is_contrastive = "pixel_values" in names and not model.can_generate() and hasattr(model, "get_text_features")
    inputs = {"input_ids": ids} | decoder
    if is_contrastive:
        inputs |= _pictures(model, names)
        if isinstance(end := getattr(model.config.get_text_config(), "eos_token_id", None), int):
            ids[:, LENGTH - PADDING - 1] = end  # Where CLIP pools.
    found = {"plain": Case(inputs), "right": Case(inputs | {"attention_mask": right}, None if decoder else right)}
    if is_contrastive:
        return found
    found["left"] = Case(inputs | {"attention_mask": left}, None if decoder else left)
    if model.can_generate():
        prompt = {"input_ids": ids, "attention_mask": right if decoder else left}
        found["generate"] = Case(prompt, generates=True)
        found["static"] = Case(prompt | {"cache_implementation": "static", "disable_compile": True}, generates=True)
        if not decoder and "position_ids" in names and not hasattr(model.config, "vision_config"):
            positions = torch.cat([torch.arange(length) for length in PACKED_LENGTHS])[None]
            found["packed"] = Case({"input_ids": ids[:1], "position_ids": positions, "use_cache": False})
    if "pixel_values" in names:
        # The guess at a model's image inputs may be wrong. The sample names the models for which it must be right.
        with contextlib.suppress(Exception):
            found["images"] = Case(_text_with_images(model, names, ids) | decoder)
    return found


def _text_with_images(model, names, ids):
    inputs = {name: value.to(model.device) for name, value in _pictures(model, names).items()}
    with torch.no_grad():
        features = model.get_image_features(**inputs)
    count = sum(part.numel() // part.shape[-1] for part in getattr(features, "pooler_output", features)) // 2
    if count >= 80:
        raise MemoryError(f"an image has {count} tokens")
    token = model.config.image_token_id
    ids = torch.cat([ids[:, :9], torch.full((2, count), token), ids[:, 9:]], 1)
    kinds = {name: (ids == token).long() for name in ("mm_token_type_ids", "token_type_ids") if name in names}
    return inputs | kinds | {"input_ids": ids}


def _pictures(model, names):
    """Two images, or one video."""
    vision = getattr(model.config, "vision_config", None) or model.config
    patch = getattr(vision, "patch_size", 16)
    patch = patch if isinstance(patch, int) else patch[-1]
    size = getattr(vision, "image_size", None) or 4 * patch
    size = (size, size) if isinstance(size, int) else tuple(size)
    for grid in ("image_grid_thw", "grid_thw"):
        if grid in names:
            patches = torch.randn(32, 3 * getattr(vision, "temporal_patch_size", 1) * patch**2)
            name = "pixel_values" if "pixel_values" in names else "hidden_states"
            return {name: patches, grid: torch.tensor([[1, 4, 4]] * 2)}
    if "spatial_shapes" in names:
        return {
            "pixel_values": torch.randn(2, 16, 3 * patch**2),
            "spatial_shapes": torch.tensor([[4, 4], [2, 4]]),
            "pixel_attention_mask": (torch.arange(16) < torch.tensor([[16], [8]])).int(),
        }
    if hasattr(vision, "num_frames") and "input_ids" not in names:
        return {"pixel_values": torch.randn(1, vision.num_frames, 3, *size)}
    pixels = torch.randn(2, getattr(vision, "num_channels", 3), *size)
    if "image_sizes" in names and "pixtral" in vision.model_type:
        return {"pixel_values": pixels, "image_sizes": torch.tensor([size] * 2)}
    return {"pixel_values": pixels[:, None] if "pixel_attention_mask" in names and "input_ids" in names else pixels}


def _sound(model, names, decoder):
    config, name = model.config, model.main_input_name
    encoder = getattr(config, "encoder_config", config)
    bins = getattr(encoder, "num_mel_bins", None) or getattr(encoder, "feature_projection_input_dim", 80)
    has_fixed_length = hasattr(config, "max_source_positions")
    if hasattr(config, "frequency_stride"):
        sound = torch.randn(1, config.max_length, bins)
    elif name == "input_values":
        sound = torch.randn(2, 6400)
    else:
        sound = torch.randn(2, bins, 48) if has_fixed_length else torch.randn(2, 96, bins)
    found = {"plain": Case({name: sound} | decoder)}
    if "attention_mask" in names and not has_fixed_length:
        kept = torch.ones(sound.shape[:2], dtype=torch.long)
        kept[-1, sound.shape[1] * 2 // 3 :] = 0
        found["right"] = Case({name: sound, "attention_mask": kept} | decoder, first_half=not decoder)
    return found
