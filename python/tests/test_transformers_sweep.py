"""Tiny models of many types against "eager": nothing may be wrong or crash, though a clear refusal is allowed.

FERROFLASH_SWEEP=all adds every model type of transformers, and FERROFLASH_SWEEP=bert,t5 those named.
"""

import os

import pytest

transformers = pytest.importorskip("transformers")

import ferroflash.transformers  # noqa: E402
from sweep.models import KINDS  # noqa: E402
from sweep.verdict import judge  # noqa: E402

ferroflash.transformers.register()
pytestmark = pytest.mark.filterwarnings("ignore")

PLAIN = {"plain", "gradients", "switch"}
ENCODER = PLAIN | {"right", "left"}
GENERATOR = ENCODER | {"generate", "static"}
DECODER = GENERATOR | {"packed"}
SEER = GENERATOR | {"images"}
# The cases that must run on our kernels, in every version of transformers that has the model.
SAMPLE = {
    **dict.fromkeys(["llama", "mistral", "gemma2", "gpt_oss", "qwen3_moe", "phi3", "gpt2", "opt"], DECODER),
    **dict.fromkeys(["bart", "marian"], GENERATOR),
    **dict.fromkeys(["vit", "dinov2", "whisper"], PLAIN),
}
# The same from version 5.17 on. Before it they may be refused, or need other inputs.
RECENT = {
    **dict.fromkeys(["deepseek_v3", "gpt_bigcode"], DECODER),
    **dict.fromkeys(["bert", "roberta", "distilbert", "modernbert"], ENCODER),
    **dict.fromkeys(["wav2vec2", "clip", "siglip"], PLAIN | {"right"}),
    **dict.fromkeys(["llava", "mistral3", "lighton_ocr", "qwen2_5_vl", "qwen3_vl", "idefics3"], SEER),
    "pixtral": PLAIN,
    # Their layers' `is_causal` contradicts their masks.
    **dict.fromkeys(["aimv2", "moonshine", "pegasus_x"], PLAIN | {"right"}),
    # Their image tokens see ahead.
    **dict.fromkeys(["gemma3", "paligemma"], SEER),
    # They do not support flash attention, and have a bias, chunks, selected keys or a mask of their own.
    **dict.fromkeys(["t5", "deepseek_v32", "lfm2_vl"], GENERATOR),
    # Its static cache fails with "eager" too.
    "llama4_text": DECODER - {"static"},
    **dict.fromkeys(["beit", "swin", "siglip2", "sam"], PLAIN),
}
IS_RECENT = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 17)

REQUEST = os.environ.get("FERROFLASH_SWEEP", "")
REQUESTED = KINDS if REQUEST == "all" else [kind for kind in REQUEST.split(",") if kind]
if unknown := set(REQUESTED) - set(KINDS):
    raise ValueError(f"FERROFLASH_SWEEP has {sorted(unknown)}; expected all, or model types such as bert,t5")


@pytest.mark.parametrize("kind", SAMPLE | RECENT)
def test_the_sample_runs(device, kind):
    if kind not in KINDS:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    verdict = judge(kind, device)
    assert not verdict.faults
    if kind in SAMPLE or IS_RECENT:
        assert (SAMPLE | RECENT)[kind] <= verdict.right, verdict


@pytest.mark.parametrize("kind", REQUESTED)
def test_nothing_is_wrong(device, kind, record_property):
    verdict = judge(kind, device)
    record_property("verdict", verdict)
    assert not verdict.faults
    if not verdict.right:
        pytest.skip(f"refused: {verdict.refused}" if verdict.refused else f"not tried: {verdict.untried}")
