"""All that the package needs of PyTorch's private interface. The tests run on the oldest version and a recent one."""

# ruff: noqa: E402 (the version is checked before an import can fail)

from collections.abc import Callable
from typing import Any, TypeVar

import torch

OLDEST_TORCH = "2.7"
# Not the whole version, since a build from source such as 2.7.0a0 sorts before its release.
if tuple(map(int, torch.__version__.split(".")[:2])) < tuple(map(int, OLDEST_TORCH.split("."))):
    raise ImportError(f"the version of torch is {torch.__version__}; Ferroflash needs {OLDEST_TORCH} or later")

from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor, is_legacy_batchedtensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._library.fake_impl import allocate_size
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_dynamo_compiling
from torch.utils._device import DeviceContext

T = TypeVar("T")

# Whether a tensor holds the several gradients of `torch.autograd.grad(is_grads_batched=True)`.
is_batch_of_gradients: Callable[[object], bool] = is_legacy_batchedtensor
# A device's current `cudaStream_t`. The public function takes a tenth of a call's time. Builds for the CPU lack it.
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
# PyTorch's `scaled_dot_product_attention`, whatever its public name stands for.
builtin_attention: Any = torch._C._nn.scaled_dot_product_attention


class Node(_SingleLevelFunction):
    """An `autograd.Function` that leaves `torch.func` to the dispatcher. Its `apply` is also microseconds faster."""

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def is_watched() -> bool:
    """Whether a compiler, a mode, a transform or forward-mode differentiation has to see the operators that run."""
    return bool(
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def is_forward_mode_on() -> bool:
    """Whether tensors can have tangents."""
    return bool(forward_ad._current_level >= 0)


def may_be_differentiated(tensor: torch.Tensor) -> bool:
    """Whether a derivative of any kind may be asked for with respect to this tensor."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    if is_dynamo_compiling():
        return is_forward_mode_on()
    if is_functorch_wrapped_tensor(tensor):
        # An outer level's tangent cannot be seen from here.
        return is_forward_mode_on() or may_be_differentiated(get_unwrapped(tensor))
    return forward_ad.unpack_dual(tensor).tangent is not None


def is_capturing(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether what is done now will be repeated on other values."""
    return bool(torch.compiler.is_compiling() or torch.jit.is_tracing() or is_capturing(tensor))


def version_of(tensor: torch.Tensor) -> int | None:
    """Grows with each change in place. The tensors of inference mode have none."""
    return None if tensor.is_inference() else int(tensor._version)


def has_default_device() -> bool:
    """Whether the innermost mode is that of `torch.set_default_device` or `with torch.device(...)`."""
    if is_dynamo_compiling() or not _is_torch_function_mode_enabled():
        return False
    return type(torch._C._get_function_stack_at(torch._C._len_torch_function_stack() - 1)) is DeviceContext


def without_default_device(function: Callable[..., T], *arguments: object) -> T:
    """That mode calls into Python for each look at a tensor, and has no effect on code that names its devices."""
    mode = torch._C._pop_torch_function_stack()
    try:
        return function(*arguments)
    finally:
        torch._C._push_on_torch_function_stack(mode)


def unknown_size(fake: Any, least: int) -> Any:
    """A size that depends on a fake tensor's data. The public way breaks the graph, unless the user sets an option."""
    return allocate_size(fake.fake_mode.shape_env, least)


def store_of(group: Any) -> Any:
    """The store at which a process group's ranks meet. PyTorch 2.7 has no public way to it."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def apply_node(node: Any, *arguments: object) -> Any:
    """Applies a `Node` in an operator's autograd kernel, where it serves one level of `torch.func`."""
    with enable_single_level_autograd_function():
        return node.apply(*arguments)


def below_autograd(operator: Any, keys: Any, arguments: tuple[Any, ...]) -> Any:
    """Passes a call on from an operator's autograd kernel, which got the dispatch `keys`."""
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def below_node(operator: Any, keys: Any, arguments: tuple[Any, ...]) -> Any:
    """The same from a node's `forward`. That switches differentiation off, but outer levels of `torch.func` need it."""
    if not _are_functorch_transforms_active():
        return below_autograd(operator, keys, arguments)
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        return below_autograd(operator, keys, arguments)


def indexing_by_tensors() -> Any:
    """A mode under which `x[i]` takes an `i` that vmap has batched, as FlexAttention's `mask_mod`s need."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex  # It imports the compiler.

    return TransformGetItemToIndex()


def once_when_compiled(function: T) -> T:
    """As `torch.compiler.assume_constant_result`, which imports the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_ordinary(tensor: Any) -> bool:
    """Whether it is a dense tensor, or the compiler's stand-in for one."""
    return type(tensor).__name__ in ("Tensor", "Parameter", "FakeTensor", "FunctionalTensor") and not tensor.is_nested


def destroy(library: Any) -> None:
    """Undoes a library's registrations at once, and not when it is collected."""
    library._destroy()


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def script_as(function: Callable[..., Any], operator: str) -> None:
    """Makes TorchScript call an operator in a Python function's place."""
    torch.jit._builtins._register_builtin(function, operator)
