"""The attention kernels that vLLM serves with on Hopper: FlashMLA and its FlashAttention-3.

Run as `serving_peers.py FOLDER`, it downloads vLLM's wheel, without installing it, and packs those two libraries into
the folder. That needs pip and its index, but no GPU.
"""

import argparse
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from serving_cases import FLASHMLA, LATENT, Batch

WHEEL = "vllm==0.36.0"  # The operators' arguments change between releases.
LIBRARIES = "vllm/_flashmla_C.abi3.so", "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so"
ARCHIVE = "serving_peers.tar.xz"

# From the caches to the output.
Call = Callable[[Tensor, Tensor], Tensor]


def fetch(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        target = ["--only-binary=:all:", "--platform=manylinux_2_28_x86_64", "--python-version=3.12"]
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", "--no-deps", *target, "-d", scratch, WHEEL], check=True
        )
        (path,) = Path(scratch).glob("*.whl")
        with zipfile.ZipFile(path) as wheel, tarfile.open(Path(scratch, ARCHIVE), "w:xz") as archive:
            for member in LIBRARIES:
                archive.add(wheel.extract(member, scratch), Path(member).name)
        Path(scratch, ARCHIVE).replace(folder / ARCHIVE)


def load(folder: Path) -> None:
    """Registers the peers' operators under `torch.ops`."""
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(folder / ARCHIVE) as archive:
        archive.extractall(scratch, filter="data")
        for name in archive.getnames():
            torch.ops.load_library(str(Path(scratch, name)))


def calls(peer: str, batch: Batch) -> list[Call]:
    """The ways in which vLLM calls a peer. What it does once in a step, such as planning the splits, is done here."""
    if peer != FLASHMLA:
        # It bounds the splits under CUDA graphs, and otherwise leaves them to the kernel.
        return [_fa3(batch, 0), _fa3(batch, 1 if batch.case.group == "prefill" else 32)]
    if not batch.case.places:
        return [_flashmla(batch)]
    return [_sparse_e4m3_flashmla(batch) if batch.case.is_e4m3 else _sparse_flashmla(batch)]


def _flashmla(batch: Batch) -> Call:
    q, scale = batch.q.unflatten(0, (len(batch.keys), -1)), batch.case.dim**-0.5

    def call(k: Tensor, plan: Tensor | None, splits: Tensor | None) -> list[Tensor]:
        return list(
            torch.ops._flashmla_C.dense_decode_fwd(
                q, k, LATENT, batch.lengths, batch.table, scale, True, plan, splits, None
            )
        )

    *_, plan, splits = call(batch.caches[0][0], None, None)
    return lambda k, v: call(k, plan, splits)[0]


def _sparse_flashmla(batch: Batch) -> Call:
    rest = batch.indices.flatten(0, 1)[:, None], batch.case.dim**-0.5, LATENT, None, None, None
    return lambda k, v: torch.ops._flashmla_C.sparse_prefill_fwd(batch.q, k.flatten(0, 1), *rest)[0]


def _sparse_e4m3_flashmla(batch: Batch) -> Call:
    """Its own format has the latent in e4m3, then four scales, then the other columns in bf16."""
    q, scale, packed = batch.q.unflatten(0, (len(batch.keys), -1)), batch.case.dim**-0.5, {}
    for k, v in batch.caches:
        parts = v, torch.ones(*k.shape[:3], 4, device=k.device), k[..., LATENT:].bfloat16()
        packed[k.data_ptr()] = torch.cat([part.view(torch.uint8) for part in parts], -1)

    def call(k: Tensor, plan: Tensor | None, splits: Tensor | None) -> list[Tensor]:
        lists = batch.indices, None, None, plan, splits, None, None, None
        return list(torch.ops._flashmla_C.sparse_decode_fwd(q, packed[k.data_ptr()], *lists, LATENT, scale))

    *_, plan, splits = call(batch.caches[0][0], None, None)
    return lambda k, v: call(k, plan, splits)[0]


def _fa3(batch: Batch, splits: int) -> Call:
    """Over an e4m3 cache it needs e4m3 queries."""
    case, operators, q = batch.case, torch.ops._vllm_fa3_C, batch.q.to(batch.dtype)
    first = LATENT if case.is_mla else 0  # With MLA, `q` and `k` are the rotary parts, and `q_v` meets the values.
    descale = torch.ones(len(batch.keys), case.kv_heads, device=q.device) if case.is_e4m3 else None
    shared = dict(  # noqa: C408 (the names are the operator's keywords)
        max_seqlen_q=max(batch.queries), max_seqlen_k=max(batch.keys), seqused_k=batch.lengths,
        cu_seqlens_q=batch.offsets, cu_seqlens_k=None, cu_seqlens_k_new=None, seqused_q=None, leftpad_k=None,
        is_causal=True, window_size_left=-1, window_size_right=-1, num_splits=splits, pack_gqa=None, sm_margin=0,
    )  # fmt: skip
    plan = operators.get_scheduler_metadata(
        batch_size=len(batch.keys), num_heads=case.heads, num_heads_k=case.kv_heads, headdim=case.dim - first,
        headdim_v=case.value_dim, qkv_dtype=batch.dtype, page_size=case.page, max_seqlen_k_new=0, has_softcap=False,
        **shared,
    )  # fmt: skip
    options = dict(
        q_v=q[..., :first] if case.is_mla else None, page_table=batch.table, scheduler_metadata=plan,
        q_descale=descale, k_descale=descale, v_descale=descale, softmax_scale=case.dim**-0.5, k_new=None, v_new=None,
        out=None, kv_batch_idx=None, rotary_cos=None, rotary_sin=None, seqlens_rotary=None, softcap=0.0,
        is_rotary_interleaved=True, s_aux=None, cp_world_size=1, cp_rank=0, cp_tot_seqused_k=None, **shared,
    )  # fmt: skip
    return lambda k, v: operators.fwd(q[..., first:], k[..., first:], v, **options)[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    fetch(parser.parse_args().folder)
