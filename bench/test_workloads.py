"""Runs the comparison on the cases of cases.json on the emulator, at tiny sizes. Needs the ferroflash package."""

import csv
import importlib.util
import io
import math
import os
import tempfile
import time
import unittest
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

if not all(map(importlib.util.find_spec, ["torch", "ferroflash", "safetensors"])):
    raise unittest.SkipTest("needs torch, safetensors and the ferroflash package")

import torch
from safetensors.torch import save_file

import case_cells
import case_contest
import case_table
import contest
import workers
import workloads
from case_problem import CaseProblem
from cases import DATA, Case, Shape, layer_file
from results import Cell, Results, Timing

US = "ferroflash auto:auto"
SMALL = {"batch": 2, "queries": 136, "heads": 2, "head_dim": 64, "causal": True}
SHRUNKEN = {
    "models": [
        {"name": "Grouped", "shape": SMALL | {"heads": 4, "kv_heads": 2, "queries": 40}},
        {"name": "Cross", "shape": SMALL | {"queries": 40, "keys": 77, "causal": False}},
        {"name": "Narrow values", "shape": SMALL | {"queries": 40, "head_dim": 192, "value_dim": 128}},
        {"name": "Dropout", "shape": SMALL | {"queries": 72, "causal": False, "dropout_p": 0.1}},
    ],
    "scores": DATA["scores"] | {"shape": SMALL},
    "layers": [{"model": "someone/model", "layers": [3], "full_batch": 2}],
    "sustained": [{"name": "Long", "shape": SMALL}],
}


def scores(inputs: str, backward: bool = False) -> Cell:
    return Cell.of(next(case for case in case_cells.scores() if case.inputs == inputs), "bf16", backward)


def note_on(contender: str, cell: Cell, out: torch.Tensor) -> str:
    with patch("contest.attention", return_value=out.clone):
        return case_contest.run(contender, cell, "cpu", 1, 0).note


@patch.dict(DATA, SHRUNKEN)
class Checks(unittest.TestCase):
    def test_the_patterns_give_the_logits_that_they_name(self) -> None:
        def logits(inputs: str) -> torch.Tensor:
            q, k, _ = (x[0].float().transpose(0, 1) for x in CaseProblem(scores(inputs), "cpu").inputs)
            return q @ k.mT / 8

        for inputs, key, means in [
            ("first key 60 above", 0, [60, 60]),
            ("middle key 120 above in one head", 67, [0, 120]),
            ("offset -8000", 5, [-8000, -8000]),
        ]:
            torch.testing.assert_close(
                logits(inputs)[..., key].mean(1), torch.tensor(means).float(), atol=0.5, rtol=0.005
            )
        self.assertLess(logits("first key 60 above")[..., 1:].abs().max(), 7)
        self.assertAlmostEqual(float(logits("deviation 40").std()), 40, delta=2)

    def test_every_pattern_passes_forward_and_backward(self) -> None:
        cells = case_cells.cells("scores", case_cells.PASSES, None, Path())
        self.assertEqual(len(cells), 2 * 2 * (12 + 9))
        cells = [cell for cell in cells if "NaN in v" not in case_table.title(cell)]  # It has a test of its own.
        timings = [case_contest.run(US, cell, "cpu", 1, 0) for cell in cells]
        self.assertEqual([(case_table.title(t.cell), t.note) for t in timings if t.note], [])

    def test_only_a_peer_may_spread_a_nan_and_only_we_must_show_it(self) -> None:
        cell = scores("NaN in k in one head")
        out = contest.attention(US, CaseProblem(cell, "cpu"))()
        self.assertIn("none in 138 rows that see one", note_on(US, cell, out.nan_to_num()))
        out[0, 66, 1] = math.nan
        self.assertIn("NaN in 1 rows that see none", note_on(US, cell, out))
        self.assertEqual(note_on("cudnn", cell, out), "")
        out[0, 0, 0] = 0
        self.assertIn("failed: off", note_on("cudnn", cell, out))

    def test_a_nan_in_v_must_not_reach_the_rows_that_the_mask_hides_it_from(self) -> None:
        cell = scores("NaN in v")
        out = contest.attention(US, CaseProblem(cell.with_normal_inputs, "cpu"))()
        out[:, 67:, :, 0] = math.nan
        self.assertEqual(note_on(US, cell, out), "")
        out[:, 64:, :, 0] = math.nan
        self.assertIn("NaN in 12 rows that see none", note_on(US, cell, out))

    def test_large_logits_do_not_hide_an_error(self) -> None:
        for inputs in ["offset 8000", "deviation 40"]:
            for backward in (False, True):
                problem = CaseProblem(scores(inputs, backward), "cpu")
                results = contest.timed_call(contest.attention(US, problem), problem)()
                for index in range(len(results)):
                    wrong = [x * (1.1 if place == index else 1) for place, x in enumerate(results)]
                    self.assertIn("failed: off", problem.verdict(wrong), (inputs, backward, index))

    def test_dropout_must_drop_and_rescale(self) -> None:
        (cell,) = case_cells.cells("models", ["forward"], None, Path())[-1:]
        problem = CaseProblem(cell, "cpu")
        forward = contest.attention(US, problem)
        self.assertIn("failed: off", problem.dropout_verdict(lambda: 0.9 * forward()))
        del problem.options["dropout_p"]
        self.assertIn("dropped 0.0%", problem.dropout_verdict(contest.attention(US, problem)))


class Tables(unittest.TestCase):
    def test_a_shape_counts_its_visible_pairs(self) -> None:
        chunk = Shape(2, 4, 10, 8, 1, 192, 128)
        flops = [Cell.of(Case("", "", s), "bf16", False).flops for s in (chunk, replace(chunk, causal=True))]
        self.assertEqual(flops, [2 * 8 * 2 * pairs * 320 for pairs in (40, 7 + 8 + 9 + 10 - 2)])

    def test_ratios_are_to_the_best_peer_and_to_our_time_on_normal_inputs(self) -> None:
        sharp, wide = scores("first key 60 above"), scores("deviation 8")
        timings = [Timing(US, sharp.with_normal_inputs, 1.0), Timing(US, sharp, 4.0), Timing(US, wide, 1.0)]
        timings += [Timing("cudnn", sharp, 2.0), Timing("fa3", sharp, 1.0), Timing("cudnn", wide, 1.0)]
        text = " ".join(case_table.markdown(Results("A test", [*timings, Timing("fa3", wide, None, "failed")])).split())
        self.assertIn("bf16 | 0.500 | 0.250 | first key 60 above | 2.000 | 4.000 | first key 60 above |", text)
        self.assertIn("| 2x8192x8192 16/16 d128 causal | 137 | 275 | 550 | 0.250 | 4.000 |", text)
        self.assertIn("- FlashAttention-3 on deviation 8, forward, bf16: failed", text)


@patch.dict(DATA, SHRUNKEN)
class Command(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.out, self.stderr = Path(folder.name), io.StringIO()

    def main(self, *arguments: str) -> int:
        usual = ["--device=cpu", "--runs=1", "--rest=0", "--workers=2", f"--out={self.out}", f"--layers={self.out}"]
        with patch("sys.argv", ["workloads.py", *usual, *arguments]), redirect_stderr(self.stderr):  # noqa: SIM117
            with redirect_stdout(io.StringIO()):
                return workloads.main()

    def test_every_group_is_timed_and_saved(self) -> None:
        tensors = {name: 3 * torch.randn(1, 50, 2, 64, dtype=torch.bfloat16) for name in "qkv"}
        save_file(tensors, layer_file(self.out, "someone/model", 3), {"scale": "0.25", "causal": "true"})
        self.assertEqual(self.main("--match=grouped,cross,narrow,dropout,model-03,tiny,long,nan in q"), 0)
        rows = list(csv.DictReader((self.out / "workloads.csv").read_text().splitlines()[1:]))
        timed = [row for row in rows if row["milliseconds"]]
        groups = [row["group"] for row in timed if row["contender"] == US]
        self.assertEqual([groups.count(group) for group in case_cells.GROUPS], [8, 6, 8, 2, 2])
        self.assertEqual({row["contender"] for row in timed}, {US, "fa2", "PyTorch"})
        self.assertEqual([row for row in rows if row["note"].startswith("failed")], [])
        text = " ".join((self.out / "workloads.md").read_text().split())
        self.assertIn("**layers, backward, bf16** | case | shape | ours | fa2 | /best | slowdown |", text)
        self.assertIn("- cuDNN: refused", text)

    def test_a_worker_outlives_a_crash_and_a_hang(self) -> None:
        worker = workers.Worker(60)
        self.addCleanup(worker.stop)
        self.assertRaisesRegex(workers.Lost, "terminated", worker.call, os._exit, 1)
        first = worker.call(os.getpid)
        worker.patience = 0.1
        self.assertRaisesRegex(workers.Lost, "no answer in 0.1 s", worker.call, time.sleep, 60)
        worker.patience = 60
        self.assertNotEqual(worker.call(os.getpid), first)

    def test_bad_input_is_named(self) -> None:
        for arguments, cause in [
            (["--groups=grid"], "sustained"),
            (["--groups="], "--groups is empty"),
            (["--groups=layers"], "capture_layers.py"),
            (["--groups=models", "--match=gpt"], "Grouped, Cross"),
            (["--groups=scores", "--dtype=e4m3"], "bf16, f16"),
        ]:
            with self.subTest(arguments):
                self.assertRaisesRegex(SystemExit, "2", self.main, *arguments)
                self.assertIn(cause, self.stderr.getvalue().splitlines()[-1])
