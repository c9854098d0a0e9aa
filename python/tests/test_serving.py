"""MLA, lists of slots, wide heads and writes by slot."""

from functools import partial

import pytest
import torch

import ferroflash
from ferroflash import flash_attn_func, flash_attn_with_kvcache, write_kvcache
from reference import assert_equal, attention, check, compiled, ints, qkv, randn
from test_kvcache import over_spans, rotated

LATENT = 512
E4M3 = torch.float8_e4m3fn
WRAPS = pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])


def one_part(q, cache, **options):
    return flash_attn_with_kvcache(q, cache, cache[..., :LATENT], **options)


def two_parts(q, cache, **options):
    return flash_attn_with_kvcache(
        q[..., LATENT:], cache[..., LATENT:], cache[..., :LATENT], qv=q[..., :LATENT], **options
    )


def mla_reference(q, cache, rounded):
    return over_spans([(0, 0, 70), (1, 0, 9)], causal=True)(q, cache, cache[..., :LATENT], rounded)


@WRAPS
@pytest.mark.parametrize("form", [one_part, two_parts])
def test_mla(device, form, wrap):
    q, cache, _ = qkv(device, queries=2, keys=80, heads=3, kv_heads=1, dim=576)
    ours = partial(wrap(form), cache_seqlens=ints(device, [70, 9]), causal=True, return_lse=True)
    check(ours, mla_reference, [q, cache], False)


@pytest.mark.parametrize("form", [one_part, two_parts])
def test_mla_over_e4m3(device, form):
    q, cache, _ = qkv(device, queries=2, keys=80, heads=3, kv_heads=1, dim=576)
    narrow, descale = (16 * cache).to(E4M3), torch.tensor([1 / 16], device=device)
    out = form(q, narrow, cache_seqlens=ints(device, [70, 9]), causal=True, k_descale=descale, v_descale=descale)
    check(lambda *_: out, mla_reference, [q, narrow.to(q.dtype) / 16], False)


@WRAPS
def test_appending_to_an_mla_cache(device, wrap):
    (q, cache, _), new = qkv(device, queries=2, keys=80, heads=3, kv_heads=1, dim=576), randn(device, 2, 2, 1, 576)
    expected, lengths = cache.clone(), ints(device, [68, 7])
    expected[0, 68:70], expected[1, 7:9] = new

    def step(q, cache, new):
        return one_part(q, cache, k=new, v=new[..., :LATENT], cache_seqlens=lengths, causal=True)

    out = wrap(step)(q, cache, new)
    assert_equal(cache, expected)
    check(lambda *_: out, mla_reference, [q, cache], False)


def test_rotary_embedding_turns_only_the_extra_columns_of_mla(device):
    (q, cache, _), new = qkv(device, queries=2, keys=80, heads=3, kv_heads=1, dim=576), randn(device, 2, 2, 1, 576)
    angles, lengths = 6 * torch.rand(80, 32, device=device), ints(device, [68, 7])
    tables = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    turned = [
        torch.cat([x[..., :LATENT], rotated(x[..., LATENT:], *tables.values(), lengths, True)], -1) for x in (q, new)
    ]
    out = two_parts(q, cache, k=new[..., LATENT:], v=new[..., :LATENT], cache_seqlens=lengths, causal=True, **tables)
    torch.testing.assert_close(torch.stack([cache[0, 68:70], cache[1, 7:9]]), turned[1], atol=1e-6, rtol=2**-7)
    check(lambda *_: out, mla_reference, [turned[0], cache], False)


@WRAPS
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_sparse_mla(device, wrap, dtype):
    q, pages = randn(device, 2, 1, 3, 576), randn(device, 5, 16, 1, 576)
    indices = torch.stack([torch.randperm(80)[:40] for _ in range(2)])[:, None]
    indices[1, :, ::3] = -1

    def reference(q, pages, rounded):
        keys = pages.flatten(0, 1)[indices[:, 0]]
        return attention(q, keys, keys[..., :LATENT], rounded, mask=indices[:, None] >= 0)

    check(partial(wrap(one_part), indices=indices.to(device, dtype), return_lse=True), reference, [q, pages], False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal": True}, "a causal mask or a window is given beside indices"),
        ({"cache_seqlens": 3}, "cache_seqlens is given beside indices"),
    ],
)
def test_lists_of_slots_stand_alone(device, options, message):
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(*qkv(device, queries=1), indices=ints(device, [[[0]], [[1]]]), **options)


def test_keys_of_576_must_contain_their_values(device):
    with pytest.raises(ValueError, match=r"576.*up to 512"):
        flash_attn_with_kvcache(*qkv(device, queries=1, dim=576, value_dim=512))


@pytest.mark.parametrize("dim", [512, 300])
def test_wide_heads_train(device, dim):
    ours = partial(flash_attn_func, causal=True, return_lse=True)
    check(ours, partial(attention, causal=True), qkv(device, batch=1, heads=2, kv_heads=1, dim=dim))


def test_a_vae_s_attention(device):
    def ours(*tensors):
        return ferroflash.scaled_dot_product_attention(*(x.transpose(1, 2) for x in tensors)).transpose(1, 2)

    check(ours, attention, qkv(device, batch=1, queries=64, keys=64, heads=1, kv_heads=1, dim=512))


@pytest.mark.parametrize(("dim", "width"), [(96, 24), (80, 20)])
@pytest.mark.parametrize("interleaved", [True, False])
def test_any_rotary_width_with_f32_tables(device, dim, width, interleaved):
    (q, *caches), (_, k, v) = qkv(device, queries=3, dim=dim), qkv(device, keys=3, dim=dim)
    angles, lengths = 6 * torch.rand(37, width // 2, device=device), ints(device, [20, 20])
    tables = angles.cos(), angles.sin()
    out = flash_attn_with_kvcache(q, *caches, k, v, *tables, lengths, causal=True, rotary_interleaved=interleaved)
    turned_q, turned_k = (rotated(x, *tables, lengths, interleaved) for x in (q, k))
    assert (caches[0][:, 20:23] != turned_k).float().mean() < 0.002  # Tables of bf16 would change a tenth.
    check(lambda *_: out, over_spans([(0, 0, 23), (1, 0, 23)], causal=True), [turned_q, *caches], False)


@WRAPS
@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3])
def test_writing_by_slot(device, wrap, dtype):
    new, storage = randn(device, 4, 2, 3, 32), randn(device, 2, 3, 5, 3, 32).to(dtype)
    descales = dict.fromkeys(["k_descale", "v_descale"] if dtype == E4M3 else [], torch.tensor(0.25, device=device))
    expected = storage.bfloat16().flatten(1, 2).clone()
    expected[:, [14, 0, 6]] = (new[[0, 1, 3]] * (4 if descales else 1)).to(dtype).bfloat16().transpose(0, 1)
    caches = [cache.clone() for cache in storage]
    wrap(write_kvcache)(new[:, 0], new[:, 1], *caches, ints(device, [14, 0, -1, 6], torch.int64), **descales)
    assert_equal(torch.stack([cache.bfloat16() for cache in caches]).flatten(1, 2), expected)


def test_writing_keys_alone(device):
    new, cache = randn(device, 2, 1, 576), randn(device, 2, 4, 1, 576)
    write_kvcache(new, None, cache, None, ints(device, [5, 2]))
    assert_equal(cache.flatten(0, 1)[[5, 2]], new)
    with pytest.raises(ValueError, match=r"slot_mapping is \[3\]; expected \[2\]"):
        write_kvcache(new, None, cache, None, ints(device, [5, 2, 1]))
    with pytest.raises(ValueError, match="one of v and v_cache is missing"):
        write_kvcache(new, new, cache, None, ints(device, [5, 2]))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_an_mla_step_replays_with_other_slots_and_lengths(device):
    (q, cache, _), new = qkv(device, queries=2, keys=80, heads=3, kv_heads=1, dim=576), randn(device, 1, 1, 576)
    lengths, slots, graph = ints(device, [3, 50]), ints(device, [-1]), torch.cuda.CUDAGraph()

    def step():
        write_kvcache(new, None, cache, None, slots)
        return one_part(q, cache, cache_seqlens=lengths, causal=True)

    step()
    with torch.cuda.graph(graph):
        out = step()
    lengths.copy_(ints(device, [70, 9]))
    slots.fill_(88)
    graph.replay()
    assert_equal(cache[1, 8], new[0])
    check(lambda *_: out, mla_reference, [q, cache], False)


def test_the_check_reports_bad_slots(device):
    q, k, v = qkv(device, batch=1, queries=1, keys=4)
    with ferroflash.check_lists():
        with pytest.raises(ValueError, match=r"indices\[0, 0, 1\]"):
            flash_attn_with_kvcache(q, k, v, indices=ints(device, [[[0, -7]]], torch.int64))
        with pytest.raises(ValueError, match=r"slot_mapping\[1\] is 4; expected -1, or one of the 4 slots"):
            write_kvcache(v[0, :2], None, k, None, ints(device, [-1, 4]))


def test_autocast_casts_new_tokens_and_leaves_f32_tables(device):
    (q, *caches), (_, k, v) = qkv(device, queries=3), qkv(device, keys=3)
    tables, expected = torch.rand(2, 37, 8, device=device), [cache.clone() for cache in caches]
    flash_attn_with_kvcache(q, *expected, k, v, *tables, 5)
    expected[0][0, 0] = k[0, 0]
    with torch.autocast(device, torch.bfloat16):
        flash_attn_with_kvcache(q.float(), *caches, k.float(), v.float(), *tables, 5)
        write_kvcache(k[0, :1].float(), None, caches[0], None, ints(device, [0]))
    assert_equal(caches, expected)


@pytest.mark.parametrize("dim", [192, 576])
def test_values_cannot_overwrite_the_keys_that_contain_them(device, dim):
    (q, cache, _), (_, k, v) = qkv(device, dim=dim), qkv(device, keys=1, dim=dim, value_dim=dim - 64)
    table = torch.rand(37, 8, device=device)
    with pytest.raises(ValueError, match="v is apart from k"):
        flash_attn_with_kvcache(q, cache, cache[..., :-64], k, v, cache_seqlens=5)
    with pytest.raises(ValueError, match="rotary embedding is given for keys that contain their values"):
        flash_attn_with_kvcache(q, cache, cache[..., :-64], k, k[..., :-64], table, table, 5)
