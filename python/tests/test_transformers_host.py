"""What the integration costs the host: waits for the device, copies and calls."""

import pytest
import torch

pytest.importorskip("transformers")

import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModel

from kernel_calls import kernel_calls
from sweep.cases import cases
from sweep.models import Family
from tiny_models import LENGTH, models, on_kernels, padding, tokens

WAITS = "item", "tolist", "nonzero", "cpu", "__bool__", "__int__", "__index__"


class Waits(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in WAITS
        return function(*args, **kwargs or {})


def waits(model, *args, **inputs):
    with Waits() as mode:
        on_kernels(model, *args, **inputs)
    return mode.count


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("kind", ["llama", "bert"])
@pytest.mark.parametrize("pads", ["none", "both", "holes"])
def test_a_padding_mask_is_read_once(device, kind, pads, grad):
    ours, _ = models(kind, device, AutoModel)
    with torch.set_grad_enabled(grad):
        assert waits(ours, tokens(device), attention_mask=padding(pads, device)) == 1


@pytest.mark.parametrize("given", ["nothing", "positions", "tensor"])
def test_layers_do_not_wait(device, given):
    inputs = {
        "nothing": {},
        "positions": {"position_ids": torch.arange(LENGTH, device=device)[None] % 5},
        "tensor": {"attention_mask": torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).tril()},
    }[given]
    one, three = (waits(models("llama", device, num_hidden_layers=n)[0], tokens(device), **inputs) for n in (1, 3))
    assert one == three


def test_layers_do_not_wait_under_fsdp(tmp_path):
    def count(layers):
        model, _ = models("llama", "cpu", AutoModel, num_hidden_layers=layers)
        for part in [*model.float().layers, model]:
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float16))
        return waits(model, tokens("cpu"))

    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
        assert count(1) == count(3)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_padding_is_not_copied_out(device, kind, grad):
    ours, _ = models(kind, device, AutoModel, num_hidden_layers=1, use_cache=False)
    values = []
    for name, module in ours.named_modules():
        if name.endswith((".v_proj", ".value")):
            module.register_forward_hook(lambda module, inputs, output: values.append(output))
    with kernel_calls() as calls, torch.set_grad_enabled(grad):
        ours(tokens(device), attention_mask=padding("both", device))
    assert [call.args[2].data_ptr() for call in calls] == [values[0].data_ptr()]


def test_a_vision_tower_passes_all_images_in_one_call(device):
    module = transformers.models.qwen2_5_vl.modeling_qwen2_5_vl
    if not hasattr(module, "is_flash_attention_requested"):
        pytest.skip("this transformers keeps that path for flash-attn")
    family = Family("qwen2_5_vl")
    model = family.twin(family.reference(0), "ferroflash").half()
    inputs = cases(model)["images"].inputs
    with kernel_calls() as calls:
        model.to(device).get_image_features(inputs["pixel_values"].to(device), inputs["image_grid_thw"].to(device))
    assert [call.name for call in calls] == ["flash_attn_varlen_func"] * model.config.vision_config.depth
