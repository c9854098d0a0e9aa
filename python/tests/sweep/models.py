"""Tiny models in f32 with random weights, scaled so that attention matters."""

import copy

import torch
import transformers
from transformers.models.auto import modeling_auto as auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from .configs import shrink

# A type's class comes from the first of these that has it.
TABLES = [
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_MAPPING_NAMES,
]
KINDS = sorted({kind for table in TABLES for kind in table})
MOST_PARAMETERS = 40_000_000
GATES = "lambda", "layer_scale", "gamma", "_gate", "sinks"


class Family:
    """One model type, which can be built with any attention implementation."""

    def __init__(self, kind):
        name = next(table[kind] for table in TABLES if kind in table)
        self.model_class = getattr(transformers, name if isinstance(name, str) else name[0])
        self.config_class = CONFIG_MAPPING[kind]
        if self.model_class.config_class in self.config_class.sub_configs.values():
            self.config_class = self.model_class.config_class
        self.fields = shrink(self.config_class().to_dict())
        self.fields.pop("model_type", None)

    def build(self, implementation):
        options = {"attn_implementation": implementation, "dtype": torch.float32}
        if hasattr(self.model_class, "set_experts_implementation"):
            options["experts_implementation"] = "eager"
        return self.model_class._from_config(self.config_class(**copy.deepcopy(self.fields)), **options).eval()

    def outline(self, implementation):
        with torch.device("meta"):
            return self.build(implementation)

    def reference(self, seed):
        count = sum(parameter.numel() for parameter in self.outline("eager").parameters())
        if count > MOST_PARAMETERS:
            raise MemoryError(f"the shrunk model has {count} parameters")
        torch.manual_seed(seed)
        model = self.build("eager")
        for name, parameter in model.named_parameters():
            _randomise(name, parameter.detach())
        return model

    def twin(self, reference, implementation):
        model = self.build(implementation)
        model.load_state_dict(reference.state_dict())
        return model.to(reference.device)


def _randomise(name, weights):
    if weights.ndim < 2 or not weights.numel():
        if any(gate in name for gate in GATES):
            weights.fill_(1)
    elif weights.ndim == 2 and "embed" in name and "proj" not in name:
        weights.normal_()
    else:
        is_experts = weights.ndim == 3 and "conv" not in name
        weights.normal_(0, 1.2 * (weights.shape[-1] if is_experts else weights[0].numel()) ** -0.5)
        if name.endswith("Attention.q.weight"):
            weights.mul_(32**-0.5)  # T5 and its kin keep the softmax scale in these weights.
