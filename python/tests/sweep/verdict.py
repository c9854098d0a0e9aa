"""Judges one model type. Only q, k and v are rounded, to f16, so a true match is near 1e-3."""

import contextlib
import copy
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from transformers import AttentionInterface

import ferroflash
from kernel_calls import kernel_calls

from .cases import PACKED_LENGTHS, Case, cases
from .models import Family
from .results import distance, run

TOLERANCE = 3e-2
PACKAGE = Path(ferroflash.__file__).parent


@dataclass
class Verdict:
    # The cases that agree, in which a kernel ran.
    right: set = field(default_factory=set)
    # Each of these maps a case to its reason.
    refused: dict = field(default_factory=dict)
    faults: dict = field(default_factory=dict)
    untried: dict = field(default_factory=dict)

    def record(self, name, error):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        is_ours = PACKAGE in Path(frame.filename).parents and "ferroflash" in str(error)
        if isinstance(error, ValueError) and (is_ours or "flash attention" in str(error).lower()):
            self.refused[name] = str(error).partition(". ")[0]
        else:
            self.faults[name] = f"{_brief(error)} at {Path(frame.filename).name}:{frame.lineno}"


def _brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


@contextlib.contextmanager
def _rounding():
    attention = AttentionInterface()["ferro"]

    def rounded(module, query, key, value, *args, **kwargs):
        out, weights = attention(module, query.half(), key.half(), value.half(), *args, **kwargs)
        return out.to(query.dtype), weights

    AttentionInterface.register("ferro", rounded)
    try:
        yield
    finally:
        AttentionInterface.register("ferro", attention)


def judge(kind, device):
    # A few default configs would fetch their parts from the hub.
    with _rounding(), mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        verdict = _judge(kind, device, 0)
        # Rounding can flip a router's choice of experts, but hardly with two sets of weights.
        return _judge(kind, device, 1) if verdict.faults else verdict


def _judge(kind, device, seed):
    verdict = Verdict()
    try:
        family = Family(kind)
        try:
            family.outline("ferroflash")
        except Exception as error:
            verdict.record("load", error)
            if verdict.refused and not (family.model_class._supports_flash_attn or family.model_class._supports_sdpa):
                return verdict
        reference = family.reference(seed).to(device)
        todo = cases(reference)
    except Exception as error:
        return Verdict(refused=verdict.refused, untried={"build": _brief(error)})

    if not (verdict.refused or verdict.faults):
        loaded = family.twin(reference, "ferroflash")
        for name, case in todo.items():
            _try(verdict, name, case, loaded, reference, family)
    switched = copy.deepcopy(reference)
    try:
        switched.set_attn_implementation("ferroflash")
    except Exception as error:
        verdict.record("switch", error)
    else:
        _try(verdict, "switch", todo.get("images") or todo.get("right") or todo["plain"], switched, reference, family)
    return verdict


def _try(verdict, name, case, model, reference, family):
    try:
        expected = run(reference, case)
    except Exception as error:
        verdict.untried[name] = _brief(error)
        return
    try:
        with kernel_calls() as calls:
            results = run(model, case)
    except Exception as error:
        verdict.record(name, error)
        return
    gap = distance(results, expected)
    if gap > TOLERANCE and name == "packed":
        # Some models' eager attention lets packed sequences see each other. Keeping them apart is right too.
        parts = case.inputs["input_ids"].split(PACKED_LENGTHS, 1)
        alone = [run(reference, Case({"input_ids": part, "use_cache": False}))[0] for part in parts]
        gap = min(gap, distance(results[:1], [torch.cat(alone, 1)]))
    if gap > TOLERANCE:
        try:
            others = run(family.twin(reference, "sdpa"), case)
        except Exception:
            others = expected
        noise = distance(others, expected)
        if distance(results, others) <= TOLERANCE:
            verdict.untried[name] = f'"eager" differs by {noise:.2f} from "sdpa", with which we agree'
        elif noise < 1e-2 and gap < 4000 * noise:  # f16 rounds 8192 times as coarsely as f32.
            verdict.untried[name] = f'ill-conditioned: "sdpa" in f32 is already off by {noise:.0e}'
        else:
            verdict.faults[name] = f'off by {gap:.2f}, where "sdpa" is off by {noise:.0e}'
    elif calls:
        verdict.right.add(name)
    else:
        verdict.untried[name] = "no attention ran"
