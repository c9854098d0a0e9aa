"""The benchmark's cells and timings, and the CSV file that holds them."""

import csv
import io
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from cases import GRID, Case

TOKENS: int = GRID["tokens"]  # batch * seqlen
WIDTH: int = GRID["width"]  # heads * head_dim
FP8 = "e4m3"
OURS = "ferroflash"
TORCH = "PyTorch"  # with the back end that it chooses itself
PEERS = {"cudnn": "cuDNN", "fa2": "FlashAttention-2", "fa3": "FlashAttention-3"}
PROBLEM_COLUMNS = ["dtype", "head_dim", "mask", "seqlen", "extra", "batch", "heads"]
COLUMNS = ["contender", *PROBLEM_COLUMNS, "milliseconds", "tflops", "note"]

WINDOW = 1024  # keys that a query sees, its own included
SOFTCAP = 50.0
PAGE_SIZE = 16
BACKWARD_FACTOR = 2.5  # five products, where the forward pass has two


def mixed_lengths(tokens: int) -> list[int]:
    """Seeded lengths from 64 to 8192, uniform in their logarithm, that add up to about `tokens`."""
    generator, lengths = random.Random(0), [8192, 64]
    while sum(lengths) < tokens:
        lengths.insert(int(generator.random() * len(lengths)), round(2 ** (6 + 7 * generator.random())))
    return lengths


@dataclass(frozen=True, order=True)
class Cell:
    """One problem. Outside the standard grid, `extra` says what it has: "plain" if nothing.

    The `seqlen` of a packed batch is the total that its lengths are drawn for. A cell with a `case` has that
    one's shape and inputs.
    """

    dtype: str
    head_dim: int
    causal: bool
    seqlen: int
    extra: str = ""
    backward: bool = False
    case: Case | None = None

    @staticmethod
    def of(case: Case, dtype: str, backward: bool) -> "Cell":
        return Cell(dtype, case.shape.head_dim, case.shape.causal, case.shape.queries, "", backward, case)

    @property
    def lengths(self) -> list[int]:
        if self.case:
            return [self.seqlen] * self.case.shape.batch
        if self.extra == "packed":
            return mixed_lengths(self.seqlen)
        return [self.seqlen] * max(1, TOKENS // self.seqlen)

    @property
    def value_dim(self) -> int:
        if self.case:
            return self.case.shape.value_dim
        return 128 if self.extra == "value dim 128" else self.head_dim

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def heads(self) -> int:
        return self.case.shape.heads if self.case else max(1, WIDTH // self.head_dim)

    @property
    def mask(self) -> str:
        return "causal" if self.causal else "none"

    @property
    def in_bf16(self) -> "Cell":
        return replace(self, dtype="bf16")

    @property
    def with_normal_inputs(self) -> "Cell":
        return replace(self, case=self.case and self.case.with_normal_inputs)

    @property
    def flops(self) -> float:
        """The pass's products over the visible pairs, of which a causal square has half."""
        if self.case:
            pairs = self.case.shape.pairs
        elif self.extra == "window":
            pairs = sum(min(query + 1, WINDOW) for length in self.lengths for query in range(length))
        else:
            pairs = sum(length**2 for length in self.lengths) / (2 if self.causal else 1)
        return 2 * self.heads * pairs * (self.head_dim + self.value_dim) * (BACKWARD_FACTOR if self.backward else 1)


@dataclass(frozen=True)
class Timing:
    """A contender's median time on a cell, or no time, with the reason as the note."""

    contender: str
    cell: Cell
    milliseconds: float | None
    note: str = ""

    @property
    def tflops(self) -> float | None:
        return None if self.milliseconds is None else self.cell.flops / self.milliseconds / 1e9


def label(contender: str) -> str:
    """The name that tables and charts show."""
    return PEERS.get(contender) or contender.replace(OURS, "Ferroflash").removesuffix(" auto:auto")


def is_our_failure(contender: str, note: str) -> bool:
    return contender.startswith(OURS) and note.startswith("failed")


def write_whole(path: Path, text: str) -> None:
    """Replaces the file in one step, so that an interrupted run leaves the old one."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


@dataclass
class Results:
    """Every timing of one run, and a line that says where and how they were taken."""

    setup: str
    timings: list[Timing] = field(default_factory=list)

    @property
    def direction(self) -> str:
        return "backward" if any(timing.cell.backward for timing in self.timings) else "forward"

    def only(self, keeps: Callable[[Cell], bool]) -> "Results":
        return Results(self.setup, [timing for timing in self.timings if keeps(timing.cell)])

    def grid(self) -> "Results":
        return self.only(lambda cell: not cell.extra)

    def cells(self) -> list[Cell]:
        return sorted({timing.cell for timing in self.timings})

    def contenders(self) -> list[str]:
        return list(dict.fromkeys(timing.contender for timing in self.timings))

    def ours(self) -> list[str]:
        return [name for name in self.contenders() if name not in self.peers()]

    def peers(self) -> list[str]:
        return [name for name in self.contenders() if name in PEERS or name == TORCH]

    def best(self, contenders: list[str], cell: Cell) -> float | None:
        """The highest TFLOP/s that any of the contenders reached on the cell."""
        speeds = (t.tflops for t in self.timings if t.cell == cell and t.contender in contenders)
        return max((speed for speed in speeds if speed is not None), default=None)

    def our_bf16(self, cell: Cell) -> float | None:
        """What an e4m3 cell is held against: our highest TFLOP/s on the same problem in bf16."""
        return self.best(self.ours(), cell.in_bf16) if cell.dtype == FP8 else None

    def save(self, path: Path) -> None:
        text = io.StringIO()
        text.write(f"# {self.setup}\n")
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(COLUMNS)
        for timing in self.timings:
            cell = timing.cell
            shape = [cell.dtype, cell.head_dim, cell.mask, cell.seqlen, cell.extra, cell.batch, cell.heads]
            speed = ["", ""] if timing.milliseconds is None else [f"{timing.milliseconds:.6g}", f"{timing.tflops:.1f}"]
            writer.writerow([timing.contender, *shape, *speed, timing.note])
        write_whole(path, text.getvalue())

    @staticmethod
    def load(path: Path, backward: bool = False) -> "Results":
        """Raises OSError if the file cannot be read, and ValueError if `save` did not write it."""
        setup, _, body = path.read_text(encoding="utf-8").partition("\n")
        reader = csv.DictReader(io.StringIO(body), restval="")
        if not setup.startswith("# ") or reader.fieldnames != COLUMNS:
            raise ValueError(f"expected a comment line and then the columns {','.join(COLUMNS)}")
        results = Results(setup.removeprefix("# "))
        for row in reader:
            problem = (row["dtype"], int(row["head_dim"]), row["mask"] == "causal", int(row["seqlen"]), row["extra"])
            cell = Cell(*problem, backward)
            milliseconds = float(row["milliseconds"]) if row["milliseconds"] else None
            if min(cell.head_dim, cell.seqlen) < 1 or not (milliseconds is None or milliseconds > 0):
                raise ValueError(f"line {reader.line_num + 1}: sizes and times must be positive")
            results.timings.append(Timing(row["contender"], cell, milliseconds, row["note"]))
        if not results.timings:
            raise ValueError("it holds no timings")
        return results
