"""DTensors in four processes on loopback, against one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

from ferroflash import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, scaled_dot_product_attention
from reference import assert_equal, compiled, in_processes, ints, qkv, randn

BATCH, LENGTH, HEADS, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()


def differentiate(function, inputs, spread=lambda x, _: x):
    leaves = [spread(x.detach(), index).requires_grad_() for index, x in enumerate(inputs)]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    return [*results, *torch.autograd.grad(results, leaves, [x.detach() for x in results])]


def check(mesh, function, inputs, placements, wrap=lambda function: function):
    """Returns the results, and the number of collectives that they took."""
    spread = [distribute_tensor(x, mesh, own, src_data_rank=None) for x, own in zip(inputs, placements, strict=True)]
    with CommDebugMode() as collectives:
        ours = differentiate(function, spread)
    if wrap is compiled:
        ours = differentiate(wrap(function), spread)
    for result, right in zip(ours, differentiate(function, inputs), strict=True):
        # Sums over ranks round each part.
        torch.testing.assert_close(result.full_tensor(), right, rtol=0, atol=2**-9 * right.abs().max().item())
    return ours, collectives.get_total_counts()


def check_splits(mesh):
    tensors = partial(qkv, "cpu", dtype=torch.float16)
    causal = partial(flash_attn_func, causal=True, return_lse=True)
    for placements in [BATCH, HEADS], [HEADS, BATCH], [WHOLE, HEADS], [HEADS, HEADS]:
        results, collectives = check(mesh, causal, tensors(heads=8, kv_heads=4), [placements] * 3)
        assert collectives == 0
        assert [list(x.placements) for x in (results[0], *results[2:])] == [placements] * 4
    check(mesh, causal, tensors(), [[BATCH, HEADS]] * 3, compiled)

    # Fewer KV heads than ranks; splits that cut a sequence or a group; an uneven batch.
    check(mesh, causal, tensors(kv_heads=1), [[BATCH, HEADS], [BATCH, WHOLE], [BATCH, WHOLE]])
    check(mesh, causal, tensors(heads=8), [[HEADS, HEADS], [HEADS, WHOLE], [WHOLE, WHOLE]])
    check(mesh, causal, tensors(heads=6, kv_heads=3), [[LENGTH, HEADS]] * 3)
    check(mesh, causal, tensors(batch=3), [[BATCH, WHOLE]] * 3)

    slopes, offsets = torch.rand(2, 4), ints("cpu", [0, 7, 19])
    inputs, placements = [*tensors(), randn("cpu", 4, dtype=torch.float32)], [*[[BATCH, HEADS]] * 3, [WHOLE, Shard(0)]]
    check(mesh, lambda *x: flash_attn_func(*x[:3], alibi_slopes=slopes, sinks=x[3]), inputs, placements)
    mask = torch.rand(2, 1, 1, 37) < 0.7
    for shape in (4, 19, 37), (2, 1, 19, 37):
        biased, spread = [*tensors(), randn("cpu", *shape, dtype=torch.float16)], [*placements[:3], [WHOLE, WHOLE]]
        check(mesh, lambda *x: flash_attn_func(*x[:3], mask=mask, bias=x[3]), biased, spread)
    varlen = lambda *x: flash_attn_varlen_func(*x, offsets, offsets, 12, 12, return_lse=True)  # noqa: E731
    check(mesh, varlen, [x[0] for x in tensors(keys=19)], [[Shard(0), Shard(1)]] * 3)
    sdpa = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    inputs = [x.transpose(1, 2).contiguous() for x in tensors(keys=19)]
    assert check(mesh, sdpa, inputs, [[Shard(0), Shard(1)]] * 3)[1] == 0


def check_dropout(mesh, rank):
    """Every head has the same inputs, so only their masks tell them apart."""
    inputs = [distribute_tensor(x.repeat(1, 1, 2, 1), mesh, [WHOLE, HEADS]) for x in qkv("cpu", heads=1, kv_heads=1)]
    for seed in 0, rank:
        torch.manual_seed(seed)
        own = flash_attn_func(*inputs, 0.5).to_local()
        parts = [torch.empty_like(own) for _ in range(4)]
        dist.all_gather(parts, own)
        assert_equal(parts[:2], parts[2:])
        assert not torch.equal(parts[0], parts[1])
    with pytest.raises(TypeError, match="q is a DTensor in a call over a cache"):
        flash_attn_with_kvcache(*inputs)
    with pytest.raises(ValueError, match="out is given beside DTensors"):
        flash_attn_func(*inputs, out=inputs[0])


def process(rank, size, device):
    mesh = init_device_mesh("cpu", (2, 2))
    check_splits(mesh)
    check_dropout(mesh, rank)


def test_a_mesh_of_two_by_two_matches_one_process(tmp_path):
    in_processes(process, 4, tmp_path)
