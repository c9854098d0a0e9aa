"""The backend's classes on batches that no tiny engine makes. `test_vllm.py` runs this file in a process of its own."""

import dataclasses
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import CommonAttentionMetadata

import ferroflash.vllm
from ferroflash.vllm import mla

Backend = ferroflash.vllm.Backend
HEADS, DIM, PAGE = 2, 32, 16
# Each request's tokens before this step and in it. The last is a graph's padding, and so are 3 further tokens.
BATCH = [(30, 1), (5, 40), (0, 9), (0, 0)]


class Layer(SimpleNamespace):
    def __init__(self, window=None, sees_images=True, clamps=False, cache_type="auto", kind="decoder"):
        impl = Backend.get_impl_cls()(HEADS, DIM, 0.3, HEADS, None, window, cache_type, None, kind, None)
        scales = {"_k_scale": torch.tensor([0.5, 2.0]), "_v_scale": torch.tensor(0.25)}
        masks = {"sliding_window": window, "use_mm_prefix": sees_images, "mm_prefix_clamp_sliding_window": clamps}
        super().__init__(impl=impl, **scales, **masks)


def attend(layer, tokens, batch=BATCH, graphs=CUDAGraphMode.NONE, edit=lambda step: step, **fields):
    """Writes and attends as the engine does. `tokens` has each request's queries, keys and values."""
    config = SimpleNamespace(
        model_config=SimpleNamespace(is_mm_prefix_lm="mm_req_doc_ranges" in fields),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=1024),
        compilation_config=SimpleNamespace(static_forward_context={"layer": layer}, cudagraph_mode=graphs),
    )
    builder = Backend.get_builder_cls()(None, ["layer"], config, torch.device("cpu"))
    table = torch.randperm(64 * len(batch), dtype=torch.int32).view(len(batch), 64)
    is_e4m3 = layer.impl.kv_cache_dtype == "fp8"
    cache = torch.zeros(table.numel(), HEADS, PAGE, 2 * DIM, dtype=torch.uint8 if is_e4m3 else torch.float16)
    slots = (table[..., None].long() * PAGE + torch.arange(PAGE)).flatten(1)
    for own, row, (old, _) in zip(tokens, slots, batch, strict=True):
        layer.impl.do_kv_cache_update(layer, own[1, :old], own[2, :old], cache, row[:old])
    padding = torch.full((3, 3, HEADS, DIM), torch.nan, dtype=torch.float16)
    q, k, v = torch.cat([*(own[:, old:] for own, (old, _) in zip(tokens, batch, strict=True)), padding], 1)
    written = [row[old : old + new] for row, (old, new) in zip(slots, batch, strict=True)]
    written = torch.cat([*written, torch.tensor([-1] * 3)])
    offsets = torch.tensor([0] + [new for _, new in batch]).cumsum(0).int()
    lengths = torch.tensor([sum(request) for request in batch], dtype=torch.int32)
    sizes = len(batch), len(q), int(offsets.diff().max()), int(lengths.max())
    common = CommonAttentionMetadata(offsets, offsets, lengths, *sizes, table, written, **fields)
    common.seq_lens_cpu_upper_bound = lengths
    layer.impl.do_kv_cache_update(layer, k, v, cache, written)
    assert not cache.isnan().any(), "a token without a slot was written"
    out = torch.empty_like(q)
    assert layer.impl.forward(layer, q, k, v, cache, edit(builder.build(0, common)), out) is out
    return out[:-3].split([new for _, new in batch])


def random_tokens(batch=BATCH):
    return [torch.randn(3, sum(request), HEADS, DIM).half() for request in batch]


def assert_attends(outputs, tokens, sees):
    """`sees(request, query, key)` takes positions."""
    for request, (out, own, (old, new)) in enumerate(zip(outputs, tokens, BATCH, strict=True)):
        q, k, v = own.float().transpose(1, 2)
        mask = sees(request, torch.arange(old, old + new)[:, None], torch.arange(old + new))
        expected = torch.nn.functional.scaled_dot_product_attention(q[:, old:], k, v, mask, scale=0.3)
        torch.testing.assert_close(out.float(), expected.transpose(0, 1), atol=4e-3, rtol=0)


@pytest.mark.parametrize(
    ("window", "sees_images", "clamps"), [(None, True, False), (6, True, False), (6, True, True), (6, False, False)]
)
def test_image_tokens_see_each_other(window, sees_images, clamps):
    images, tokens = {1: [(2, 17), (25, 36)], 2: [(0, 3)]}, random_tokens()

    def sees(request, query, key):
        near, shared = query - key < (window or 99), torch.tensor(False)
        for first, last in images.get(request, []) if sees_images else []:
            shared = shared | (first <= query) & (query <= last) & (first <= key) & (key <= last)
        return (key <= query) & near | shared & (near | (not clamps))

    assert_attends(attend(Layer(window, sees_images, clamps), tokens, mm_req_doc_ranges=images), tokens, sees)


def test_a_model_may_take_the_images_out_of_a_step():
    tokens, clear = random_tokens(), partial(dataclasses.replace, mm_prefix_range=None)
    outputs = attend(Layer(), tokens, edit=clear, mm_req_doc_ranges={1: [(2, 17)]})
    assert_attends(outputs, tokens, lambda _, query, key: key <= query)


def test_an_encoder_layer_is_not_causal_although_its_step_is():
    tokens = random_tokens()
    outputs = attend(Layer(kind="encoder_only"), tokens, causal=True)
    assert_attends(outputs, tokens, lambda request, _, key: key[None] >= BATCH[request][0])


def test_a_graph_of_mixed_batches_has_ranges_before_any_image_comes():
    tokens, layer = random_tokens(), Layer(6)
    with pytest.MonkeyPatch.context() as patch:
        options, original = [], layer.impl._options
        patch.setattr(layer.impl, "_options", lambda *x: options.append(original(*x)) or options[-1])
        outputs = attend(layer, tokens, graphs=CUDAGraphMode.FULL, mm_req_doc_ranges=None)
    assert "key_ranges" in options[0]
    assert_attends(outputs, tokens, lambda _, query, key: (key <= query) & (query - key < 6))


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("causal", [False, torch.tensor([True, False, True, False])], ids=["none", "some"])
def test_requests_that_are_not_causal(window, causal):
    tokens, flags = random_tokens(), torch.as_tensor(causal).expand(4)

    def sees(request, query, key):
        return ((key <= query) | ~flags[request]) & ((query - key).abs() < (window or 99))

    assert_attends(attend(Layer(window), tokens, causal=causal), tokens, sees)


def test_an_e4m3_cache_has_a_scale_for_each_head():
    tokens, layer = random_tokens(), Layer(cache_type="fp8")
    outputs = attend(layer, tokens)
    for own in tokens:
        for tensor, scale in ((own[1], layer._k_scale[:, None]), (own[2], layer._v_scale)):
            tensor.copy_((tensor.float() / scale).to(torch.float8_e4m3fn).float() * scale)
    assert_attends(outputs, tokens, lambda _, query, key: key <= query)


def test_batch_invariance(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    batch = [(900, 1), (5, 40), (700, 1)]
    tokens = random_tokens(batch)
    for out, own, request in zip(attend(Layer(), tokens, batch), tokens, batch, strict=True):
        assert torch.equal(attend(Layer(), [own], [request])[0], out)


def reasons(backend, **changes):
    options = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 16}
    options |= dict.fromkeys(["use_mla", "has_sink", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales"], False)
    options |= {"device_capability": DeviceCapability(9, 0), "attn_type": "decoder"}
    return backend.validate_configuration(**options | changes)


@pytest.mark.parametrize(
    "change",
    [
        {"head_size": 520},
        {"head_size": 100},
        {"head_size": 72, "kv_cache_dtype": "fp8"},
        {"dtype": torch.float32},
        {"kv_cache_dtype": "fp8_e5m2"},
        {"kv_cache_dtype": "float16"},
        {"device_capability": DeviceCapability(7, 5)},
        {"use_sparse": True},
        {"use_rswa": True},
        {"use_dcp": True},
        {"use_pcp": True},
    ],
    ids=str,
)
def test_what_it_cannot_serve_is_declared(change):
    assert not reasons(Backend) and not reasons(mla.MlaBackend, use_mla=True, head_size=576)
    assert len(reasons(Backend, **change)) == 1
    assert reasons(mla.MlaBackend, use_mla=True, **change)
