"""Streams, devices and CUDA graphs, which the emulator lacks."""

from functools import partial

import pytest
import torch

from ferroflash import flash_attn_func, flash_attn_with_kvcache
from reference import assert_equal, ints, only_cuda, qkv, results_and_gradients

pytestmark = only_cuda


def captured(function):
    """A graph of the function, and its results. The warm-up loads the kernels."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        results = function()
    # PyTorch resets the graph's seed on the capturing stream, which could otherwise happen after a replay has set it.
    torch.cuda.synchronize()
    return graph, results


def test_the_current_stream(device):
    q, k, v = qkv(device)
    expected, late = results_and_gradients(flash_attn_func, [q, k, v]), torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        ours = results_and_gradients(flash_attn_func, [late.copy_(q), k, v])
    torch.cuda.synchronize()
    assert_equal(ours, expected)


def test_a_device_that_is_not_current(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = qkv(device)
    ours = results_and_gradients(flash_attn_func, [tensor.to("cuda:1") for tensor in inputs])
    assert torch.cuda.current_device() == 0
    assert_equal([tensor.to(device) for tensor in ours], results_and_gradients(flash_attn_func, inputs))


def test_graph_of_a_training_step(device):
    inputs = qkv(device, 8, 1024, 1024)
    step = partial(results_and_gradients, partial(flash_attn_func, causal=True), inputs)
    graph, results = captured(step)
    for _ in range(2):
        for tensor in inputs:
            tensor.normal_()
        graph.replay()
        assert_equal(results, step())


def test_graph_draws_new_dropout(device):
    inputs = qkv(device)
    graph, out = captured(partial(flash_attn_func, *inputs, dropout_p=0.5))

    def replay():
        graph.replay()
        return out.clone()

    torch.manual_seed(1)
    first, second = replay(), replay()
    torch.manual_seed(1)
    assert_equal(replay(), first)
    assert not torch.equal(first, second)


def test_graph_of_a_decoding_step(device):
    (q, *caches), (_, k, v), lengths = qkv(device, queries=1, keys=600), qkv(device, keys=1), ints(device, [0, 3])
    graph, out = captured(lambda: flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths))
    for _ in range(2):
        lengths += 250
        copies = [cache.clone() for cache in caches]
        graph.replay()
        assert_equal((out, caches), (flash_attn_with_kvcache(q, *copies, k, v, cache_seqlens=lengths), copies))
