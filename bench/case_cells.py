"""The cells of each group of cases, and who runs them."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import scope
from cases import DATA, NORMAL, Case, Pattern, Shape, layer_file
from results import OURS, TORCH, Cell

GROUPS = ["models", "scores", "layers", "host", "sustained"]
PASSES = ["forward", "backward"]
Job = tuple[Cell, list[str]]


def scores() -> list[Case]:
    shape = Shape.of(DATA["scores"]["shape"])
    patterns = [Pattern(**entry) for entry in DATA["scores"]["patterns"]]
    return [Case("scores", "scores", shape, pattern, one) for one in (False, True) for pattern in patterns]


def captured(folder: Path) -> list[Case]:
    """Raises ValueError if a file is missing or unfit."""
    import layers  # Nothing else needs safetensors.

    cases = []
    for entry in DATA["layers"]:
        for path in (layer_file(folder, entry["model"], layer) for layer in entry["layers"]):
            shapes = (replace(layers.shape(path), batch=batch) for batch in (1, entry["full_batch"]))
            cases += [Case("layers", path.stem, shape, file=path) for shape in shapes]
    return cases


def cells(group: str, passes: list[str] | None, dtypes: list[str] | None, folder: Path) -> list[Cell]:
    """`None` stands for the group's own passes or types. Gradients through a NaN have no right value to check."""
    if group == "scores":
        cases, passes, dtypes = scores(), passes or ["forward"], dtypes or DATA["scores"]["dtypes"]
    elif group == "layers":
        cases = captured(folder)
    else:
        cases = [Case(group, entry["name"], Shape.of(entry["shape"])) for entry in DATA[group]]
    return [
        Cell.of(case, dtype, direction == "backward")
        for direction, dtype, case in product(passes or PASSES, dtypes or ["bf16"], cases)
        if not (direction == "backward" and case.pattern and case.pattern.kind == "nan")
    ]


def jobs(chosen: list[Cell], configs: list[str], peers: list[str]) -> list[Job]:
    """Each cell that anyone runs. One with other inputs than N(0, 1) brings our time on those."""
    contenders: dict[Cell, list[str]] = {}
    for cell in chosen:
        assert cell.case
        ours = [f"{OURS} {config}" for config in scope.covering(configs, cell)]
        if cell.case.inputs != NORMAL:
            contenders[cell.with_normal_inputs] = ours
        is_host = cell.case.group == "host"
        contenders[cell] = [f"{OURS} auto:auto", TORCH] if is_host else ours + scope.covering(peers, cell)
    return [(cell, names) for cell, names in contenders.items() if names]
