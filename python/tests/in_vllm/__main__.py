"""`python -m in_vllm FOLDER DEVICE CASE...` writes each case's error and logs into a folder of its own.

Importing vLLM takes longer than a case, so each case's process is a fork of this one.
"""

import multiprocessing
import os
import sys
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import vllm.entrypoints.llm
import vllm.model_executor.models.llama  # noqa: F401

from .cases import CASES


def run(folder, device, name):
    (own := folder / name).mkdir()
    os.chdir(own)
    os.environ["VLLM_CACHE_ROOT"] = str(own)
    with Path("engine.log").open("w") as log:
        os.dup2(log.fileno(), 2)
    Path("error").write_text(str(CASES[name](own / "model", device)))


def main(folder, device, *names):
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=run, args=(Path(folder), device, name)) for name in names]
    at_once = max(1, os.cpu_count() - 1)
    for first in range(0, len(processes), at_once):
        for step in (fork.Process.start, fork.Process.join):
            for process in processes[first : first + at_once]:
                step(process)


main(*sys.argv[1:])
