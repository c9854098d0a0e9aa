"""Models with attn_implementation="ferroflash" compute what they do with eager attention, or with "sdpa"."""

import pytest
import torch

pytest.importorskip("transformers")

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from tiny_models import (
    LENGTH,
    PADDINGS,
    assert_near,
    assert_same_generation,
    assert_same_pass,
    models,
    on_kernels,
    padding,
    tokens,
)


@pytest.mark.parametrize(
    ("kind", "pads"),
    [
        *(("llama", pads) for pads in PADDINGS),
        *((kind, pads) for kind in ("mistral", "gemma2", "gpt_oss") for pads in ("none", "both")),
        ("gpt2", "left"),
        ("qwen2_moe", "holes"),
    ],
)
def test_decoders(device, kind, pads):
    mask = padding(pads, device)
    assert_same_pass(*models(kind, device), mask.bool(), input_ids=tokens(device), attention_mask=mask)


@pytest.mark.parametrize(
    ("kind", "pads"),
    [("bert", "none"), ("bert", "both"), ("bert", "holes"), ("modernbert", "none"), ("modernbert", "both")],
)
def test_encoders(device, kind, pads):
    mask = padding(pads, device)
    assert_same_pass(*models(kind, device, AutoModel), mask.bool(), input_ids=tokens(device), attention_mask=mask)


@pytest.mark.parametrize("length", [5, LENGTH])
def test_cross_attention(device, length):
    inputs = {"input_ids": tokens(device), "attention_mask": padding("right", device)}
    targets = tokens(device, length=length)
    assert_same_pass(*models("bart", device, AutoModelForSeq2SeqLM), targets > 0, decoder_input_ids=targets, **inputs)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("how", ["positions", "positions with a cache", "offsets"])
def test_packed_batches(device, kind, how):
    ours, eager = models(kind, device)
    ids, lengths = tokens(device, 1), [3, 1, 8]
    inputs = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None].to(device)}
    if how == "offsets":
        offsets = torch.tensor([0, 3, 4, 12], dtype=torch.int32, device=device)
        inputs = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 8, "max_length_k": 8}
    expected = torch.cat([eager(part).logits for part in ids.split(lengths, 1)], 1)
    assert_near(on_kernels(ours, ids, use_cache=how == "positions with a cache", **inputs).logits, expected)


def test_several_packed_rows(device):
    ids = tokens(device)
    positions = torch.tensor([[*range(5), *range(7)], [*range(7, 10), *range(9)]], device=device)
    assert_same_pass(*models("llama", device), ids > 0, input_ids=ids, position_ids=positions, use_cache=False)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize(
    ("kind", "pads"),
    [("llama", "none"), ("llama", "left"), ("mistral", "left"), ("gpt_oss", "left"), ("bart", "right")],
)
def test_generate(device, kind, pads, cache):
    ours, eager = models(kind, device, AutoModelForSeq2SeqLM if kind == "bart" else AutoModelForCausalLM)
    inputs = {"input_ids": tokens(device), "attention_mask": padding(pads, device)}
    assert_same_generation(ours, eager, **inputs, cache_implementation=cache, disable_compile=True)


@pytest.mark.parametrize("cache", [None, "static"])
def test_generate_with_padding_between_turns(device, cache):
    inputs = {"input_ids": tokens(device), "attention_mask": padding("holes", device)}
    inputs["attention_mask"][:, -1] = 1
    options = {"cache_implementation": cache, "disable_compile": True, "prefill_chunk_size": 7}
    assert_same_generation(*models("llama", device), **inputs, **options)


def test_dropout(device):
    ours, _ = models("llama", device, attention_dropout=0.5)
    inputs = {"input_ids": tokens(device), "attention_mask": padding("left", device)}

    @torch.no_grad()
    def run(seed):
        torch.manual_seed(seed)
        return on_kernels(ours, **inputs).logits[:, -1]

    assert torch.equal(run(0), run(1))
    ours.train()
    assert torch.equal(run(0), run(0))
    assert not torch.allclose(run(0), run(1), atol=0.1)


@pytest.mark.parametrize("pads", ["both", "holes"])
def test_an_encoder_s_padding_tokens_see_the_kept_ones(device, pads):
    ids = tokens(device)
    assert_same_pass(*models("bert", device, AutoModel), ids > 0, input_ids=ids, attention_mask=padding(pads, device))


@pytest.mark.parametrize("pads", [None, "none", "left"])
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_positions_do_not_cut_a_row_because_of_another(device, kind, pads):
    ours, sdpa = models(kind, device, AutoModel)
    sdpa.set_attn_implementation("sdpa")
    mask, positions = padding(pads or "none", device), torch.arange(LENGTH, device=device).expand(2, -1) % 6
    inputs = {"input_ids": tokens(device), "attention_mask": pads and mask, "position_ids": positions}
    assert_same_pass(ours, sdpa, mask.bool(), **inputs)


@pytest.mark.parametrize(("kind", "has_mask"), [("bert", False), ("llama", True)])
def test_a_single_row_is_packed_as_for_flash_attn(device, kind, has_mask):
    ours, eager = models(kind, device, AutoModel)
    ids, positions = tokens(device, 1), torch.arange(LENGTH, device=device)[None] % 6
    result = on_kernels(ours, ids, attention_mask=torch.ones_like(ids) if has_mask else None, position_ids=positions)
    assert_near(result[0].view(2, 6, -1), eager(ids.view(2, 6))[0])


@pytest.mark.parametrize("pads", ["none", "both", "holes"])
@pytest.mark.parametrize(("kind", "causal"), [("llama", False), ("bert", True)])
def test_a_layer_s_is_causal_is_obeyed(device, kind, causal, pads):
    """With padding "sdpa" ignores it, so the reference is each row alone."""
    ours, sdpa = models(kind, device, AutoModel)
    sdpa.set_attn_implementation("sdpa")
    for module in [*ours.modules(), *sdpa.modules()]:
        if hasattr(module, "is_causal"):
            module.is_causal = causal
    ids, kept = tokens(device), padding(pads, device).bool()
    positions = (kept.cumsum(1) - 1).clamp(min=0)
    expected = torch.cat([sdpa(row[keep][None])[0][0] for row, keep in zip(ids, kept, strict=True)])
    for grad in (False, True):
        with torch.set_grad_enabled(grad):
            assert_near(on_kernels(ours, ids, attention_mask=kept, position_ids=positions)[0][kept], expected)


def test_a_config_that_makes_a_decoder_bidirectional(device):
    ours, eager = models("llama", device, is_causal=False)
    mask = padding("both", device)
    assert_same_pass(ours, eager, mask.bool(), input_ids=tokens(device), attention_mask=mask)


@pytest.mark.parametrize("kind", ["llama", "bert", "modernbert"])
def test_padding_gets_no_stray_gradient(device, kind):
    """No sequence holds the keys before the first run, or after the last."""
    ours, _ = models(kind, device, AutoModel)
    kept = padding("both", device).bool()
    kept[1, -3:] = False
    embeds = ours.get_input_embeddings()(tokens(device)).detach().requires_grad_()
    torch.use_deterministic_algorithms(True, warn_only=True)  # Fills new memory with NaN.
    try:
        on_kernels(ours, inputs_embeds=embeds, attention_mask=kept)[0][kept].pow(3).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert embeds.grad[kept].isfinite().all()
    assert not embeds.grad[~kept].any()


def test_a_row_of_padding_alone_harms_no_other(device):
    mask = padding("left", device) * torch.tensor([[1], [0]], device=device)
    assert_same_pass(*models("llama", device), mask.bool(), input_ids=tokens(device), attention_mask=mask)


def test_an_image_does_not_see_another(device):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model("pixtral", **sizes, head_dim=16, image_size=8, patch_size=2, initializer_range=0.2)
    model = AutoModel.from_config(config, attn_implementation="eager").to(device).eval()
    images = torch.randn(2, 3, 8, 8, device=device)
    expected = torch.cat([model(image[None], [(8, 8)])[0] for image in images], 1)
    model.half().set_attn_implementation("ferroflash")
    assert_near(on_kernels(model, images.half(), [(8, 8)] * 2)[0], expected)
