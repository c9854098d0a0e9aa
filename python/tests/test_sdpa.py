"""`scaled_dot_product_attention` against PyTorch's own in f64."""

from functools import partial

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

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
    if (mask := options.get("attn_mask")) is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else rounded(scores + mask)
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


MASKS = {
    "padding": ((2, 3), (2, 1, 1, 21)),
    "shared": ((2, 3), (9, 21)),
    "three axes": ((3,), (3, 9, 21)),
    "two axes": ((), (21,)),
    "windows": ((2, 2, 3), (2, 1, 9, 21)),
    "shared by five axes": ((2, 2, 3), (1, 1, 3, 9, 21)),
}


@pytest.mark.parametrize(("outer", "shape"), MASKS.values(), ids=MASKS)
def test_attn_mask(device, outer, shape):
    inputs, mask = [randn(device, *outer, length, 32) for length in (9, 21, 21)], torch.rand(shape) < 0.6
    check(partial(scaled_dot_product_attention, attn_mask=mask.to(device)), partial(pytorchs, attn_mask=mask), inputs)
    learned = [*inputs, randn(device, *shape)]
    check(
        scaled_dot_product_attention, lambda q, k, v, bias, rounded: pytorchs(q, k, v, rounded, attn_mask=bias), learned
    )


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("lengths", [(9, 21), (21, 9)], ids=str)
def test_causal_masks_in_every_form(device, lengths):
    q, k = (randn(device, 2, 3, length, 32) for length in lengths)
    attend, ones = partial(scaled_dot_product_attention, q, k, k), torch.ones(lengths, dtype=torch.bool, device=device)
    close = partial(torch.testing.assert_close, atol=0.02, rtol=0.02)
    close(attend(causal_upper_left(*lengths)), attend(ones.tril()))
    close(attend(causal_lower_right(*lengths)), attend(ones.tril(lengths[1] - lengths[0])))
    close(attend(ones.triu(-2), is_causal=True), attend(ones.triu(-2).tril()))


@pytest.mark.parametrize("value", [-1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf])
def test_a_row_that_a_number_hides_is_as_in_f32(device, value):
    q, k, v = (randn(device, 1, 2, 9, 32) for _ in range(3))
    mask = torch.zeros(9, 9, device=device)
    mask[:, 5:] = mask[3] = value
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask)
    torch.testing.assert_close(scaled_dot_product_attention(q, k, v, mask).float(), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("keys", [None, [0, 9, 13, 30]], ids=["self", "cross"])
def test_jagged_nested_tensors(device, keys, is_causal):
    queries = [0, 5, 17, 19]

    def ours(q, k, v):
        of_queries = torch.tensor(queries, device=device)
        of_keys = torch.tensor(keys, device=device) if keys else of_queries
        nested = [
            torch.nested.nested_tensor_from_jagged(*pair).transpose(1, 2)
            for pair in ((q, of_queries), (k, of_keys), (v, of_keys))
        ]
        out = scaled_dot_product_attention(*nested, is_causal=is_causal)
        assert out.shape == nested[0].shape
        return out.transpose(1, 2).values()

    def reference(q, k, v, rounded):
        parts = [
            x.transpose(0, 1).tensor_split(ends[1:-1], 1)
            for x, ends in ((q, queries), (k, keys or queries), (v, keys or queries))
        ]
        return torch.cat(
            [pytorchs(*own, rounded, is_causal=is_causal) for own in zip(*parts, strict=True)], 1
        ).transpose(0, 1)

    check(ours, reference, [randn(device, ends[-1], 3, 32) for ends in (queries, keys or queries, keys or queries)])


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
        ((x, x, x, x[0, 0]), ValueError, r"shape of attn_mask is \[9, 32\]"),
        ((x, x, x, x[:, :3, :, :9]), ValueError, "shape of attn_mask"),
        ((x, x, x, x[..., :9].long()), TypeError, "type of attn_mask is torch.int64"),
        ((x, x, x, causal_lower_right(9, 10)), ValueError, "lengths"),
        ((x, x, x, causal_upper_left(9, 9), 0.0, True), ValueError, "is_causal is set beside"),
        ((x.float(), x.float(), x.float()), TypeError, "type of q is f32"),
        ((x, x[:, :2], x[:, :2]), ValueError, "enable_gqa"),
        ((x, x[:, :2], x), ValueError, "heads of value"),
        ((x, x, x[:, :, :5], None, 0.0, True), ValueError, "length of value"),
        ((x, *[randn(device, 3, 4, 9, 32)] * 2), ValueError, "batch axes"),
        ((x[0, 0, 0], x, x), ValueError, "shape of query"),
        ((nested, nested, nested, x > 0), ValueError, "beside nested"),
        ((nested, x, x), ValueError, "layout of key"),
        ((x, nested, nested), ValueError, "key is a nested tensor"),
    ]:
        with pytest.raises(error, match=message):
            scaled_dot_product_attention(*arguments)
