"""Fills a folder for PYTHONPATH with the parts of vLLM that its tests and its benchmark need.

Installing vLLM would also install its own PyTorch and CUDA. This takes its Python code and what that imports, beside
an environment that has PyTorch and transformers. Run it with that environment's Python. It needs pip's index.
"""

import argparse
import struct
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

VERSION = "0.32.0"
# Installed without their own dependencies, which are all here.
PACKAGES = """
    annotated-types==0.8.0 apache-tvm-ffi==0.1.11 blake3==1.0.12 cachetools==8.0.5 cbor2==6.3.0
    compressed-tensors==0.17.0 fastapi==0.136.3 httpcore2==2.18.2 httpx2==2.18.2 jiter==0.21.0 jsonschema==4.26.0
    jsonschema-specifications==2025.9.1 llguidance==1.7.6 loguru==0.7.3 msgspec==0.23.0 openai==3.76.1
    oss-harmony==0.0.12 partial-json-parser==0.2.1.1.post7 pybase64==1.5.4 pydantic==2.14.4 pydantic-core==2.50.5
    pyzmq==27.3.0 referencing==0.37.0 rpds-py==2026.12.2 sniffio==1.3.1 starlette==1.11.2 truststore==0.10.5
    typing-extensions==4.16.0 typing-inspection==0.4.5 xgrammar==0.2.8
"""
# Machine learning images usually have these, or only the HTTP server needs them.
COMMON_PACKAGES = """
    aiohappyeyeballs==2.7.1 aiohttp==3.14.5 aiosignal==1.4.0 attrs==26.1.0 charset-normalizer==3.5.3 cloudpickle==3.1.3
    einops==0.8.2 frozenlist==1.8.0 multidict==7.3.0 prometheus-client==0.27.0 propcache==0.5.4 psutil==7.2.2
    py-cpuinfo==9.0.0 requests==2.34.2 urllib3==2.8.1 uvloop==0.24.0 yarl==1.25.1
    anthropic==2.25.0 distro==1.9.0 docstring-parser==0.18.0 jmespath==1.1.0 model-hosting-container-standards==0.1.16
    prometheus-fastapi-instrumentator==8.1.1 python-multipart==0.0.37 setproctitle==1.3.8 uvicorn==0.58.0
    watchfiles==1.3.0
"""
# They use PyTorch's stable ABI, and so run on older versions than the wheel names.
KERNELS, FA3 = "vllm/_C_stable_libtorch.abi3.so", "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so"
UNUSED = "vllm/third_party/deep_gemm/", "vllm/third_party/fmha_sm100/"


def keep_only_hopper(library: Path) -> None:
    """Zeroes all but the sm_90 machine code in each fat binary, so that the file compresses."""
    data, magic, end = bytearray(library.read_bytes()), struct.pack("<IHH", 0xBA55ED50, 1, 16), 0
    while (start := data.find(magic, end)) >= 0:
        at = start + 16
        end = at + struct.unpack_from("<Q", data, start + 8)[0]
        while at < end:
            kind, header, size, arch = struct.unpack_from("<H2xIQ12xI", data, at)
            at += header + size
            if (kind, arch) != (2, 90):
                data[at - size : at] = bytes(size)
    library.write_bytes(data)


def pip(command: str, *arguments: str | Path) -> None:
    options = "--quiet", "--no-deps", "--only-binary=:all:"
    subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--hopper", action="store_true", help="add vLLM's own kernels and its FlashAttention-3")
    parser.add_argument("--version", default=VERSION, help="of vLLM (default: %(default)s)")
    args = parser.parse_args()
    packages = (PACKAGES + ("" if args.hopper else COMMON_PACKAGES)).split()
    pip("install", "--no-compile", "--target", args.folder, *packages)
    with tempfile.TemporaryDirectory() as scratch:
        pip("download", "--dest", scratch, f"vllm=={args.version}")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            kinds = ".py", ".json", ".jinja", ".css", ".js", "/METADATA"
            names = [name for name in wheel.namelist() if name.endswith(kinds) and not name.startswith(UNUSED)]
            wheel.extractall(args.folder, names + ([KERNELS, FA3] if args.hopper else []))
    if args.hopper:
        keep_only_hopper(args.folder / KERNELS)


if __name__ == "__main__":
    main()
