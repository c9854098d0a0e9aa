"""Calls over a KV cache against attention in f64."""

from functools import partial

import pytest
import torch

from ferroflash import flash_attn_varlen_func, flash_attn_with_kvcache
from reference import assert_equal, attention, check, compiled, ints, packed_attention, qkv, randn


def over_spans(spans, **options):
    """The reference in which each sequence has a row of the cache, a first slot and an end."""

    def reference(q, k, v, rounded):
        keys = [(k[None, row, first:end], v[None, row, first:end]) for row, first, end in spans]
        parts = [attention(q[None, index], *pair, rounded, **options) for index, pair in enumerate(keys)]
        return tuple(torch.cat(results) for results in zip(*parts, strict=True))

    return reference


def paged(cache, table):
    pages = cache.reshape(table.numel(), -1, *cache.shape[2:])
    return pages[table.flatten().argsort()]


@pytest.mark.parametrize(("length", "dim"), [(None, 32), (11, 32), (11, 20)])
def test_one_length(device, length, dim):
    ours = partial(flash_attn_with_kvcache, cache_seqlens=length, causal=True, return_softmax_lse=True)
    check(ours, over_spans([(0, 0, length), (1, 0, length)], causal=True), qkv(device, queries=2, dim=dim), False)


@pytest.mark.parametrize("serving", [{}, {"num_splits": 3}, {"batch_invariant": True}], ids=str)
def test_rows_and_left_padding(device, serving):
    sinks = randn(device, 4, dtype=torch.float32)
    options = {"window_size": (9, 0), "softcap": 4.0, "alibi_slopes": torch.rand(4).to(device)}
    lists = {"cache_seqlens": [30, 7], "cache_batch_idx": [1, 0], "cache_leftpad": [4, 2]}
    lists = {name: ints(device, values, torch.int64) for name, values in lists.items()}
    ours = partial(flash_attn_with_kvcache, sinks=sinks, return_lse=True, **options, **lists, **serving)
    reference = over_spans([(1, 4, 30), (0, 2, 7)], sinks=sinks.cpu().double(), **options)
    check(ours, reference, qkv(device, queries=3), False)


def test_packed_queries_over_pages(device):
    (q, k, v), table = qkv(device, queries=10, keys=24), ints(device, [[3, 0, 4], [5, 2, 1]])
    offsets, lengths = ints(device, [0, 1, 10]), ints(device, [24, 13])

    def reference(q, k, v, rounded):
        return packed_attention(q, k.flatten(0, 1), v.flatten(0, 1), rounded, [0, 1, 10], [0, 24, 37], causal=True)

    def serving(q, k, v):
        lists = {"cache_seqlens": lengths, "block_table": table, "cu_seqlens_q": offsets}
        return flash_attn_with_kvcache(q, paged(k, table), paged(v, table), causal=True, max_seqlen_q=9, **lists)

    def varlen(q, k, v):
        tensors = q, paged(k, table), paged(v, table), offsets, ints(device, [0, 24, 37])
        return flash_attn_varlen_func(*tensors, 9, 24, causal=True, block_table=table, return_lse=True)

    check(serving, reference, [q[0], k, v], False)
    check(varlen, reference, [q[0], k, v], False)


def rotated(tensor, cos, sin, starts, interleaved):
    positions = starts[:, None].long() + torch.arange(tensor.shape[1], device=tensor.device)
    cos, sin, pairs = cos[positions, None].float(), sin[positions, None].float(), cos.shape[1]
    columns = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    (x, y), result = (tensor[..., part].float() for part in columns), tensor.clone()
    result[..., columns[0]], result[..., columns[1]] = x * cos - y * sin, x * sin + y * cos
    return result


@pytest.mark.parametrize("interleaved", [None, True, False])
def test_appending(device, interleaved):
    (q, k_cache, v_cache), (_, k, v) = qkv(device, queries=3), qkv(device, keys=3)
    lengths, rotary = ints(device, [20, 0]), {}
    expected_q, expected_k, caches = q, k, [k_cache.clone(), v_cache.clone()]
    if interleaved is not None:
        angles = 6 * torch.rand(37, 8)
        cos, sin = angles.cos().to(q), angles.sin().to(q)
        rotary = {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
        expected_q, expected_k = (rotated(tensor, cos, sin, lengths, interleaved) for tensor in (q, k))
    for row, start in enumerate([20, 0]):
        caches[0][row, start : start + 3], caches[1][row, start : start + 3] = expected_k[row], v[row]

    version = k_cache._version
    out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths, causal=True, **rotary)
    torch.testing.assert_close(k_cache, caches[0], atol=1e-6, rtol=2**-7)
    assert_equal(v_cache, caches[1])
    assert k_cache._version > version
    check(lambda *_: out, over_spans([(0, 0, 23), (1, 0, 3)], causal=True), [expected_q, k_cache, v_cache], False)


def test_new_tokens_are_copied(device):
    (q, k_cache, v_cache), new = qkv(device, queries=1), randn(device, 2, 1, 2, 64)[..., ::2]
    with torch.inference_mode():
        caches = k_cache.clone(), v_cache.clone()
        flash_attn_with_kvcache(q, *caches, new, new, cache_seqlens=5)
    assert_equal([cache[:, 5:6] for cache in caches], [new, new])


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize(("dim", "step"), [(59, 1), (32, 2)], ids=["dim 59", "strided"])
def test_appending_to_a_cache_that_needs_a_copy(device, dim, step, wrap):
    (q, k, v), lengths = qkv(device, queries=3, keys=3, dim=dim), ints(device, [20, 0])
    storage, angles = randn(device, 2, 2, 37, 2, dim * step), 6 * torch.rand(37, 16)
    cos, sin, expected = angles.cos().to(q), angles.sin().to(q), storage.clone()
    for row, start in enumerate([20, 0]):
        expected[:, row, start : start + 3, :, ::step] = torch.stack([rotated(k, cos, sin, lengths, True), v])[:, row]

    def step_once(q, storage):
        caches = storage[0, ..., ::step], storage[1, ..., ::step]
        return flash_attn_with_kvcache(q, *caches, k, v, cos, sin, lengths, causal=True)

    out = wrap(step_once)(q, storage)
    torch.testing.assert_close(storage, expected, atol=1e-6, rtol=2**-7)
    inputs = [rotated(q, cos, sin, lengths, True), *storage[..., ::step]]
    check(lambda *_: out, over_spans([(0, 0, 23), (1, 0, 3)], causal=True), inputs, False)


def test_padding_does_not_make_room_for_rotary_tables(device):
    (q, *caches), (_, k, v), table = qkv(device, dim=59), qkv(device, keys=1, dim=59), randn(device, 37, 32)
    with pytest.raises(ValueError, match=r"rotary_cos is \[37, 32\]; expected positions, then at most 29"):
        flash_attn_with_kvcache(q, *caches, k, v, table, table, 5)


def test_a_gradient_is_refused(device):
    q, k, v = qkv(device, queries=1)
    out = flash_attn_with_kvcache(q.requires_grad_(), k, v)
    assert_equal(out.detach(), flash_attn_with_kvcache(q.detach(), k, v))
    with pytest.raises(RuntimeError, match=r"backward through ferroflash\.cached"):
        out.sum().backward()
