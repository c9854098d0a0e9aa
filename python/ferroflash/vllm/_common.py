"""What the backends for ordinary attention and for MLA share."""

from typing import Any, ClassVar

from torch import Tensor
from vllm.v1.attention.backend import MultipleOf

from ferroflash_vllm import NAME

from .._arguments import E4M3


class Capabilities:
    """Comes before vLLM's class among a backend's bases."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        """Any size works, but these are loaded by TMA."""
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability is not None and capability.major >= 8

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


def holds_e4m3(kv_cache_dtype: str | None) -> bool:
    return kv_cache_dtype is not None and kv_cache_dtype.startswith("fp8")


def typed(cache: Tensor, kv_cache_dtype: str) -> Tensor:
    """vLLM allocates an e4m3 cache as bytes."""
    return cache.view(E4M3) if holds_e4m3(kv_cache_dtype) else cache


def descales(kv_cache_dtype: str, of_keys: Tensor, of_values: Tensor) -> dict[str, Any]:
    return {"k_descale": of_keys, "v_descale": of_values} if holds_e4m3(kv_cache_dtype) else {}


def other_cache_type(kv_cache_dtype: str | None, dtype: object) -> str | None:
    """The reason to refuse a 16-bit cache whose type is not the model's."""
    if kv_cache_dtype in ("float16", "bfloat16") and str(dtype) != f"torch.{kv_cache_dtype}":
        return f"kv_cache_dtype is {kv_cache_dtype} in a model of {dtype}; expected auto or fp8"
    return None
