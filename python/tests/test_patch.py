"""Code that calls PyTorch's attention, unedited, on our kernels."""

import subprocess
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_before

import ferroflash
from ferroflash import _aten, patch_torch
from reference import assert_equal, assert_near, compiled, ints, qkv, results_and_gradients

F = torch.nn.functional


def heads_first(device, **shape):
    return [x.transpose(1, 2) for x in qkv(device, kv_heads=4, **shape)]


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_it_serves_while_it_is_in_force(device, wrap, launches):
    inputs, mask = heads_first(device), torch.rand(19, 37, device=device) < 0.7

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask) + imported_before(q, k, v, is_causal=True)

    attend = wrap(attend)
    expected = attend(*inputs)
    with patch_torch(emulate=True) as patch:
        assert_near(attend(*inputs), expected)
    assert (patch.served, launches()) == (2, 2)
    assert_equal(attend(*inputs), expected)
    assert launches() == 2
    assert F.scaled_dot_product_attention is imported_before is torch._C._nn.scaled_dot_product_attention


def test_other_calls_go_to_pytorch_and_are_counted(device, launches):
    inputs, bias = heads_first(device), causal_lower_right(19, 37)
    wide = [x.float() for x in inputs]
    expected = F.scaled_dot_product_attention(*wide, bias)
    with patch_torch(emulate=True) as patch:
        assert_equal(F.scaled_dot_product_attention(*wide, bias), expected)
        F.scaled_dot_product_attention(*wide, is_causal=True)
        F.scaled_dot_product_attention(*heads_first(device, dim=520))
        with sdpa_kernel(SDPBackend.MATH):
            F.scaled_dot_product_attention(*inputs)
        with pytest.raises(RuntimeError):
            F.scaled_dot_product_attention(inputs[0], inputs[1][..., :8], inputs[2])
        assert not launches()
        with torch.autocast(device, torch.bfloat16):
            assert_near(F.scaled_dot_product_attention(*wide, bias), expected)
    assert patch.report().splitlines() == [
        "1 of 6 attention calls ran on Ferroflash",
        "2 went to PyTorch: the type is torch.float32",
        "1 went to PyTorch: the head dim is above 512",
        "1 went to PyTorch: only the math backend is allowed",
        "1 went to PyTorch: Ferroflash refuses the arguments",
    ]


def test_cpu_tensors_stay_with_pytorch_and_patches_overlap():
    first, second = patch_torch(), patch_torch()
    first.remove()
    F.scaled_dot_product_attention(*heads_first("cpu"))
    second.remove()
    second.remove()
    assert (first.fallbacks, second.fallbacks) == ({}, {"the device is cpu": 1})
    assert F.scaled_dot_product_attention is imported_before
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("trains", [False, True])
def test_multihead_attention_with_padding(device, wrap, trains, launches):
    layer = torch.nn.MultiheadAttention(32, 2, batch_first=True).to(device, torch.float16).train(trains)
    x, padding = (
        torch.randn(2, 9, 32).to(device, torch.float16),
        torch.arange(9, device=device) >= ints(device, [[9], [4]]),
    )

    def attend(x):
        return layer(x, x, x, key_padding_mask=padding, need_weights=False)[0]

    with torch.set_grad_enabled(trains):
        expected = attend(x)
        with patch_torch(emulate=True):
            assert_near(wrap(attend)(x), expected)
    assert launches() == 1


def test_a_model_that_asks_for_sdpa(device, launches):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BeitConfig(
        **sizes, image_size=32, patch_size=8, use_relative_position_bias=True, initializer_range=0.2
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="sdpa").to(device, torch.float16).eval()
    pixels = torch.randn(2, 3, 32, 32).to(device, torch.float16)
    expected = model(pixels)[0]
    with patch_torch(emulate=True):
        assert_near(model(pixels)[0], expected)
    assert launches() == 2


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_the_flash_attention_operators(device, dropout_p):
    aten, (q, k, v), offsets = torch.ops.aten, qkv(device, keys=19), ints(device, [0, 5, 19])
    pairs = [
        (
            lambda *x: aten._scaled_dot_product_flash_attention(*(y.transpose(1, 2) for y in x), dropout_p, True)[
                0
            ].transpose(1, 2),
            lambda *x: ferroflash.flash_attn_func(*x, dropout_p, causal=True),
            [q, k, v],
        ),
        (
            lambda *x: aten._flash_attention_forward(
                *x, offsets, offsets, 14, 14, dropout_p, False, False, window_size_left=3, window_size_right=1
            )[0],
            lambda *x: ferroflash.flash_attn_varlen_func(*x, offsets, offsets, 14, 14, dropout_p, window_size=(3, 1)),
            [q[0], k[0], v[0]],
        ),
    ]
    override = _aten.Override(device.upper())
    try:
        for operator, function, inputs in pairs:
            results = []
            for call in (operator, function):
                torch.manual_seed(1)
                results.append(results_and_gradients(call, inputs))
            assert_equal(*results)
    finally:
        override.remove()


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_it_is_among_pytorchs_flash_attention_implementations(device, launches):
    attention, inputs = torch.nn.attention, heads_first(device)
    if not hasattr(attention, "restore_flash_attention_impl"):
        pytest.skip(f"PyTorch {torch.__version__} cannot switch back")
    expected = F.scaled_dot_product_attention(*inputs)
    attention.activate_flash_attention_impl("FERROFLASH")
    try:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            assert_near(F.scaled_dot_product_attention(*inputs), expected)
    finally:
        attention.restore_flash_attention_impl()
    assert launches() == 1


def test_the_module_checks_the_machine():
    run = subprocess.run([sys.executable, "-m", "ferroflash"], capture_output=True, text=True, check=True)
    assert "\nkernels  sm" in run.stdout
    assert "\ncheck    passed" in run.stdout
    assert ("speed-up" in run.stdout) == torch.cuda.is_available()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_modules_stay_with_pytorch():
    layer, x = torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0), torch.randn(5, 2, 16)
    with ferroflash.patch_torch(emulate=True):
        scripted = torch.jit.script(layer)(x)
    torch.testing.assert_close(scripted, layer(x))
