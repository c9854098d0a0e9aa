"""Runs the benchmarks' measuring code on the emulator, at tiny sizes. Needs the ferroflash package."""

import importlib.util
import math
import subprocess
import sys
import tempfile
import unittest
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

if not (importlib.util.find_spec("torch") and importlib.util.find_spec("ferroflash")):
    raise unittest.SkipTest("needs torch and the ferroflash package")

import contest
import decode_contest
import decode_results
import ferroflash
import ours
from problem import Problem
from results import Cell

US = "ferroflash auto:auto"
PLAIN = Cell("bf16", 64, True, 72)
FP8 = replace(PLAIN, dtype="e4m3")


@patch.multiple("results", TOKENS=144, WIDTH=128, mixed_lengths=lambda _: [70, 9, 40])
@patch.multiple("problem", WINDOW=20, SOFTCAP=1.0)
class Contest(unittest.TestCase):
    def test_every_kind_of_cell_is_timed_and_passes_its_check(self) -> None:
        extras = ["packed", "window", "softcap", "alibi", "sinks", "value dim 128"]
        jobs = [(PLAIN, [US, "fa2"]), (replace(PLAIN, dtype="f16", causal=False), [US])]
        jobs += [(replace(PLAIN, extra=extra), [US]) for extra in extras]
        jobs += [(replace(cell, backward=True), names) for cell, names in jobs]
        jobs += [(replace(PLAIN, extra="paged"), [US]), (PLAIN, ["ferroflash sm80:tensor-full"])]
        jobs += [(replace(FP8, extra=extra), [US]) for extra in extras]
        jobs += [(replace(FP8, causal=False), ["ferroflash sm90:vector", "ferroflash sm90:tensor"])]
        timings = list(contest.measure(jobs, "cpu", 1, 0))
        self.assertEqual([(t.cell, t.contender) for t in timings], [(c, name) for c, names in jobs for name in names])
        self.assertEqual([t for t in timings if t.note or not t.milliseconds], [])

    def test_one_wrong_row_fails(self) -> None:
        for cell, value in [(PLAIN, 0), (PLAIN, math.nan), (replace(FP8, causal=False), 0)]:
            problem = Problem(cell, "cpu")
            out = ours.attention("auto:auto", problem)()
            out[-1, -1, -1] = value
            with patch("ours.attention", return_value=out.clone):
                timing = contest.run(US, problem, "cpu", 1, 0)
            self.assertEqual((timing.milliseconds, timing.note[:11]), (None, "failed: off"))

    def test_flash_attention_3_gets_the_descales_or_leaves_a_note(self) -> None:
        problem = Problem(FP8, "cpu")
        for module, note in [(ferroflash, ""), (None, "refused: not installed")]:
            with patch("peers.flash_attention_3", return_value=module):
                self.assertEqual(contest.run("fa3", problem, "cpu", 1, 0).note, note)

    @patch("decode_results.ROTATED_BYTES", 0)
    def test_preparing_runs_cudnn_s_cells_and_survives_a_refusal(self) -> None:
        with patch("peers.sdpa", side_effect=RuntimeError) as sdpa:
            contest.prepare([(PLAIN, [US, "cudnn"]), (FP8, [US]), (replace(PLAIN, backward=True), ["cudnn"])], "cpu")
            decode_contest.prepare([("uniform", [(1, 1, 16)]), ("mixed", [])], "cpu")
        self.assertEqual([call.args[0] for call in sdpa.call_args_list], ["cudnn"] * 3)

    def test_a_refusal_is_no_failure(self) -> None:
        timings = contest.measure([(replace(PLAIN, head_dim=1024), [US, "cudnn"])], "cpu", 1, 0)
        self.assertEqual([timing.note[:8] for timing in timings], ["refused:"] * 2)


class Decode(unittest.TestCase):
    @patch("decode_results.ROTATED_BYTES", 0)
    def test_every_kind_of_batch_is_timed_and_passes_its_check(self) -> None:
        cases = [("uniform", [(2, 1, 40)]), ("mixed", [(2, 1, 16), (1, 20, 20)]), ("invariant", [(1, 4, 32)])]
        caches = decode_results.CACHES + decode_results.FP8_CACHES
        timings = list(decode_contest.measure(cases, caches, [US, "fa2"], None, "cpu", 1, 0))
        self.assertEqual([t.contender for t in timings], [US, "fa2", *[US] * 11])
        self.assertEqual([t for t in timings if t.note or not t.microseconds], [])
        self.assertEqual([bool(t.host_microseconds) for t in timings], [True, False, *[True] * 3, *[False] * 8])
        self.assertEqual(timings[0].batch, decode_results.Batch.uniform(2, 40))


@unittest.skipUnless(importlib.util.find_spec("transformers"), "needs transformers")
class Models(unittest.TestCase):
    def test_the_report_has_every_part(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            options = ["--device=cpu", "--tiny", "--model=trained", "--runs=1", "--rest=0", f"--out={folder}"]
            script = Path(__file__).with_name("models.py")
            subprocess.run([sys.executable, script, *options], capture_output=True, check=True)
            text = (Path(folder) / "models.md").read_text()
        self.assertRegex(text, r"(?s)largest gap is 0\.00.*left-padded.*Prefill.* fa2 \|.*Host time")
        self.assertRegex(text, r"(?s)Eager models.*generate, left-padded.*BERT inference.*BERT training.*ViT")
        self.assertRegex(text, r"(?s)Training steps.*Tiny Llama, 2 x 40")
