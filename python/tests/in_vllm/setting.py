"""The environment and the options of an engine. It stays on the loopback, and sends no usage reports."""

import json
import os
from pathlib import Path

QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# These would need packages or compilers that the tests do without.
LEAN = {"TVM_FFI_DISABLE_TORCH_C_DLPACK": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}


def platform():
    return "in_vllm.cpu_platform.Platform"


def environment(device, folder):
    """Makes every process log the kernels that it launches to kernels.log in its working directory."""
    handlers = {
        "vllm": {"class": "logging.StreamHandler"},
        "ferroflash": {"class": "logging.FileHandler", "filename": "kernels.log"},
    }
    loggers = {"vllm": {"level": "INFO"}, "ferroflash": {"level": "DEBUG"}}
    loggers = {name: {**logger, "handlers": [name], "propagate": False} for name, logger in loggers.items()}
    logging = {"version": 1, "disable_existing_loggers": False, "handlers": handlers, "loggers": loggers}
    (folder / "logging.json").write_text(json.dumps(logging))
    path = os.pathsep.join([str(folder), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    own = {"PYTHONPATH": path, "VLLM_LOGGING_CONFIG_PATH": str(folder / "logging.json"), "VLLM_CACHE_ROOT": str(folder)}
    if device == "cpu":
        (package := folder / "cpu_platform-0.dist-info").mkdir()
        (package / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu_platform\nVersion: 0\n")
        (package / "entry_points.txt").write_text(f"[vllm.platform_plugins]\ntests = {__name__}:platform\n")
        own |= {"TORCH_COMPILE_DISABLE": "1", "CUDA_VISIBLE_DEVICES": ""}  # The sampler would build a C++ kernel.
    return {**os.environ, **QUIET, **LEAN, **own}


def options(device, graphs="FULL"):
    """Those of `vllm.LLM` for a small engine. On a GPU, `graphs` is a mode without Inductor, or None for vLLM's own."""
    common = {"attention_backend": "FERROFLASH", "block_size": 16, "max_num_seqs": 4, "gpu_memory_utilization": 0.02}
    common |= {"kv_cache_memory_bytes": 16 << 20, "kernel_config": {"enable_jit_warmup": False}}
    if device == "cpu":
        return common | {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    return common | ({"compilation_config": {"mode": 0, "cudagraph_mode": graphs}} if graphs else {})
