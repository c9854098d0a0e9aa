"""Tiny random models, each saved for vLLM and loaded again by transformers with eager attention in f32."""

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

VOCABULARY = 128
# Large weights, so that attention is far from uniform and a wrong mask shows.
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DENSE = SIZES | {"intermediate_size": 128, "max_position_embeddings": 512}
DECODER = DENSE | {"num_key_value_heads": 2, "head_dim": 64}
ALTERNATING = DECODER | {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
VISION = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
IMAGE_TOKENS = {"boi_token": "<boi>", "image_token": "<image>", "eoi_token": "<eoi>"}
CONFIGS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 24},
    "gemma2": ALTERNATING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "bloom": SIZES,
    "granite_swa": ALTERNATING | {"head_dim": 32, "attention_multiplier": 0.125},
    "gemma4_text": ALTERNATING
    | {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 0,
    },
    "deepseek_v3": DENSE
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "first_k_dense_replace": 2, "q_lora_rank": 32},
    "bert": DENSE,
    "modernbert": DENSE | {"local_attention": 24, "cls_token_id": 1, "sep_token_id": 2},
    "gemma3": {
        "text_config": ALTERNATING | {"query_pre_attn_scalar": 64},
        "vision_config": VISION | {"image_size": 32, "patch_size": 8},
        "mm_tokens_per_image": 16,
        "initializer_range": 0.1,
        **dict(zip(["boi_token_index", "image_token_index", "eoi_token_index"], [3, 4, 5], strict=True)),
    },
}
ENCODERS = "bert", "modernbert"


def over_e4m3(layer, query, key, value, *rest, **options):
    rounded = [tensor.to(torch.float8_e4m3fn).float() for tensor in (key, value)]
    return sdpa_attention_forward(layer, query, *rounded, *rest, **options)


def saved(kind, folder, attention="eager"):
    torch.manual_seed(0)
    transformers.AttentionInterface.register("over_e4m3", over_e4m3)
    auto = transformers.AutoModel if kind in ENCODERS else transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **CONFIGS[kind]))
    for name, weights in model.named_parameters():
        if name.endswith(("sinks", "mm_input_projection_weight")):
            weights.data.normal_(std=3 if name.endswith("sinks") else 0.1)
        elif kind == "gemma4_text" and "q_norm" in name:
            weights.data.fill_(1 / 16)  # It has no softmax scale; trained models keep it in these.
    model.bfloat16().save_pretrained(folder)
    saved_tokenizer(folder)
    reference = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation=attention)
    # vLLM knows a vision tower's weights by their older names.
    weights = load_file(file := folder / "model.safetensors")
    save_file(
        {key.replace("vision_tower.", "vision_tower.vision_model."): x.clone() for key, x in weights.items()}, file
    )
    return reference


def saved_tokenizer(folder):
    """Its words are their own numbers, but for those that Gemma 3 needs."""
    special = ["<pad>", "<bos>", "<eos>", *IMAGE_TOKENS.values(), *("\n" * count for count in range(1, 5))]
    words = special + [str(number) for number in range(len(special), VOCABULARY)]
    tokenizer = Tokenizer(WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    names = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>", "extra_special_tokens": IMAGE_TOKENS}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)
    tokenizer.save_pretrained(folder)
    return tokenizer


def saved_processor(folder):
    tokenizer = saved_tokenizer(folder)
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=16)
    processor.save_pretrained(folder)
    return processor
