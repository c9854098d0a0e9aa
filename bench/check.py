"""Checks samples of a timed result against attention in f32 or f64, on the device that it is on."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK = 32  # rows that are judged together
TOLERANCE = 0.02  # in norm; rounding to bf16 gives about 0.003
FP8_TOLERANCE = 0.1  # weights in e4m3 give about 0.03, and long sums of 14 bits add to it
DEVIATIONS = 2  # on errors taken at their largest, which is about five of their standard deviations
CHUNK = 2048  # rows whose scores are in memory at once


@dataclass(frozen=True)
class Head:
    """One head of one sequence, as (length, dim) tensors, and its options."""

    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool
    window: int | None = None
    softcap: float = 0.0
    slope: Tensor | None = None
    sink: Tensor | None = None
    scale: float | None = None
    dropout: Tensor | None = None  # the factor on each weight
    precision: torch.dtype = torch.float32

    def sample(self) -> Tensor:
        """Blocks of rows from the first to the last."""
        length = len(self.q)
        rows = {row for eighth in range(9) for row in range(BLOCK + max(0, length - BLOCK) * eighth // 8)[-BLOCK:]}
        return torch.tensor(sorted(row for row in rows if row < length), device=self.q.device)

    def wide(self) -> list[Tensor]:
        return [x.detach().to(self.precision) for x in (self.q, self.k, self.v)]

    def chunks(self) -> list[Tensor]:
        return list(torch.arange(len(self.q), device=self.q.device).split(CHUNK))

    def output(self, rows: Tensor) -> Tensor:
        return self.attend(rows, *self.wide())

    def gradients(self, dout: Tensor) -> list[Tensor]:
        leaves = [x.requires_grad_() for x in self.wide()]
        for rows in self.chunks():
            self.attend(rows, *leaves).backward(dout[rows].to(self.precision))
        return [leaf.grad for leaf in leaves]

    def rounding_slack(self, dout: Tensor) -> list[Tensor | float]:
        """How far each element of the gradients may be off because P, O and dS are rounded to the inputs' type.

        Under a dominant key or a common offset, dS and its sums cancel to almost nothing while these errors stay, in
        any fused kernel. They are independent, so their squares add up. dV has no such cancellation.
        """
        q, k, v = self.wide()
        unit, dq, dk = torch.finfo(self.q.dtype).eps / 2, torch.zeros_like(q), torch.zeros_like(k)
        for rows in self.chunks():
            p, do = self.weights(rows, q, k), dout[rows].to(self.precision)
            dp, terms = do @ v.T, do * (p @ v)
            # A logit is summed in f32, and its absolute error is its weight's relative one.
            relative = unit + 2 * torch.finfo(torch.float32).eps * self.factor * (q[rows] @ k.T).abs()
            of_ds = (relative * p * (dp - terms.sum(1, keepdim=True))).square()
            of_delta = (unit * terms).square().sum(1, keepdim=True) + (unit * p * dp).square().sum(1, keepdim=True)
            of_delta += of_ds.sum(1, keepdim=True)
            dq[rows] = of_ds @ k.square() + of_delta * (p @ k).square()
            dk += (of_ds + of_delta * p.square()).T @ q[rows].square()
        return [DEVIATIONS * abs(self.factor) * variance.sqrt() for variance in (dq, dk)] + [0.0]

    @property
    def factor(self) -> float:
        return 1 / math.sqrt(self.q.shape[1]) if self.scale is None else self.scale

    def weights(self, rows: Tensor, q: Tensor, k: Tensor) -> Tensor:
        scores = q[rows] @ k.T * self.factor
        behind = (rows + len(k) - len(q))[:, None] - torch.arange(len(k), device=k.device)
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        if self.slope is not None:
            scores = scores - self.slope * behind.abs()
        if self.causal:
            scores = scores.masked_fill((behind < 0) | (behind >= (self.window or len(k))), -math.inf)
        if self.sink is not None:
            scores = torch.cat([scores, self.sink.expand(len(rows), 1)], 1)
        return scores.softmax(1)[:, : len(k)]

    def attend(self, rows: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        weights = self.weights(rows, q, k)
        return (weights if self.dropout is None else weights * self.dropout[rows]) @ v


def verdict(
    pairs: list[tuple[Tensor, Tensor]], tolerance: float = TOLERANCE, slacks: list[Tensor | float] | None = None
) -> str:
    """Empty if every block of each (result, expected) pair agrees; otherwise the reason. A NaN fails.

    Only what an element is off by beyond its pair's slack counts.
    """
    errors = []
    for (result, expected), slack in zip(pairs, slacks or [0.0] * len(pairs), strict=True):
        excess = ((result.detach().to(expected.dtype) - expected).abs() - slack).clamp(min=0)
        squares = torch.stack([excess, expected]).square().sum(2)
        wrong, right = torch.nn.functional.pad(squares, (0, -len(expected) % BLOCK)).unflatten(1, (-1, BLOCK)).sum(2)
        errors.append((wrong / (right + 1e-5)).sqrt())
    error = torch.cat(errors).max().item()
    return "" if error <= tolerance else f"failed: off by {error:.1%} in a block of rows"
