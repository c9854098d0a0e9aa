"""Ferroflash's call for a cell, through the Python package."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import pad

import ferroflash
from case_problem import CaseProblem
from problem import Problem
from results import PAGE_SIZE


def attention(config: str, problem: Problem | CaseProblem) -> Callable[[], torch.Tensor]:
    arch, _, softmax = config.partition(":")
    cell, options = problem.cell, problem.options | {"arch": arch, "softmax": softmax}
    q, k, v = problem.inputs
    if isinstance(problem, Problem) and cell.extra == "packed":
        return partial(ferroflash.flash_attn_varlen_func, q, k, v, *problem.packing, **options)
    if cell.extra != "paged":
        return partial(ferroflash.flash_attn_func, q, k, v, **options)
    pages = [pad(x, (0, 0, 0, 0, 0, -cell.seqlen % PAGE_SIZE)).view(-1, PAGE_SIZE, *x.shape[2:]) for x in (k, v)]
    order = torch.randperm(len(pages[0]), device=q.device)
    options["block_table"] = order.argsort().int().view(cell.batch, -1)
    options["cache_seqlens"] = torch.tensor(cell.lengths, device=q.device, dtype=torch.int32)
    return partial(ferroflash.flash_attn_with_kvcache, q, *(x[order] for x in pages), **options)
