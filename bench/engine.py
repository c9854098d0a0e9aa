"""Tokens a second in vLLM's engine with each attention backend, for a model shaped as Llama 3.2 3B.

The weights are random. All engines start together, and then take turns on the GPU. Writes vllm.md. Needs vLLM, the
ferroflash package, and 20 GB of GPU memory for each engine.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from compare import ROOT, count
from results import write_whole

US = "FERROFLASH"
# The engine runs in the process that times it, stays on the loopback, and needs no further kernels.
ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
ENVIRONMENT |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1"}
ENVIRONMENT |= {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0", "HF_HUB_OFFLINE": "1"}
MODEL = {"vocab_size": 128256, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28}
MODEL |= {"num_attention_heads": 24, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 16384}


class Load(NamedTuple):
    requests: int
    prompt: int
    new: int

    @property
    def tokens(self) -> int:
        """The new ones or, if it only reads prompts, all."""
        return self.requests * (self.new if self.new > 1 else self.prompt + 1)


LOADS = Load(1, 128, 128), Load(64, 1024, 128), Load(8, 8192, 64), Load(8, 8192, 1)
WARM_UP = Load(9, 1024, 4)


def start_engine(folder: str, backend: str, graphs: str) -> Any:
    import transformers
    import vllm
    from vllm.model_executor.models.llama import LlamaForCausalLM

    name = LlamaForCausalLM.__name__
    transformers.LlamaConfig(architectures=[name], tie_word_embeddings=True, **MODEL).save_pretrained(folder)
    vllm.ModelRegistry.register_model(name, LlamaForCausalLM)  # Otherwise a new process imports everything again.
    return vllm.LLM(
        folder,
        attention_backend=backend,
        load_format="dummy",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        block_size=16,
        kv_cache_memory_bytes=9 << 30,
        gpu_memory_utilization=0.1,
        max_model_len=8448,
        max_num_seqs=64,
        max_num_batched_tokens=8192,
        enable_prefix_caching=False,
        kernel_config={"enable_jit_warmup": False},
        compilation_config={"mode": 0, "cudagraph_mode": graphs},
    )


def seconds(engine: Any, load: Load) -> float:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": random.choices(range(128000), k=load.prompt)} for _ in range(load.requests)]
    sampling = SamplingParams(temperature=0, max_tokens=load.new, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    results = engine.generate(prompts, sampling, use_tqdm=False)
    elapsed = time.perf_counter() - start
    assert all(len(result.outputs[0].token_ids) == load.new for result in results)
    return elapsed


def serve(backend: str, graphs: str, pipe: Connection) -> None:
    """Answers each load with its time."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(ENVIRONMENT, VLLM_CACHE_ROOT=folder)
        engine = start_engine(folder, backend, graphs)
        while load := pipe.recv():
            pipe.send(seconds(engine, load))


def table(backends: list[str], rates: dict[Load, dict[str, float]]) -> Iterator[str]:
    yield f"| Requests x (prompt + new) | Tokens counted | {' | '.join(backends)} | Ratio |"
    yield "|---" * (len(backends) + 3) + "|"
    for load, own in rates.items():
        cells = [f"{load.requests} x ({load.prompt} + {load.new})", "new" if load.new > 1 else "all"]
        best_other = max(rate for name, rate in own.items() if name != US)
        yield f"| {' | '.join([*cells, *(f'{own[name]:.0f}' for name in backends), f'{own[US] / best_other:.3f}'])} |"


def measure(backends: list[str], graphs: str, runs: int) -> dict[Load, dict[str, float]]:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for backend in backends:
        pipes[backend], theirs = context.Pipe()
        context.Process(target=serve, args=(backend, graphs, theirs), daemon=True).start()
        theirs.close()
        pipes[backend].send(WARM_UP)
    for pipe in pipes.values():
        pipe.recv()
    rates = {}
    for load in LOADS:
        times: dict[str, list[float]] = {backend: [] for backend in backends}
        for run in range(runs):
            for backend in backends[run % len(backends) :] + backends[: run % len(backends)]:
                pipes[backend].send(load)
                times[backend].append(pipes[backend].recv())
        rates[load] = {backend: load.tokens / median(own) for backend, own in times.items()}
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, shown = parser.add_argument, " (default: %(default)s)"
    add("--peers", nargs="+", default=["FLASH_ATTN", "TRITON_ATTN"], help="vLLM's other backends" + shown)
    add("--graphs", default="FULL", help="vLLM's cudagraph_mode" + shown)
    add("--runs", type=count, default=3, help="timed runs of each load, of which the median counts" + shown)
    add("--out", type=Path, default=ROOT / "docs/benchmark", help="folder for the results" + shown)
    args = parser.parse_args()
    backends = [US, *args.peers]
    try:
        rates = measure(backends, args.graphs, args.runs)
    except EOFError:
        sys.exit("an engine has stopped; its error is above")
    from importlib.metadata import version

    from timing import describe

    method = f"vLLM {version('vllm')}, {args.graphs} graphs without Inductor, pages of 16; median of {args.runs} runs."
    meaning = "Figures are tokens a second, and the ratio is ours over the best other backend's."
    text = "\n".join(["# vLLM", "", f"{describe('cuda')}, {method}", meaning, "", *table(backends, rates), ""])
    print(text)
    args.out.mkdir(parents=True, exist_ok=True)
    write_whole(args.out / "vllm.md", text)


if __name__ == "__main__":
    main()
