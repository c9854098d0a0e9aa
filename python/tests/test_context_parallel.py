"""The options of ring and Ulysses attention on ranks that are threads, against one ordinary call."""

from itertools import product

import pytest
import torch
from torch.autograd import forward_ad

from ferroflash import flash_attn_func, flash_attn_varlen_func
from ferroflash.distributed import ring_attention, ulysses_attention
from ferroflash.distributed._blocks import plan
from reference import assert_equal, ints, randn
from threads import in_threads

both = pytest.mark.parametrize("function", [ring_attention, ulysses_attention])
LENGTH = 48
# Padding at both ends, empty documents, one that ends with a chunk, and one over several chunks.
DOCUMENTS = [2, 2, 3, 8, 8, 8, 35, 45]


def rows_of(rank, size, length, layout="zigzag"):
    chunks = torch.arange(length).view(2 * size, -1)
    return chunks[[rank, -1 - rank] if layout == "zigzag" else [2 * rank, 2 * rank + 1]].flatten()


def ordinary(q, k, v, cu_seqlens=None, **options):
    if cu_seqlens is None:
        return flash_attn_func(q, k, v, **options)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, LENGTH, LENGTH, **options)


def differentiate(function, q, k, v, dout, dlse, sinks, **options):
    """out, lse, dq, dk, dv and perhaps dsinks. The LSEs are (..., tokens, heads, 1), to be cut like the others."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v, sinks) if x is not None]
    out, lse = function(*leaves[:3], sinks=None if sinks is None else leaves[3], return_lse=True, **options)
    results = [out, lse.mT[..., None]]
    return [*results, *torch.autograd.grad(results, leaves, [dout, dlse])]


def compare(function, device, size, heads=(2, 1), batch=1, documents=None, sinks=False, layout=None, **options):
    outer = (LENGTH,) if documents else (batch, LENGTH)
    shapes = [(heads[0], 32), (heads[1], 32), (heads[1], 16), (heads[0], 16)]
    inputs = [randn(device, *outer, *shape, dtype=torch.float16) for shape in shapes]
    inputs.append(randn(device, *outer, heads[0], 1, dtype=torch.float32))
    sinks = randn(device, heads[0], dtype=torch.float32) if sinks else None
    if documents:
        options["cu_seqlens"] = ints(device, documents)
        for x in inputs[:3]:
            x[: documents[0]] = x[documents[-1] :] = torch.nan
    expected = differentiate(ordinary, *inputs, sinks, **options)
    options |= {"layout": layout} if layout else {}

    def run(group):
        rows = rows_of(group.rank, size, LENGTH, layout or "zigzag")
        return rows, differentiate(function, *(x[..., rows, :, :] for x in inputs), sinks, group=group, **options)

    ranks = in_threads(run, size)
    for index, right in enumerate(expected[:5]):
        tolerance = 3 * torch.finfo(torch.float16).eps * right.nan_to_num(neginf=0).abs().max().item()
        for rows, results in ranks:
            torch.testing.assert_close(results[index], right[..., rows, :, :], rtol=0, atol=tolerance)
    if sinks is not None:
        torch.testing.assert_close(sum(results[5] for _, results in ranks), expected[5], rtol=2e-3, atol=0.01)
    return [results for _, results in ranks]


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (3, {"causal": True, "sinks": True, "batch": 2}),
        (4, {"causal": True, "window_size": (4, -1)}),
        (2, {"window_size": (3, 15), "sinks": True}),
        (3, {"causal": True, "documents": DOCUMENTS}),
        (2, {"documents": DOCUMENTS, "sinks": True}),
        (3, {"causal": True, "window_size": (11, 0), "documents": DOCUMENTS, "sinks": True, "softcap": 2.0}),
        (3, {"window_size": (5, 13), "documents": DOCUMENTS}),
        (2, {"window_size": (-1, 7), "documents": [0, 14, 22, 37, 48]}),
        (2, {"window_size": (0, 0)}),
        (1, {"window_size": (5, 2), "documents": DOCUMENTS, "sinks": True}),
    ],
    ids=str,
)
def test_a_ring_matches_one_call(device, size, options):
    compare(ring_attention, device, size, **options)


@pytest.mark.parametrize(
    ("size", "heads", "options"),
    [
        (2, (4, 2), {"causal": True, "batch": 2, "sinks": True}),
        (4, (4, 2), {"window_size": (9, 3), "softcap": 2.0, "layout": "contiguous"}),
        (3, (6, 2), {"causal": True, "documents": [1, 1, 30, 45], "sinks": True}),
    ],
    ids=str,
)
def test_ulysses_matches_one_call(device, size, heads, options):
    slopes = torch.rand(*([3] if "documents" in options else []), heads[0]).to(device)
    compare(ulysses_attention, device, size, heads, alibi_slopes=slopes, **options)


@both
def test_results_repeat_bit_for_bit(device, function):
    def run():
        torch.manual_seed(0)
        return compare(function, device, 2, documents=[0, 40], sinks=True, causal=True, window_size=(3, 0))

    assert_equal(run(), run())


def test_every_plan_covers_its_window_once():
    bounds = [-1, 0, 1, 2, 3, 4, 7, 16, 17, 2**40]
    for size, left, right in product((1, 2, 3, 4), bounds, bounds):
        total = 6 * size
        seen = torch.zeros(total, total, dtype=torch.int64)
        for rank in range(size):
            source = rank
            for blocks, hop in plan(rank, size, 6, left, right):
                for block in blocks:
                    rows, columns = rows_of(rank, size, total)[block.rows], rows_of(source, size, total)[block.columns]
                    mask = window(len(rows), len(columns), block.left, block.right)
                    assert mask.any(0).all()
                    assert mask.any(1).all()
                    seen[rows[:, None], columns] += mask
                source = (source - hop) % size
            assert source == rank
        assert_equal(seen, window(total, total, left, right).long())


def window(rows, columns, left, right):
    distance = torch.arange(columns) - torch.arange(rows)[:, None] - (columns - rows)
    return ((distance >= -left) | (left < 0)) & ((distance <= right) | (right < 0))


def test_a_short_window_needs_only_the_neighbours():
    assert [step.hop for step in plan(3, 8, 64, 32, 0)] == [1, 6, 1]


def test_causal_work_is_even():
    for rank in range(4):
        for (block,), _ in plan(rank, 4, 8, -1, 0)[1:]:
            assert len(range(8)[block.rows]) * len(range(8)[block.columns]) == 32


def test_heads_get_different_dropout_masks(device, monkeypatch):
    monkeypatch.setattr("ferroflash._ops.draw_rng_state", lambda device: ints(device, [5, 7], torch.int64))
    x = randn(device, 1, 8, 1, 32).expand(1, 8, 4, 32)
    out, _ = in_threads(lambda group: ulysses_attention(x, x, x, softmax_scale=0.0, dropout_p=0.5, group=group), 2)
    assert len(out.float().unique(dim=2)[0, 0]) == 4


@both
def test_offsets_are_not_read(function):
    x, offsets = torch.empty(1, 8, 2, 32, device="meta").half(), ints("meta", [0, 5, 16], torch.int64)

    def run(group):
        q = x.clone().requires_grad_()
        out = function(q, x, x, cu_seqlens=offsets, window_size=(2, 2), group=group)
        return torch.autograd.grad(out.sum(), q)[0].shape

    assert in_threads(run, 2) == [x.shape] * 2


@both
def test_an_empty_sequence(device, function):
    x = randn(device, 1, 0, 2, 32)
    outs = in_threads(lambda group: function(x, x, x, causal=True, window_size=(2, 0), group=group), 2)
    assert [out.shape for out in outs] == [x.shape] * 2


@both
def test_one_ranks_mistake_is_an_error_on_all(device, function):
    x = randn(device, 1, 4, 3, 32)
    for change, message in [
        (dict.fromkeys("qkv", x[:, :2]), r"q is \[1, 4, 3, 32\].* on rank 0 and \[1, 2, 3, 32\].* on rank 1"),
        (dict.fromkeys("qkv", x.half()), "q is .*bfloat16.* on rank 0 and .*float16"),
        ({"k": x.clone().requires_grad_()}, "k is .* with a gradient on rank 1"),
        ({"causal": True}, "causal is False on rank 0 and True on rank 1"),
        ({"softcap": -1.0}, "softcap is 0.0 on rank 0 and -1.0 on rank 1"),
        ({"window_size": (1, 0)}, r"window_size is \(-1, -1\) on rank 0"),
        ({"cu_seqlens": ints(device, [0, 12])}, "cu_seqlens is None on rank 0"),
        ({"window_size": 3}, "window_size is 3; expected two integers"),
        ({"q": None}, "q is of type NoneType"),
        ({"v": x[:, :2]}, "the shape of v is"),
        ({"sinks": x[0, 0, :2, 0]}, r"the shape of sinks is \[2\]; expected \[3\]"),
        ({"cu_seqlens": x[0, 0, 0]}, "the type of cu_seqlens is"),
    ]:

        def run(group, change=change, message=message):
            with pytest.raises((TypeError, ValueError), match=message):
                function(**{"q": x, "k": x, "v": x, **(change if group.rank == 1 else {})}, group=group)

        in_threads(run, 3)


def test_what_ulysses_cannot_split_is_refused(device):
    x = randn(device, 1, 4, 3, 32)

    def run(group):
        with pytest.raises(ValueError, match="q has 3 heads; expected a multiple of the number of ranks, 2"):
            ulysses_attention(x, x, x, group=group)
        with pytest.raises(ValueError, match="layout is 'striped'"):
            ulysses_attention(x, x, x, layout="striped", group=group)
        with pytest.raises(ValueError, match="even lengths"):
            ulysses_attention(x[:, :3], x, x, group=group)
        with pytest.raises(ValueError, match="function is 'ring_attention' on rank 0"):
            (ring_attention, ulysses_attention)[group.rank](x, x, x, group=group)

    in_threads(run, 2)


@both
def test_other_derivatives_are_refused(device, function):
    x = randn(device, 1, 4, 1, 32)

    def run(group):
        def attend(q):
            return function(q, x, x, group=group)

        q = x.clone().requires_grad_()
        out = attend(q)
        (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
        with pytest.raises(RuntimeError, match="no second derivative"):
            (dq.sum() + q.sum()).backward(retain_graph=True)
        with pytest.raises(NotImplementedError, match="is_grads_batched"):
            torch.autograd.grad(out, q, torch.stack([x, x]), is_grads_batched=True, retain_graph=True)
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
            attend(forward_ad.make_dual(x, x))
        with pytest.raises(RuntimeError, match="functorch"):
            torch.func.grad(lambda q: attend(q).sum())(x)

    in_threads(run, 1)
