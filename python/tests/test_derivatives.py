"""Every kind of derivative is right or refused, on every path."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import ferroflash
from ferroflash import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ferroflash.distributed import ring_attention
from reference import assert_equal, compiled, ints, qkv, randn, results_and_gradients

SETTINGS = (0.0, None, False, -1, -1, 0.0, "auto", "auto")


def operator(q, k, v, alibi_slopes=None):
    return torch.ops.ferroflash.forward(q, k, v, None, None, alibi_slopes, None, None, *SETTINGS)[0]


def sdpa(q, k, v, **options):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return ferroflash.scaled_dot_product_attention(*heads_first, enable_gqa=True, **options).transpose(1, 2)


def packed(q, k, v):
    offsets = [torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * x.shape[1] for x in (q, k)]
    return flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), *offsets, 0, 0).view(q.shape)


def appending(q, k, v):
    return flash_attn_with_kvcache(q, k.clone(), v.clone(), k[:, :1], v[:, :1], cache_seqlens=3)


def loss(function):
    return lambda *inputs: function(*inputs).float().square().sum()


DIFFERENTIABLE = [flash_attn_func, operator, sdpa, packed]
MODES = {
    "eager": nullcontext,
    "function mode": torch.overrides.BaseTorchFunctionMode,
    "dispatch mode": partial(FlopCounterMode, display=False),
    "no_grad": torch.no_grad,
}


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("function", [*DIFFERENTIABLE, flash_attn_with_kvcache, appending])
def test_tangents_are_refused(device, function, mode):
    q, k, v = qkv(device)
    with mode(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        function(q, k, forward_ad.make_dual(v, torch.ones_like(v)))
    with mode(), pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(lambda q: function(q, k, v), (q,), (torch.ones_like(q),))


def test_tangents_are_refused_by_the_compiler(device):
    q, k, v = qkv(device)
    with pytest.raises(RuntimeError, match="jvp"):
        compiled(lambda q: torch.func.jvp(lambda q: flash_attn_func(q, k, v), (q,), (q,)))(q)


def test_tangents_elsewhere_do_no_harm(device):
    inputs, x = qkv(device), randn(device, 32)
    _, tangent = torch.func.jvp(lambda x: x * flash_attn_func(*inputs), (x,), (torch.ones_like(x),))
    assert_equal(tangent, flash_attn_func(*inputs))


@pytest.mark.parametrize("function", DIFFERENTIABLE)
def test_second_derivatives_are_refused(device, function):
    q, k, v = qkv(device)
    gradient = torch.func.grad(lambda q: loss(function)(q, k, v))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.func.grad(lambda q: gradient(q).sum())(q)
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(gradient, (q,), (q,))

    out = function(q.requires_grad_(), k, v)
    (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match=r"backward through ferroflash\.backward"):
        dq.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        torch.autograd.grad(out, q, forward_ad.make_dual(q.detach(), q.detach()))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        *[(flash_attn_func, name) for name in ("softmax_scale", "softcap", "dropout_p")],
        *[(function, "softmax_scale") for function in (flash_attn_with_kvcache, ring_attention)],
        *[(sdpa, name) for name in ("scale", "dropout_p")],
    ],
)
def test_a_scalars_derivative_is_refused(device, function, name):
    inputs, scalar = qkv(device), torch.tensor(0.5, device=device)
    refused = partial(pytest.raises, ValueError, match=f"{name} is a tensor whose derivative would be lost")

    def of_scalar(x):
        return function(*inputs, **{name: x}).sum()

    with refused():
        of_scalar(scalar.clone().requires_grad_())
    with refused():
        torch.func.grad(of_scalar)(scalar)
    with refused():
        torch.func.jvp(of_scalar, (scalar,), (scalar,))
    with forward_ad.dual_level(), refused():
        of_scalar(forward_ad.make_dual(scalar, scalar))
    torch.compiler.reset()
    with refused():
        torch.compile(of_scalar, backend="aot_eager")(scalar.clone().requires_grad_())


def test_a_constant_tensor_serves_as_a_scale_under_a_transform(device):
    inputs, square = qkv(device), torch.tensor(4.0)
    ours = torch.func.grad(loss(lambda *x: flash_attn_func(*x, softmax_scale=square.rsqrt())))(*inputs)
    assert_equal(ours, results_and_gradients(partial(flash_attn_func, softmax_scale=0.5), inputs)[1])
    with pytest.raises(ValueError, match="derivative would be lost"):
        torch.vmap(lambda x: flash_attn_func(*inputs, softmax_scale=x))(square[None].requires_grad_())


@pytest.mark.parametrize("function", [flash_attn_func, operator, sdpa])
def test_compiled_autograd(device, function):
    q, k, v = qkv(device)
    expected, total = results_and_gradients(function, [q, k, v])[1], loss(function)(q.requires_grad_(), k, v)
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: total.backward(), backend="aot_eager")()
    assert_equal(q.grad, expected)


def test_a_learned_scale_serves_inference(device):
    inputs = qkv(device)
    with torch.no_grad():
        out = flash_attn_func(*inputs, softmax_scale=torch.nn.Parameter(torch.tensor(0.5)))
    assert_equal(out, flash_attn_func(*inputs, softmax_scale=0.5))


@pytest.mark.parametrize("function", [flash_attn_func, operator])
def test_the_slopes_gradient_is_refused(device, function):
    inputs, slopes = qkv(device), torch.rand(4, device=device)
    with pytest.raises(ValueError, match="alibi_slopes requires a gradient"):
        torch.func.grad(lambda x: function(*inputs, alibi_slopes=x).sum())(slopes)
    with pytest.raises(ValueError, match="alibi_slopes requires a gradient"):
        torch.vmap(lambda x: function(*inputs, alibi_slopes=x))(slopes[None].requires_grad_())


def test_a_gradient_over_a_cache_is_refused(device):
    with pytest.raises(RuntimeError, match="over a cache has no gradient"):
        torch.func.grad(loss(flash_attn_with_kvcache))(*qkv(device))


@pytest.mark.parametrize("function", DIFFERENTIABLE)
def test_grad_and_vjp(device, function):
    inputs = qkv(device)
    out, *expected = results_and_gradients(function, inputs)
    assert_equal(torch.func.grad(loss(function), (0, 1, 2))(*inputs), expected)
    assert_equal(torch.func.vjp(function, *inputs)[1](2 * out), expected)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("function", [*DIFFERENTIABLE, "sinks"])
def test_gradients_of_each_sample(device, function, wrap):
    """The queries have their samples on the second axis, and all samples share the values."""
    q, k, v = qkv(device, batch=3)
    shared = [v[:1]]
    if function == "sinks":
        shared.append(randn(device, 4, dtype=torch.float32))

        def function(q, k, v, sinks):
            return flash_attn_func(q, k, v, sinks=sinks)

    gradients = torch.func.grad(loss(function), tuple(range(2 + len(shared))))
    ours = wrap(torch.vmap(gradients, (1, 0, *[None] * len(shared))))(q[None], k[:, None], *shared)
    each = [results_and_gradients(function, [q[i, None], k[i, None], *shared])[1:] for i in range(3)]
    assert_equal(ours, [torch.stack(parts) for parts in zip(*each, strict=True)])


def test_backward_through_vmap(device):
    inputs = qkv(device)
    mapped = torch.vmap(lambda *x: flash_attn_func(*(y[None] for y in x))[0])
    assert_equal(results_and_gradients(mapped, inputs), results_and_gradients(flash_attn_func, inputs))


def test_vmap_over_a_cache(device):
    (q, k, v), lengths = qkv(device), ints(device, [[30], [7]])
    mapped = torch.vmap(lambda q, k, v, n: flash_attn_with_kvcache(q[None], k[None], v[None], cache_seqlens=n)[0])
    assert_equal(mapped(q, k, v, lengths), flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths[:, 0]))


def test_dropout_follows_the_randomness_of_vmap(device):
    inputs, samples = qkv(device), torch.ones(2, device=device)
    for randomness, are_equal in ("same", True), ("different", False):
        outs = torch.vmap(lambda x: x * flash_attn_func(*inputs, 0.5), randomness=randomness)(samples)
        assert torch.equal(*outs) == are_equal


@pytest.mark.parametrize("function", [flash_attn_func, sdpa])
def test_a_batch_of_output_gradients(device, function):
    (q, k, v), douts = qkv(device), randn(device, 2, 2, 19, 4, 32)
    out = function(q.requires_grad_(), k, v)
    expected = torch.stack([torch.autograd.grad(out, q, dout, retain_graph=True)[0] for dout in douts])
    assert_equal(torch.autograd.grad(out, q, douts, is_grads_batched=True)[0], expected)


def saving(*operators):
    return {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, list(operators))}


FORWARD, DRAW = torch.ops.ferroflash.forward.default, torch.ops.aten.rand_like.default
CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "all recomputed": {"use_reentrant": False},
    "attention saved": saving(FORWARD),
    "attention and another draw saved": saving(FORWARD, DRAW),
    "attention and another draw saved, generator not reset": saving(FORWARD, DRAW) | {"preserve_rng_state": False},
}


@pytest.mark.parametrize("options", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_checkpointing_keeps_the_dropout_mask(device, options):
    def layer(q, k, v):
        return flash_attn_func(q + torch.rand_like(q), k, v, 0.5)

    def run(function):
        torch.manual_seed(1)
        return results_and_gradients(function, inputs)

    inputs = qkv(device)
    assert_equal(run(partial(checkpoint, layer, **options)), run(layer))


@pytest.mark.parametrize("name", ["all recomputed", "attention saved"])
def test_compiled_checkpointing_keeps_the_dropout_mask(device, name):
    """With the identity for values the output is P after dropout, whose column sums are the gradient of v."""
    q, k, _ = qkv(device, keys=32, kv_heads=4, dtype=torch.float16)
    v = torch.eye(32).to(q)[None, :, None].repeat(2, 1, 4, 1).requires_grad_()
    layer = partial(flash_attn_func, dropout_p=0.5)
    out = compiled(lambda *inputs: checkpoint(layer, *inputs, **CHECKPOINTS[name]))(q, k, v)
    out.sum().backward()
    torch.testing.assert_close(v.grad[..., 0], out.detach().sum(1).mT, atol=1e-3, rtol=3e-3)
