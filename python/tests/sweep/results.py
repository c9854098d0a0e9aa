"""Runs a model on a case, and measures how far two runs are apart."""

import math

import torch

IGNORED_OUTPUTS = "past", "loss", "router"


def run(model, case):
    """The tensors that are compared."""
    inputs = {name: x.to(model.device) if isinstance(x, torch.Tensor) else x for name, x in case.inputs.items()}
    torch.manual_seed(2)
    if case.generates:
        return [_generate(model, inputs)]
    with torch.set_grad_enabled(case.learns):
        outputs = _floats(model(**inputs))
        if case.first_half:
            outputs = [outputs[0][:, : outputs[0].shape[1] // 2]]
        elif case.kept is not None:
            kept = case.kept.bool().to(model.device)
            # What a model pools from a padding token is meaningless.
            outputs = [x for x in outputs if x.ndim != 2 or not model.can_generate()]
            outputs = [x[kept] if x.shape[:2] == kept.shape else x for x in outputs]
        first = outputs[0]
        if not case.learns:
            return outputs
        model.zero_grad()
        weights = torch.linspace(0, 999, first.numel(), device=first.device).sin().view(first.shape)
        (first * weights).mean().mul(1000).backward()  # Large enough for gradients in f16.
    return [torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])]


def _generate(model, inputs):
    def force(ids, scores):
        """Every implementation continues with the same tokens."""
        return torch.full_like(scores, -1e9).index_fill(1, torch.tensor([10 + ids.shape[1]], device=ids.device), 0)

    options = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "pad_token_id": 0, "logits_processor": [force]}
    return torch.stack(model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits)


def _floats(output):
    if isinstance(output, torch.Tensor):
        return [output] if output.is_floating_point() else []
    if isinstance(output, dict):
        names = [name for name in output if not name.startswith("encoder_")]
        output = [output[name] for name in names if not any(part in name for part in IGNORED_OUTPUTS)]
    return [x for part in output for x in _floats(part)] if isinstance(output, (tuple, list)) else []


def distance(results, expected):
    """The largest relative error in norm, over the elements that are expected to be finite."""
    if [x.shape for x in results] != [x.shape for x in expected]:
        return math.inf
    pairs = [(x[y.isfinite()].double(), y[y.isfinite()].double()) for x, y in zip(results, expected, strict=True)]
    return max(float(((x - y).norm() / (y.norm() + 1e-20)).nan_to_num(math.inf)) for x, y in pairs)
