"""Writing the output into a tensor of the caller's."""

from functools import partial

import pytest
import torch

import ferroflash
from ferroflash import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, quantize
from reference import assert_equal, compiled, ints, qkv, randn


def calls(device):
    """Each takes `out`."""
    (q, k, v), offsets, table = qkv(device, keys=19, kv_heads=4), ints(device, [0, 7, 19]), ints(device, [[1], [0]])
    kv, whole, packed = torch.stack([k, v], 2), torch.stack([q, k, v], 2), (offsets, offsets, 12, 12)
    (q8, _), (k8, _), (v8, _) = map(quantize, (q, k, v))
    return {
        "dense": partial(flash_attn_func, q, k, v, causal=True),
        "qkv": partial(ferroflash.flash_attn_qkvpacked_func, whole),
        "kv": partial(ferroflash.flash_attn_kvpacked_func, q, kv),
        "packed": partial(flash_attn_varlen_func, q[0], k[0], v[0], *packed),
        "packed qkv": partial(ferroflash.flash_attn_varlen_qkvpacked_func, whole[0], offsets, 12),
        "packed kv": partial(ferroflash.flash_attn_varlen_kvpacked_func, q[0], kv[0], *packed),
        "paged": partial(flash_attn_varlen_func, q[0], k, v, *packed, block_table=table),
        "cache": partial(flash_attn_with_kvcache, q, k, v),
        "appending": partial(flash_attn_with_kvcache, q, k, v, -k[:, :2], -v[:, :2], cache_seqlens=9),
        "padded": partial(flash_attn_func, *qkv(device, dim=20)),
        "e4m3": partial(flash_attn_func, q8, k8, v8, softmax_scale=1e-5),
        "e4m3 cache": partial(flash_attn_with_kvcache, q, k8, v8, softmax_scale=1e-3),
    }


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", calls("meta"))
def test_every_function_takes_it(device, name, wrap):
    if name == "e4m3" and device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    call = calls(device)[name]
    expected, lse = call(return_lse=True)
    out = torch.full_like(expected, torch.nan)
    version = out._version
    result = wrap(lambda out: call(out=out, return_lse=True))(out)
    assert result[0] is out
    assert out._version > version
    assert_equal(result, (expected, lse))


@pytest.mark.parametrize("columns", [slice(8, 40), slice(3, 35), slice(0, 64, 2)], ids=["aligned", "not", "strided"])
def test_a_view_is_written_and_nothing_beside_it(device, columns):
    inputs, buffer = qkv(device), randn(device, 2, 19, 4, 64)
    expected = buffer.clone()
    expected[..., columns] = flash_attn_func(*inputs)
    flash_attn_func(*inputs, out=buffer[..., columns])
    assert_equal(buffer, expected)


@pytest.mark.parametrize("function", [flash_attn_func, flash_attn_with_kvcache])
@pytest.mark.parametrize("index", range(3), ids=["q", "k", "v"])
def test_it_may_be_an_input(device, function, index):
    inputs = qkv(device, 1, 200, 200, heads=2)
    expected = function(*inputs)
    assert_equal(function(*inputs, out=inputs[index]), expected)


@pytest.mark.parametrize("function", [flash_attn_func, flash_attn_with_kvcache])
def test_refusals(device, function):
    q, k, v = qkv(device)
    for out, error, message in [
        ([], TypeError, "out is of type list"),
        (q.half(), TypeError, "type of out is torch.float16; expected torch.bfloat16"),
        (q[:1], ValueError, r"shape of out is \[1, 19, 4, 32\]; expected \[2, 19, 4, 32\]"),
        (q.to("meta"), ValueError, "device of out is meta"),
        (q[:1].clone().expand_as(q), ValueError, "strides of out"),
        (q.clone().requires_grad_(), ValueError, "out is given while out requires a gradient"),
    ]:
        with pytest.raises(error, match=message):
            function(q, k, v, out=out)
    with pytest.raises(ValueError, match=r"out is given while k(_cache)? requires a gradient"):
        function(q, k.requires_grad_(), v, out=torch.empty_like(q))
