"""The operators under PyTorch's compiler, modes and transforms."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ferroflash
from ferroflash import _library, _passes, flash_attn_func, flash_attn_with_kvcache
from reference import assert_equal, compiled, ints, only_cuda, qkv, randn, results_and_gradients

SETTINGS = (0.0, None, True, -1, -1, 0.0, "auto", "auto")


def test_opcheck_forward(device):
    dense = [tensor.requires_grad_() for tensor in qkv(device, 1, 5, 7, dim=20)]
    torch.library.opcheck(torch.ops.ferroflash.forward, (*dense, *[None] * 5, *SETTINGS))

    turned = [x.transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in qkv(device, value_dim=16)]
    torch.library.opcheck(torch.ops.ferroflash.forward, (*turned, *[None] * 5, *SETTINGS, True))

    packed = [tensor[0].requires_grad_() for tensor in qkv(device, 1, 7, 7)]
    offsets, per_head = ints(device, [0, 3, 7]), torch.rand(4, device=device)
    extras = offsets, offsets.clone(), per_head, per_head.clone().requires_grad_(), ints(device, [1, 2], torch.int64)
    torch.library.opcheck(torch.ops.ferroflash.forward, (*packed, *extras, 0.25, *SETTINGS[1:]))


def test_opcheck_backward(device):
    inputs = (*qkv(device, 1, 5, 7, dim=20), *[None] * 5)
    out, lse = torch.ops.ferroflash.forward(*inputs, *SETTINGS)
    upstream = torch.randn_like(out), torch.randn_like(lse)
    torch.library.opcheck(torch.ops.ferroflash.backward, (*inputs, out, lse, *upstream, *SETTINGS, False))


@pytest.mark.parametrize("name", ["cached", "append"])
def test_opcheck_cache(device, name):
    new = qkv(device, keys=2)[1:] if name == "append" else [None, None]
    tensors = (*qkv(device, queries=2), ints(device, [5, 9]), *new, *[None] * 10)
    torch.library.opcheck(getattr(torch.ops.ferroflash, name), (*tensors, *SETTINGS, True, 0, False, None))


def test_compile(device):
    offsets = ints(device, [0, 8, 19])

    def model(q, k, v, sinks):
        out, lse = flash_attn_func(q, k, v, 0.25, window_size=(7, 1), sinks=sinks, return_lse=True)
        stacked = torch.stack([q[0], out[0], out[1]], 1)
        packed = ferroflash.flash_attn_varlen_qkvpacked_func(stacked, offsets, 11, causal=True)
        heads_first = (tensor.transpose(1, 2) for tensor in (packed[None], k, v))
        return ferroflash.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True), lse

    def run(function):
        torch.manual_seed(1)
        return results_and_gradients(function, inputs)

    inputs = [*qkv(device), randn(device, 4)]
    ours, expected = run(compiled(model)), run(model)
    assert_equal(ours[:2], expected[:2])
    # The two graphs may add a tensor's gradients in different orders.
    torch.testing.assert_close(ours[2:], expected[2:], atol=0.05, rtol=0.02)


def test_one_graph_serves_all_lengths(device):
    function = partial(flash_attn_func, causal=True, softmax_scale=0.2)
    dynamic = compiled(lambda q, k, v: function(q, k, v), dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for inputs in qkv(device), qkv(device, queries=9, keys=11):
            assert_equal(results_and_gradients(dynamic, inputs), results_and_gradients(function, inputs))


def test_a_numpy_scale_compiles(device):
    inputs, scale = qkv(device), 1 / np.sqrt(16)
    torch.compiler.reset()
    function = torch.compile(lambda *x: flash_attn_func(*x, softmax_scale=scale), backend="aot_eager")
    assert_equal(function(*inputs), flash_attn_func(*inputs, softmax_scale=0.25))


def decode(q, caches, new, lengths):
    out = flash_attn_with_kvcache(q, caches[0], caches[1], new, -new, cache_seqlens=lengths, causal=True)
    return out, flash_attn_with_kvcache(q, caches[0], caches[1], cache_seqlens=9)


def decoding_inputs(device):
    return randn(device, 2, 1, 4, 32), randn(device, 2, 2, 37, 2, 32), randn(device, 2, 1, 2, 32), ints(device, [5, 8])


def test_compiled_appending(device):
    inputs = decoding_inputs(device)
    copies = [tensor.clone() for tensor in inputs]
    assert_equal((compiled(decode)(*inputs), inputs[1]), (decode(*copies), copies[1]))


@only_cuda
def test_inductor(device):
    def model(q, k, v):
        return flash_attn_func(2 * q, k, v, causal=True)

    inputs = qkv(device)
    inductor = compiled(model, "inductor", options={"compile_threads": 1})
    assert_equal(results_and_gradients(inductor, inputs), results_and_gradients(model, inputs))


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(device, dtype, wrap):
    def model(q, k, v, sinks):
        with torch.autocast(device, dtype):
            return flash_attn_func(q, k, v, sinks=sinks)

    def by_hand(q, k, v, sinks):
        return flash_attn_func(q.to(dtype), k.to(dtype), v.to(dtype), sinks=sinks)

    inputs = [*qkv(device, dtype=torch.float32), randn(device, 4, dtype=torch.float32)]
    assert_equal(results_and_gradients(wrap(model), inputs), results_and_gradients(by_hand, inputs))


def test_autocast_follows_the_cache(device):
    q, k, v = qkv(device, queries=1, dtype=torch.float16)
    with torch.autocast(device, torch.bfloat16):
        out = flash_attn_with_kvcache(q.float(), k, v)
    assert_equal(out, flash_attn_with_kvcache(q, k, v))


def test_only_watched_calls_go_through_the_operators(device, monkeypatch):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            seen.append(str(operator))
            return operator(*arguments, **keywords or {})

    inputs, seen = qkv(device), []
    with Watcher():
        watched = results_and_gradients(flash_attn_func, inputs)
    assert [name for name in seen if "ferroflash" in name] == [
        f"ferroflash.{n}.default" for n in ("forward", "backward")
    ]
    monkeypatch.delattr(_library, "forward")
    monkeypatch.delattr(_library, "backward")
    assert_equal(results_and_gradients(flash_attn_func, inputs), watched)


def test_meta_tensors():
    out, lse = flash_attn_func(*qkv("meta", value_dim=16), return_lse=True)
    assert (out.shape, lse.shape, out.device.type) == ((2, 19, 4, 16), (2, 4, 19), "meta")


def test_a_default_device_is_no_slow_path(device, monkeypatch):
    def run():
        attend = partial(ferroflash.scaled_dot_product_attention, is_causal=True)
        heads_first = results_and_gradients(attend, [inputs[0]] * 3)
        return [*results_and_gradients(flash_attn_func, inputs), *heads_first, flash_attn_with_kvcache(*inputs)]

    inputs = qkv(device)
    expected = run()
    for name in ("forward", "backward", "cached"):
        monkeypatch.delattr(_library, name)
    with torch.device("meta"):
        assert_equal(run(), expected)
        assert torch.empty(1).is_meta


def test_a_function_mode_sees_the_operator_beside_a_default_device(device):
    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            seen.append(str(function))
            return function(*arguments, **keywords or {})

    inputs, seen = qkv(device), []
    with Watcher(), torch.device(device):
        flash_attn_func(*inputs)
    assert seen.count("ferroflash.forward.default") == 1


TENSORS = (
    "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? alibi_slopes, Tensor? sinks"
)
SCALARS = (
    "float dropout_p, float? softmax_scale, bool causal, SymInt window_left, SymInt window_right, float softcap, "
    "str softmax, str arch"
)
OVER_CACHE = (
    "Tensor cache_seqlens, Tensor? k, Tensor? v, Tensor? rotary_cos, Tensor? rotary_sin, Tensor? cache_batch_idx, "
    "Tensor? cache_leftpad, Tensor? block_table, Tensor? cu_seqlens_q, Tensor? alibi_slopes, Tensor? sinks, "
    f"Tensor? k_descale, Tensor? v_descale, {SCALARS}, bool rotary_interleaved, SymInt num_splits, "
    "bool batch_invariant, SymInt? max_seqlen_q) -> (Tensor, Tensor)"
)
RELEASED_SCHEMAS = {
    "forward": f"({TENSORS}, Tensor? rng_state, {SCALARS}) -> (Tensor, Tensor)",
    "forward_fp8": f"({TENSORS}, Tensor? q_descale, Tensor? k_descale, Tensor? v_descale, {SCALARS}, "
    "ScalarType out_dtype) -> (Tensor, Tensor)",
    "backward": f"({TENSORS}, Tensor? rng_state, Tensor out, Tensor lse, Tensor dout, Tensor? dlse, {SCALARS}, "
    "bool partial) -> (Tensor, Tensor, Tensor, Tensor)",
    "cached": f"(Tensor q, Tensor k_cache, Tensor v_cache, {OVER_CACHE}",
    "append": f"(Tensor q, Tensor(a0!) k_cache, Tensor(a1!) v_cache, {OVER_CACHE}",
}


@pytest.mark.parametrize("name", RELEASED_SCHEMAS)
def test_the_released_schemas_still_hold(name):
    released = torch._C.parse_schema(f"ferroflash::{name}{RELEASED_SCHEMAS[name]}")
    assert getattr(torch.ops.ferroflash, name).default._schema.is_backward_compatible_with(released)


def test_the_operators_results_are_contiguous_by_default(device):
    inputs = (*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv(device)), *[None] * 5)
    out, lse = torch.ops.ferroflash.forward(*inputs, *SETTINGS)
    gradients = torch.ops.ferroflash.backward(*inputs, out, lse, out, None, *SETTINGS, False)
    assert all(result.is_contiguous() for result in (out, lse, *gradients))


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_a_margin_reaches_both_passes(device, wrap, monkeypatch):
    margins, run = [], _passes.run

    def recording(method, tensors, arguments):
        margins.append(arguments[0].sm_margin)
        run(method, tensors, arguments)

    inputs = qkv(device)
    expected = results_and_gradients(flash_attn_func, inputs)
    monkeypatch.setattr(_passes, "run", recording)
    assert_equal(results_and_gradients(wrap(lambda q, k, v: flash_attn_func(q, k, v, sm_margin=3)), inputs), expected)
    assert margins == [3, 3]


@pytest.mark.parametrize(("margin", "error"), [(-1, TypeError), (1.5, TypeError), (10000, ValueError)])
def test_a_bad_margin_is_named(device, margin, error):
    with pytest.raises(error, match=f"sm_margin is {margin}; expected"):
        flash_attn_func(*qkv(device), sm_margin=margin)
