"""Ring and Ulysses attention in several processes on loopback, against one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ferroflash import flash_attn_func
from ferroflash.distributed import gather, ring_attention, shard, ulysses_attention
from reference import in_processes

LENGTH = 40
CASES = [
    (torch.bfloat16, {"causal": True}),
    (torch.float16, {"causal": False}),
    (torch.float16, {"causal": True, "softcap": 2.0, "softmax_scale": 0.5}),
]


def problem(device, dtype, options):
    """q, k, v, dout and dlse with grouped heads; and out, lse, dq, dk and dv from one process. LSEs are (B, S, H)."""
    generator = torch.Generator().manual_seed(0)
    *inputs, dout = (torch.randn(2, LENGTH, heads, 32, generator=generator).to(device, dtype) for heads in (4, 2, 2, 4))
    dlse = torch.randn(2, LENGTH, 4, generator=generator).to(device)
    return [*inputs, dout, dlse], differentiate(flash_attn_func, *inputs, dout, dlse, **options)


def differentiate(attend, q, k, v, dout, dlse, **options):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out, lse = attend(*leaves, return_lse=True, **options)
    return [out, lse.mT, *torch.autograd.grad([out, lse.mT], leaves, [dout, dlse])]


def assert_same(results, expected):
    for result, right in zip(results, expected, strict=True):
        tolerance = 2 * torch.finfo(expected[0].dtype).eps * right.abs().max().item()
        torch.testing.assert_close(result, right, rtol=0, atol=min(tolerance, 0.01) if right.ndim == 3 else tolerance)


def check(device, group=None, cases=CASES, attend=ring_attention):
    for dtype, options in cases:
        inputs, expected = problem(device, dtype, options)
        parts = differentiate(attend, *(shard(x, group=group) for x in inputs), group=group, **options)
        assert_same([gather(x, group=group) for x in parts], expected)


def process(rank, size, device):
    positions = torch.arange(4 * size, device=device)
    last = 4 * size - 2 * rank
    assert shard(positions, 0).tolist() == [2 * rank, 2 * rank + 1, last - 2, last - 1]
    assert torch.equal(gather(shard(positions, -1), -1), positions)
    x = torch.zeros(1, 6, 2, 32, device=device, dtype=torch.float16)
    with pytest.raises(ValueError, match=f"multiple of {2 * size}"):
        shard(x)
    with pytest.raises(ValueError, match="even length"):
        ring_attention(x[:, :3], x[:, :3], x[:, :3], causal=True)
    with pytest.raises(ValueError, match="softcap"):  # After a transfer has begun; the ring must go on working.
        ring_attention(x, x, x, softcap=-1.0)

    for attend in (ring_attention, ulysses_attention):
        with pytest.raises(ValueError, match="causal is False on rank 0 and True on rank 1"):
            attend(x, x, x, causal=rank == 1)
        with pytest.raises((TypeError, ValueError), match="v is of type NoneType"):
            attend(x, x, x if rank else None)

    check(device)
    check(device, cases=[(torch.float16, {"causal": True, "window_size": (3, 0)})])
    check(device, cases=CASES[:1], attend=ulysses_attention)
    groups = [dist.new_group(range(parity, size, 2)) for parity in range(2)]
    # As under NCCL, where the ranks compare their calls through the store.
    with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
        check(device, groups[rank % 2], CASES[:1])
        with pytest.raises(ValueError, match=r"softcap is 0\.0 on rank 0 and 1\.0 on rank 1"):
            ring_attention(x, x, x, softcap=rank)
    with pytest.raises(ValueError, match="does not include"):
        shard(x, group=groups[1 - rank % 2])


@pytest.mark.parametrize(("backend", "size"), [("gloo", 2), ("gloo", 4), ("nccl", 2)])
def test_processes_match_one(backend, size, tmp_path):
    if backend == "nccl" and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    in_processes(process, size, tmp_path, backend)


def test_a_process_group_is_needed():
    with pytest.raises(ValueError, match="init_process_group"):
        shard(torch.zeros(1, 4))
