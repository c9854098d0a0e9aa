"""Runs the cases in several processes, which compile at once and then time one after another.

A contender that crashes or hangs takes only its process with it, and a new one goes on.
"""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import suppress
from typing import TypeVar

import case_contest
from case_cells import Job
from results import Timing

T = TypeVar("T")


class Lost(Exception):
    """A worker crashed, hung, or can no longer use the device."""


def start() -> None:
    """A worker's first step. It must not keep the device after its parent is killed."""

    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    warnings.simplefilter("ignore")  # PyTorch warns of each back end that is off or refuses.


class Worker:
    """A process that starts when it is first needed, and again after it is lost."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.process: tuple[ProcessPoolExecutor, Future[int]] | None = None

    def submit(self, function: Callable[..., T], *arguments: object) -> "Future[T]":
        if self.process is None:
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start)
            self.process = pool, pool.submit(os.getpid)
        try:
            return self.process[0].submit(function, *arguments)
        except BrokenExecutor as error:
            failed: Future[T] = Future()
            failed.set_exception(error)
            return failed

    def wait(self, future: "Future[T]") -> T:
        try:
            return future.result(self.patience)
        except Exception as error:
            self.stop()
            raise Lost(str(error).strip().partition("\n")[0] or f"no answer in {self.patience:g} s") from error

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        return self.wait(self.submit(function, *arguments))

    def stop(self) -> None:
        if self.process:
            (pool, pid), self.process = self.process, None
            with suppress(BrokenExecutor, ProcessLookupError):
                pool.submit(os.getpid)  # Raises if it is gone, when its number may be another's.
                os.kill(pid.result(), signal.SIGKILL)
            pool.shutdown(cancel_futures=True)


def deal(jobs: list[Job], workers: list[Worker]) -> list[Worker]:
    """Each job's worker. The jobs of one shape and type share their kernels, and so a worker."""
    kinds = [(cell.case and cell.case.shape, cell.dtype) for cell, _ in jobs]
    numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
    return [workers[numbers[kind] % len(workers)] for kind in kinds]


def prepare(jobs: list[Job], owners: list[Worker], device: str) -> None:
    calls = {
        (owner, name, cell.with_normal_inputs): None
        for (cell, names), owner in zip(jobs, owners, strict=True)
        for name in names
    }
    pending = [(owner, owner.submit(case_contest.prepare, name, cell, device)) for owner, name, cell in calls]
    pending += [(owner, owner.submit(case_contest.release)) for owner in dict.fromkeys(owners)]
    for owner, future in pending:
        with suppress(Lost):  # `measure` meets it again, and notes it.
            owner.wait(future)


def measure(jobs: list[Job], owners: list[Worker], device: str, runs: int, rest: float) -> Iterator[Timing]:
    for (cell, names), owner, following in zip(jobs, owners, [*owners[1:], None], strict=True):
        for name in names:
            try:
                yield owner.call(case_contest.run, name, cell, device, runs, rest)
            except Lost as reason:
                yield Timing(name, cell, None, f"failed: {reason}")
        if owner is not following and owner.process:
            with suppress(Lost):
                owner.call(case_contest.release)
