from collections.abc import Callable
from typing import TypeAlias, final

import torch

from ._arguments import Serving, Settings, Tensors

__version__: str

_Report: TypeAlias = Callable[[list[str]], bool] | None

class OverlapError(ValueError): ...

@final
class Engine:
    def __new__(
        cls,
        ordinal: int | None,
        device: torch.device,
        types: dict[torch.dtype, str],
        allocate: Callable[[int], torch.Tensor],
        stream: Callable[[], int],
    ) -> Engine: ...
    def forward(self, tensors: Tensors, report: _Report, settings: Settings, heads_first: bool) -> None: ...
    def backward(
        self,
        tensors: Tensors,
        report: _Report,
        settings: Settings,
        heads_first: bool,
        partial: bool,
        least_workspace: bool,
    ) -> None: ...
    def cached(self, tensors: Tensors, report: _Report, settings: Settings, serving: Serving) -> None: ...
    def write_cache(self, tensors: Tensors) -> None: ...
    def build_block_mask(self, tensors: Tensors) -> None: ...
