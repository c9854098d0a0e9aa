"""Ranks that are threads, and so can share one GPU."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product
from queue import Queue
from unittest import mock

import torch

from ferroflash.distributed import _agreement


class ThreadRing:
    def __init__(self, rank, size, queues):
        self.rank, self.size, self.queues = rank, size, queues

    def _put(self, rank, message):
        self.queues[self.rank, rank % self.size].put(message)

    def _get(self, rank):
        return self.queues[rank % self.size, self.rank].get(timeout=60)

    def _trade(self, messages):
        for rank, message in enumerate(messages):
            self._put(rank, message)
        return [self._get(rank) for rank in range(self.size)]

    def send(self, tensors, distance):
        self._put(self.rank + distance, [x.clone() for x in tensors])
        received = self._get(self.rank - distance)
        return lambda: received

    def all_to_all(self, x):
        return torch.stack(self._trade(x.clone()))

    def gather_on_host(self, message):
        return self._trade([message] * self.size)


def in_threads(function, size):
    """Each rank's result of `function(group)`. The attention functions take that group."""
    queues = {pair: Queue() for pair in product(range(size), repeat=2)}

    def run(rank):
        # Autograd's one thread for a GPU would wait for a rank that it has yet to run.
        with torch.autograd.set_multithreading_enabled(False):
            return function(ThreadRing(rank, size, queues))

    with mock.patch.object(_agreement, "Ring", lambda group: group), ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))
