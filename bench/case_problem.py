"""The inputs of a case of `cases.json`, and what their results should be."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

import patterns
from cases import NORMAL
from check import Head, verdict
from problem import DTYPES
from results import Cell

# Where some rows are in the results (which tensor, sequence, rows and head), their right values, and their slack.
Sample = tuple[int, int, Tensor | slice, int, Tensor, Tensor | float]
DROPPED_SHARE_TOLERANCE = 0.02


class CaseProblem:
    """Tensors of (batch, length, heads, dim). It stands wherever a `Problem` does."""

    def __init__(self, cell: Cell, device: str) -> None:
        assert cell.case
        torch.manual_seed(0)
        self.cell, self.case, self.shape = cell, cell.case, cell.case.shape
        case, shape = self.case, self.shape
        self.group = shape.heads // shape.kv_heads

        def normal(length: int, heads: int, dim: int) -> Tensor:
            return torch.randn((shape.batch, length, heads, dim), device=device, dtype=DTYPES[cell.dtype])

        q = normal(shape.queries, shape.heads, shape.head_dim)
        k, v = (normal(shape.keys, shape.kv_heads, dim) for dim in (shape.head_dim, shape.value_dim))
        if case.file:
            import layers  # Nothing else needs safetensors.

            for tensor, captured in zip((q, k, v), layers.tensors(case.file, device), strict=True):
                tensor.copy_(captured)
        if case.pattern:
            parts = (x.chunk(shape.kv_heads, 2)[shape.kv_heads // 2] if case.in_one_head else x for x in (q, k, v))
            patterns.apply(case.pattern, *parts)
        self.inputs = [x.requires_grad_(cell.backward) for x in (q, k, v)]
        self.dout = normal(shape.queries, shape.heads, shape.value_dim) if cell.backward else None
        # The keywords, in flash-attn's names.
        self.options: dict[str, Any] = {"causal": shape.causal, "softmax_scale": shape.scale}
        self.options |= {"dropout_p": shape.dropout_p} if shape.dropout_p else {}

    @property
    def places(self) -> list[tuple[int, int]]:
        """The sequences and KV heads to check. A layer's sharp rows may be in any head."""
        sequence, heads = self.shape.batch - 1, self.shape.kv_heads
        last = range(heads) if self.case.file else [heads // 2 if self.case.in_one_head else heads - 1]
        return sorted({(0, 0), *((sequence, head) for head in last)})

    def samples(self, kept: Tensor | None) -> list[Sample]:
        """`kept` is dropout's mask, of (batch, queries, heads, keys)."""
        samples: list[Sample] = []
        is_normal, shape = self.case.inputs == NORMAL, self.shape
        for sequence, kv_head in self.places:
            # The rows that see a NaN are not compared, and no other row depends on what replaces it.
            q, k, v = (x.detach()[sequence].nan_to_num() for x in self.inputs)
            shares, noises = [], []
            for number in range(kv_head * self.group, (kv_head + 1) * self.group):
                factors = None if kept is None else kept[sequence, :, number] / (1 - shape.dropout_p)
                precision = torch.float32 if is_normal else torch.float64
                tensors = q[:, number], k[:, kv_head], v[:, kv_head]
                head = Head(*tensors, shape.causal, scale=shape.scale, dropout=factors, precision=precision)
                if self.dout is None:
                    rows = torch.arange(shape.queries, device=q.device) if self.case.file else head.sample()
                    samples.append((0, sequence, rows, number, head.output(rows), 0.0))
                    continue
                dout = self.dout[sequence, :, number]
                dq, *dk_and_dv = head.gradients(dout)
                dq_slack, *slacks = [0.0] * 3 if is_normal else head.rounding_slack(dout)
                samples.append((0, sequence, slice(None), number, dq, dq_slack))
                shares.append(dk_and_dv)
                noises.append(slacks)
            for index in range(2 if shares else 0):
                total, slack = (sum(parts[index] for parts in each) for each in (shares, noises))
                samples.append((1 + index, sequence, slice(None), kv_head, total, slack))
        return samples

    @cached_property
    def expected(self) -> list[Sample]:
        return self.samples(None)

    def verdict(self, results: list[Tensor], may_spread_nan: bool = False, kept: Tensor | None = None) -> str:
        """On the output, or the three gradients."""
        skipped = None
        if self.case.pattern and self.case.pattern.kind == "nan":
            q, k, v = self.inputs
            seeing, skipped = patterns.rows_seeing_nan(q, k, v, self.shape.causal), results[0].isnan().any(3)
            if not may_spread_nan and not torch.equal(seeing, skipped):
                extra, missing = int((skipped & ~seeing).sum()), int((seeing & ~skipped).sum())
                return f"failed: NaN in {extra} rows that see none, and none in {missing} rows that see one"
            skipped |= seeing
        pairs, slacks = [], []
        for index, sequence, rows, head, right, slack in self.expected if kept is None else self.samples(kept):
            result = results[index][sequence, rows, head]
            pairs.append(
                (result if skipped is None else right.where(skipped[sequence, rows, head, None], result), right)
            )
            slacks.append(slack)
        return verdict(pairs, slacks=slacks)

    def dropout_verdict(self, forward: Callable[[], Tensor]) -> str:
        """Each call draws a mask of its own, so this checks a further one, whose mask it first finds out.

        Under the same seed, values that are columns of the identity make the output show which weights were kept.
        """

        def seeded() -> Tensor:
            torch.manual_seed(0)
            return forward()

        shape, v = self.shape, self.inputs[2].data
        original, parts = v.clone(), []
        try:
            for keys in torch.arange(shape.keys, device=v.device).split(shape.value_dim):
                v.zero_()
                v[:, keys] = one_hot(keys - keys[0], shape.value_dim)[:, None].to(v.dtype)
                parts.append(seeded()[..., : len(keys)] != 0)
        finally:
            v.copy_(original)
        kept = torch.cat(parts, 3)
        dropped = 1 - int(kept.count_nonzero()) / (shape.heads * shape.pairs)
        if abs(dropped - shape.dropout_p) > DROPPED_SHARE_TOLERANCE:
            return f"failed: dropped {dropped:.1%} of the weights"
        out = seeded()
        results = [out] if self.dout is None else list(torch.autograd.grad(out, self.inputs, self.dout))
        return self.verdict(results, kept=kept)
