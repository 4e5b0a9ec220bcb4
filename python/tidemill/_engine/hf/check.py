"""Holds the Engine against autograd, on a shrunken model, for an untested family or transformers."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig

from tidemill._core import Error
from tidemill._engine import state
from tidemill._engine.hf import versions
from tidemill._engine.hf.models import build_model, find_layers
from tidemill._engine.hf.skeleton import Skeleton
from tidemill._engine.hf.source import first_line
from tidemill._engine.memory import Most

_SMALL_ENOUGH = 3_000_000
_MOST_PARAMETERS = 200_000_000
_VOCABULARY = 64
_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "dff", "intermediate_size_mlp")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


@dataclass(frozen=True)
class Findings:
    # The length of the tuple that a layer returns, or 0 for a bare tensor.
    tuple_length: int = 0
    # Parameters outside the layers that text does not reach, such as a vision tower's.
    unused: frozenset[str] = frozenset()


# Makes an Engine with these weights, whose first moment after a step is that step's gradient.
Probe = Callable[[PreTrainedConfig, Findings, dict[str, torch.Tensor]], Any]


def check_family(config: PreTrainedConfig, router_loss: bool, probe: Probe) -> Findings:
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.enable_grad():
            return _compare(_shrunken(config), router_loss, probe)
    except Error:
        raise
    except Exception as error:  # An unknown family's code may raise anything.
        reason = f"a trial step on a shrunken copy failed ({type(error).__name__}: {first_line(error)})"
        raise _refusal(config, reason) from error


def _refusal(config: PreTrainedConfig, reason: str) -> Error:
    cure = f"; {doubt}, so try {versions.CURE}" if (doubt := versions.untested()) else ""
    return Error(f"cannot train {config.model_type} a layer at a time: {reason}{cure}")


def _parameter_count(config: PreTrainedConfig) -> int:
    return sum(weight.shape.numel() for weight in Skeleton(config).weights)


def _shrunken(config: PreTrainedConfig) -> PreTrainedConfig:
    """Narrower but as deep, since what a layer does often depends on its index."""
    if _parameter_count(config) <= _SMALL_ENOUGH:
        return config
    small = copy.deepcopy(config)
    _narrow(small)
    if _parameter_count(small) > _MOST_PARAMETERS:
        raise _refusal(config, "it is untested, and its config could not be shrunk to check it")
    return small


def _narrow(config: PreTrainedConfig) -> None:
    settings = dict(vars(config))
    heads = getattr(config, "num_attention_heads", None)
    if isinstance(heads, int) and heads > 2:
        # Heads keep their size, which rotary settings refer to.
        config.hidden_size = 2 * (config.hidden_size // heads)
        if settings.get("head_dim"):  # Then any width will do, and experts' kernels need rows of 16 bytes.
            config.hidden_size += -config.hidden_size % 4
        config.num_attention_heads = 2
        for key in ("num_key_value_heads", "num_kv_heads"):
            if isinstance(settings.get(key), int):
                setattr(config, key, 2 if settings[key] == heads else 1)
    groups = settings.get("n_group") or 1
    for key, value in settings.items():
        if isinstance(value, PreTrainedConfig):
            _narrow(value)
        elif key == "pad_token_id" and value is not None:
            config.pad_token_id = 0
        elif not isinstance(value, int) or value <= 0:
            continue
        elif key == "word_embed_proj_dim" and value == settings.get("hidden_size"):
            setattr(config, key, config.hidden_size)
        elif key.startswith("vocab_size"):
            setattr(config, key, min(value, _VOCABULARY))
        elif key.endswith(_WIDTHS):
            setattr(config, key, min(value, 32))
        elif key in _EXPERT_COUNTS:
            setattr(config, key, min(value, 16 * groups if groups == 1 else 4 * groups))


def _compare(config: PreTrainedConfig, router_loss: bool, probe: Probe) -> Findings:
    generator = torch.default_generator.manual_seed(0)
    model = build_model(config, torch.float32).train()
    for parameter in model.parameters():  # Weights that start at zero would hide the paths through them.
        parameter.data += 0.02 * torch.randn_like(parameter)
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    ids = torch.randint(1, min(_VOCABULARY, config.get_text_config().vocab_size), (2, 12))
    mask = (torch.arange(12) < torch.tensor([[12], [9]])).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}

    prefix, layers = find_layers(model)
    outputs = []
    layers[0].register_forward_hook(lambda _module, _args, output: outputs.append(output))
    generator.manual_seed(1)
    loss = model(**batch, use_cache=False, **({"output_router_logits": True} if router_loss else {})).loss
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    for name, value in model.state_dict().items():
        if not torch.equal(value, weights[name]):
            raise _refusal(config, f"its forward pass changes {name}")
    findings = Findings(
        len(outputs[0]) if isinstance(outputs[0], tuple | list) else 0,
        frozenset(name for name, value in gradients.items() if value is None and not name.startswith(prefix)),
    )

    engine = probe(config, findings, weights)
    # The first step keeps its activations. The next recomputes them, and finds short cuts for the last.
    for kept in (None, 0, 0):
        engine._runner.most = Most(kept)
        generator.manual_seed(1)
        result = engine.step([batch])
        if result.skipped or not abs(result.loss - loss.item()) <= 1e-5 * loss.item():
            raise _refusal(config, f"on a shrunken copy its loss is {result.loss:.6g}, not {loss.item():.6g}")
        for name, leaf in engine.state_dict()["optimizer"]["exp_avg"].items():
            ours = state.read(leaf)
            theirs = torch.zeros_like(ours) if gradients[name] is None else gradients[name]
            if not (ours - theirs).norm() <= 1e-3 * theirs.norm() + 1e-6 * result.grad_norm:
                raise _refusal(config, f"on a shrunken copy the gradient of {name} differs from autograd's")
    if engine.supports_packing:
        # Two examples in a row. Only the second has labels, so changing the first must not move the loss.
        first, row = torch.arange(12)[None] < 8, ids[:1]
        packed = {"position_ids": torch.arange(12)[None] % 8, "labels": row.masked_fill(first, -100)}
        losses = [engine.evaluate([packed | {"input_ids": each}]).loss for each in (row, row * ~first)]
        if not abs(losses[0] - losses[1]) <= 1e-5 * losses[0]:
            raise _refusal(config, "on a shrunken copy, examples packed into one row see each other")
    return findings
