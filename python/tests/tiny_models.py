"""Tiny random models in f16 with attn_implementation="ferroflash", and their twins with eager attention in f32."""

import copy
import importlib

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import ferroflash.transformers
from kernel_calls import kernel_calls

ferroflash.transformers.register()

LENGTH = 12
# Large weights, so that attention is far from uniform and a wrong mask shows.
COMMON = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
COMMON |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
DECODER = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 16}
CONFIGS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 4},
    "gemma2": DECODER | {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gpt_oss": DECODER | {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen2_moe": DECODER | {"mlp_only_layers": [0, 1]},  # It builds a mask with a window of 0, which no layer uses.
    "gemma4_text": DECODER
    | {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 1, "sliding_window": 4}
    | {"layer_types": ["sliding_attention", "full_attention"], "vocab_size_per_layer_input": 64},
    "gpt2": {},
    "bert": {"intermediate_size": 32},
    "modernbert": {"intermediate_size": 32, "local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.2, "forced_eos_token_id": None},
}
PADDINGS = {
    "none": ["111111111111", "111111111111"],
    "left": ["000001111111", "111111111111"],
    "right": ["111111111111", "111111100000"],
    "both": ["001111111000", "011111111111"],
    "holes": ["110011110111", "011111111100"],
}


def has_interface(kind):
    name = kind.removesuffix("_text")
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    return hasattr(module, "ALL_ATTENTION_FUNCTIONS")


def models(kind, device, auto=AutoModelForCausalLM, **changes):
    if not has_interface(kind):
        pytest.skip(f"{kind} has attention of its own in transformers {transformers.__version__}")
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **COMMON | CONFIGS[kind] | changes)
    ours = auto.from_config(copy.deepcopy(config), attn_implementation="ferroflash").half()
    eager = auto.from_config(config, attn_implementation="eager")
    eager.load_state_dict(ours.state_dict())
    for model in (ours, eager) if kind == "gpt_oss" and hasattr(ours, "set_experts_implementation") else ():
        model.set_experts_implementation("eager")
    return ours.to(device).eval(), eager.to(device).eval()


def tokens(device, batch=2, length=LENGTH):
    return torch.randint(3, 64, (batch, length), generator=torch.Generator().manual_seed(1)).to(device)


def padding(name, device):
    return torch.tensor([list(map(int, row)) for row in PADDINGS[name]], device=device)


def on_kernels(function, /, *args, **kwargs):
    """Calls it, and requires that this reaches our kernels."""
    with kernel_calls() as calls:
        result = function(*args, **kwargs)
    assert calls
    return result


def assert_near(ours, expected, tolerance=0.02):
    """Row by row, in norm."""
    errors = (ours.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < tolerance


def assert_same_pass(ours, eager, kept, call=on_kernels, **inputs):
    """Compares the kept tokens' outputs with and without autograd, and the gradients."""
    results = [call(ours, **inputs)[0][kept], eager(**inputs)[0][kept]]
    assert_near(*results)
    with torch.no_grad():
        assert_near(call(ours, **inputs)[0][kept], results[1])
    weights = torch.randn_like(results[1])
    for result in results:
        (result * weights).sum().backward()
    for (name, mine), theirs in zip(ours.named_parameters(), eager.parameters(), strict=True):
        if theirs.grad is not None and (theirs.ndim == 2 or name.endswith("sinks")):
            assert_near(mine.grad.flatten(), theirs.grad.flatten(), 0.04)


def assert_same_generation(ours, eager, call=on_kernels, **options):
    """Ours is made to follow the tokens of eager attention, and must give the logits of every step."""
    options |= {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    expected = eager.generate(**options | {"cache_implementation": None, "compile_config": None})
    result = call(
        ours.generate, **options, prefix_allowed_tokens_fn=lambda row, ids: [expected.sequences[row, len(ids)].item()]
    )
    assert_near(torch.stack(result.logits), torch.stack(expected.logits))
