"""Moves tensors between the ranks of a process group."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _compat

# The messages that this process has exchanged through each group's store.
_exchanges: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


class Ring:
    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError("there is no process group; call torch.distributed.init_process_group first")
        self.group = group
        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"group does not include this process, rank {dist.get_rank()}; only its members may call")

    def send(self, tensors: list[Tensor], distance: int) -> Callable[[], list[Tensor]]:
        """Starts a transfer to the rank `distance` ahead. The function that it returns waits for what comes here."""
        if distance % self.size == 0:
            return lambda: tensors
        outgoing = [x.contiguous() for x in tensors]
        incoming = [torch.empty_like(x) for x in outgoing]
        after, before = (self.rank + distance) % self.size, (self.rank - distance) % self.size
        operations = [dist.P2POp(dist.isend, x, group=self.group, group_peer=after) for x in outgoing]
        operations += [dist.P2POp(dist.irecv, x, group=self.group, group_peer=before) for x in incoming]
        requests = dist.batch_isend_irecv(operations)

        def wait() -> list[Tensor]:
            while requests:
                requests.pop().wait()
            outgoing.clear()  # Held until here, so that their memory is not reused in flight.
            return incoming

        return wait

    def all_to_all(self, x: Tensor) -> Tensor:
        """Sends `x[r]` to rank r, and returns what each rank sent here."""
        outgoing = x.contiguous()
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.group)
        return incoming

    def gather_on_host(self, message: bytes) -> list[bytes]:
        """Every rank's message. All have one length. This waits for the other processes, but for no GPU."""
        group: Any = dist.group.WORLD if self.group is None else self.group
        if "cpu:gloo" not in dist.get_backend_config(group):
            return self._gather_in_store(group, message)
        own = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own, group)
        return [bytes(part.tolist()) for part in parts]

    def _gather_in_store(self, group: Any, message: bytes) -> list[bytes]:
        """The ranks already reach the store. A new connection by gloo could need settings that NCCL does not."""
        store, number = _compat.store_of(group), _exchanges.get(group, 0)
        _exchanges[group] = number + 1
        store.set(f"ferroflash/{number}/{self.rank}", message)
        messages = store.multi_get([f"ferroflash/{number}/{rank}" for rank in range(self.size)])
        if number:  # Whoever has written this round's message has read those of the last.
            store.delete_key(f"ferroflash/{number - 1}/{self.rank}")
        return [bytes(each) for each in messages]
