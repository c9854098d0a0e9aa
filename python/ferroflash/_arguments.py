"""A call's arguments, in the form in which the public functions hand them on."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from . import _compat

# A call's tensors by name. Those that it does not have are left out.
Tensors: TypeAlias = dict[str, Tensor]
# Two integers in anything that can be indexed, such as a list, an array or a tensor.
Window: TypeAlias = Sequence[int] | Tensor

E4M3 = torch.float8_e4m3fn
DESCALES = ("q_descale", "k_descale", "v_descale")
BLOCK_LISTS = ("block_counts", "block_indices", "block_patterns", "block_bits")
BIASES = ("bias", "relative_bias")
MASKS = ("key_ranges", "mask", *BLOCK_LISTS, *BIASES)


class Settings(NamedTuple):
    """The scalars of every call. The operators' schemas and the native module go by these fields."""

    dropout_p: float = 0.0
    softmax_scale: float | None = None
    causal: bool = False
    window_left: int = -1
    window_right: int = -1
    softcap: float = 0.0
    softmax: str = "auto"
    arch: str = "auto"
    sm_margin: int = 0


class Serving(NamedTuple):
    """The further scalars of a call over a cache."""

    rotary_interleaved: bool = False
    num_splits: int = 0
    batch_invariant: bool = False
    max_seqlen_q: int | None = None


def settle(
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window: Window,
    softcap: float,
    softmax: str,
    arch: str,
    sm_margin: int,
) -> Settings:
    """Takes the scalars in any of the forms that FlashAttention-2 takes. The native module checks their values."""
    if type(dropout_p) is not float or type(softcap) is not float:
        dropout_p, softcap = number("dropout_p", dropout_p), number("softcap", softcap)
    if scale is not None and type(scale) is not float:
        scale = number("softmax_scale", scale)
    if type(window) is not tuple or len(window) != 2 or type(window[0]) is not int or type(window[1]) is not int:
        window = _bounds(window)
    if type(sm_margin) is not int:
        sm_margin = integer("sm_margin", sm_margin, "an integer from 0 up")
    return Settings(dropout_p, scale, bool(causal), window[0], window[1], softcap, softmax, arch, sm_margin)


def number(name: str, value: Any) -> Any:
    """The one number of a tensor or of NumPy, whose scalars the compiler makes tensors. Anything else stays."""
    if not isinstance(value, Tensor):
        return float(value) if type(value).__module__ == "numpy" and value.ndim == 0 else value
    if value.numel() != 1:
        raise TypeError(f"{name} is a tensor of shape {list(value.shape)}; expected a number")
    if _compat.may_be_differentiated(value):
        hint = "; to learn a scale, multiply the queries by it" if name.endswith("scale") else ""
        raise ValueError(f"{name} is a tensor whose derivative would be lost; expected a float{hint}")
    return float(value.detach())


def integer(name: str, value: Any, accepted: str) -> Any:
    """Takes NumPy's integers and integer tensors of one element too."""
    if isinstance(value, (int, torch.SymInt)):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected {accepted}") from None


def _bounds(window: Any) -> tuple[int, int]:
    try:
        bounds = (window[0], window[1]) if len(window) == 2 else None
    except (TypeError, LookupError):
        bounds = None
    if bounds is None:
        raise TypeError(f"window_size is {window!r}; expected two integers, left and right")
    left, right = [integer("a bound of window_size", bound, "an integer, or -1 for none") for bound in bounds]
    return left, right


def given(**tensors: Tensor | None) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def bias_of(tensors: Tensors) -> Tensor | None:
    return tensors.get("bias", tensors.get("relative_bias"))


def require_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is of type {type(tensor).__name__}; expected a tensor")
