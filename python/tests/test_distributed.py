"""Ring attention in several processes on loopback, against one process."""

from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import pytest
import torch
import torch.distributed as dist

from ferroflash import flash_attn_func
from ferroflash._arguments import Settings
from ferroflash.distributed import _attention, _zigzag, gather, ring_attention, shard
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


def check_ring(device, group=None, cases=CASES):
    for dtype, options in cases:
        inputs, expected = problem(device, dtype, options)
        parts = differentiate(ring_attention, *(shard(x, group=group) for x in inputs), group=group, **options)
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

    check_ring(device)
    groups = [dist.new_group(range(parity, size, 2)) for parity in range(2)]
    check_ring(device, groups[rank % 2], CASES[:1])
    with pytest.raises(ValueError, match="does not include"):
        shard(x, group=groups[1 - rank % 2])


@pytest.mark.parametrize(("backend", "size"), [("gloo", 2), ("gloo", 4), ("nccl", 2)])
def test_processes_match_one(backend, size, tmp_path):
    if backend == "nccl" and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    in_processes(process, size, tmp_path, backend)


class ThreadRing:
    """A ring of threads, which can share one GPU."""

    def __init__(self, rank, queues):
        self.rank, self.size, self.queues = rank, len(queues), queues

    def send(self, tensors):
        self.queues[(self.rank + 1) % self.size].put([x.clone() for x in tensors])
        received = self.queues[self.rank].get(timeout=60)
        return lambda: received


def test_three_ranks_on_one_device(device):
    inputs, _ = problem(device, torch.bfloat16, {})
    inputs = [x[:, :36] for x in inputs]
    expected = differentiate(flash_attn_func, *inputs, causal=True)
    rows = [[*range(6 * rank, 6 * rank + 6), *range(30 - 6 * rank, 36 - 6 * rank)] for rank in range(3)]
    queues = [Queue() for _ in rows]

    def run(rank):
        q, k, v, dout, dlse = (x[:, rows[rank]] for x in inputs)
        call = ThreadRing(rank, queues), Settings(causal=True)
        out, lse = _attention.forward(q, k, v, *call)
        return [out, lse.mT, *_attention.backward(dout, dlse.mT, [q, k, v, out, lse], *call)]

    with ThreadPoolExecutor(3) as pool:
        for own, results in zip(rows, pool.map(run, range(3)), strict=True):
            assert_same(results, [x[:, own] for x in expected])


def test_causal_work_is_even():
    for rank in range(4):
        for source in set(range(4)) - {rank}:
            rows, columns = _zigzag.visible(rank, source, 8, True)
            assert len(range(8)[rows]) * len(range(8)[columns]) == 32


def test_a_process_group_is_needed():
    with pytest.raises(ValueError, match="init_process_group"):
        shard(torch.zeros(1, 4))
