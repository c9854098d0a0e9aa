"""The serving comparison, on the emulator."""

import unittest
import warnings
from dataclasses import replace

import torch

import ferroflash
from serving import US, microseconds, ours, row
from serving_cases import CASES, FA3, FLASHMLA, Batch, Case


def tiny(case: Case) -> Batch:
    runs = tuple((min(count, 2), min(queries, 3), 40) for count, queries, _ in case.runs)
    return Batch(replace(case, runs=runs, heads=2, kv_heads=1, places=case.places and 9), "cpu")


class Serving(unittest.TestCase):
    def setUp(self) -> None:
        warnings.simplefilter("ignore", ferroflash.EmulatorWarning)

    def test_each_kind_of_case_passes_its_check(self) -> None:
        for case in {(case.group, case.is_e4m3, len(case.runs)): case for case in CASES}.values():
            self.assertIsInstance(microseconds(tiny(case), US, "auto", 1, 0), float, case)

    def test_a_result_over_other_values_gets_no_figure(self) -> None:
        for case in {case.group: case for case in CASES}.values():
            batch = tiny(case)
            out = ours(batch, "auto")(*batch.caches[-1])
            batch.caches[-1][1].copy_(torch.randn(batch.caches[-1][1].shape))
            self.assertRegex(batch.verdict(out), "^failed: off by")

    def test_the_ratio_is_to_the_faster_peer(self) -> None:
        expected = "| 1 x 1 over 32768 | 16/1 | 576 | 64 | bf16 | 20.0 | 50.0 | 30.0 | 1887 | 57 | 1.50 |"
        self.assertEqual(row(CASES[0], {US: 20.0, FLASHMLA: 50.0, FA3: 30.0}), expected)
