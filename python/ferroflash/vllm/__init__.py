"""The attention backend that vLLM knows as FERROFLASH."""

import vllm
from packaging.version import Version
from vllm.config import get_current_vllm_config_or_none

_OLDEST = "0.32"

if Version(vllm.__version__).release < Version(_OLDEST).release:
    raise ImportError(f"the version of vLLM is {vllm.__version__}; expected {_OLDEST} or later")


def __getattr__(name: str) -> type:
    """vLLM has one class for each backend's name, but MLA needs another. So `Backend` depends on the model."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    config = get_current_vllm_config_or_none()
    if config is not None and config.model_config is not None and config.model_config.use_mla:
        from .mla import MlaBackend

        return MlaBackend
    from .attention import PagedBackend

    return PagedBackend
