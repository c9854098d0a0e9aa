"""The calls of cuDNN, PyTorch's FlashAttention-2 and FlashAttention-3 for a cell."""

import importlib
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from case_problem import CaseProblem
from problem import Problem

BACKENDS = {"fa2": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
# The official build's module, then that of the forward-only `fa3-fwd` wheel.
FA3_MODULES = ["flash_attn_interface", "fa3_fwd_interface"]


@cache
def flash_attention_3() -> ModuleType | None:
    for module in FA3_MODULES:
        try:
            return importlib.import_module(module)
        except (ImportError, OSError) as error:
            if getattr(error, "name", None) != module:
                print(f"{module} is installed but does not load: {error}", file=sys.stderr)
    return None


def has_backward(fa3: ModuleType) -> bool:
    """Tries it, since a build without the backward kernels still has their Python side."""
    try:
        q = torch.zeros(1, 128, 1, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        torch.autograd.grad(first(fa3.flash_attn_func(q, q, q)), q, torch.zeros_like(q))
    except Exception:  # Builds say so with errors of many types.
        return False
    return True


def first(result: torch.Tensor | tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Some versions of FlashAttention-3 return the LSE too."""
    return result[0] if isinstance(result, tuple) else result


def sdpa(
    peer: str,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    softmax_scale: float | None = None,
    dropout_p: float = 0.0,
) -> torch.Tensor:
    """One back end of PyTorch, on tensors of (batch, length, heads, dim)."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(BACKENDS[peer]):
        out = scaled_dot_product_attention(
            q, k, v, dropout_p=dropout_p, is_causal=causal, scale=softmax_scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    return out.transpose(1, 2)


def attention(peer: str, problem: Problem | CaseProblem) -> Callable[[], torch.Tensor]:
    q, k, v = problem.inputs
    if peer in BACKENDS:
        return lambda: sdpa(peer, q, k, v, **problem.options)
    fa3 = flash_attention_3()
    if fa3 is None:
        raise RuntimeError("not installed")
    if isinstance(problem, Problem) and problem.cell.extra == "packed":
        return lambda: first(fa3.flash_attn_varlen_func(q, k, v, *problem.packing, **problem.options))
    return lambda: first(fa3.flash_attn_func(q, k, v, **problem.options))
