"""Reads the mask functions of transformers, by calling them with symbols in place of indices.

They are nested closures, into which `torch.compile` cannot look. It can follow a call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import masking_utils

from .._compat import is_traced

MaskFunction = Callable[..., object]

CAUSAL = masking_utils.causal_mask_function
BIDIRECTIONAL = getattr(masking_utils, "bidirectional_mask_function", None)


@dataclass
class Pattern:
    """What a query sees, padding aside. A bound of -1 is open."""

    causal: bool = False
    left: int = -1
    right: int = -1
    # Numbers each token's sequence in a packed batch.
    sequences: Tensor | None = None
    # Only the queries with a number of 0 or more here see anything.
    marked: Tensor | None = None


def read(function: MaskFunction) -> Pattern | None:
    """None if the function is no such pattern."""
    if function is CAUSAL or function is BIDIRECTIONAL:
        return Pattern(function is CAUSAL)
    reader = _Reader()
    try:
        with reader:
            result = function(_Symbol(reader, "row"), _Symbol(reader, "head"), _Query(reader), _Key(reader))
        pattern = reader.meaning(result)
    except (TypeError, AttributeError, IndexError):  # It did something that the symbols do not offer.
        return None
    if pattern is None or pattern.marked is not None:
        return None
    return None if any(is_traced(numbers) or (numbers >= 0).any() for numbers in reader.exceptions) else pattern


class _Reader(TorchFunctionMode):
    """A condition is an empty tensor whose meaning is kept here: PyTorch 2.7 compiles `&` only for tensors."""

    def __init__(self) -> None:
        super().__init__()
        # None is the condition that never holds.
        self.conditions: list[tuple[Tensor, Pattern | None]] = []
        # The `marked` of alternatives that were dropped, which is right if they mark nothing.
        self.exceptions: list[Tensor] = []

    def condition(self, pattern: Pattern | None) -> Tensor:
        token = torch.empty(0, dtype=torch.bool, device="cpu")
        self.conditions.append((token, pattern))
        return token

    def meaning(self, condition: object) -> Pattern | None:
        for token, pattern in self.conditions:
            if token is condition:
                return pattern
        raise TypeError("not a condition")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.empty:
            return torch.empty(0, dtype=torch.bool, device="cpu")
        name = function.__name__
        if name == "__get__":
            return function(*args)
        if name == "to":
            return args[0]
        if name == "__getitem__":
            return _Entry(self, args[0], args[1])
        if name in ("__and__", "bitwise_and"):
            return self.condition(_both(self.meaning(args[0]), self.meaning(args[1])))
        if name in ("__or__", "bitwise_or"):
            return self.condition(self._either(self.meaning(args[0]), self.meaning(args[1])))
        raise TypeError(name)

    def _either(self, first: Pattern | None, second: Pattern | None) -> Pattern | None:
        if first is None:
            return second
        if second is None or second.marked is None:
            raise TypeError("a union")
        self.exceptions.append(second.marked)
        return first


def _both(first: Pattern | None, second: Pattern | None) -> Pattern | None:
    if first is None or second is None:
        return None
    return Pattern(
        first.causal or second.causal,
        _tighter(first.left, second.left),
        _tighter(first.right, second.right),
        _only(first.sequences, second.sequences),
        _only(first.marked, second.marked),
    )


def _tighter(bound: int, other: int) -> int:
    return max(bound, other) if bound < 0 or other < 0 else min(bound, other)


def _only(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is not None and second is not None:
        raise TypeError("two numberings")
    return second if first is None else first


class _Symbol:
    def __init__(self, reader: _Reader, name: str, number: int = 0) -> None:
        self.reader, self.name, self.number = reader, name, number

    def __abs__(self) -> "_Symbol":
        _expect(self, "query - key")
        return _Symbol(self.reader, "distance")

    def __le__(self, bound: object) -> Tensor:
        _expect(self, "distance")
        if not isinstance(bound, int):
            raise TypeError("not a bound")
        return self.reader.condition(Pattern(False, bound, bound) if bound >= 0 else None)


def _expect(symbol: object, name: str) -> _Symbol:
    if not isinstance(symbol, _Symbol) or symbol.name != name:
        raise TypeError(f"not {name}")
    return symbol


class _Query(_Symbol):
    def __init__(self, reader: _Reader) -> None:
        super().__init__(reader, "query")

    def new_ones(self, *_: object, **__: object) -> Tensor:
        return self.reader.condition(Pattern())

    def new_zeros(self, *_: object, **__: object) -> Tensor:
        return self.reader.condition(None)

    def __ge__(self, other: object) -> Tensor:
        if isinstance(other, int) and other <= 0:
            return self.reader.condition(Pattern())
        _expect(other, "key")
        return self.reader.condition(Pattern(True))

    def __sub__(self, other: object) -> _Symbol:
        if isinstance(other, int):
            return _Symbol(self.reader, "query - number", other)
        _expect(other, "key")
        return _Symbol(self.reader, "query - key")


class _Key(_Symbol):
    def __init__(self, reader: _Reader) -> None:
        super().__init__(reader, "key")

    def __le__(self, other: object) -> Tensor:
        _expect(other, "query")
        return self.reader.condition(Pattern(True))

    def __gt__(self, other: object) -> Tensor:
        width = _expect(other, "query - number").number
        return self.reader.condition(Pattern(False, width - 1) if width > 0 else None)


class _Entry:
    """An element of a tensor that the function holds."""

    def __init__(self, reader: _Reader, tensor: Tensor, index: Any) -> None:
        self.reader, self.tensor, self.index = reader, tensor, index

    def token(self) -> str:
        if len(self.index) != 2 or self.index[0].name != "row":
            raise TypeError("not a token's entry")
        return str(self.index[1].name)

    def __eq__(self, other: Any) -> Any:
        if self.tensor is not other.tensor or (self.token(), other.token()) != ("query", "key"):
            raise TypeError("not a comparison of sequences")
        return self.reader.condition(Pattern(sequences=self.tensor))

    def __ge__(self, other: object) -> Tensor:
        if self.token() != "query" or not isinstance(other, int) or other != 0:
            raise TypeError("not a mark")
        return self.reader.condition(Pattern(marked=self.tensor))
