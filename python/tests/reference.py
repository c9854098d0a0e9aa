"""Attention in plain PyTorch, and the accuracy rule."""

import os
from datetime import timedelta
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

only_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def randn(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def qkv(device, batch=2, queries=19, keys=37, heads=4, kv_heads=2, dim=32, value_dim=None, dtype=torch.bfloat16):
    shapes = [(queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim or dim)]
    return [randn(device, batch, *shape, dtype=dtype) for shape in shapes]


def ints(device, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def exact(tensor):
    return tensor


def rounding(dtype):
    """Rounds an f64 tensor to `dtype`, and its gradient too."""
    return lambda tensor: tensor.to(dtype).double()


def attention(
    q,
    k,
    v,
    rounded=exact,
    *,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    sinks=None,
    keep_scales=1.0,
    mask=None,
    bias=None,
):
    """The output and the LSE of f64 tensors on the CPU. `keep_scales` are dropout's factors."""
    (batch, queries, heads, dim), keys = q.shape, k.shape[1]
    k, v = (tensor.repeat_interleave(heads // k.shape[2], 2) for tensor in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (dim**-0.5 if softmax_scale is None else softmax_scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.cpu().double()[..., None, None] * distance.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = (distance < -left) & (left >= 0) | (distance > right) & (right >= 0)
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        hidden = hidden | ~mask.cpu()
    scores = rounded(scores).masked_fill(hidden, -torch.inf)
    # A finite stand-in for no sink keeps NaN out of the rows that see nothing.
    sink = torch.full((heads,), -1e300, dtype=torch.float64) if sinks is None else sinks
    lse = torch.cat([scores, sink[:, None, None].expand(batch, heads, queries, 1)], -1).logsumexp(-1)
    weights = rounded((scores - lse[..., None]).exp()) * keep_scales
    return rounded(torch.einsum("bhij,bjhd->bihd", weights, v)), lse.masked_fill(lse < -1e299, -torch.inf)


def packed_attention(q, k, v, rounded, q_offsets, k_offsets, **options):
    spans = zip(pairwise(q_offsets), pairwise(k_offsets), strict=True)
    parts = [attention(q[None, a:b], k[None, c:d], v[None, c:d], rounded, **options) for (a, b), (c, d) in spans]
    return torch.cat([out[0] for out, _ in parts]), torch.cat([lse[0] for _, lse in parts], -1)


def assert_accurate(name, ours, reference, plain, factor, dtype):
    assert ours.shape == reference.shape, name
    if ours.numel():
        bound = factor * (plain - reference).abs().max() + torch.finfo(dtype).eps / 2 * reference.abs().max() + 1e-5
        error = (ours.cpu().double() - reference).abs().max()
        assert error <= bound, f"{name} is off by {error:.3g}; the rule allows {bound:.3g}"


def check(ours, reference, inputs, backward=True):
    """Compares `ours(*inputs)` with `reference(*inputs in f64, rounded)`. Each gives `out` or `(out, lse)`."""
    dtype, upstream = inputs[0].dtype, []

    def run(function, tensors, *more):
        leaves = [tensor.detach().requires_grad_(backward) for tensor in tensors]
        results = function(*leaves, *more)
        results = results if isinstance(results, tuple) else (results,)
        if not upstream:
            upstream.extend(torch.randn(result.shape).to(result.dtype) for result in results)
        results = results[: len(upstream)]
        seeds = [seed.to(result) for seed, result in zip(upstream, results, strict=True)]
        gradients = torch.autograd.grad(results, leaves, seeds) if backward else ()
        return [result.detach() for result in results], gradients

    (out, *lse), gradients = run(ours, inputs)
    wide = [tensor.cpu().double() for tensor in inputs]
    (exact_out, *exact_lse), exact_gradients = run(reference, wide, exact)
    (plain_out, *_), plain_gradients = run(reference, wide, rounding(dtype))
    assert out.dtype == dtype
    assert_accurate("out", out, exact_out, plain_out, 2, dtype)
    if lse:
        assert lse[0].dtype == torch.float32
        tolerance = 1e-3 + torch.finfo(dtype).eps / 2
        torch.testing.assert_close(lse[0].cpu().double(), exact_lse[0], atol=tolerance, rtol=1e-5)
    for index, (gradient, wanted, plain) in enumerate(zip(gradients, exact_gradients, plain_gradients, strict=True)):
        assert_accurate(f"gradient {index}", gradient, wanted, rounding(dtype)(plain), 3, dtype)


def results_and_gradients(function, inputs):
    """For comparing two ways to run the same kernels, bit for bit."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    sum(result.float().square().sum() for result in results).backward()
    return [*(result.detach() for result in results), *(leaf.grad for leaf in leaves)]


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def in_processes(function, size, folder, backend="gloo"):
    """Calls `function(rank, size, device)` on each rank of a process group on loopback."""
    torch.multiprocessing.spawn(_process, (function, size, folder / "store", backend), size)


def _process(rank, function, size, store, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=120), size, rank)
    function(rank, size, device)
    leave_process_group()


def leave_process_group():
    """Ends the process, since taking gloo's groups apart can hang in PyTorch 2.7."""
    dist.barrier()
    os._exit(0)


def assert_equal(ours, expected):
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)


def assert_near(ours, expected):
    assert (ours.float() - expected.float()).norm() < 0.02 * expected.float().norm()
