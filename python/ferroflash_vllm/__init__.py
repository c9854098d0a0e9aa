"""vLLM's entry point. Every vLLM process runs it, so it only names the backend, and imports nothing of Ferroflash."""

from importlib import import_module
from typing import Any

NAME = "FERROFLASH"
# For each kind of backend: the module of vLLM's registry, its enum, and our class.
_REGISTRIES = {
    "attention": ("vllm.v1.attention.backends.registry", "AttentionBackendEnum", "ferroflash.vllm.Backend"),
    "mla_prefill": (
        "vllm.v1.attention.backends.mla.prefill.registry",
        "MLAPrefillBackendEnum",
        "ferroflash.vllm.mla.PrefillBackend",
    ),
}


def register() -> None:
    """Adds `--attention-backend FERROFLASH`. A vLLM that cannot take new names is left as it is."""
    try:
        for kind in _REGISTRIES:
            member(kind)
    except (ImportError, AttributeError):
        pass


def member(kind: str) -> Any:
    """Our member of one of vLLM's enums of backends, which is added if it is missing."""
    module, name, path = _REGISTRIES[kind]
    backends = getattr(import_module(module), name)
    if NAME not in backends.__members__:
        # A spawned engine unpickles its configuration before it loads plugins, so unpickling has to register us.
        backends.register(NAME, path).__reduce_ex__ = lambda _protocol: (member, (kind,))
    return backends[NAME]
