"""Records the calls that the integration with transformers makes of the package's public functions."""

import contextlib
import sys
from typing import NamedTuple
from unittest import mock

import ferroflash

FUNCTIONS = "flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"


class Call(NamedTuple):
    name: str
    args: tuple


@contextlib.contextmanager
def kernel_calls():
    calls = []

    def recording(name):
        def call(*args, **kwargs):
            calls.append(Call(name, args))
            return getattr(ferroflash, name)(*args, **kwargs)

        return call

    modules = [module for name, module in sys.modules.items() if name.startswith("ferroflash.transformers.")]
    with contextlib.ExitStack() as stack:
        for module in modules:
            for name in set(FUNCTIONS) & set(vars(module)):
                stack.enter_context(mock.patch.object(module, name, recording(name)))
        yield calls
