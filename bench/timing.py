"""The clocks that every contender is timed by."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

T = TypeVar("T")

CYCLES_PER_MS = 2_000_000
HEAD_START_MS, LONGEST_HEAD_START_MS = 10, 100
HOST_CALLS = 50  # Few enough to fit the driver's queue, so that the host never waits.


def describe(device: str) -> str:
    if device == "cpu":
        return f"The emulator, torch {torch.__version__}"
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"


def refusal(error: Exception, is_ours: bool = False) -> str:
    """Peers refuse a shape with errors of many types. Of ours, any but a ValueError is a failure."""
    kind = "failed: " if is_ours and not isinstance(error, ValueError) else "refused: "
    return kind + (str(error).strip().partition("\n")[0] or type(error).__name__)


def wall_ms(call: Callable[[], object], calls: int = 1) -> float:
    begin = time.perf_counter()
    for _ in range(calls):
        call()
    return 1e3 * (time.perf_counter() - begin) / calls


def between_events(call: Callable[[], object], calls: int) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    begin.record()
    for _ in range(calls):
        call()
    end.record()
    return begin, end


def median_ms(call: Callable[[], object], device: str, runs: int, rest: float, burst: int = 1) -> float:
    """A warm-up, a rest so that no cell inherits another's heat, then queued bursts of launches between events."""
    call()
    if device == "cpu":
        time.sleep(rest)
        return statistics.median(wall_ms(call) for _ in range(runs))
    queueing_ms = runs * burst * wall_ms(call, 2) if burst > 1 else 0
    torch.cuda.synchronize()
    time.sleep(rest)
    # Python queues every launch before the first one starts.
    torch.cuda._sleep(int(CYCLES_PER_MS * min(max(HEAD_START_MS, 2 * queueing_ms), LONGEST_HEAD_START_MS)))
    pairs = [between_events(call, burst) for _ in range(runs)]
    torch.cuda.synchronize()
    return statistics.median(float(begin.elapsed_time(end)) for begin, end in pairs) / burst


def sustained_ms(call: Callable[[], object], device: str, seconds: float) -> float:
    """The mean time of a call in the second half of so many seconds of launches, when the clocks have settled."""
    calls = math.ceil(500 * seconds / median_ms(call, device, 3, 0))
    for _ in range(calls):
        call()
    if device == "cpu":
        return wall_ms(call, calls)
    begin, end = between_events(call, calls)
    torch.cuda.synchronize()
    return float(begin.elapsed_time(end)) / calls


class Kept(Generic[T]):
    """A call that keeps its last result."""

    def __init__(self, call: Callable[[], T]) -> None:
        self.call = call

    def __call__(self) -> None:
        vars(self).pop("result", None)  # First, so that each call finds the memory of the one before.
        self.result = self.call()


def timed(call: Callable[[], T], device: str, runs: int, rest: float) -> tuple[float, T]:
    """`median_ms`, and the result of the last timed call."""
    kept = Kept(call)
    return median_ms(kept, device, runs, rest), kept.result


def host_us(call: Callable[[], object], device: str, runs: int) -> float:
    """The time until a call returns, which on a GPU is the time to queue it."""
    call()
    if device == "cpu":
        return 1e3 * statistics.median(wall_ms(call) for _ in range(runs))
    times = []
    for _ in range(runs):
        torch.cuda.synchronize()
        times.append(wall_ms(call, HOST_CALLS))
    return 1e3 * statistics.median(times)
