"""The serving cases, their tensors, and what their results should be."""

from dataclasses import dataclass, replace
from itertools import accumulate, product

import torch
from torch import Tensor

from check import FP8_TOLERANCE, TOLERANCE, Head, verdict

LATENT, ROTARY = 512, 64  # An MLA key has both parts, and its value is the first.
ROTATED_BYTES = 1 << 28  # Calls take turns over caches of this size in all, so that none is found in L2.
FLASHMLA, FA3 = "FlashMLA", "FlashAttention-3"


@dataclass(frozen=True)
class Case:
    """Causal attention over a paged cache. `runs` are of so many sequences with so many queries and keys each."""

    group: str
    runs: tuple[tuple[int, int, int], ...]
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    page: int = 16
    is_e4m3: bool = False
    # In a sparse case, the keys that each query lists.
    places: int | None = None

    @property
    def lengths(self) -> list[tuple[int, int]]:
        return [(queries, keys) for count, queries, keys in self.runs for _ in range(count)]

    @property
    def is_mla(self) -> bool:
        return self.dim == LATENT + ROTARY

    @property
    def value_dim(self) -> int:
        return LATENT if self.is_mla else self.dim

    @property
    def peers(self) -> list[str]:
        if self.places:
            return [FLASHMLA]
        return [FA3] if not self.is_mla else [] if self.is_e4m3 else [FLASHMLA, FA3]

    @property
    def cache_bytes(self) -> int:
        """Of the keys and values that are read, each counted once."""
        keys = sum(min(keys, queries * self.places) if self.places else keys for queries, keys in self.lengths)
        return keys * self.kv_heads * self.dim * (1 if self.is_mla else 2) * (1 if self.is_e4m3 else 2)

    @property
    def flops(self) -> int:
        pairs = sum(q * self.places if self.places else q * k - q * (q - 1) // 2 for q, k in self.lengths)
        return 2 * pairs * self.heads * (self.dim + self.value_dim)

    def cells(self) -> list[str]:
        batch = " + ".join(f"{count} x {queries} over {keys}" for count, queries, keys in self.runs)
        batch += f", {self.places} listed" if self.places else ""
        return [
            batch,
            f"{self.heads}/{self.kv_heads}",
            str(self.dim),
            str(self.page),
            "e4m3" if self.is_e4m3 else "bf16",
        ]


def _cases() -> list[Case]:
    mla = Case("mla", (), 128, 1, LATENT + ROTARY, 64)
    sizes = (1, 32768), (32, 4096), (128, 1024), (128, 4096)
    cases = [replace(mla, runs=((b, q, k),), heads=h) for h, q, (b, k) in product((16, 128), (1, 2), sizes)]
    cases += [replace(mla, runs=((128, 1, 4096),), heads=heads, is_e4m3=True) for heads in (16, 128)]
    sparse = replace(mla, group="sparse", places=2048)
    cases += [replace(sparse, runs=(run,)) for run in [(32, 1, 8192), (128, 2, 8192), (1, 1024, 16384)]]
    cases += [replace(sparse, runs=((128, 2, 8192),), is_e4m3=True)]
    for is_e4m3 in (False, True):
        usual = Case("decode", (), is_e4m3=is_e4m3)
        runs = (1, 1, 1024), (1, 1, 32768), (16, 1, 4096), (64, 1, 8192), (256, 1, 1024)
        cases += [replace(usual, runs=(run,)) for run in runs]
        for queries, heads, kv_heads, dim in (1, 8, 1, 128), (1, 64, 8, 64), (4, 64, 4, 128):
            cases.append(replace(usual, runs=((32, queries, 4096),), heads=heads, kv_heads=kv_heads, dim=dim))
        cases.append(replace(usual, group="prefill", runs=((1, 2048, 8192), (63, 1, 4096))))
    prefill = Case("prefill", ((1, 2048, 8192),))
    return cases + [replace(prefill, page=page) for page in (1, 17, 16, 256)] + [replace(prefill, is_e4m3=True)]


CASES = _cases()
GROUPS = list(dict.fromkeys(case.group for case in CASES))


class Batch:
    """A case's tensors, with its pages shuffled. The result to check is that over the last of the `caches`."""

    def __init__(self, case: Case, device: str) -> None:
        torch.manual_seed(0)
        self.case, self.device = case, device
        self.dtype = torch.float8_e4m3fn if case.is_e4m3 else torch.bfloat16
        self.queries, self.keys = (list(column) for column in zip(*case.lengths, strict=True))
        self.bounds = [0, *accumulate(self.queries)]
        # Exact in the cache's type, so that all contenders have one right answer.
        self.q = self._normal(self.bounds[-1], case.heads, case.dim).bfloat16()
        self.offsets, self.lengths = self._ints(self.bounds), self._ints(self.keys)
        counts = [-(-keys // case.page) for keys in self.keys]
        rows = torch.randperm(sum(counts), dtype=torch.int32, device=device).split(counts)
        self.table = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
        turns = 1 if device == "cpu" else min(max(2, ROTATED_BYTES // case.cache_bytes), 128)
        self.caches = [self._cache(sum(counts)) for _ in range(turns)]
        if case.places:
            shape = len(self.keys), self.queries[0], self.keys[0]
            positions = torch.rand(shape, device=device).topk(case.places).indices
            pages = self.table.gather(1, positions.flatten(1) // case.page).view_as(positions)
            self.indices = (pages * case.page + positions % case.page).int()

    def _ints(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device).to(self.dtype)

    def _cache(self, pages: int) -> tuple[Tensor, Tensor]:
        shape = pages, self.case.page, self.case.kv_heads, self.case.dim
        k = self._normal(*shape)
        return k, k[..., :LATENT] if self.case.is_mla else self._normal(*shape)

    def verdict(self, out: Tensor, rounds_to_e4m3: bool = False) -> str:
        """Checks a head of the first and of the last sequence."""
        case, pairs = self.case, []
        out = out.reshape(-1, case.heads, case.value_dim)
        for sequence, head in (0, 0), (len(self.keys) - 1, case.heads - 1):
            first, end = self.bounds[sequence : sequence + 2]
            if case.places:
                first, slots = end - 1, self.indices[sequence, -1].long()
            else:
                rows = torch.arange(case.page, device=self.device)
                slots = (self.table[sequence, :, None] * case.page + rows).flatten()[: self.keys[sequence]]
            k, v = (
                x[:, :, head * case.kv_heads // case.heads].bfloat16().flatten(0, 1)[slots] for x in self.caches[-1]
            )
            right = Head(self.q[first:end, head], k.float(), v.float(), causal=True)
            sample = right.sample()
            pairs.append((out[first:end, head][sample], right.output(sample)))
        return verdict(pairs, FP8_TOLERANCE if rounds_to_e4m3 else TOLERANCE)
