"""The comparison under masks, on the emulator."""

import unittest
import warnings
from dataclasses import replace
from unittest import mock

import ferroflash
from mask_cases import BOOLEANS, CASES, CUDNN, FLEX, RANGES, Case, Problem
from masks import Rates, rates, rows


def tiny(case: Case) -> Problem:
    rule = case.rule
    shrunk = None if rule is None else lambda q, k: rule(q * 64, k * 64)
    return Problem(replace(case, shape=(2, 1, 128, 16), rule=shrunk), "cpu", "auto")


class Masks(unittest.TestCase):
    def setUp(self) -> None:
        warnings.simplefilter("ignore", ferroflash.EmulatorWarning)

    def test_each_of_our_calls_passes_its_check(self) -> None:
        for case in CASES:
            for contender in case.ours:
                found = rates(tiny(case), contender, "cpu", 1, 0)
                self.assertEqual([type(rate) for rate in found], [float, float], (case.name, contender, found))

    def test_a_call_that_ignores_the_mask_gets_no_figure(self) -> None:
        problem, other = tiny(CASES[0]), tiny(CASES[1])
        other.inputs = problem.inputs
        with mock.patch.object(problem, "forward", other.forward):
            for rate in rates(problem, RANGES, "cpu", 1, 0):
                self.assertRegex(str(rate), "^failed: off by")

    def test_each_form_has_its_own_peer(self) -> None:
        measured: dict[str, Rates] = {
            RANGES: [600.0, 400.0],
            BOOLEANS: [500.0, "failed"],
            FLEX: [300.0, 200.0],
            CUDNN: [50.0, 40.0],
        }
        expected = [
            "| documents | Ferroflash, key ranges | 600 | 400 | 2.00 | 2.00 |",
            "| documents | Ferroflash, boolean mask | 500 | failed | 10.00 |  |",
            "| documents | FlexAttention | 300 | 200 |  |  |",
        ]
        self.assertEqual(list(rows(CASES[0], measured))[:3], expected)
