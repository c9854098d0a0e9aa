"""Key ranges, boolean masks, block masks and bias in the `flash_attn` functions."""

from functools import partial

import pytest
import torch

import ferroflash
from ferroflash import BlockMask, flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from reference import (
    assert_equal,
    attention,
    check,
    compiled,
    ints,
    only_cuda,
    qkv,
    randn,
    results_and_gradients,
)

SETTINGS = (0.0, None, False, -1, -1, 0.0, "auto", "auto")


def booleans(device, *shape):
    return (torch.rand(shape) < 0.6).to(device)


def ranges(device, *outer, keys=37):
    return torch.randint(keys + 1, (*outer, 2)).sort().values.to(device)


def within(key_ranges, keys=37):
    key = torch.arange(keys, device=key_ranges.device)
    return ((key_ranges[..., :1] <= key) & (key < key_ranges[..., 1:])).unsqueeze(-3)


@pytest.mark.parametrize("outer", [(2, 19), (1, 19), (2, 1), (19,)], ids=str)
def test_key_ranges(device, outer):
    key_ranges = ranges(device, *outer)
    ours = partial(flash_attn_func, key_ranges=key_ranges, causal=True)
    check(ours, partial(attention, mask=within(key_ranges), causal=True), qkv(device))


@pytest.mark.parametrize("shape", [(2, 4, 19, 37), (2, 1, 1, 37), (4, 19, 37), (19, 37), (37,)], ids=str)
def test_boolean_masks(device, shape):
    mask = booleans(device, *shape)
    check(partial(flash_attn_func, mask=mask), partial(attention, mask=mask), qkv(device))


@pytest.mark.parametrize("size", [64, 128])
def test_a_block_mask_gives_the_bits_of_its_booleans(device, size):
    inputs, mask = qkv(device, 1, 150, 270, 2, 1), booleans(device, 150, 270)
    mask[:, 128:256], mask[:128, :128] = False, True
    blocks = BlockMask.from_mask(mask, size)
    assert (blocks.block_size, blocks.counts.max()) == (size, 3 if size == 64 else 2)
    results = [
        results_and_gradients(partial(flash_attn_func, **how), inputs)
        for how in ({"block_mask": blocks}, {"mask": mask})
    ]
    assert_equal(*results)


def test_lists_of_full_blocks(device):
    blocks = BlockMask.from_lists(ints(device, [2, 1]), ints(device, [[2, 0], [1, 9]], torch.int64), 64)
    mask = torch.tensor([[1, 0, 1], [0, 1, 0]]).kron(torch.ones(64, 64, dtype=torch.long))[:70, :150].bool()
    check(partial(flash_attn_func, block_mask=blocks), partial(attention, mask=mask), qkv(device, 1, 70, 150))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(1, 4, 19, 37), (2, 1, 1, 37), (19, 37)], ids=str)
def test_a_bias_and_its_gradient(device, shape, dtype):
    def ours(q, k, v, bias):
        return flash_attn_func(q, k, v, causal=True, bias=bias, return_lse=True)

    def reference(q, k, v, bias, rounded):
        return attention(q, k, v, rounded, causal=True, bias=bias)

    check(ours, reference, [*qkv(device), randn(device, *shape, dtype=dtype)])


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 1, 0, 2), (1, 2, 3, 0)], ids=str)
def test_a_bias_may_have_its_axes_in_any_order(device, order):
    inputs, bias = qkv(device), randn(device, 2, 4, 19, 37)
    permuted = torch.empty_permuted(bias.shape, order, dtype=bias.dtype, device=device).copy_(bias)
    assert_equal(flash_attn_func(*inputs, bias=permuted), flash_attn_func(*inputs, bias=bias))


def test_a_relative_bias_and_its_gradient(device):
    def reference(q, k, v, table, rounded):
        distance = torch.arange(37) - torch.arange(18, 37)[:, None]
        return attention(q, k, v, rounded, bias=table[:, distance.clamp(-6, 6) + 6])

    check(
        lambda q, k, v, table: flash_attn_func(q, k, v, relative_bias=table),
        reference,
        [*qkv(device), randn(device, 4, 13)],
    )


def test_a_packed_batch(device):
    offsets, key_ranges, bias = [0, 7, 19], ranges(device, 19, keys=7), randn(device, 4, 19, 12)

    def ours(q, k, v):
        return flash_attn_varlen_func(q, k, v, *[ints(device, offsets)] * 2, 12, 12, key_ranges=key_ranges, bias=bias)

    def reference(q, k, v, rounded):
        def part(own):
            masks = {
                "mask": within(key_ranges[own], own.stop - own.start),
                "bias": bias[:, own, : own.stop - own.start].cpu(),
            }
            return attention(q[None, own], k[None, own], v[None, own], rounded, **masks)[0][0]

        return torch.cat([part(slice(0, 7)), part(slice(7, 19))])

    check(ours, reference, [x[0] for x in qkv(device, 1, 19, 19)])


def test_a_tree_of_drafts_over_a_paged_cache(device):
    """Each draft sees the cache and its ancestors."""
    tree = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], device=device).bool()
    mask = torch.cat([tree.new_ones(4, 28), tree], 1)

    def ours(q, k, v):
        caches = [x.clone().view(4, 16, 2, 32) for x in (k, v)]
        for cache in caches:
            cache[1::2, 12:] = torch.nan
        table = ints(device, [[0, 1], [2, 3]])
        return flash_attn_with_kvcache(q, *caches, k[:, 28:], v[:, 28:], cache_seqlens=28, block_table=table, mask=mask)

    check(ours, partial(attention, mask=mask), qkv(device, queries=4, keys=32), backward=False)


def test_keys_in_e4m3(device):
    (q, k, v), mask = qkv(device), booleans(device, 19, 37)
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    for wrap in (lambda function: function, compiled):
        out = wrap(lambda q, k, v: flash_attn_func(q, k, v, mask=mask))(q, k, v)
        torch.testing.assert_close(out, flash_attn_func(q, k.bfloat16(), v.bfloat16(), mask=mask), atol=0.02, rtol=0.02)


def model(q, k, v, bias, *, mask, key_ranges):
    blocks = BlockMask.from_mask(mask, 64)
    return flash_attn_func(q, k, v, block_mask=blocks, key_ranges=key_ranges, bias=bias, return_lse=True)


def test_compile(device):
    masks = {
        "mask": booleans(device, 19, 37),
        "key_ranges": ranges(device, 2, 19).int().clamp(max=5) * ints(device, [0, 9]),
    }
    inputs = [*qkv(device), randn(device, 4, 19, 37)]
    expected = results_and_gradients(partial(model, **masks), inputs)
    assert_equal(results_and_gradients(partial(compiled(model), **masks), inputs), expected)


def test_opcheck(device):
    dense, bias = [x.requires_grad_() for x in qkv(device)], randn(device, 1, 4, 19, 37).requires_grad_()
    masks = None, booleans(device, 19, 37), *[None] * 4, bias, None
    torch.library.opcheck(torch.ops.ferroflash.forward_masked, (*dense, *[None] * 5, *masks, *SETTINGS))
    tensors = *qkv(device), ints(device, [20, 37]), *[None] * 12, *masks[:2], *[None] * 6
    torch.library.opcheck(torch.ops.ferroflash.cached_masked, (*tensors, None, None, *SETTINGS, True, 0, False, None))


def test_gradients_of_a_bias_for_each_sample(device):
    def loss(bias, q):
        return flash_attn_func(q, k, v, bias=bias).float().square().sum()

    (_, k, v), bias, queries = qkv(device), randn(device, 19, 37), randn(device, 3, 2, 19, 4, 32)
    each = [results_and_gradients(lambda bias, q=q: flash_attn_func(q, k, v, bias=bias), [bias])[1] for q in queries]
    assert_equal(torch.vmap(torch.func.grad(loss), (None, 0))(bias, queries), torch.stack(each))


@only_cuda
def test_a_cuda_graph_follows_its_masks(device):
    inputs, graph = [*qkv(device, 2, 200, 300), randn(device, 200, 300)], torch.cuda.CUDAGraph()
    masks = {"mask": booleans(device, 200, 300), "key_ranges": ranges(device, 2, 200, keys=300).int()}
    model(*inputs, **masks)
    with torch.cuda.graph(graph):
        results = model(*inputs, **masks)
    masks["mask"][:, :128] = False
    masks["key_ranges"].copy_(ranges(device, 2, 200, keys=300))
    graph.replay()
    assert_equal(results, model(*inputs, **masks))


def test_lists_are_checked_only_on_request(device):
    inputs = qkv(device)
    for call, message in [
        (partial(flash_attn_func, key_ranges=ints(device, [-3, 99])), r"key_ranges\[0, 0\] is \[-3, 99\]"),
        (
            partial(flash_attn_func, block_mask=BlockMask.from_lists(ints(device, [1]), ints(device, [[4]]))),
            "block_indices",
        ),
        (partial(flash_attn_with_kvcache, cache_seqlens=ints(device, [5, 38])), r"cache_seqlens\[1\]"),
    ]:
        with pytest.raises(ValueError, match=message), ferroflash.check_lists():
            call(*inputs)
        assert call(*inputs).isfinite().all()
    with ferroflash.check_lists():
        flash_attn_func(*inputs, key_ranges=ints(device, [0, 37]))


def test_refusals(device):
    mask, bias = booleans(device, 19, 37), randn(device, 19, 37)
    for masks, error, message in [
        ({"mask": mask.float()}, TypeError, "type of mask is torch.float32; expected torch.bool"),
        ({"mask": mask.byte()}, TypeError, "type of mask is torch.uint8"),
        ({"mask": mask[:, :30]}, ValueError, r"shape of mask is \[1, 1, 19, 30\]; expected \[2, 4, 19, 37\]"),
        ({"mask": [True]}, TypeError, "mask is of type list"),
        ({"bias": mask}, TypeError, "type of bias is torch.bool"),
        ({"bias": bias, "relative_bias": bias[0]}, ValueError, "only one of them"),
        ({"relative_bias": bias[:4, :6]}, ValueError, "odd length"),
        ({"key_ranges": bias[:, :2]}, TypeError, "type of key_ranges"),
        ({"key_ranges": ranges(device, 3, 19)}, ValueError, "shape of key_ranges"),
        ({"block_mask": mask}, TypeError, "expected a ferroflash.BlockMask"),
        ({"block_mask": BlockMask.from_mask(mask.repeat(9, 1))}, ValueError, "shape of block_counts"),
        ({"mask": mask, "softmax": "tensor-full"}, ValueError, "tensor-full"),
    ]:
        with pytest.raises(error, match=message):
            flash_attn_func(*qkv(device), **masks)
    with pytest.raises(ValueError, match="block_size is 32; expected 64 or 128"):
        BlockMask.from_mask(mask, 32)
    packed, offsets = [x[0] for x in qkv(device, keys=19)], ints(device, [0, 19])
    with pytest.raises(ValueError, match="bias of a packed batch requires a gradient"):
        flash_attn_varlen_func(*packed, offsets, offsets, 19, 19, bias=bias.requires_grad_())
