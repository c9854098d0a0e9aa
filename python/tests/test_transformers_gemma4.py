"""Gemma 4, whose global layers have heads of 512."""

import pytest

transformers = pytest.importorskip("transformers")
pytest.importorskip("transformers.models.gemma4")

from kernel_calls import kernel_calls  # noqa: E402
from tiny_models import assert_same_generation, assert_same_pass, models, padding, tokens  # noqa: E402


def on_wide_heads(function, /, *args, **kwargs):
    with kernel_calls() as calls:
        result = function(*args, **kwargs)
    assert {call.args[0].shape[-1] for call in calls} == {256, 512}
    return result


@pytest.mark.parametrize("shares", [False, True], ids=["apart", "keys are values"])
def test_it_matches_eager(device, shares):
    ours, eager = models("gemma4_text", device, attention_k_eq_v=shares)
    for model in (ours, eager):
        for name, weights in model.named_parameters():
            if "q_norm" in name:
                weights.data.fill_(1 / 16)  # It has no softmax scale; trained models keep it in these.
    inputs = {"input_ids": tokens(device), "attention_mask": padding("left", device)}
    assert_same_pass(ours, eager, inputs["attention_mask"].bool(), on_wide_heads, **inputs)
    assert_same_generation(ours, eager, on_wide_heads, **inputs)
