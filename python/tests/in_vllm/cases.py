"""Each case runs a model in the engine, and returns its worst error against transformers and what else it has seen."""

import importlib
import os

import torch
import transformers
import vllm
from PIL import Image

from . import models, setting
from .models import VOCABULARY

TOKENS = torch.randint(10, VOCABULARY, (600,), generator=torch.Generator().manual_seed(1)).tolist()
GREEDY = {"temperature": 0, "max_tokens": 5, "ignore_eos": True, "logprobs": VOCABULARY, "detokenize": False}


def engine(reference, folder, device, graphs="FULL", **changes):
    # A class that is registered by name gets inspected in a new process, which imports everything again.
    name = reference.config.architectures[0]
    own = vllm.ModelRegistry.models[name]
    vllm.ModelRegistry.register_model(name, getattr(importlib.import_module(own.module_name), own.class_name))
    options = {"dtype": "float16", "max_model_len": 384, "max_logprobs": VOCABULARY}
    return vllm.LLM(str(folder), **options | setting.options(device, graphs) | changes)


def log_probabilities(result):
    return torch.tensor([[step[token].logprob for token in range(VOCABULARY)] for step in result.outputs[0].logprobs])


def worst_error(reference, result, **inputs):
    prompt, reply = result.prompt_token_ids, list(result.outputs[0].token_ids)
    with torch.no_grad():
        logits = reference(torch.tensor([prompt + reply]), **inputs).logits[0, len(prompt) - 1 : -1]
    return float((log_probabilities(result) - logits.log_softmax(-1)).abs().max())


def generate(llm, prompts, **changes):
    sampling = vllm.SamplingParams(**GREEDY | changes)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)


def decoder(kind, attention="eager", chunk=32, **changes):
    """A prompt of three chunks among short ones, and then one that starts with it."""

    def run(folder, device):
        reference, long = models.saved(kind, folder, attention), TOKENS[: 2 * chunk + 6]
        options = {"max_num_batched_tokens": chunk, "enable_chunked_prefill": True, "enable_prefix_caching": True}
        llm = engine(reference, folder, device, **options | changes)
        results = generate(llm, [TOKENS[400:405], long, TOKENS[410:443]])
        results += generate(llm, [long + TOKENS[450:459], TOKENS[460:461]])
        assert results[3].num_cached_tokens >= 2 * chunk - 16, "the prefix cache missed"
        return max(worst_error(reference, result) for result in results)

    return run


class Proposer:
    """Drafts from `Proposer.replies`, with the third of each four tokens wrong."""

    replies = ()

    def __init__(self, config):
        self.count = config.speculative_config.num_speculative_tokens

    def load_model(self, *_):
        pass

    def propose(self, sampled, lengths, tokens, **_):
        return [self.draft(tokens[i, : lengths[i]].tolist()) if new else [] for i, new in enumerate(sampled)]

    def draft(self, known):
        whole = next((reply for reply in self.replies if reply[: len(known)] == known), [])
        return [token ^ (place % 4 == 2) for place, token in enumerate(whole)][len(known) :][: self.count]


def speculation(folder, device):
    reference, prompts = models.saved("llama", folder), [TOKENS[:20], TOKENS[30:67]]
    greedy = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    Proposer.replies = [reference.generate(torch.tensor([prompt]), **greedy)[0].tolist() for prompt in prompts]
    drafts = {"method": "custom_class", "model": f"{__name__}.Proposer", "num_speculative_tokens": 3}
    llm = engine(reference, folder, device, "FULL_DECODE_ONLY", speculative_config=drafts, disable_log_stats=False)
    results = generate(llm, prompts, max_tokens=12)
    counts = {metric.name: metric.value for metric in llm.get_metrics() if hasattr(metric, "value")}
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]
    return max(worst_error(reference, result) for result in results)


def encoder(kind):
    def run(folder, device):
        reference, prompts = models.saved(kind, folder), [TOKENS[:70], TOKENS[70:73], TOKENS[80:113]]
        pooling = vllm.config.PoolerConfig(seq_pooling_type="MEAN", use_activation=False)
        llm = engine(reference, folder, device, "NONE", runner="pooling", pooler_config=pooling)
        results = llm.embed([{"prompt_token_ids": prompt} for prompt in prompts], use_tqdm=False)
        expected = torch.stack([reference(torch.tensor([prompt]))[0][0].mean(0).detach() for prompt in prompts])
        return float((torch.tensor([result.outputs.embedding for result in results]) - expected).abs().max())

    return run


def image(folder, device):
    """Its 16 tokens see each other."""
    reference, processor = models.saved("gemma3", folder), models.saved_processor(folder)
    llm = engine(reference, folder, device, dtype="bfloat16", limit_mm_per_prompt={"image": 1})
    picture = Image.fromarray(torch.randint(256, (32, 32, 3), dtype=torch.uint8).numpy())
    prompt = {"prompt_token_ids": [*TOKENS[:9], 3, *TOKENS[9:14]], "multi_modal_data": {"image": picture}}
    prompts = [{"prompt_token_ids": TOKENS[20:45]}, prompt]
    text, result = llm.generate(prompts, vllm.SamplingParams(**GREEDY), use_tqdm=False)
    is_image = torch.tensor([result.prompt_token_ids + list(result.outputs[0].token_ids)]) == 4
    assert is_image.sum() == 16
    pixels = processor.image_processor(picture, return_tensors="pt").pixel_values
    inputs = {"pixel_values": pixels, "token_type_ids": is_image.long()}
    return max(worst_error(reference, text), worst_error(reference, result, **inputs))


def cross_attention(_, device):
    """Whisper's real weights, over a second of noise."""
    name, sound = "openai/whisper-tiny", (0.1 * torch.randn(16000, generator=torch.Generator().manual_seed(0))).numpy()
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(name, attn_implementation="eager")
    llm = engine(reference, name, device, "NONE", max_num_batched_tokens=1536, kv_cache_memory_bytes=64 << 20)
    prompt = {"prompt": "<|startoftranscript|><|en|><|transcribe|>", "multi_modal_data": {"audio": (sound, 16000)}}
    (result,) = llm.generate(prompt, vllm.SamplingParams(**GREEDY | {"logprobs": 5}), use_tqdm=False)
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16000, return_tensors="pt")
    tokens = torch.tensor([result.prompt_token_ids + list(result.outputs[0].token_ids)])
    expected = reference(**features, decoder_input_ids=tokens).logits[0, -6:-1].detach().log_softmax(-1)
    steps = zip(result.outputs[0].logprobs, expected, strict=True)
    return max(abs(own.logprob - float(row[token])) for step, row in steps for token, own in step.items())


def invariance(folder, device):
    """The difference between a request alone and among others."""
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    reference = models.saved("llama", folder)
    llm = engine(reference, folder, device, max_model_len=512, enable_prefix_caching=False)
    (alone,), (_, among, _) = generate(llm, [TOKENS[:400]]), generate(llm, [TOKENS[400:], TOKENS[:400], TOKENS[5:8]])
    assert worst_error(reference, alone) < 0.02
    return float((log_probabilities(alone) - log_probabilities(among)).abs().max())


CASES = {
    "plain": decoder("llama"),
    "compiled": decoder("llama", graphs=None),
    "window": decoder("mistral"),
    "softcap": decoder("gemma2", dtype="bfloat16"),
    "alibi": decoder("bloom"),
    "sinks": decoder("granite_swa"),
    "e4m3": decoder("llama", "over_e4m3", kv_cache_dtype="fp8"),
    "dim 512": decoder("gemma4_text", dtype="bfloat16"),
    "mla": decoder("deepseek_v3", chunk=144, graphs="FULL_DECODE_ONLY"),
    "speculation": speculation,
    "encoder": encoder("bert"),
    "encoder with a window": encoder("modernbert"),
    "cross-attention": cross_attention,
    "image": image,
    "invariance": invariance,
}
