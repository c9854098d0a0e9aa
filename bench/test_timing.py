"""Runs the GPU's clocks against a model of a stream, in which each launch takes a known time."""

import importlib.util
import unittest
from types import SimpleNamespace
from unittest.mock import patch

if not importlib.util.find_spec("torch"):
    raise unittest.SkipTest("needs torch")

import timing


class Clocks(unittest.TestCase):
    def setUp(self) -> None:
        self.now = 0.0
        cuda = patch.multiple("torch.cuda", Event=self.event, synchronize=lambda: None, _sleep=lambda _: None)
        cuda.start()
        self.addCleanup(cuda.stop)

    def event(self, enable_timing: bool) -> SimpleNamespace:
        event = SimpleNamespace()
        event.elapsed_time = lambda end: end.time - event.time
        event.record = lambda: setattr(event, "time", self.now)
        return event

    def launch(self) -> None:
        """Takes 2 ms, and 3 once the device has been busy for half a second."""
        self.now += 2 if self.now < 500 else 3

    def test_a_burst_gives_the_time_of_one_launch(self) -> None:
        self.assertEqual([timing.median_ms(self.launch, "cuda", 3, 0, burst) for burst in (1, 8)], [2, 2])

    def test_sustained_load_leaves_out_the_first_half(self) -> None:
        self.assertEqual(timing.sustained_ms(self.launch, "cuda", 1.2), 3)
