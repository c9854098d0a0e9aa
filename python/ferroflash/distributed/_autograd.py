"""What the autograd nodes that communicate have in common."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from .. import _compat

P = ParamSpec("P")
T = TypeVar("T")


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """Breaks a compiler's graph. As a decorator, `torch.compiler.disable` would load the compiler on import."""

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        eager: Callable[P, T] = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return eager(*arguments, **options)

    return call


def refuse_batches(*gradients: Tensor | None) -> None:
    if any(x is not None and _compat.is_batch_of_gradients(x) for x in gradients):
        raise NotImplementedError("is_grads_batched is set for attention over several ranks; expected one gradient")
