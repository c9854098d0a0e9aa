"""`scaled_dot_product_attention` against PyTorch's own in f64."""

from functools import partial

import pytest
import torch

from ferroflash import scaled_dot_product_attention
from reference import assert_equal, check, compiled, exact, randn


def pytorchs(query, key, value, rounded, **options):
    if rounded is exact:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, **options)
    if options.get("enable_gqa"):
        key, value = (tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) for tensor in (key, value))
    scores = rounded(query @ key.mT * options.get("scale", query.shape[-1] ** -0.5))
    if options.get("is_causal"):
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return rounded(rounded(scores.softmax(-1)) @ value)


CASES = {
    "plain": ((2, 3, 9), (2, 3, 21), {"scale": 0.3}),
    "causal": ((2, 3, 21), (2, 3, 21), {"is_causal": True}),
    "causal, more keys": ((2, 3, 9), (2, 3, 21), {"is_causal": True}),
    "causal, more queries": ((2, 3, 21), (2, 3, 9), {"is_causal": True}),
    "grouped": ((2, 4, 9), (2, 2, 21), {"enable_gqa": True}),
    "one key head": ((2, 3, 9), (2, 1, 21), {}),
    "one query head": ((2, 1, 9), (2, 3, 21), {}),
    "two axes": ((9,), (21,), {}),
    "three axes": ((3, 9), (3, 21), {"is_causal": True}),
    "five axes": ((2, 2, 4, 9), (2, 2, 2, 21), {"enable_gqa": True}),
    "broadcast batch": ((2, 1, 3, 9), (2, 3, 21), {}),
}


@pytest.mark.parametrize(("queries", "keys", "options"), CASES.values(), ids=CASES)
def test_matches_pytorch(device, queries, keys, options):
    inputs = [randn(device, *queries, 32), randn(device, *keys, 32), randn(device, *keys, 24)]
    check(partial(scaled_dot_product_attention, **options), partial(pytorchs, **options), inputs)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=["heads", "length", "length first"])
@pytest.mark.parametrize("dims", [(32, 32), (32, 16), (20, 20)], ids=str)
def test_results_have_the_layout_of_their_inputs(device, dims, order, wrap):
    def laid_out(x):
        return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=device).copy_(x)

    def run(function, tensors):
        out = function(*[x.requires_grad_() for x in tensors])
        return [out.detach(), *torch.autograd.grad(out, tensors, dout)]

    inputs = [randn(device, 2, 3, 9, dims[0]), randn(device, 2, 3, 21, dims[0]), randn(device, 2, 3, 21, dims[1])]
    dout = randn(device, 2, 3, 9, dims[1])
    results = run(wrap(scaled_dot_product_attention), [laid_out(x) for x in inputs])
    assert [x.stride() for x in results] == [laid_out(x).stride() for x in results]
    assert_equal(results, run(scaled_dot_product_attention, inputs))


@pytest.mark.parametrize("outer", [(), (3,), (2, 3), (2, 2, 3)], ids=str)
def test_contiguous_inputs_give_a_contiguous_output(device, outer):
    query, key = randn(device, *outer, 9, 32), randn(device, *outer, 21, 32)
    assert scaled_dot_product_attention(query, key, key, is_causal=True).is_contiguous()


def test_dropout(device):
    zeros, identity = randn(device, 4, 32, 32).zero_(), torch.eye(32).to(device, torch.bfloat16)
    weights = scaled_dot_product_attention(zeros, zeros, identity, None, 0.5)
    assert weights.unique().tolist() == [0, 1 / 16]
    assert (weights == 0).double().mean().item() == pytest.approx(0.5, abs=0.04)


def test_refusals(device):
    x = randn(device, 2, 4, 9, 32)
    nested = torch.nested.nested_tensor([x[0, 0], x[1, 0, :5]], layout=torch.jagged)
    for arguments, error, message in [
        ((x, x, x, torch.ones(9, 9)), ValueError, "attn_mask"),
        ((x.float(), x.float(), x.float()), TypeError, "type of q is f32"),
        ((x, x[:, :2], x[:, :2]), ValueError, "enable_gqa"),
        ((x, x[:, :2], x), ValueError, "heads of value"),
        ((x, x, x[:, :, :5], None, 0.0, True), ValueError, "length of value"),
        ((x, *[randn(device, 3, 4, 9, 32)] * 2), ValueError, "batch axes"),
        ((x[0, 0, 0], x, x), ValueError, "shape of query"),
        ((nested, nested, nested), ValueError, "nested"),
    ]:
        with pytest.raises(error, match=message):
            scaled_dot_product_attention(*arguments)
