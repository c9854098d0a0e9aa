"""vLLM's real engine with `--attention-backend FERROFLASH`, against transformers."""

import importlib.util
import json
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import torch

from in_vllm import setting

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM", allow_module_level=True)

# The largest error in a log-probability, and a part of a line that the log of our kernels must have. A window that is
# off by one gives an error of 1.6, and a missing softcap 0.37.
F16, BF16 = 0.02, 0.15
CASES = {
    "plain": (F16, "_f16_d64"),
    "window": (F16, "_f16_d64"),
    "softcap": (BF16, "_bf16_d64"),
    "alibi": (F16, "alibi_slopes [4]"),
    "sinks": (F16, "sinks [4]"),
    "e4m3": (BF16, "_f16_e4m3_d64"),
    "dim 512": (BF16, "_wide_bf16_d512"),
    "mla": (F16, "_wide_f16_mla"),
    "speculation": (F16, "q [8, 4, 64]"),
    "encoder": (F16, "cu_seqlens_k"),
    "encoder with a window": (F16, "cu_seqlens_k"),
    "image": (BF16, "key_ranges"),
}
# It downloads its weights, which a machine with a GPU may be unable to.
CPU_CASES = {"cross-attention": (F16, "q [3, 6, 64]")}
# vLLM has these only on a GPU.
GPU_CASES = {"compiled": (F16, "_f16_d64"), "invariance": (0, "_f16_d64")}


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Gives the folder with the results of a device's selected cases, which all run when the first is asked for."""
    folders = {}

    def run(device):
        if device not in folders:
            folder = folders[device] = tmp_path_factory.mktemp(device)
            selected = [item.callspec.params for item in request.session.items if "runs" in item.fixturenames]
            names = [params["name"] for params in selected if params["device"] == device]
            command = [sys.executable, "-m", "in_vllm", folder, device, *names]
            subprocess.run(command, env=setting.environment(device, folder), cwd=folder, check=True, timeout=900)
        return folders[device]

    return run


@pytest.mark.parametrize(
    ("device", "name"),
    [*(("cpu", name) for name in CASES | CPU_CASES), *(("cuda", name) for name in CASES | GPU_CASES)],
    indirect=["device"],
)
def test_a_tiny_model_matches_transformers(device, name, runs):
    folder, (tolerance, trace) = runs(device) / name, (CASES | CPU_CASES | GPU_CASES)[name]
    assert (folder / "error").exists(), (folder / "engine.log").read_text()[-4000:]
    assert float((folder / "error").read_text()) <= tolerance
    kernels = (folder / "kernels.log").read_text()
    assert trace in kernels
    assert name != "mla" or "_f16_d192_128" in kernels


def post(url, **body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300))


def wait_until_it_listens(server, port, log):
    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        assert server.poll() is None, log.read_text()[-4000:]
        time.sleep(0.5)
    pytest.fail("the server did not start")


def test_vllm_serve_runs_gpt2(tmp_path):
    """With its real weights, through HTTP, in an engine that is spawned."""
    transformers, name = pytest.importorskip("transformers"), "openai-community/gpt2"
    try:
        reference = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    except OSError as error:
        pytest.skip(f"{name} cannot be loaded: {error}")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = setting.options("cpu") | {"dtype": "float16", "max_model_len": 128, "max_num_batched_tokens": 24}
    options |= {"host": "127.0.0.1", "port": port, "enable_prompt_tokens_details": True}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", name]
    for option, value in options.items():
        command.append("--" + option.replace("_", "-"))
        command += [] if value is True else [value if isinstance(value, str) else json.dumps(value)]
    start = (
        "The first transatlantic telegraph cable was laid in 1858, and carried messages for only three weeks before it"
    )
    start += " failed. A second attempt, eight years later, used the largest ship of its day and"
    asked = {"model": name, "temperature": 0, "max_tokens": 4, "logprobs": 5}
    asked |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    with (log := tmp_path / "server.log").open("w") as output:
        server = subprocess.Popen(
            command, env=setting.environment("cpu", tmp_path), cwd=tmp_path, stdout=output, stderr=output
        )
    try:
        wait_until_it_listens(server, port, log)
        url = f"http://127.0.0.1:{port}/v1/completions"
        replies = [post(url, prompt=start + end, **asked) for end in (" was", " cost")]
    finally:
        server.terminate()
        server.wait(60)

    assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    for (choice,) in (reply["choices"] for reply in replies):
        with torch.no_grad():
            logits = reference(torch.tensor([choice["prompt_token_ids"] + choice["token_ids"]])).logits[0, -5:-1]
        for expected, step in zip(logits.log_softmax(-1), choice["logprobs"]["top_logprobs"], strict=True):
            tokens = [int(token.removeprefix("token_id:")) for token in step]
            # Its logits are near -100, where f16 has steps of 1/16.
            torch.testing.assert_close(torch.tensor(list(step.values())), expected[tokens], atol=0.15, rtol=0)
    assert "_f16_d64" in (tmp_path / "kernels.log").read_text()


def test_the_entry_point_imports_nothing_of_ours():
    code = """
import importlib.metadata, sys
importlib.metadata.entry_points(group="vllm.general_plugins")["ferroflash"].load()()
from vllm.v1.attention.backends.registry import AttentionBackendEnum
assert AttentionBackendEnum["FERROFLASH"] and "ferroflash" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_entry_point_leaves_an_older_vllm_alone(tmp_path):
    (backends := tmp_path / "vllm/v1/attention/backends").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").write_text("")
    (backends / "registry.py").write_text("import enum\nAttentionBackendEnum = enum.Enum('Backends', 'CUSTOM')\n")
    subprocess.run([sys.executable, "-c", "import ferroflash_vllm as own; own.register()"], cwd=tmp_path, check=True)


def test_the_layers(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--pyargs", "in_vllm.layers"]
    subprocess.run(command, env=setting.environment("cpu", tmp_path), cwd=tmp_path, check=True)
