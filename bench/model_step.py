"""Our speed over that of "sdpa" in a whole training step: forward, backward, and the optimizer."""

from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

from model_eager import LLAMA_1B, TINY_MODEL, TOKENS, Work, compare

# Four layers of Llama 8B, with a vocabulary that keeps the share of the output layer.
LLAMA_8B_SLICE = {"vocab_size": 16032, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 4}
LLAMA_8B_SLICE |= {"num_attention_heads": 32, "num_key_value_heads": 8}
# Each model's name, its configuration, and its batches and lengths.
MODELS = [
    ("Llama 1B", LLAMA_1B, [(2, 4096), (1, 8192)]),
    ("4 layers of Llama 8B", LLAMA_8B_SLICE, [(4, 4096), (1, 16384)]),
]
TINY_MODELS = [("Tiny Llama", TINY_MODEL | {"vocab_size": TOKENS}, [(2, 40)])]


def step(name: str, model: PreTrainedModel, device: str, batch: int, length: int) -> Work:
    ids = torch.randint(TOKENS, (batch, length), device=device)
    # It does all of its work, but the weights stay the same for both implementations.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def learn() -> None:
        optimizer.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()

    def gradients() -> torch.Tensor:
        learn()
        return torch.cat([x.grad.flatten() for path, x in model.named_parameters() if "self_attn" in path])

    return Work(f"{name}, {batch} x {length}", model, learn, gradients, 1)


def steps(device: str, tiny: bool) -> Iterator[Work]:
    torch.manual_seed(0)
    for name, sizes, batches in TINY_MODELS if tiny else MODELS:
        config = LlamaConfig(**sizes, tie_word_embeddings=True, max_position_embeddings=batches[-1][1])
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        for batch, length in batches:
            yield step(name, model, device, batch, length)


def training_steps(device: str, tiny: bool, runs: int) -> tuple[str, bool]:
    """The report, and whether the gradients agree."""
    table, passed = compare(steps(device, tiny), device, runs)
    title = (
        "**Training steps** with random bf16 weights, uncompiled: forward, backward and fused AdamW. Medians of steps "
        "that take turns. The difference is that of the attention weights' gradients, in norm."
    )
    return f"{title}\n\n{table}", passed
