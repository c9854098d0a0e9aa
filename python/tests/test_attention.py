"""Dense and packed batches against attention in f64."""

from functools import partial

import pytest
import torch

import ferroflash
from ferroflash import _engines, _ops, flash_attn_func, flash_attn_varlen_func
from ferroflash._arguments import Settings
from reference import (
    assert_equal,
    attention,
    check,
    ints,
    packed_attention,
    qkv,
    randn,
    results_and_gradients,
)

CASES = {
    "plain": ({}, {}),
    "f16": ({"dtype": torch.float16}, {"causal": True}),
    "several tiles": ({"batch": 1, "queries": 150, "keys": 150, "dim": 128}, {"causal": True}),
    "fully masked rows": ({"queries": 37, "keys": 5}, {"causal": True}),
    "one query": ({"queries": 1}, {}),
    "window": ({}, {"window_size": (5, 2)}),
    "huge window": ({"queries": 4, "keys": 2}, {"window_size": [1, 2**40]}),
    "softcap and scale": ({}, {"softcap": 2.0, "softmax_scale": -0.4}),
    "value dim": ({"dim": 64, "value_dim": 16}, {}),
    "odd dim": ({"dim": 20}, {"causal": True}),
    "odd dims": ({"dim": 1, "value_dim": 43}, {}),
    "no batch": ({"batch": 0}, {}),
    "no queries": ({"queries": 0}, {}),
    "no keys": ({"keys": 0}, {}),
}


@pytest.mark.parametrize(("shape", "options"), CASES.values(), ids=CASES)
def test_dense(device, shape, options):
    check(partial(flash_attn_func, return_lse=True, **options), partial(attention, **options), qkv(device, **shape))


@pytest.mark.parametrize("kernel", [{"arch": "sm80"}, {"softmax": "vector"}, {"softmax": "tensor"}], ids=str)
def test_kernel_choice(device, kernel):
    check(partial(flash_attn_func, **kernel), attention, qkv(device), backward=False)


@pytest.mark.parametrize(("shape", "dtype"), [((4,), torch.float32), ((2, 4), torch.float64)])
def test_alibi(device, shape, dtype):
    options = {"alibi_slopes": torch.rand(shape).to(device, dtype), "causal": True}
    check(partial(flash_attn_func, return_lse=True, **options), partial(attention, **options), qkv(device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sinks(device, dtype):
    check(
        lambda q, k, v, sinks: flash_attn_func(q, k, v, causal=True, sinks=sinks, return_lse=True),
        lambda q, k, v, sinks, rounded: attention(q, k, v, rounded, causal=True, sinks=sinks),
        [*qkv(device, queries=21, keys=17), randn(device, 4, dtype=dtype)],
    )


def test_gradient_through_the_lse_alone(device):
    def with_lse(weight):
        def loss(q, k, v):
            out, lse = flash_attn_func(q, k, v, return_lse=True)
            return lse if weight is None else (lse, out * weight)

        return results_and_gradients(loss, inputs)[-3:]

    inputs = qkv(device)
    assert_equal(with_lse(None), with_lse(0))
    assert with_lse(None)[0].any()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_varlen(device, dtype):
    q_offsets, k_offsets = [0, 0, 20, 23, 30], [0, 8, 16, 16, 45]
    offsets = ints(device, q_offsets, dtype), ints(device, k_offsets, dtype)
    check(
        lambda *tensors: flash_attn_varlen_func(*tensors, *offsets, 20, 29, causal=True, return_lse=True),
        lambda *tensors: packed_attention(*tensors, q_offsets, k_offsets, causal=True),
        [tensor[0] for tensor in qkv(device, 1, 30, 45)],
    )


def test_stacked_tensors_give_the_same_bits(device):
    inputs, offsets = qkv(device, 1, 19, 19, 2, 2), ints(device, [0, 7, 19])
    options = {"causal": True, "softcap": 3.0, "return_lse": True}

    def same(inputs, separate, all_stacked, kv_stacked):
        expected = results_and_gradients(separate, inputs)
        assert_equal(results_and_gradients(lambda *t: all_stacked(torch.stack(t, -3)), inputs), expected)
        assert_equal(results_and_gradients(lambda q, *t: kv_stacked(q, torch.stack(t, -3)), inputs), expected)

    same(
        inputs,
        partial(flash_attn_func, **options),
        partial(ferroflash.flash_attn_qkvpacked_func, **options),
        partial(ferroflash.flash_attn_kvpacked_func, **options),
    )
    same(
        [tensor[0] for tensor in inputs],
        lambda *t: flash_attn_varlen_func(*t, offsets, offsets, 12, 12, **options),
        lambda *t: ferroflash.flash_attn_varlen_qkvpacked_func(*t, offsets, 12, **options),
        lambda *t: ferroflash.flash_attn_varlen_kvpacked_func(*t, offsets, offsets, 12, 12, **options),
    )


LAYOUTS = {
    "heads first": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "misaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "odd row stride": lambda t: torch.nn.functional.pad(t, (0, 3))[..., :-3],
    "dim not last": lambda t: t.transpose(1, 3).contiguous().transpose(1, 3),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts_give_the_same_bits(device, layout):
    inputs = qkv(device)
    expected = results_and_gradients(flash_attn_func, inputs)
    assert_equal(results_and_gradients(flash_attn_func, [layout(tensor) for tensor in inputs]), expected)


def test_zero_strides(device):
    q, k, v = qkv(device)
    inputs = [q.requires_grad_(), *(tensor[:1].expand_as(tensor).requires_grad_() for tensor in (k, v))]
    out, lse = flash_attn_func(*inputs, return_lse=True)
    compact = flash_attn_func(*(tensor.contiguous() for tensor in inputs), return_lse=True)
    expected = torch.autograd.grad(compact, inputs, (torch.ones_like(out), torch.ones_like(lse)))
    assert_equal(torch.autograd.grad(out.sum() + lse.sum(), inputs), expected)


def test_dropout(device):
    def ours(*tensors):
        torch.manual_seed(1)
        return flash_attn_func(*tensors, dropout_p=0.25, return_lse=True)

    q, k, v = qkv(device, keys=32)
    # With the identity for values, the output is P.
    weights, _ = ours(q, k, torch.eye(32).to(v)[None, :, None].expand_as(v))
    kept = (weights != 0).transpose(1, 2).cpu()
    assert kept.double().mean() == pytest.approx(0.75, abs=0.03)
    check(ours, partial(attention, keep_scales=kept.double() / 0.75), [q, k, v])
    assert not torch.equal(flash_attn_func(q, k, v, 0.25), flash_attn_func(q, k, v, 0.25))


def test_return_attn_probs(device):
    inputs = qkv(device)
    out, lse, probabilities = flash_attn_func(*inputs, return_attn_probs=True, deterministic=True)
    assert_equal((out, lse), flash_attn_func(*inputs, return_lse=True))
    assert probabilities.shape == (0,)


def test_partial_backward_passes_add_up(device):
    (q, k, v), dout = qkv(device, dtype=torch.float16), randn(device, 2, 19, 4, 32, dtype=torch.float16)
    out, lse = flash_attn_func(q, k, v, return_lse=True)

    def backward(keys, partial):
        tensors = {"q": q, "k": k[:, keys], "v": v[:, keys], "out": out, "lse": lse, "dout": dout}
        return _ops.backward(tensors, Settings(), partial)

    (dq0, dk0, dv0), (dq1, dk1, dv1) = backward(slice(20), True), backward(slice(20, None), True)
    joined = dq0 + dq1, torch.cat([dk0, dk1], 1), torch.cat([dv0, dv1], 1)
    torch.testing.assert_close(joined, backward(slice(None), False), atol=3e-3, rtol=2e-3)


def test_a_backward_pass_makes_do_with_little_memory(device, monkeypatch):
    shapes = (1, 300, 8, 16), (1, 20, 1, 16), (1, 20, 1, 16)
    inputs, empty = [torch.randn(shape).to(device, torch.bfloat16) for shape in shapes], torch.empty
    expected = results_and_gradients(flash_attn_func, inputs)

    def scarce(*size, **options):
        if options.get("dtype") is torch.uint8 and size[0] > 16 + 16 * 8 * 300:
            raise torch.OutOfMemoryError
        return empty(*size, **options)

    monkeypatch.setattr(torch, "empty", scarce)
    monkeypatch.setattr(_engines, "_engines", {})
    with pytest.warns(Warning) as caught:
        torch.testing.assert_close(results_and_gradients(flash_attn_func, inputs), expected, atol=0.05, rtol=0.02)
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        with pytest.raises(torch.OutOfMemoryError):
            results_and_gradients(flash_attn_func, inputs)
    assert sum("too little memory" in str(warning.message) for warning in caught) == 1
