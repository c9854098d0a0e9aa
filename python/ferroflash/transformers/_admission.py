"""Which models can take the implementation."""

import re
import sys
from typing import Any
from weakref import WeakValueDictionary

import torch

# The configs of the admitted models' parts, by their ids.
_parts: WeakValueDictionary[int, Any] = WeakValueDictionary()


def is_fit(model: Any) -> bool:
    """Whether it takes flash attention or "sdpa", and does so through `AttentionInterface` or through its parts."""
    uses_interface = any("ALL_ATTENTION_FUNCTIONS" in names for names in _namespaces(model))
    takes_sdpa = model._supports_sdpa and (uses_interface or model.config.sub_configs)
    return bool((model._supports_flash_attn or takes_sdpa) and model._can_set_attn_implementation())


def note_part(config: Any) -> None:
    _parts[id(config)] = config


def is_bystander(model: Any) -> bool:
    """Whether it is a part without attention layers of its own, such as a ResNet. It keeps its implementation."""
    kinds = [kind for names in _namespaces(model) for kind in names.values() if isinstance(kind, type)]
    attends = any(issubclass(kind, torch.nn.Module) and re.search("Attention|Attn", kind.__name__) for kind in kinds)
    return id(model.config) in _parts and not attends


def _namespaces(model: Any) -> list[dict[str, Any]]:
    """Those of the modules that define its class and its bases below `PreTrainedModel`."""
    kinds = [kind for kind in type(model).__mro__ if hasattr(kind, "_supports_sdpa")]
    return [vars(sys.modules[kind.__module__]) for kind in kinds[:-1] if kind.__module__ in sys.modules]
