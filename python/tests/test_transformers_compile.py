"""Models compile into one graph."""

import pytest
import torch

pytest.importorskip("transformers")

import transformers
from transformers import AutoModel

from reference import only_cuda
from tiny_models import LENGTH, assert_near, assert_same_generation, assert_same_pass, models, padding, tokens


def on_operators(function, /, *args, **kwargs):
    """Calls it, and requires that this dispatches one of our operators."""
    function(*args, **kwargs)  # The profiler would record all of the compiling.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function(*args, **kwargs)
    assert any(event.name.startswith("ferroflash::") for event in profile.events())
    return result


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def compiled(kind, device, backend="aot_eager", **changes):
    ours, eager = models(kind, device, **{"num_hidden_layers": 1, "use_cache": False} | changes)
    ours.compile(backend=backend, fullgraph=True)
    return ours, eager


@pytest.mark.parametrize(
    ("kind", "pads"),
    [("llama", None), ("llama", "holes"), ("mistral", None), ("mistral", "both"), ("mistral", "holes")],
)
def test_decoders(device, kind, pads):
    ours, eager = compiled(kind, device)
    mask = padding(pads or "none", device)
    assert_same_pass(ours, eager, mask.bool(), on_operators, input_ids=tokens(device), attention_mask=pads and mask)


def test_an_encoder_with_a_window(device):
    ours, eager = compiled("modernbert", device, "eager", auto=AutoModel, num_hidden_layers=2)
    inputs = {"input_ids": tokens(device), "attention_mask": padding("both", device)}
    kept = inputs["attention_mask"].bool()
    assert_near(on_operators(ours, **inputs)[0][kept], eager(**inputs)[0][kept])


@pytest.mark.parametrize(
    ("kind", "how"), [("llama", "positions"), ("mistral", "a cache"), ("llama", "offsets"), ("llama", "inductor")]
)
def test_one_graph_serves_any_packing(device, kind, how):
    if how == "inductor" and device == "cpu":
        pytest.skip("inductor takes a minute on a CPU")
    if how == "a cache" and transformers.__version__.startswith("4."):
        pytest.skip("transformers 4 cannot make a cache within a graph")
    ours, eager = compiled(kind, device, "inductor" if how == "inductor" else "aot_eager", use_cache=how == "a cache")
    ids = tokens(device, 1)
    packings = [[3, 1, 8], [5, 5, 2]] if how == "offsets" else [[3, 1, 8], [LENGTH], [1] * LENGTH]
    for lengths in packings:
        inputs = {"position_ids": torch.cat([torch.arange(n, device=device) for n in lengths])[None]}
        if how == "offsets":
            offsets = torch.tensor([0, *lengths], device=device).cumsum(0).int()
            inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        expected = torch.cat([eager(part).logits for part in ids.split(lengths, 1)], 1)
        with torch.compiler.set_stance("default" if lengths is packings[0] else "fail_on_recompile"):
            assert_near(on_operators(ours, ids, **inputs).logits, expected)


def test_lengths_that_vary_and_a_sequence_for_each_token(device):
    ours, eager = compiled("llama", device, "eager")
    for length in (70, 80, 90):
        ids, positions = tokens(device, 1, length), torch.arange(length, device=device)[None]
        inputs = {"input_ids": ids, "position_ids": positions % 2}
        with torch.compiler.set_stance("fail_on_recompile" if length == 90 else "default"):
            assert_near(on_operators(ours, **inputs).logits, eager(**inputs).logits)
    alone = on_operators(ours, input_ids=ids, position_ids=positions * 0).logits
    assert_near(alone[0], eager(ids.T).logits[:, 0])


@only_cuda
def test_a_cuda_graph_serves_any_packing(device):
    ours, eager = models("llama", device, num_hidden_layers=1, use_cache=False)
    ids, positions, graph = tokens(device, 1), torch.arange(LENGTH, device=device)[None], torch.cuda.CUDAGraph()
    with torch.no_grad():
        ours(ids, position_ids=positions % 5)
        with torch.cuda.graph(graph):
            logits = ours(ids, position_ids=positions).logits
        positions %= 5
        graph.replay()
        assert_near(logits, torch.cat([eager(part).logits for part in ids.split(5, 1)], 1))


@pytest.mark.parametrize("pads", [None, "left"])
def test_checkpointed_layers(device, pads):
    ours, eager = compiled("mistral", device, "eager")
    ours.train().gradient_checkpointing_enable({"use_reentrant": False})
    if hasattr(ours, "_require_grads_hook"):  # This hook of transformers does not compile.
        ours.disable_input_require_grads()
    mask = padding(pads or "none", device)
    assert_same_pass(ours, eager, mask.bool(), on_operators, input_ids=tokens(device), attention_mask=pads and mask)


def test_a_tensor_mask(device):
    ours, eager = compiled("llama", device, "eager")
    mask = torch.full((2, 1, LENGTH, LENGTH), -65504.0, device=device).triu(1)
    inputs = {"input_ids": tokens(device), "attention_mask": mask}
    assert_near(on_operators(ours, **inputs).logits, eager(**inputs).logits)


def test_generate_compiles_its_steps_once(device):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    config = transformers.CompileConfig(backend=backend, mode=None, fullgraph=True)
    config._compile_all_devices = True
    inputs = {"input_ids": tokens(device), "attention_mask": padding("left", device)}
    options = {"cache_implementation": "static", "compile_config": config}
    assert_same_generation(*models("llama", device), on_operators, **inputs, **options)
    assert len(graphs) == 1
