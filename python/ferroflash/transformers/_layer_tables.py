"""SAM's image encoder, and its copies in other models, which choose a layer's class from a table of their own.

Their layer for "sdpa" calls PyTorch's function directly. Ours is that layer, with the call sent to Ferroflash.
"""

import sys
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, PreTrainedModel

from .._compat import builtin_attention

TABLE_SUFFIX = "_VISION_ATTENTION_CLASSES"


class _Redirect(TorchFunctionMode):
    def __init__(self, layer: torch.nn.Module, name: str) -> None:
        self.layer, self.attention = layer, AttentionInterface._global_mapping[name]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is builtin_attention:
            return self._attend(*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))

    def _attend(self, query: Any, key: Any, value: Any, attn_mask: Any = None) -> Any:
        out, _ = self.attention(self.layer, query, key, value, None, position_bias=attn_mask, is_causal=False)
        return out.transpose(1, 2)


def _tables(kind: type) -> list[dict[str, type]]:
    modules = [sys.modules[base.__module__] for base in kind.__mro__ if base.__module__ in sys.modules]
    return [table for module in modules for key, table in vars(module).items() if key.endswith(TABLE_SUFFIX)]


def _redirected(base: Any, name: str) -> type:
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        with _Redirect(layer, name):
            return base.forward(layer, *args, **kwargs)

    title = base.__name__.replace("Sdpa", "Ferroflash")
    kind = globals()[title] = type(title, (base,), {"forward": forward, "__module__": __name__})  # For `pickle`.
    return kind


def extend_layer_tables(kind: type, name: str) -> None:
    """Adds the implementation `name` to the tables of the modules that define the model class `kind`."""
    for table in _tables(kind):
        if name not in table and "sdpa" in table:
            table[name] = _redirected(table["sdpa"], name)


def switch_layers(model: Any, name: str) -> None:
    """Switches a model's own layers to or from `name`, as its config says. The classes have the same state."""
    wanted, tables = model.config._attn_implementation, _tables(type(model))

    def visit(module: torch.nn.Module) -> None:
        for table in tables:
            if type(module) in table.values() and (wanted == name or type(module) is table.get(name)):
                module.__class__ = table.get(wanted, table["sdpa"])
        for child in module.children():
            if not isinstance(child, PreTrainedModel):
                visit(child)

    if tables:
        visit(model)
