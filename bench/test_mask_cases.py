"""The comparison under masks, on the emulator."""

from dataclasses import replace

import pytest

from mask_cases import BOOLEANS, CASES, CUDNN, FLEX, RANGES, Problem
from masks import rates, rows

pytestmark = pytest.mark.filterwarnings("ignore::ferroflash.EmulatorWarning")


def tiny(case):
    rule = case.rule and (lambda q, k: case.rule(q * 64, k * 64))
    return Problem(replace(case, shape=(2, 1, 128, 16), rule=rule), "cpu", "auto")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_of_our_calls_passes_its_check(case):
    for contender in case.ours:
        assert [type(rate) for rate in rates(tiny(case), contender, "cpu", 1, 0)] == [float, float]


def test_a_call_that_ignores_the_mask_gets_no_figure(monkeypatch):
    problem, other = tiny(CASES[0]), tiny(CASES[1])
    other.inputs = problem.inputs
    monkeypatch.setattr(problem, "forward", other.forward)
    assert all(rate.startswith("failed: off by") for rate in rates(problem, RANGES, "cpu", 1, 0))


def test_each_form_has_its_own_peer():
    measured = {RANGES: [600.0, 400.0], BOOLEANS: [500.0, "failed"], FLEX: [300.0, 200.0], CUDNN: [50.0, 40.0]}
    assert list(rows(CASES[0], measured))[:3] == [
        "| documents | Ferroflash, key ranges | 600 | 400 | 2.00 | 2.00 |",
        "| documents | Ferroflash, boolean mask | 500 | failed | 10.00 |  |",
        "| documents | FlexAttention | 300 | 200 |  |  |",
    ]
