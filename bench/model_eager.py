"""Our speed over that of "sdpa" in uncompiled models, most of which wait for the host rather than the GPU."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModel, AutoModelForCausalLM, BertConfig, LlamaConfig, PreTrainedModel, ViTConfig

from results import OURS
from table import aligned

IMPLEMENTATIONS = OURS, "sdpa"
# Rounding to bf16 in every layer parts the two by a few percent.
TOLERANCE = 0.1
# cuDNN compiles a kernel for each length, and so at each step of `generate`.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

LLAMA_1B = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
# Its weights are large, so that attention shows in the results.
TINY_MODEL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "initializer_range": 0.2}
TINY_MODEL |= {"num_hidden_layers": 1}
TOKENS = 100  # Inputs use no more of the vocabulary.


@dataclass(frozen=True)
class Work:
    name: str
    model: PreTrainedModel
    timed: Callable[[], object]
    # Gives the same result for each implementation, up to rounding.
    checked: Callable[[], torch.Tensor]
    # The timed calls for each of --runs.
    rounds: int


def padded(device: str, batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens, and a mask whose rows fall from the full length to a quarter of it."""
    lengths = torch.linspace(length, length // 4, batch, device=device).long()
    mask = torch.arange(length, device=device) < lengths[:, None]
    return torch.randint(1, TOKENS, (batch, length), device=device), mask.long()


def generation(model: PreTrainedModel, device: str, batch: int, length: int, steps: int) -> Work:
    ids, mask = padded(device, batch, length)
    inputs = {"input_ids": ids, "attention_mask": mask.flip(1), "do_sample": False, "pad_token_id": 0}

    def timed() -> object:
        with sdpa_kernel(WITHOUT_CUDNN):
            return model.generate(**inputs, max_new_tokens=steps)

    def checked() -> torch.Tensor:
        """Both must continue with the same tokens."""
        options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 3}
        with sdpa_kernel(WITHOUT_CUDNN):
            return torch.stack(model.generate(**inputs, **options, prefix_allowed_tokens_fn=lambda *_: [7]).logits)

    kind = "left-padded " if batch > 1 else ""
    return Work(f"Llama generate, {kind}{batch} x {length} and {steps} more", model, timed, checked, 2)


def encoding(model: PreTrainedModel, device: str, batch: int, length: int) -> Iterator[Work]:
    ids, mask = padded(device, batch, length)
    gradient = torch.randn(batch, length, model.config.hidden_size, device=device, dtype=model.dtype) * mask[..., None]

    def infer() -> torch.Tensor:
        with torch.no_grad():
            return model(ids, attention_mask=mask).last_hidden_state

    def learn() -> None:
        model.zero_grad()
        model(ids, attention_mask=mask).last_hidden_state.backward(gradient)

    def gradients_without_dropout() -> torch.Tensor:
        model.eval()
        learn()
        model.train()
        return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])

    shape = f"padded {batch} x {length}"
    yield Work(f"BERT inference, {shape}", model.eval(), infer, lambda: infer()[mask.bool()], 6)
    yield Work(f"BERT training, {shape}", model.train(), learn, gradients_without_dropout, 3)


def seeing(model: PreTrainedModel, device: str, batch: int) -> Work:
    images = torch.randn(batch, 3, model.config.image_size, model.config.image_size, device=device, dtype=model.dtype)

    def infer() -> torch.Tensor:
        with torch.no_grad():
            return model(images).last_hidden_state

    return Work(f"ViT inference, {batch} images", model, infer, infer, 6)


def works(device: str, tiny: bool) -> Iterator[Work]:
    def build(auto: type[AutoModel], config: object) -> PreTrainedModel:
        with torch.device(device):
            return auto.from_config(config, dtype=torch.bfloat16).eval()

    torch.manual_seed(0)
    text = TINY_MODEL | {"vocab_size": TOKENS}
    config = LlamaConfig(**text if tiny else LLAMA_1B, tie_word_embeddings=True, eos_token_id=None)
    model = build(AutoModelForCausalLM, config)
    for sizes in [(1, 8, 2), (2, 8, 2)] if tiny else [(1, 128, 16), (32, 128, 16)]:
        yield generation(model, device, *sizes)
    model = build(AutoModel, BertConfig(**text if tiny else {}))
    for shape in [(2, 8)] if tiny else [(32, 128), (64, 512)]:
        yield from encoding(model, device, *shape)
    model = build(AutoModel, ViTConfig(**TINY_MODEL | {"image_size": 32} if tiny else {}))
    yield seeing(model, device, 2 if tiny else 32)


@contextlib.contextmanager
def clock(device: str, times: list[float]) -> Iterator[None]:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    begin = time.perf_counter()
    yield
    wait()
    times.append(1e3 * (time.perf_counter() - begin))


def measure(work: Work, device: str, runs: int) -> tuple[float, float, float]:
    """Our time, theirs, and the difference of the results. They take turns, so that the host's drift hits both."""
    results = []
    for name in IMPLEMENTATIONS:
        work.model.set_attn_implementation(name)
        results.append(work.checked().float())
        work.timed()
    times: dict[str, list[float]] = {name: [] for name in IMPLEMENTATIONS}
    for turn in range(runs * work.rounds):
        for name in IMPLEMENTATIONS[:: -1 if turn % 2 else 1]:
            work.model.set_attn_implementation(name)
            with clock(device, times[name]):
                work.timed()
    ours, theirs = map(statistics.median, times.values())
    return ours, theirs, float((results[0] - results[1]).norm() / results[1].norm())


def compare(works: Iterator[Work], device: str, runs: int) -> tuple[str, bool]:
    """The table, and whether the results agree."""
    rows, passed = [["work", "ours, ms", "sdpa, ms", "our speed over it", "difference"]], True
    for work in works:
        ours, theirs, difference = measure(work, device, runs)
        passed &= difference <= TOLERANCE
        rows.append([work.name, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.3f}", f"{difference:.2%}"])
    return aligned(rows), passed


def eager_models(device: str, tiny: bool, runs: int) -> tuple[str, bool]:
    """The report, and whether the results agree."""
    table, passed = compare(works(device, tiny), device, runs)
    models = "Tiny models" if tiny else "A Llama of 1.2B parameters, BERT-base and ViT-B"
    title = (
        f"**Eager models.** {models} with random bf16 weights; medians of calls that take turns. In `generate`, "
        "sdpa runs without cuDNN. Training is a forward and a backward pass with dropout. The difference is that of "
        "the outputs or gradients without dropout, in norm."
    )
    return f"{title}\n\n{table}", passed
