"""What a model gains in time: a long prefill."""

import warnings

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoModel, LlamaConfig

from results import OURS
from table import MISSING, aligned
from timing import refusal, timed

HEAD_DIM, GROUP = 128, 4
# Each back end, and the attention implementation that reaches it. The math one would keep every score in memory.
BACKENDS = {
    "cudnn": (SDPBackend.CUDNN_ATTENTION, "sdpa"),
    "fa2": (SDPBackend.FLASH_ATTENTION, "sdpa"),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, "repeated"),
}


def repeated(
    module: object, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: object, **__: object
) -> tuple[torch.Tensor, None]:
    """Causal attention for a back end that has no grouped heads."""
    k, v = (x.repeat_interleave(GROUP, 1) for x in (k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2), None


def prefill(device: str, tokens: int, layers: int, width: int, runs: int, rest: float) -> str:
    AttentionInterface.register("repeated", repeated)
    heads = width // HEAD_DIM
    sizes = {"hidden_size": width, "intermediate_size": width * 7 // 2, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // GROUP, "max_position_embeddings": tokens}
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModel.from_config(LlamaConfig(vocab_size=256, **sizes), dtype=torch.bfloat16).eval()
        ids = torch.randint(256, (1, tokens))

    def measure(implementation: str) -> tuple[float, torch.Tensor]:
        model.set_attn_implementation(implementation)
        with torch.no_grad():
            time, result = timed(lambda: model(ids).last_hidden_state, device, runs, rest)
        return time, result[0, :: max(1, tokens // 256)].float()

    time, expected = measure(OURS)
    rows, gaps = [["attention", "ms", "our speed over it", "difference"], ["ours", f"{time:.1f}", MISSING, MISSING]], []
    for name, (backend, implementation) in BACKENDS.items():
        try:
            with sdpa_kernel(backend), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # One for each back end that is switched off.
                theirs, result = measure(implementation)
        except RuntimeError as error:
            gaps.append(f"- {name}: {refusal(error)}")
        else:
            difference = (result - expected).norm() / result.norm()
            rows.append([name, f"{theirs:.1f}", f"{theirs / time:.3f}", f"{difference:.2%}"])
    title = (
        f"**Prefill** of {tokens} tokens by {layers} Llama layers of width {width}, with {heads} heads over "
        f"{heads // GROUP} and random bf16 weights; median of {runs}. The difference is that of the outputs, in norm."
    )
    return "\n\n".join([title, aligned(rows), *(["\n".join(gaps)] if gaps else [])])
