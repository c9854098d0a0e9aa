"""The signatures, bad input, and the emulator's manners."""

import inspect
import logging
import re
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import ferroflash
from ferroflash import _engines, flash_attn_func, flash_attn_with_kvcache
from reference import assert_equal, ints, qkv, randn

TAIL = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
OFFSETS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
# Those of FlashAttention 2.8, and of PyTorch.
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv, {TAIL}",
    "flash_attn_kvpacked_func": f"q, kv, {TAIL}",
    "flash_attn_varlen_func": f"q, k, v, {OFFSETS}, {TAIL}, block_table=None",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {TAIL}",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {OFFSETS}, {TAIL}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False"
    ),
    "scaled_dot_product_attention": (
        "query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False"
    ),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(ferroflash, name)).parameters.values()
    positional = [str(p.replace(annotation=p.empty)) for p in parameters if p.kind != p.KEYWORD_ONLY]
    assert ", ".join(positional) == SIGNATURES[name]


def assert_refused(function, good, cases):
    for changes, error, message in cases:
        with pytest.raises(error, match=message):
            function(**good | changes)


def test_bad_input(device):
    q, k, v = qkv(device)
    wide, slopes = randn(device, 1, 1, 1, 520), torch.ones(4, device=device)
    cases = [
        ({"q": None}, TypeError, "q is of type NoneType"),
        ({"sinks": [0.0] * 4}, TypeError, "sinks is of type list"),
        ({"q": q.double()}, TypeError, "type of q is torch.float64"),
        ({"q": q.float(), "k": k.float(), "v": v.float()}, TypeError, "type of q is f32"),
        ({"v": v.half()}, TypeError, "type of v is f16"),
        ({"k": k.to("meta" if device == "cpu" else "cpu")}, ValueError, "device of k"),
        ({"q": q[0]}, ValueError, "shape of q"),
        ({"q": q[None]}, ValueError, "shape of q"),
        ({"k": k[None]}, ValueError, "shape of k"),
        ({"v": v[0, 0, 0, 0]}, ValueError, "shape of v"),
        ({"v": v[:, 1:]}, ValueError, "shape of v"),
        ({"q": q[..., :20], "k": k[..., :22]}, ValueError, r"shape of k is \[2, 37, 2, 22\]"),
        ({"q": q[..., :0], "k": k[..., :0]}, ValueError, "head dim above 0"),
        ({"q": q[:, :, :3]}, ValueError, "number of heads of k"),
        ({"q": wide, "k": wide, "v": wide}, ValueError, "520"),
        ({"dropout_p": 1.0}, ValueError, "dropout_p is 1"),
        ({"dropout_p": -0.5}, ValueError, "dropout_p is -0.5"),
        ({"dropout_p": 0.5, "softmax": "tensor"}, ValueError, "dropout with softmax"),
        ({"dropout_p": 0.5, "return_attn_probs": True}, ValueError, "return_attn_probs"),
        ({"return_lse": True, "return_attn_probs": True}, ValueError, "both"),
        ({"softmax_scale": "1"}, TypeError, "softmax_scale is '1'"),
        ({"softmax_scale": float("nan")}, ValueError, "scale is NaN"),
        ({"softcap": -1.0}, ValueError, "softcap is -1"),
        ({"window_size": 3}, TypeError, "window_size is 3"),
        ({"window_size": (1.5, 0)}, TypeError, "window_size is 1.5"),
        ({"window_size": torch.tensor([1.0, 0.0])}, TypeError, r"window_size is tensor\(1.\)"),
        ({"window_size": torch.tensor(3)}, TypeError, r"window_size is tensor\(3\)"),
        ({"window_size": [1, 2, 3]}, TypeError, r"window_size is \[1, 2, 3\]"),
        ({"window_size": {1, 2}}, TypeError, "window_size is {1, 2}"),
        ({"softmax_scale": slopes}, TypeError, r"softmax_scale is a tensor of shape \[4\]"),
        ({"softmax": "fast"}, ValueError, 'softmax is "fast"; expected auto, vector'),
        ({"arch": "sm70"}, ValueError, 'arch is "sm70"'),
        ({"sinks": slopes[:3]}, ValueError, "shape of sinks"),
        ({"sinks": slopes.int()}, TypeError, "type of sinks"),
        ({"alibi_slopes": slopes.clone().requires_grad_()}, ValueError, "alibi_slopes requires a gradient"),
    ]
    assert_refused(flash_attn_func, {"q": q, "k": k, "v": v}, cases)
    with pytest.raises(ValueError, match="shape of qkv"):
        ferroflash.flash_attn_qkvpacked_func(randn(device, 1, 5, 2, 4, 32))


def test_bad_packed_input(device):
    (q, k, v), offsets = qkv(device), ints(device, [0, 5])
    good = {"q": q[0], "k": k[0], "v": v[0], "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    cases = [
        ({"q": q}, ValueError, "shape of q"),
        ({"cu_seqlens_k": None}, ValueError, "cu_seqlens_k"),
        ({"cu_seqlens_k": offsets[:1]}, ValueError, "shape of cu_seqlens_k"),
        ({"cu_seqlens_q": offsets.float()}, TypeError, "type of cu_seqlens_q"),
        ({"block_table": offsets[None], "dropout_p": 0.1}, ValueError, "beside block_table"),
    ]
    assert_refused(ferroflash.flash_attn_varlen_func, good | {"max_seqlen_q": 5, "max_seqlen_k": 5}, cases)


def test_bad_cache_input(device):
    (q, k, v), table = qkv(device, queries=1), randn(device, 37, 8)
    new = {"k": k[:, :2].clone(), "v": v[:, :2].clone()}
    cases = [
        (new | {"cache_seqlens": None}, ValueError, "cache_seqlens is None"),
        (new | {"cache_seqlens": 36}, ValueError, "leaves 2 of 37 slots"),
        ({"cache_seqlens": 1.5}, TypeError, "cache_seqlens is 1.5"),
        ({"cache_seqlens": ints(device, [1])}, ValueError, "shape of cache_seqlens"),
        ({"k": new["k"]}, ValueError, "both or neither"),
        ({"v": new["v"]}, ValueError, "both or neither"),
        ({"rotary_cos": table, "rotary_sin": table}, ValueError, "rotary"),
        ({"num_splits": 129}, ValueError, "num_splits is 129"),
        ({"max_seqlen_q": -1}, TypeError, "max_seqlen_q is -1"),
    ]
    assert_refused(flash_attn_with_kvcache, {"q": q, "k_cache": k, "v_cache": v, "cache_seqlens": 3}, cases)


WINDOWS = {
    "list": lambda _: [5, 1],
    "size": lambda _: torch.Size([5, 1]),
    "range": lambda _: range(5, 0, -4),
    "array": lambda _: np.array([5, 1]),
    "tensor": lambda _: torch.tensor([5, 1]),
    "tensor on the device": lambda device: ints(device, [5, 1]),
    "scalars": lambda _: (np.int32(5), torch.tensor(1)),
}


@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
@pytest.mark.parametrize("function", [flash_attn_func, flash_attn_with_kvcache])
def test_forms_of_a_window(device, function, window):
    inputs = qkv(device)
    expected = function(*inputs, window_size=(5, 1))
    assert_equal(function(*inputs, window_size=window(device)), expected)
    with torch.overrides.BaseTorchFunctionMode():  # Through the operator.
        assert_equal(function(*inputs, window_size=window(device)), expected)


@pytest.mark.parametrize("form", [np.array, torch.tensor, lambda x: np.array(x)[()]], ids=["array", "tensor", "scalar"])
def test_forms_of_a_number(device, form):
    inputs, scalars = qkv(device), {"softmax_scale": 0.25, "softcap": 2, "causal": True}
    for function, own in [
        (flash_attn_func, {"dropout_p": 0}),
        (flash_attn_with_kvcache, {"cache_seqlens": 30, "num_splits": 2, "max_seqlen_q": 19}),
    ]:
        converted = {name: form(value) for name, value in (scalars | own).items()}
        assert_equal(function(*inputs, **converted), function(*inputs, **scalars, **own))


def test_the_log_names_the_kernels_and_the_copies(device, caplog):
    q, k, v = qkv(device)
    with caplog.at_level(logging.DEBUG, "ferroflash"):
        flash_attn_func(q.requires_grad_(), k, v, sinks=randn(device, 4)).sum().backward()
        offsets, lengths = ints(device, [0, 1, 38]), ints(device, [5, 0])
        new = [x.detach().flatten(0, 1)[:38] for x in (q, k, v)]
        flash_attn_with_kvcache(new[0], k.clone(), v.clone(), *new[1:], cache_seqlens=lengths, cu_seqlens_q=offsets)
    forward, backward, mixed = [message for message in caplog.messages if not message.startswith("trying")]
    assert re.match(rf"sm\d0_bf16_d(32|64)\w* on {q.device}: q \[2, 19, 4, 32\]", forward)
    assert re.match(r"preprocess_bf16, sm\d0_bf16_d64_dq\w*, sm\d0_bf16_d64_dkv, sink_gradients on", backward)
    assert re.match(r"append_bf16, sm\d0_bf16_d(32|64)\w*, sm\d0_decode_bf16_d64 on", mixed)
    assert caplog.messages[0].startswith("trying copies, since the type of sinks is bf16")


def test_an_old_pytorch_is_named():
    program = "import sys, types; sys.modules['torch'] = types.SimpleNamespace(__version__='2.6.0'); import ferroflash"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "ImportError: the version of torch is 2.6.0; Ferroflash needs 2.7 or later" in result.stderr


def test_one_module_has_pytorchs_private_names():
    sources = Path(ferroflash.__file__).parent.rglob("*.py")
    private = re.compile(r"\btorch(\.\w+)*(\.| import )_(?!_)")
    assert [source.name for source in sources if private.search(source.read_text())] == ["_compat.py"]


def test_a_missing_gpu_is_a_runtime_error():
    with pytest.raises(RuntimeError, match=r"no usable NVIDIA driver|no CUDA device 4096"):
        _engines.Engine(4096, torch.device("cpu"), {}, None, None)


def test_the_emulator_warns_once(monkeypatch):
    monkeypatch.setattr(_engines, "_engines", {})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        flash_attn_func(*qkv("cpu"))
        flash_attn_func(*qkv("cpu"))
    assert [warning.category for warning in caught] == [ferroflash.EmulatorWarning]


def test_other_threads_run_beside_the_emulator():
    worker = threading.Thread(target=flash_attn_func, args=qkv("cpu", 1, 1024, 1024, dim=128))
    ticks = [time.perf_counter()]
    worker.start()
    while worker.is_alive():
        time.sleep(0.001)
        ticks.append(time.perf_counter())
    assert torch.tensor(ticks, dtype=torch.float64).diff().max() < (ticks[-1] - ticks[0]) / 2
