"""Runs the kernels on one block of a ring. The documents' offsets are worked on where they are, and never read."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import _library, _ops
from .._arguments import Settings, Tensors
from ._blocks import OPEN, Block

_BY_QUERY, _BY_KEY, _LSES = ("q", "out", "dout"), ("k", "v"), ("lse", "dlse")


class _Frame(NamedTuple):
    """How a block is shown to the kernels."""

    settings: Settings
    offsets: Tensors
    is_reversed: bool = False
    # Marks the rows that are there only to keep the mask in its place. It is in the block's own order.
    fillers: Tensor | None = None

    def enter(self, x: Tensor, axis: int, by_query: bool) -> Tensor:
        x = self._filled(x, axis, 0.0) if by_query else x
        x = x.flip(axis) if self.is_reversed else x
        return x.squeeze(0) if self.offsets else x

    def leave(self, x: Tensor, axis: int, fill: float | None) -> Tensor:
        x = x.unsqueeze(0) if self.offsets else x
        x = x.flip(axis) if self.is_reversed else x
        return x if fill is None else self._filled(x, axis, fill)

    def _filled(self, x: Tensor, axis: int, fill: float) -> Tensor:
        if self.fillers is None:
            return x
        return x.masked_fill(self.fillers[:, None, None] if axis == 1 else self.fillers, fill)


def forward(block: Block, tensors: Tensors, settings: Settings) -> tuple[Tensor, Tensor]:
    """The output and the LSE of the block's rows over its keys."""
    frame = _frame(block, tensors.get("cu_seqlens"), settings)
    out, lse = _ops.attend(_arguments(block, frame, tensors), frame.settings, True)
    return frame.leave(out, 1, 0.0), frame.leave(lse, 2, -torch.inf)


def backward(block: Block, tensors: Tensors, settings: Settings, partial: bool) -> Tensors:
    """The block's shares of the gradients, named as the tensors that they belong to."""
    frame = _frame(block, tensors.get("cu_seqlens"), settings)
    arguments, shares = _arguments(block, frame, tensors), {}
    if "sinks" in arguments:
        dq, dk, dv, shares["sinks"] = _library.backward(arguments, frame.settings, partial)
    else:
        dq, dk, dv = _ops.backward(arguments, frame.settings, partial)
    return shares | {"q": frame.leave(dq, 1, 0.0), "k": frame.leave(dk, 1, None), "v": frame.leave(dv, 1, None)}


def _arguments(block: Block, frame: _Frame, tensors: Tensors) -> Tensors:
    arguments = dict(frame.offsets)
    for name, x in tensors.items():
        if name in _BY_QUERY:
            arguments[name] = frame.enter(x[:, block.rows], 1, True)
        elif name in _BY_KEY:
            arguments[name] = frame.enter(x[:, block.columns], 1, False)
        elif name in _LSES:
            arguments[name] = frame.enter(x[..., block.rows], 2, True).contiguous()
        elif name == "sinks" and block.is_diagonal:
            arguments[name] = x
    return arguments


def _frame(block: Block, offsets: Tensor | None, settings: Settings) -> _Frame:
    settings = settings._replace(causal=block.right == 0, window_left=block.left, window_right=block.right)
    if offsets is None:
        return _Frame(settings, {})
    of_queries, of_keys = _within(offsets, block.queries), _within(offsets, block.keys)
    if block.is_diagonal or block.left == block.right == OPEN:
        return _Frame(settings, {"cu_seqlens_q": of_queries, "cu_seqlens_k": of_keys})
    return _across_chunks(block, of_queries.diff(), of_keys.diff(), settings)


def _within(offsets: Tensor, spans: tuple[range, ...]) -> Tensor:
    """How many of the tokens in `spans` come before each offset."""
    counts = [offsets.clamp(span.start, span.stop) - span.start for span in spans]
    return sum(counts[1:], counts[0]).int()


def _across_chunks(block: Block, queries: Tensor, keys: Tensor, settings: Settings) -> _Frame:
    """A window between two chunks, in which the documents have so many `queries` and `keys`.

    At most one document is in both. The kernels count the window from its last query and key, but only the device
    knows where it ends. If the keys come first, its last key is the block's, and its queries are filled up to the
    block's last. Keys cannot be filled up, since they would be seen, so a block whose keys come later is reversed.
    """
    rows, columns = len(block.queries[0]), len(block.keys[0])
    is_shared = (queries > 0) & (keys > 0)
    queries, keys = (queries * is_shared).sum(), (keys * is_shared).sum()
    ends = torch.arange(2, device=keys.device)
    offsets = {"cu_seqlens_q": (ends * rows).int(), "cu_seqlens_k": (columns - (1 - ends) * keys).int()}
    positions = torch.arange(rows, device=keys.device)
    if block.right == OPEN:
        return _Frame(settings, offsets, False, positions >= queries)
    settings = settings._replace(causal=False, window_left=block.right + columns - rows, window_right=OPEN)
    return _Frame(settings, offsets, True, positions < rows - queries)
