"""Reads `cases.json`, which `ferroflash bench` embeds too."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DATA: dict[str, Any] = json.loads(Path(__file__).with_name("cases.json").read_text(encoding="utf-8"))
GRID = DATA["grid"]
NORMAL = "N(0, 1)"


@dataclass(frozen=True)
class Shape:
    """A dense batch. Without a `scale`, the scores' factor is the usual one."""

    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    causal: bool = False
    dropout_p: float = 0.0
    scale: float | None = None

    @staticmethod
    def of(entry: dict[str, Any]) -> "Shape":
        usual = {"keys": entry["queries"], "kv_heads": entry["heads"], "value_dim": entry["head_dim"]}
        return Shape(**(usual | entry))

    @property
    def pairs(self) -> float:
        """The visible pairs of one head, over the batch. A causal diagonal counts half."""
        side = min(self.queries, self.keys)
        return self.batch * (side * (self.keys - side / 2) if self.causal else self.queries * self.keys)


@dataclass(frozen=True)
class Pattern:
    """A change to N(0, 1) inputs. `position` runs from 0 at the first token to 1 at the last.

    Kind "key" raises the logits of one key by `logit`, and "offset" those of all. "deviation" makes `logit` their
    deviation, and "nan" puts one NaN into `tensor`.
    """

    name: str
    kind: str
    logit: float = 0.0
    position: float = 0.0
    tensor: str = ""


@dataclass(frozen=True)
class Case:
    """A shape and its inputs: N(0, 1) ones, perhaps changed by a pattern, or those of a file."""

    group: str
    name: str
    shape: Shape
    pattern: Pattern | None = None
    in_one_head: bool = False
    file: Path | None = None

    @property
    def inputs(self) -> str:
        if self.pattern:
            return self.pattern.name + (" in one head" if self.in_one_head else "")
        return "captured" if self.file else NORMAL

    @property
    def with_normal_inputs(self) -> "Case":
        return Case(self.group, self.name, self.shape)


def layer_file(folder: Path, model: str, layer: int) -> Path:
    """Where a layer of a model, given by its Hugging Face name or its folder, is kept."""
    return folder / f"{Path(model).name}-{layer:02}.safetensors"
