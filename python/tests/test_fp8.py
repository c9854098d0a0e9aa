"""e4m3 queries, keys and values, and e4m3 caches."""

from functools import partial

import pytest
import torch

import ferroflash
from ferroflash import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, quantize
from reference import assert_equal, attention, compiled, exact, ints, packed_attention, qkv, randn

E4M3 = torch.float8_e4m3fn
SETTINGS = (0.0, None, True, -1, -1, 0.0, "auto", "auto")
# In norm. P in e4m3 costs about 2.5%, and in bf16 0.3%.
FP8, WIDENED = 0.04, 0.008


@pytest.fixture
def hopper(device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    return device


def uneven(device, *shape, **sizes):
    """q, k and v whose sequences and heads differ in size, so that a wrong descale shows."""
    q, k, v = qkv(device, *shape, **sizes)
    return [x * (0.5 + torch.rand(len(x), 1, x.shape[2], 1)).to(x) for x in (q, k, v)]


def quantized(tensors, names="qkv", **options):
    """The e4m3 tensors, and their descales as keywords."""
    pairs = [quantize(x, 2, **options) for x in tensors]
    return [x for x, _ in pairs], {f"{name}_descale": d for name, (_, d) in zip(names, pairs, strict=True)}


def restored(x, descale):
    """In f64 on the CPU."""
    factors = descale.cpu().double().repeat_interleave(x.shape[-2] // 2, -1)
    return x.float().cpu().double() * (factors[:, None, :, None] if descale.dim() == 2 else factors[:, None])


def assert_near(ours, expected, tolerance):
    assert ours.shape == expected.shape
    assert (ours.cpu().double() - expected.cpu().double()).norm() <= tolerance * expected.cpu().double().norm()


@pytest.mark.parametrize(
    ("dims", "options"),
    [
        ((64, 64), {"softmax": "vector"}),
        ((128, 128), {"softmax": "tensor", "causal": True, "out_dtype": torch.float16}),
        ((24, 40), {"window_size": (9, 2), "softcap": 2.0}),
    ],
)
def test_dense(hopper, dims, options):
    inputs, descales = quantized(uneven(hopper, dim=dims[0], value_dim=dims[1]))
    out, lse = flash_attn_func(*inputs, **descales, **options, return_lse=True)
    scoring = {name: value for name, value in options.items() if name not in ("softmax", "out_dtype")}
    expected, expected_lse = attention(*map(restored, inputs, descales.values()), **scoring)
    assert out.dtype == options.get("out_dtype", torch.bfloat16)
    assert_near(out, expected, FP8)
    torch.testing.assert_close(lse.cpu().double(), expected_lse, atol=0.07, rtol=0)


def test_varlen(hopper):
    offsets, sinks = [0, 5, 5, 19], randn(hopper, 4, dtype=torch.float32)
    cu_seqlens = ints(hopper, offsets)
    inputs, descales = quantized([x[0] for x in uneven(hopper, 1, 19, 19)], cu_seqlens=cu_seqlens)
    out = flash_attn_varlen_func(*inputs, cu_seqlens, cu_seqlens, 14, 14, causal=True, sinks=sinks, **descales)
    rows = [0] * 5 + [2] * 14
    wide = [restored(x[:, None], descale[rows])[:, 0] for x, descale in zip(inputs, descales.values(), strict=True)]
    assert_near(out, packed_attention(*wide, exact, offsets, offsets, causal=True, sinks=sinks.cpu().double())[0], FP8)


def test_stacked_inputs(hopper):
    (q, k, v), options = quantized(uneven(hopper, 1, 9, 9, heads=2))
    options["out_dtype"], offsets = torch.float16, ints(hopper, [0, 9])
    stack = torch.stack([x.view(torch.uint8) for x in (q, k, v)], 2).view(E4M3)
    outs = [
        ferroflash.flash_attn_qkvpacked_func(stack, **options),
        ferroflash.flash_attn_kvpacked_func(q, stack[:, :, 1:], **options),
        ferroflash.flash_attn_varlen_qkvpacked_func(stack[0], offsets, 9, **options)[None],
        ferroflash.flash_attn_varlen_kvpacked_func(q[0], stack[0, :, 1:], offsets, offsets, 9, 9, **options)[None],
    ]
    assert_equal(outs, [flash_attn_func(q, k, v, **options)] * 4)


def test_every_form_of_descale_and_stride(device):
    q, k, v = qkv(device, queries=2)
    k, v, full = k.to(E4M3), v.to(E4M3), torch.full((2, 2), 0.5, device=device)
    expected = flash_attn_func(q, k, v, k_descale=full, v_descale=full)
    assert_near(expected, attention(q.cpu().double(), restored(k, full), restored(v, full))[0], WIDENED)
    for descale in full[0], full[:, 0], full[0, 0], full[:1, :1], full[0, 0].double(), full.bfloat16():
        assert_equal(flash_attn_func(q, k, v, k_descale=descale, v_descale=descale), expected)
    strayed = torch.cat([k.view(torch.uint8), k.view(torch.uint8)[..., :8]], -1).view(E4M3)[..., :32]
    assert_equal(flash_attn_func(q, strayed, v, k_descale=full, v_descale=full), expected)


@pytest.mark.parametrize("arch", ["auto", "sm80"])
def test_appending_quantises(device, arch):
    q, *wide = uneven(device, queries=1, dtype=torch.float16)
    caches, descales = quantized(wide, "kv")
    blank = [cache.view(torch.uint8).clone() for cache in caches]
    for cache in blank:
        cache[:, -1] = 0xFF
    new, targets = [x[:, -1:] for x in wide], [cache.view(E4M3) for cache in blank]
    out = flash_attn_with_kvcache(q, *targets, *new, cache_seqlens=36, arch=arch, **descales)
    assert out.dtype == torch.float16
    # The kernel's division may fall on the other side of a tie.
    torch.testing.assert_close([x.float() for x in targets], [x.float() for x in caches], rtol=1 / 8, atol=2**-9)
    assert_near(out, attention(q.cpu().double(), *map(restored, targets, descales.values()))[0], WIDENED)


def test_pages(device):
    q, *wide = uneven(device, queries=3, keys=32, dim=24)
    caches, descales = quantized(wide, "kv", whole=True)
    pages, table = [x.view(8, 8, 2, 24) for x in caches], ints(device, [[4, 5, 6, 7], [0, 1, 2, 3]])
    expected = attention(q.cpu().double(), *(x.flip(0) for x in map(restored, caches, descales.values())))[0]
    assert_near(flash_attn_with_kvcache(q, *pages, block_table=table, **descales), expected, WIDENED)
    offsets = ints(device, [0, 3, 6]), ints(device, [0, 32, 64])
    packed = flash_attn_varlen_func(q.flatten(0, 1), *pages, *offsets, 3, 32, block_table=table, **descales)
    assert_near(packed, expected.flatten(0, 1), WIDENED)


def test_e4m3_queries_and_new_tokens_over_a_cache(device):
    (q, k, v), descales = quantized(uneven(device, queries=2))
    expected = attention(*map(restored, (q, k, v), descales.values()))[0]
    out = flash_attn_with_kvcache(q, k, v, **descales, out_dtype=torch.float16)
    assert out.dtype == torch.float16
    assert_near(out, expected, WIDENED)
    new, before = [x[:, -2:].clone().flatten(0, 1) for x in (k, v)], [k.float(), v.float()]
    for cache in k, v:
        cache.view(torch.uint8)[:, -2:] = 0
    offsets = ints(device, [0, 2, 4])
    out = flash_attn_with_kvcache(q.flatten(0, 1), k, v, *new, cache_seqlens=35, cu_seqlens_q=offsets, **descales)
    assert_equal([k.float(), v.float()], before)
    assert_near(out, expected.flatten(0, 1), WIDENED)


def test_autocast_leaves_e4m3_alone(device):
    q, *wide = uneven(device, queries=1, dtype=torch.float32)
    caches, descales = quantized(wide, "kv")
    for function in flash_attn_func, flash_attn_with_kvcache:
        with torch.autocast(device, torch.float16):
            out = function(q, *caches, **descales)
        assert_equal(out, function(q.half(), *caches, **descales))


def test_out_dtype_may_name_the_queries_type(device):
    q, k, v = qkv(device, queries=2)
    assert flash_attn_func(q.requires_grad_(), k, v, out_dtype=torch.bfloat16).requires_grad
    assert_equal(flash_attn_with_kvcache(q, k, v, out_dtype=torch.bfloat16), flash_attn_with_kvcache(q, k, v))


def test_opcheck(hopper):
    (q, k, v), descales = quantized(qkv(hopper, 1, 5, 7, dim=24))
    operators, scales = torch.ops.ferroflash, list(descales.values())
    # The check of the schema compares the inputs with `allclose`, which PyTorch lacks for e4m3.
    checks = "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"
    opcheck = partial(torch.library.opcheck, test_utils=checks)
    opcheck(operators.forward_fp8, (q, k, v, *[None] * 4, *scales, *SETTINGS, torch.float16))
    cached = (randn(hopper, 1, 1, 4, 24), k, v, ints(hopper, [5]), *[None] * 10, *scales[1:])
    opcheck(operators.cached, (*cached, *SETTINGS, True, 0, False, None))


def test_compile(hopper):
    offsets = ints(hopper, [0, 2, 5])

    def model(q, k, v):
        (q8, qs), (k8, ks), (v8, vs) = quantize(q, 2), quantize(k), quantize(v, whole=True)
        out = flash_attn_func(q8, k8, v8, causal=True, q_descale=qs, k_descale=ks, v_descale=vs)
        packed, scale = quantize(out[0], 2, cu_seqlens=offsets)
        options = {"k_descale": ks, "v_descale": vs, "cache_seqlens": 3}
        first = flash_attn_with_kvcache(packed, k8, v8, cu_seqlens_q=offsets, q_descale=scale, **options)
        return first, flash_attn_with_kvcache(q[:, :1], k8, v8, v[:, :1], k[:, :1], **options)

    inputs = qkv(hopper, 2, 5, 7)
    assert_equal(compiled(model)(*inputs), model(*inputs))


def test_meta_tensors():
    out = flash_attn_func(*qkv("meta", value_dim=16, dtype=E4M3))
    assert (out.shape, out.dtype, out.device.type) == ((2, 19, 4, 16), torch.bfloat16, "meta")


@pytest.mark.parametrize("function", [flash_attn_func, flash_attn_with_kvcache])
def test_a_gradient_is_refused(function):
    q, k, v = qkv("cpu", queries=1)
    caches, descales = quantized([k.requires_grad_(), v], "kv")
    with pytest.raises(ValueError, match=r"^k(_cache)? requires a gradient, but attention in e4m3 has none"):
        function(q, *caches, **descales)
    with torch.no_grad():
        assert not function(q, *caches, **descales).requires_grad


@pytest.mark.parametrize("function", [flash_attn_func, flash_attn_with_kvcache])
def test_bad_arguments_are_named(function):
    wide, one = qkv("cpu"), torch.ones(2)
    narrow = [x.to(E4M3) for x in wide]
    for inputs, options, error, message in [
        (narrow, {"out_dtype": torch.float32}, TypeError, "out_dtype is torch.float32"),
        (wide, {"out_dtype": torch.float16}, TypeError, "out_dtype is torch.float16"),
        (wide, {"k_descale": one}, ValueError, "k_descale is given for a tensor of bf16"),
        ([wide[0], *narrow[1:]], {"q_descale": one}, ValueError, "q_descale is given for a tensor of"),
        (narrow, {"v_descale": 0.5}, TypeError, "v_descale is of type float"),
        (narrow, {"q_descale": torch.ones(4)}, ValueError, r"shape of q_descale is \[4\]; expected \[2\] or \[2, 2\]"),
        (narrow, {"k_descale": one.int()}, TypeError, "type of k_descale"),
        ([narrow[0], *wide[1:]], {}, TypeError, "type of k"),
        ([*narrow[:2], wide[2]], {}, TypeError, "type of v"),
        ([x.to(torch.float8_e5m2) for x in wide], {}, TypeError, "float8_e5m2; expected f16, bf16 or e4m3"),
    ]:
        with pytest.raises(error, match=message):
            function(*inputs, **options)


def test_what_e4m3_lacks_is_refused():
    inputs = qkv("cpu", dtype=E4M3)
    with pytest.raises(ValueError, match=r"dropout_p is 0\.1"):
        flash_attn_func(*inputs, 0.1)
    with pytest.raises(ValueError, match="e4m3 queries on sm80"):
        flash_attn_func(*inputs, arch="sm80")
    with pytest.raises(TypeError, match="type of query"):
        ferroflash.scaled_dot_product_attention(*inputs)
