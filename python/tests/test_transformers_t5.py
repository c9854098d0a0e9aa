"""T5-small with its real weights, which the test downloads. Its logits are not scaled, and it has a learned bias."""

import os

import pytest

pytest.importorskip("transformers")

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from tiny_models import has_interface, on_kernels

MODEL = os.environ.get("FERROFLASH_T5", "google-t5/t5-small")
PROMPTS = ["translate English to German: The house is wonderful.", "translate English to French: Thank you"]


@pytest.mark.skipif(not has_interface("t5"), reason="this T5 has attention of its own")
def test_t5_small_generates_the_tokens_of_eager_attention(device):
    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForSeq2SeqLM.from_pretrained(MODEL, attn_implementation="eager").to(device)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be loaded: {error}")
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)
    expected = model.generate(**inputs, max_new_tokens=12)
    model.bfloat16().set_attn_implementation("ferroflash")
    tokens = on_kernels(model.generate, **inputs, max_new_tokens=12)
    assert tokens.tolist() == expected.tolist()
    assert tokenizer.decode(tokens[0], skip_special_tokens=True) == "Das Haus ist wunderbar."
