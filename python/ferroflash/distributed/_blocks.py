"""Plans a ring: which queries meet which keys at each step, and under which mask."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from ._zigzag import spans

OPEN = -1


class Block(NamedTuple):
    """One call of the kernels."""

    # Of this rank's queries, and of the keys that are visiting.
    rows: slice
    columns: slice
    # Their positions in the whole sequence.
    queries: tuple[range, ...]
    keys: tuple[range, ...]
    # As the kernels count it, from the block's bottom right corner.
    left: int = OPEN
    right: int = OPEN

    @property
    def is_diagonal(self) -> bool:
        """Each query is in exactly one such block, and these come first."""
        return self.queries == self.keys


class Step(NamedTuple):
    blocks: tuple[Block, ...]
    # How many ranks ahead the keys are needed next. After the last step, that is the way to their owner.
    hop: int


@lru_cache(maxsize=256)
def plan(rank: int, size: int, length: int, left: int, right: int) -> tuple[Step, ...]:
    """The keys jump over the steps at which the window hides them from every rank."""
    left = OPEN if left < 0 or left >= size * length - 1 else left
    right = OPEN if right < 0 or right >= max(size * length - 1, 1) else right

    def blocks(own: int, step: int) -> tuple[Block, ...]:
        return _blocks(own, (own - step) % size, size, length, left, right)

    steps = [step for step in range(size) if any(blocks(own, step) for own in range(size))]
    return tuple(Step(blocks(rank, step), then - step) for step, then in zip(steps, [*steps[1:], size], strict=True))


def _blocks(rank: int, source: int, size: int, length: int, left: int, right: int) -> tuple[Block, ...]:
    queries, keys = spans(rank, size, length), spans(source, size, length)
    everything, half = slice(None), length // 2
    if size == 1 or (left == OPEN and (right == OPEN or (right == 0 and source == rank))):
        return (Block(everything, everything, queries, keys, left, right),)
    if left == OPEN and right == 0:
        if source < rank:
            return (Block(everything, slice(half), queries, keys[:1]),)
        return (Block(slice(half, None), everything, queries[1:], keys),)
    # A window counts distances, so the gap between a rank's two chunks cannot be inside a block.
    pairs = product(zip(queries, (0, half), strict=True), zip(keys, (0, half), strict=True))
    blocks = (_in_window(*ours, *theirs, left, right) for ours, theirs in pairs)
    return tuple(block for block in blocks if block)


def _in_window(queries: range, row: int, keys: range, column: int, left: int, right: int) -> Block | None:
    """Two chunks, which start at `row` and `column`, without the tokens that meet none of the other chunk.

    Leaving those out also brings the corner into the window, so that no bound is negative when counted from there.
    """
    top, bottom, first, end = queries.start, queries.stop, keys.start, keys.stop
    if left != OPEN:
        bottom, first = min(bottom, end + left), max(first, top - left)
    if right != OPEN:
        top, end = max(top, first - right), min(end, bottom + right)
    if top >= bottom or first >= end:
        return None
    row, column, shift = row - queries.start, column - keys.start, end - bottom
    return Block(
        slice(row + top, row + bottom),
        slice(column + first, column + end),
        (range(top, bottom),),
        (range(first, end),),
        left + shift if OPEN < left < bottom - 1 - first else OPEN,
        right - shift if OPEN < right < end - 1 - top else OPEN,
    )
