"""The stand-in for the flash_attn package."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import ferroflash
from ferroflash.stand_in import _install, fa2, fa3, padding, rotary
from reference import assert_equal, ints, qkv, randn, results_and_gradients
from test_kvcache import rotated

# Without a GPU, only transformers' checks for one are patched.
MODELS = """
import sys, transformers, flash_attn
from unittest import mock
from ferroflash import _passes
from tiny_models import CONFIGS, COMMON, assert_near, padding, tokens

device = sys.argv[1]
assert flash_attn.__version__.endswith("+ferroflash")
if device == "cpu":
    transformers.PreTrainedModel._flash_attn_can_dispatch = lambda *_, **__: True
    transformers.utils.import_utils.is_torch_cuda_available = lambda: True
    for is_available in transformers.utils.is_flash_attn_2_available, transformers.utils.is_flash_attn_3_available:
        is_available.cache_clear()
        assert is_available()
for kind, implementation in ("mistral", "flash_attention_2"), ("gemma2", "flash_attention_3"):
    config = transformers.AutoConfig.for_model(kind, **COMMON | CONFIGS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device).eval()
    mask = padding("left", device)
    expected = model(tokens(device), mask)[0][mask.bool()]
    model.half().set_attn_implementation(implementation)
    with mock.patch.object(_passes, "run", wraps=_passes.run) as launch:
        assert_near(model(tokens(device), mask)[0][mask.bool()], expected)
    assert launch.call_count == 2, implementation
"""


def python(*arguments, folder):
    path = os.pathsep.join([str(folder), str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False
    )


def test_transformers_takes_it_for_flash_attention(device, tmp_path):
    pytest.importorskip("transformers", minversion="5")
    assert python("-m", "ferroflash", "stand-in", "install", "--target", tmp_path, folder=tmp_path).returncode == 0
    run = python("-c", MODELS, device, folder=tmp_path)
    assert run.returncode == 0, run.stderr


def test_it_installs_twice_and_leaves_nothing(tmp_path):
    for _ in range(2):
        _install.install(tmp_path)
    assert (tmp_path / "flash_attn/layers/rotary.py").is_file()
    assert "Removed" in _install.remove(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("flash_attn-2.7.4.dist-info/METADATA", "Name: flash-attn\nVersion: 2.7.4\n", "the real flash_attn 2.7.4"),
        ("flash_attn/__init__.py", "real = True\n", "is not the stand-in"),
        ("flash_attn_interface.py", "real = True\n", "is not the stand-in"),
    ],
)
def test_it_spares_the_real_package(tmp_path, file, text, message):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(text)
    with pytest.raises(ValueError, match=message):
        _install.install(tmp_path)
    assert "no stand-in" in _install.remove(tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == [text]


def test_flash_attention_3_s_positions(device):
    (q, k, v), offsets, sinks = qkv(device), [ints(device, [0, n]) for n in (19, 37)], torch.randn(4, device=device)
    options = {"softmax_scale": 0.3, "causal": True, "window_size": (5, 0), "softcap": 2.0}
    expected = ferroflash.flash_attn_func(q, k, v, **options, sinks=sinks)
    tail = 0.3, True, None, None, None, None, (5, 0), 0, 2.0
    assert_equal(fa3.flash_attn_func(q, k, v, *tail, s_aux=sinks), expected)
    assert_equal(fa2.flash_attn_func(q, k, v, **options, s_aux=sinks), expected)
    packed = fa3.flash_attn_varlen_func(q[0], k[0], v[0], *offsets, 19, 37, None, None, *tail, s_aux=sinks)
    cached = fa3.flash_attn_with_kvcache(q, k, v, page_table=ints(device, [[0], [1]]), **options, s_aux=sinks)
    torch.testing.assert_close([packed, cached], [expected[0], expected], atol=0.02, rtol=0.02)
    with pytest.raises(ValueError, match="attention_chunk is 8"):
        fa3.flash_attn_func(q, k, v, attention_chunk=8)


def test_the_two_passes_apart(device):
    inputs, options = qkv(device), (0.0, 0.2, True, -1, -1, 0.0, None)
    leaves = [x.clone().requires_grad_() for x in inputs]
    expected = ferroflash.flash_attn_func(*leaves, softmax_scale=0.2, causal=True)
    out, lse, _, state = fa2._flash_attn_forward(*inputs, *options, False)
    gradients = [torch.empty_like(x) for x in inputs]
    fa2._flash_attn_backward(out, *inputs, out, lse, *gradients, *options, False, state)
    assert_equal(out, expected.detach())
    torch.testing.assert_close(gradients, list(torch.autograd.grad(expected, leaves, out)), atol=0.03, rtol=0.03)


def test_padding_goes_there_and_back(device):
    x, mask = randn(device, 2, 3, 4), ints(device, [[0, 1, 1], [1, 0, 0]])
    tokens, places, offsets, longest, used = padding.unpad_input(x, mask)
    assert (places.tolist(), offsets.tolist(), longest, used.tolist()) == ([1, 2, 3], [0, 2, 3], 2, [2, 1])
    assert_equal(padding.pad_input(tokens, places, 2, 3), x * mask[..., None])


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding(device, interleaved):
    x, starts = torch.randn(2, 5, 3, 2, 16, device=device), ints(device, [3, 0])
    angles = torch.arange(8, device=device)[:, None] * 100.0 ** -(torch.arange(6, device=device) / 6)
    tables, expected = (angles.cos(), angles.sin()), x.clone()
    for index in range(2):
        expected[:, :, index] = rotated(x[:, :, index], *tables, starts, interleaved)
    torch.testing.assert_close(rotary.RotaryEmbedding(12, 100, interleaved)(x.clone(), seqlen_offset=starts), expected)
    replaced = rotary.RotaryEmbedding(12, 7, interleaved, pos_idx_in_fp32=True)
    replaced.inv_freq = rotary.RotaryEmbedding(12, 100).inv_freq
    torch.testing.assert_close(replaced(x.clone(), seqlen_offset=starts), expected)

    turn = partial(
        rotary.apply_rotary_emb, cos=tables[0], sin=tables[1], interleaved=interleaved, seqlen_offsets=starts
    )
    packed = turn(x[:, :, 0].flatten(0, 1), cu_seqlens=ints(device, [0, 5, 10]))
    torch.testing.assert_close(packed, expected[:, :, 0].flatten(0, 1))
    in_place, apart = (lambda y, inplace=inplace: turn(y.clone(), inplace=inplace) for inplace in (True, False))
    assert_equal(results_and_gradients(in_place, [x[:, :, 0]]), results_and_gradients(apart, [x[:, :, 0]]))
