"""The models that should take their paths for flash attention with Ferroflash too.

Those paths are not right in every model: Pixtral's lets the images of a batch see each other. So a model takes its
ordinary path unless it is listed here.
"""

import sys
from typing import Any

# Their towers pass the offsets of all images or windows in one call. Otherwise each layer waits for the GPU, and
# makes a call for each.
PACKING_TOWERS = {
    *("cohere_compass", "cosmos3_edge", "ernie4_5_vl_moe", "exaone4_5", "glm4v", "glm4v_moe", "glm5_next"),
    *("glm_image", "glm_ocr", "hunyuan_vl", "kimi_k25", "minicpmv4_6", "muse_glimmer", "paddleocr_vl"),
    *("qwen2_5_omni", "qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_5_moe", "qwen3_asr", "qwen3_omni_moe"),
    *("qwen3_vl", "qwen3_vl_moe", "qwen4_exp", "video_llama_3"),
}
# They hand their few layers with a bias to PyTorch's attention, and say so.
BIASED = {"edgetam", "edgetam_video", "sam2", "sam2_video"}
BIASED |= {"sam3", "sam3_lite_text", "sam3_tracker", "sam3_tracker_video"}
# They pass on a 2-D padding mask, and their other path fails on some inputs.
PADDED = {"gpt_bigcode", "kosmos2_5"}

MODULES = {f"transformers.models.{name}.modeling_{name}" for name in PACKING_TOWERS | BIASED | PADDED}
QUESTION = "is_flash_attention_requested"

_answered: set[str] = set()


def keep_flash_paths(kind: type, name: str) -> None:
    """Makes the listed modules among those that define `kind` count the implementation `name` as flash attention."""
    for module in ({base.__module__ for base in kind.__mro__} & MODULES) - _answered:
        _answered.add(module)
        if hasattr(sys.modules[module], QUESTION):
            _answer(sys.modules[module], name)


def _answer(module: Any, name: str) -> None:
    original = getattr(module, QUESTION)

    def is_requested(config: Any = None, *args: Any, **kwargs: Any) -> Any:
        if config is not None and not args and not kwargs and config._attn_implementation == name:
            return True
        return original(config, *args, **kwargs)

    setattr(module, QUESTION, is_requested)
