"""Masks that a caller or a model makes itself are recognised as patterns, or taken as they are."""

from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

pytest.importorskip("transformers")

from transformers import AttentionInterface, AutoModel, masking_utils

from tiny_models import LENGTH, assert_near, assert_same_pass, models, on_kernels, padding, tokens


def tensor_mask(name, device):
    """(batch, 1, queries, keys), and the queries that count."""
    query, key = torch.arange(LENGTH, device=device)[:, None], torch.arange(LENGTH, device=device)
    kept = padding("holes" if "holes" in name else "both" if "padded" in name else "none", device).bool()
    seen = kept[:, None, None].expand(-1, -1, LENGTH, -1)
    for word, rule in [
        ("causal", key <= query),
        ("window", (query - key).abs() < 3),
        ("blocks", query // 5 == key // 5),
    ]:
        seen = seen & rule if word in name else seen
    return seen, kept


def additive(seen):
    return torch.zeros(seen.shape, dtype=torch.float16, device=seen.device).masked_fill(~seen, -65504)


@pytest.mark.parametrize(
    "name",
    [
        *("full", "padded", "holes", "causal", "causal padded", "causal holes"),
        *("blocks", "causal blocks", "window", "causal window padded"),
    ],
)
def test_tensors_that_are_patterns(device, name):
    ours, eager = models("llama", device)
    ids, (seen, kept) = tokens(device), tensor_mask(name, device)
    assert_same_pass(ours, eager, kept, input_ids=ids, attention_mask=additive(seen))
    assert torch.equal(ours(ids, attention_mask=seen).logits, ours(ids, attention_mask=additive(seen)).logits)


def test_a_tensor_that_is_overwritten_is_read_again(device):
    (ours, eager), (other, _) = models("llama", device), models("llama", device)
    ids, buffer = tokens(device), additive(tensor_mask("full", device)[0])
    for model, name in [(ours, "causal"), (ours, "blocks"), (other, "causal"), (ours, "window")]:
        buffer.copy_(additive(tensor_mask(name, device)[0]))
        assert_near(on_kernels(model, ids, attention_mask=buffer).logits, eager(ids, attention_mask=buffer).logits)


@pytest.mark.parametrize("many_queries", [LENGTH, 1000], ids=["blocks", "booleans"])
def test_tensors_that_are_no_pattern(device, many_queries, monkeypatch):
    monkeypatch.setattr("ferroflash.transformers._plan.MANY_QUERIES", many_queries)
    ours, eager = models("llama", device)
    ids, causal = tokens(device), tensor_mask("causal", device)[0]
    position = torch.arange(LENGTH, device=device)
    for seen in [
        causal | (position < 4),
        torch.cat([causal, causal.mT], 1),
        causal & (position % 2 == position[:, None] % 2),
    ]:
        expected = eager(ids, attention_mask=additive(seen)).logits
        for mask in (seen, additive(seen)):
            assert_near(on_kernels(ours, ids, attention_mask=mask).logits, expected)


def test_a_tensor_of_numbers_is_added_and_learned(device):
    ours, eager = models("llama", device)
    ids, masks = tokens(device), torch.randn(1, 1, LENGTH, LENGTH, device=device).repeat(2, 1, 1, 1, 1)
    for model, mask in zip((partial(on_kernels, ours), eager), masks.requires_grad_(), strict=True):
        model(ids, attention_mask=mask).logits.square().sum().backward()
    assert_near(*masks.grad.flatten(1))


@pytest.mark.parametrize("kind", ["mistral", "modernbert"])
def test_padding_between_tokens_under_a_window(device, kind):
    mask = padding("holes", device)
    assert_same_pass(*models(kind, device, AutoModel), mask.bool(), input_ids=tokens(device), attention_mask=mask)


def test_inputs_that_cannot_be_expressed(device):
    ours, _ = models("mistral", device)
    ids, offsets = tokens(device), torch.tensor([0, 12, 24], device=device)
    for inputs, cause in [
        ({"attention_mask": tensor_mask("causal", device)[0].long()}, r"shape \(2, 1, 12, 12\) and type torch.int64"),
        ({"attention_mask": padding("right", device), "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}, "padding"),
        ({"cu_seq_lens_q": offsets}, "both or neither"),
        ({"head_mask": torch.ones(2)}, "head_mask"),
        ({"output_attentions": True}, "output_attentions"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ours(ids, **inputs)


def attend(device, function, implementation="ferro", **options):
    """One call of attention under a mask function."""
    positions = torch.arange(LENGTH, device=device)
    mask = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[implementation](
        **{"batch_size": 2, "kv_length": LENGTH, "mask_function": function, "allow_is_causal_skip": False},
        **{"q_length": LENGTH, "cache_position": positions, "device": positions.device, "use_vmap": True},
    )
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, LENGTH, 16, device=device).half()
    return AttentionInterface()[implementation](torch.nn.Module(), q, k, v, mask, **options)[0]


def test_mask_functions_that_are_no_pattern(device):
    causal, both, either = masking_utils.causal_mask_function, masking_utils.and_masks, masking_utils.or_masks
    numbers = torch.arange(LENGTH, device=device).expand(2, -1) % 2
    for function in [
        both(causal, lambda b, h, q, k: k % 2 == 0),
        both(causal, lambda b, h, q, k: ~(k > q - 2)),
        both(causal, lambda b, h, q, k: numbers[b, k] > 0),
        both(causal, lambda b, h, q, k: q != k),
        either(causal, lambda b, h, q, k: k == 5),
        either(causal, masking_utils.sliding_window_overlay(3)),
        masking_utils.chunked_causal_mask_function(4, numbers[:, 0]),
        both(causal, masking_utils.packed_sequence_mask_function(numbers)),
    ]:
        with sdpa_kernel(SDPBackend.MATH):  # cuDNN gives no zeros for a row that sees nothing.
            expected = attend(device, function, "sdpa")
        torch.testing.assert_close(on_kernels(attend, device, function), expected, atol=0.01, rtol=0.01)


def test_sequences_that_a_model_numbers_itself(device):
    numbers = torch.tensor([[3] * 5 + [1] * 4 + [-1] * 3, [0] * 12], device=device)
    function = masking_utils.and_masks(masking_utils.packed_sequence_mask_function(numbers))
    assert_near(on_kernels(attend, device, function), attend(device, function, "sdpa").float())


@pytest.mark.skipif(not hasattr(masking_utils, "blockwise_overlay"), reason="needs a newer transformers")
def test_blocks_that_see_ahead(device):
    def function(number):
        blocks = masking_utils.blockwise_overlay(torch.full((2, LENGTH), number, device=device))
        return masking_utils.or_masks(masking_utils.causal_mask_function, blocks)

    for number in (-1, 0):
        assert_near(on_kernels(attend, device, function(number)), attend(device, function(number), "sdpa").float())
