"""The ways to choose attn_implementation="ferroflash", and the models that may."""

import importlib
import sys
import types

import pytest
import torch

pytest.importorskip("transformers")

import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, LlamaForCausalLM

from kernel_calls import kernel_calls
from sweep.models import Family
from tiny_models import COMMON, DECODER, assert_near, has_interface, models, on_kernels, tokens

NAME = "ferroflash"


def llama_config(**options):
    return AutoConfig.for_model("llama", **COMMON, **DECODER, **options)


def by_switching(choice):
    model = LlamaForCausalLM(llama_config())
    model.set_attn_implementation(choice)
    return model


def by_assignment(_):
    model = LlamaForCausalLM(llama_config())
    model.config._attn_implementation = NAME
    return model


def by_an_older_config(_):
    config = llama_config()
    config._attn_implementation_internal = NAME  # As if it was made before `register`.
    return LlamaForCausalLM(config)


WAYS = {
    "from_pretrained": lambda folder: AutoModelForCausalLM.from_pretrained(folder, attn_implementation=NAME),
    "from_config": lambda _: AutoModelForCausalLM.from_config(llama_config(), attn_implementation=NAME),
    "constructor": lambda _: LlamaForCausalLM(llama_config(attn_implementation=NAME)),
    "loaded config": lambda folder: LlamaForCausalLM(AutoConfig.from_pretrained(folder, attn_implementation=NAME)),
    "switch": lambda _: by_switching(NAME),
    "switch by dict": lambda _: by_switching({"": NAME}),
    "assignment": by_assignment,
    "older config": by_an_older_config,
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_in_gives_a_name_without_flash(device, tmp_path, way):
    _, eager = models("llama", device)
    eager.save_pretrained(tmp_path)
    model = WAYS[way](tmp_path)
    assert "flash" not in model.config._attn_implementation
    model.load_state_dict(eager.state_dict())
    assert_near(on_kernels(model.to(device).half(), tokens(device)).logits, eager(tokens(device)).logits)


@pytest.mark.parametrize("way", ["load", "switch"])
@pytest.mark.parametrize(
    ("choice", "vision_calls"), [(NAME, 2), ({"text_config": NAME, "vision_config": "sdpa"}, 0)], ids=["all", "dict"]
)
def test_models_of_several_parts(tmp_path, way, choice, vision_calls):
    model = Family("mistral3").reference(0).half()
    if way == "load":
        model.save_pretrained(tmp_path)
        model = type(model).from_pretrained(tmp_path, attn_implementation=choice, dtype=torch.float16)
    else:
        model.set_attn_implementation(choice)
    config = model.config
    assert "flash" not in config.text_config._attn_implementation + config.vision_config._attn_implementation
    size = config.vision_config.image_size
    with kernel_calls() as calls:
        model.model.vision_tower(torch.randn(1, 3, size, size).half(), [(size, size)])
    assert len(calls) == vision_calls
    on_kernels(model, input_ids=tokens("cpu"))


def test_autocast(device):
    _, model = models("llama", device)
    ids = tokens(device)
    expected = model(ids).logits
    model.set_attn_implementation(NAME)
    with pytest.raises(TypeError, match="float32"):
        model(ids)
    with torch.autocast(ids.device.type, torch.float16):
        assert_near(on_kernels(model, ids).logits, expected)


@pytest.mark.parametrize("kind", ["bloom", "gptj", "falcon"])
def test_models_with_attention_of_their_own_are_refused(kind):
    with pytest.raises(ValueError, match='cannot take attn_implementation="ferroflash"'), torch.device("meta"):
        AutoModel.from_config(AutoConfig.for_model(kind), attn_implementation=NAME)
    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.for_model(kind))
    with pytest.raises(ValueError, match='cannot take attn_implementation="ferroflash"'):
        model.set_attn_implementation(NAME)


def test_switching_checks_every_part_and_changes_none_if_one_is_unfit(monkeypatch):
    model = Family("mistral3").reference(0).half()
    for flag in ("_supports_flash_attn", "_supports_sdpa"):
        monkeypatch.setattr(type(model.model.vision_tower), flag, False)
    with pytest.raises(ValueError, match="PixtralVisionModel cannot take"):
        model.set_attn_implementation(NAME)
    configs = model.config, model.config.text_config, model.config.vision_config
    assert [config._attn_implementation for config in configs] == ["eager"] * 3
    model.set_attn_implementation({"text_config": NAME})
    on_kernels(model, input_ids=tokens("cpu"))


@pytest.mark.parametrize("way", ["load", "switch"])
def test_a_part_without_attention_is_no_obstacle(way):
    if not has_interface("detr"):
        pytest.skip("this DETR has attention of its own")
    backbone = AutoConfig.for_model("resnet", embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 3}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = AutoConfig.for_model("detr", backbone_config=backbone, **sizes, **heads)
    model = AutoModel.from_config(config, attn_implementation=NAME if way == "load" else "eager")
    if way == "switch":
        model.set_attn_implementation(NAME)
    assert on_kernels(model.half().eval(), torch.randn(1, 3, 16, 16).half())[0].isfinite().all()
    with pytest.raises(ValueError, match="ResNetModel cannot take"):
        AutoModel.from_config(AutoConfig.for_model("resnet", depths=[1] * 4), attn_implementation=NAME)


@pytest.fixture
def notebook(monkeypatch):
    """Defines a subclass in a module that has no file."""
    monkeypatch.setitem(sys.modules, "notebook", types.ModuleType("notebook"))
    return lambda base: type("Mine", (base,), {"__module__": "notebook"})


def test_a_class_without_a_source_file(device, notebook):
    _, eager = models("llama", device)
    ids, model = tokens(device), notebook(LlamaForCausalLM)(llama_config(attn_implementation=NAME))
    model.load_state_dict(eager.state_dict())
    assert_near(on_kernels(model.to(device).half(), ids).logits, eager(ids).logits)
    model.set_attn_implementation("sdpa")
    with kernel_calls() as calls:
        model(ids)
    assert not calls
    model.set_attn_implementation(NAME)
    on_kernels(model, ids)


def test_a_class_without_a_source_file_is_no_fitter_than_its_base(notebook):
    with pytest.raises(ValueError, match="Mine cannot take"), torch.device("meta"):
        notebook(transformers.GPTJModel)(AutoConfig.for_model("gptj", attn_implementation=NAME))


def test_an_old_transformers_is_named(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.56.2")
    for name in [name for name in sys.modules if name.startswith("ferroflash.transformers")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=r"version 4\.56\.2.*needs 4\.57 or later"):
        importlib.import_module("ferroflash.transformers")
