"""`flex_attention` with PyTorch's block masks."""

from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention as pytorch

from ferroflash import BlockMask, flex_attention
from ferroflash._flex import convert, reuse
from reference import assert_equal, attention, check, compiled, only_cuda, randn

QUERIES, KEYS = 150, 270


def inputs(device):
    return [randn(device, 2, heads, length, 16) for heads, length in ((2, QUERIES), (1, KEYS), (1, KEYS))]


def block_mask(rule, device, batch=None, heads=None, **options):
    return pytorch.create_block_mask(rule, batch, heads, QUERIES, KEYS, device, **options)


def causal(b, h, q, k):
    return q >= k


def expect(device, blocks, mask):
    def reference(q, k, v, rounded):
        out, lse = attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), rounded, softmax_scale=0.3, mask=mask
        )
        return out.transpose(1, 2), lse

    check(
        partial(flex_attention, block_mask=blocks, scale=0.3, enable_gqa=True, return_lse=True),
        reference,
        inputs(device),
    )


@pytest.mark.parametrize("size", [128, 64, 32, 256, (64, 128), 48], ids=str)
def test_any_block_size(device, size):
    documents = torch.arange(KEYS, device=device) // 100

    def rule(b, h, q, k):
        return (documents[q] == documents[k]) | (k < 70 * b + 9 * h)

    expect(
        device, block_mask(rule, device, 2, 2, BLOCK_SIZE=size), pytorch.create_mask(rule, 2, 2, QUERIES, KEYS, device)
    )


def test_no_block_mask(device):
    expect(device, None, None)


def test_a_rule_may_read_an_axis_that_the_lists_lack(device):
    def rule(b, h, q, k):
        return (q + k + h) % 2 == 0

    expect(device, block_mask(rule, device), pytorch.create_mask(rule, 2, 2, QUERIES, KEYS, device))


def test_the_lists_overrule_the_rule(device, monkeypatch):
    """An unlisted block is hidden, and a full one is visible. The partial ones take two chunks."""
    monkeypatch.setattr(convert, "_CHUNK", 128**2)
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    lists = ints([[[1, 1]]]), ints([[[[0, 1, 2], [1, 0, 2]]]]), ints([[[1, 0]]]), ints([[[[2, 0, 1], [0, 1, 2]]]])
    mask = torch.ones(QUERIES, KEYS, dtype=torch.bool).tril()
    mask[128:, :128], mask[:128, 256:] = False, True
    expect(device, pytorch.BlockMask.from_kv_blocks(*lists, mask_mod=causal, seq_lengths=(QUERIES, KEYS)), mask)


class Band:
    def __init__(self, device):
        self.width, self.offset = 5, torch.tensor(0, device=device)

    def shows(self, distance):
        return (distance + self.offset) % 16 < self.width

    def block_mask(self):
        return block_mask(lambda b, h, q, k: self.shows(q - k), self.offset.device)


@pytest.mark.parametrize("is_inference", [False, True])
def test_a_conversion_is_kept_until_its_sources_change(device, is_inference, monkeypatch):
    conversions = []
    monkeypatch.setattr(reuse, "convert", lambda *given: conversions.append(1) or convert.convert(*given))
    with torch.inference_mode(is_inference):
        band, attend = Band(device), partial(flex_attention, *inputs(device), enable_gqa=True)
        blocks = band.block_mask()
        changes = [
            lambda: None,
            partial(band.offset.add_, 3),
            partial(setattr, band, "width", 9),
            blocks.kv_num_blocks[..., 0].zero_,
        ]
        for count, change in enumerate(changes, 1):
            change()
            results = [attend(block_mask=given) for given in (blocks, blocks, BlockMask.from_flex(blocks))]
            assert_equal(results[:2], [results[2]] * 2)
            assert len(conversions) == count


def test_compile(device):
    tensors, blocks = inputs(device), block_mask(causal, device)
    attend = partial(flex_attention, enable_gqa=True)
    for given in (blocks, BlockMask.from_flex(blocks)):
        assert_equal(
            compiled(lambda *x, given=given: attend(*x, None, given))(*tensors), attend(*tensors, None, blocks)
        )


@only_cuda
def test_a_cuda_graph_follows_the_rule(device):
    band, graph = Band(device), torch.cuda.CUDAGraph()
    attend = partial(flex_attention, *inputs(device), None, band.block_mask(), enable_gqa=True)
    attend()
    with torch.cuda.graph(graph):
        out = attend()
    band.offset += 3
    graph.replay()
    assert_equal(out, attend())


def test_refusals(device):
    q, k, v = inputs(device)
    for arguments, error, message in [
        ((q, k, v, lambda score, b, h, q, k: score), ValueError, "score_mod is given.*bias.*softcap and alibi_slopes"),
        (
            (q[:, :, :9], k, v, None, block_mask(causal, device)),
            ValueError,
            r"shape of block_mask is \[1, 1, 150, 270\]",
        ),
        ((q, k, v, None, block_mask(causal, device, 3)), ValueError, "shape of block_mask"),
        ((q, k, v, None, q > 0), TypeError, "block_mask is of type Tensor"),
        ((q[0], k[0], v[0]), ValueError, "shape of query"),
    ]:
        with pytest.raises(error, match=message):
            flex_attention(*arguments)
