"""The cases' results as a CSV file and as Markdown tables."""

import csv
import io
from dataclasses import astuple, fields
from pathlib import Path

from cases import NORMAL, Case, Shape
from results import Cell, Results, label, write_whole
from table import MISSING, aligned, mean, peers_on, ratio

COLUMNS = ["contender", "group", "case", "inputs", "pass", "dtype", *(field.name for field in fields(Shape))]
COLUMNS += ["milliseconds", "tflops", "note"]
LEGEND = (
    "Speeds are in TFLOP/s, and the host's times in microseconds; its backward figure includes the forward call. "
    "A shape is batch x queries x keys, heads / KV heads, and dims. `/best` is our speed over that of the fastest "
    "peer, and `slowdown` our time over our own on N(0, 1) inputs. Means are geometric."
)


def case_of(cell: Cell) -> Case:
    assert cell.case
    return cell.case


def direction(cell: Cell) -> str:
    return "backward" if cell.backward else "forward"


def save(results: Results, path: Path) -> None:
    text = io.StringIO()
    text.write(f"# {results.setup}\n")
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    for timing in results.timings:
        cell, case = timing.cell, case_of(timing.cell)
        problem = [case.group, case.name, case.inputs, direction(cell), cell.dtype, *astuple(case.shape)]
        speed = ["", ""] if timing.milliseconds is None else [f"{timing.milliseconds:.6g}", f"{timing.tflops:.1f}"]
        writer.writerow([timing.contender, *problem, *speed, timing.note])
    write_whole(path, text.getvalue())


def title(cell: Cell) -> str:
    """What tells a cell from the others of its table."""
    case = case_of(cell)
    if case.group == "layers":
        return f"{case.name} x {case.shape.batch}" + ("" if case.file else f" on {NORMAL}")
    return case.inputs if case.group == "scores" else case.name


def describe(shape: Shape) -> str:
    dims = "/".join(map(str, dict.fromkeys([shape.head_dim, shape.value_dim])))
    mask = " causal" if shape.causal else ""
    return f"{shape.batch}x{shape.queries}x{shape.keys} {shape.heads}/{shape.kv_heads} d{dims}{mask}"


def slowdown(results: Results, ours: str, cell: Cell) -> float | None:
    mine, normal = results.best([ours], cell), results.best([ours], cell.with_normal_inputs)
    return normal / mine if mine and normal and case_of(cell).inputs != NORMAL else None


def figure(results: Results, contender: str, cell: Cell) -> str:
    speed = results.best([contender], cell)
    if speed is None:
        return MISSING
    if case_of(cell).group == "host":
        return f"{cell.flops / speed / 1e6:.1f}"
    return f"{speed:.0f}" if speed >= 100 else f"{speed:.3g}"


def comparison(results: Results, ours: str, cells: list[Cell]) -> tuple[str, list[str]]:
    """A table, and the mean, the worst and its place for each of its ratios."""
    peers = peers_on(results, cells)
    ratios = {
        "/best": ([ratio(results, ours, peers, cell) for cell in cells], min),
        "slowdown": ([slowdown(results, ours, cell) for cell in cells], max),
    }
    shown = {name: values for name, (values, _) in ratios.items() if any(values)}
    rows = [["case", "shape", "ours", *peers, *shown]]
    for index, cell in enumerate(cells):
        row = [title(cell), describe(case_of(cell).shape), *(figure(results, name, cell) for name in [ours, *peers])]
        rows.append(row + [mean([values[index]], 3) for values in shown.values()])
    summary = []
    for values, worst in ratios.values():
        known = [(value, title(cell)) for value, cell in zip(values, cells, strict=True) if value]
        summary += [mean(values, 3), f"{worst(known)[0]:.3f}", worst(known)[1]] if known else [MISSING] * 3
    return aligned(rows), summary


def gaps(results: Results) -> list[str]:
    """One line for each failure, and for each distinct refusal."""
    lines = []
    for timing in (timing for timing in results.timings if timing.milliseconds is None):
        cell = timing.cell
        place = f" on {title(cell)}, {direction(cell)}, {cell.dtype}" if timing.note.startswith("failed") else ""
        lines.append(f"- {label(timing.contender)}{place}: {timing.note}")
    return list(dict.fromkeys(lines))


def markdown(results: Results) -> str:
    tables: dict[tuple[str, str], list[Cell]] = {}
    for timing in results.timings:
        cell, case, ours = timing.cell, case_of(timing.cell), timing.contender
        is_baseline = case.group in ("scores", "layers") and case.inputs == NORMAL
        if not is_baseline and ours in results.ours():
            heading = ", ".join([label(ours), case.group, direction(cell), cell.dtype]).removeprefix("Ferroflash, ")
            tables.setdefault((heading, ours), []).append(cell)
    summary, parts = [["cases", "/best", "worst", "at", "slowdown", "worst", "at"]], []
    for (heading, ours), cells in tables.items():
        text, figures = comparison(results, ours, cells)
        summary.append([heading, *figures])
        parts += [f"**{heading}**", text]
    if missing := gaps(results):
        parts += ["Missing figures:", "\n".join(missing)]
    return "\n\n".join([f"{results.setup}.", LEGEND, aligned(summary), *parts]) + "\n"
