"""timm, diffusers and sentence-transformers, unedited, against their own plain paths."""

import pytest
import torch

from ferroflash import patch_torch
from reference import assert_near


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "beit_base_patch16_224"])
def test_timm(device, name, launches):
    sizes = {"img_size": 64, "depth": 2, "embed_dim": 64, "num_heads": 2}
    model = pytest.importorskip("timm").create_model(name, **sizes)
    for key, weights in model.named_parameters():
        if key.endswith(("qkv.weight", "gamma_1", "bias_table")):
            weights.data.normal_(std=0.2 if "qkv" in key else 1)  # Attention is then far from uniform, and counts.
    pixels = torch.randn(2, 3, 64, 64, device=device)
    learned = [weights for key, weights in model.to(device).named_parameters() if ".0.attn." in key and "bias_" in key]
    learned.append(model.blocks[0].attn.qkv.weight)

    def step():
        features = model.forward_features(pixels)
        return features, *torch.autograd.grad(features[..., 0].sum(), learned)

    expected = step()
    with patch_torch(emulate=True) as patch, torch.autocast(device, torch.float16):
        for ours, plain in zip(step(), expected, strict=True):
            assert_near(ours, plain)
    assert (patch.served, patch.fallbacks, launches()) == (2, {}, 4)


def test_sentence_transformers(device, launches):
    library, name = pytest.importorskip("sentence_transformers"), "sentence-transformers/all-MiniLM-L6-v2"
    try:
        model = library.SentenceTransformer(name, device=device)
    except OSError as error:
        pytest.skip(f"{name} cannot be loaded: {error}")
    sentences = ["The cat sits outside.", "A man is playing the guitar in a street near the harbour.", "Hello"]
    expected = model.encode(sentences, convert_to_tensor=True)
    with patch_torch(emulate=True) as patch:
        assert_near(model.half().encode(sentences, convert_to_tensor=True), expected)
    assert (patch.served, patch.fallbacks, launches()) == (6, {}, 6)


@pytest.fixture
def denoiser(device):
    """Gives a tiny Qwen-Image transformer, and a function that runs it on two prompts of which one is padded."""
    sizes = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 16}
    model = pytest.importorskip("diffusers").QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, axes_dims_rope=(8, 4, 4), **sizes
    )
    for key, weights in model.named_parameters():
        if "add_v_proj" in key:
            weights.data.mul_(20)  # The text then counts.
    model = model.to(device, torch.float16).eval()
    image, text = (torch.randn(2, length, 16).to(device, torch.float16) for length in (16, 7))
    mask = torch.arange(7, device=device) < torch.tensor([[7], [2]], device=device)
    inputs = {"timestep": image.new_ones(2), "img_shapes": [[(1, 4, 4)]] * 2}

    def run(mask=mask):
        return model(image, text, encoder_hidden_states_mask=mask, **inputs).sample

    expected = run()
    assert (run(None) - expected).norm() > 0.1 * expected.norm(), "the mask makes no difference"
    return model, run, expected


def test_diffusers_under_the_patch(denoiser, launches):
    _, run, expected = denoiser
    with patch_torch(emulate=True):
        assert_near(run(), expected)
    assert launches() == 2


def test_the_backend_for_diffusers(denoiser, launches):
    from diffusers import attention_backend
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    import ferroflash.diffusers

    model, run, expected = denoiser
    ferroflash.diffusers.register()
    q = torch.randn(2, 5, 2, 16).to(expected)
    padding = torch.tensor([[True] * 5, [True] * 2 + [False] * 3], device=q.device)
    plain = dispatch_attention_fn(q, q, q, padding, scale=0.1)
    with attention_backend("ferroflash"):
        assert_near(run(), expected)
        assert_near(dispatch_attention_fn(q, q, q, padding, scale=0.1), plain)
        with pytest.raises(ValueError, match="return_lse is True"):
            dispatch_attention_fn(q, q, q, attention_kwargs={"return_lse": True})
    assert launches() == 3
    model.set_attention_backend("ferroflash")
    assert_near(run(), expected)
    assert launches() == 5
    model.reset_attention_backend()
    assert torch.equal(run(), expected)
