"""Continuous batching: `generate_batch` gives each request the tokens that it gets alone."""

import contextlib
from unittest import mock

import pytest
import torch

transformers = pytest.importorskip("transformers", "5")

from kernel_calls import kernel_calls  # noqa: E402
from tiny_models import models  # noqa: E402

PROMPTS = [list(range(3, 40)), [9, 4, 30], list(range(60, 41, -1))]


def assert_same_tokens(kind, device, context=contextlib.nullcontext):
    ours, eager = models(kind, device)
    settings = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(block_size=16, num_blocks=32, max_batch_tokens=24)
    if kind == "gpt_oss":
        batching.use_cuda_graph = False  # Its eager experts wait for the GPU.
    with kernel_calls() as calls, context():
        results = ours.generate_batch(PROMPTS, settings, batching)
    assert sorted(result.prompt_ids for result in results.values()) == sorted(PROMPTS)
    for result in results.values():
        prompt, reply = result.prompt_ids, result.generated_tokens
        logits = eager(torch.tensor([prompt + reply], device=device)).logits[0, len(prompt) - 1 : -1]
        assert len(reply) == 5
        # Rounding may choose either of two tokens that are nearly as likely.
        assert (logits.amax(-1) - logits[range(5), reply]).max() < 0.01
    assert ours.config._attn_implementation == "ferro"
    return {call.name for call in calls}


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_it_generates_the_tokens_of_eager_attention(device, kind):
    expected = {"flash_attn_varlen_func"} | (
        {"flash_attn_with_kvcache"} if (device, kind) == ("cuda", "llama") else set()
    )
    assert assert_same_tokens(kind, device) == expected


def test_decoding_reads_the_pages():
    """transformers takes that path only on a GPU."""
    name = "transformers.generation.continuous_batching.initialization.is_torch_xpu_available"
    assert "flash_attn_with_kvcache" in assert_same_tokens("llama", "cpu", lambda: mock.patch(name, lambda: True))
