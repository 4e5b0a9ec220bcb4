"""Holds the Engine against autograd, on a shrunken model, for an untested family or transformers."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from tidemill._core import Error
from tidemill._engine import state
from tidemill._engine.hf import families, shrinking, versions
from tidemill._engine.hf.models import build_model, find_layers
from tidemill._engine.hf.skeleton import Skeleton
from tidemill._engine.hf.source import first_line
from tidemill._engine.memory import Most

_SMALL_ENOUGH = 3_000_000
_MOST_PARAMETERS = 200_000_000


@dataclass(frozen=True)
class Findings:
    # The length of the tuple that a layer returns, or 0 for a bare tensor.
    tuple_length: int = 0
    # Parameters outside the layers that text does not reach, such as a vision tower's.
    unused: frozenset[str] = frozenset()


class _Expected(NamedTuple):
    """A shrunken model, and what autograd makes of one batch."""

    config: PreTrainedConfig
    findings: Findings
    weights: dict[str, torch.Tensor]
    batch: dict[str, torch.Tensor]
    loss: float
    gradients: dict[str, Any]


# Makes an Engine with these weights, whose first moment after a step is that step's gradient.
Probe = Callable[[PreTrainedConfig, Findings, dict[str, torch.Tensor]], Any]


def check_family(config: PreTrainedConfig, router_loss: bool, probe: Probe) -> Findings:
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.enable_grad():
            return _compare(_first_that_runs(config, router_loss), probe)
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


def _shrunken(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    # A vision tower may be large though the Engine's model leaves it out, and it is built all the same.
    if not config.sub_configs and _parameter_count(config) <= _SMALL_ENOUGH:
        yield config
        return
    for small in shrinking.narrow_copies(config):
        with suppress(Error):  # It could not be built.
            if _parameter_count(small) <= _MOST_PARAMETERS:
                yield small
    if _parameter_count(config) <= _SMALL_ENOUGH:
        yield config


def _first_that_runs(config: PreTrainedConfig, router_loss: bool) -> _Expected:
    """Only transformers' own code runs here, so a failure says that the copy was shrunk wrongly."""
    failure: Exception = _refusal(config, "it is untested, and its config could not be shrunk to check it")
    for small in _shrunken(config):
        try:
            return _run_autograd(small, router_loss)
        except Error:
            raise
        except Exception as error:
            failure = error
    raise failure


def _run_autograd(config: PreTrainedConfig, router_loss: bool) -> _Expected:
    generator = torch.default_generator.manual_seed(0)
    model = build_model(config, torch.float32).train()
    for parameter in model.parameters():  # Weights that start at zero would hide the paths through them.
        parameter.data += 0.02 * torch.randn_like(parameter)
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    ids = torch.randint(1, min(shrinking.VOCABULARY, config.get_text_config().vocab_size), (2, 12))
    for token in families.media_tokens(config):
        ids[ids == token] = 0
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
    return _Expected(config, findings, weights, batch, loss.item(), gradients)


def _compare(expected: _Expected, probe: Probe) -> Findings:
    config, findings, weights, batch, loss, gradients = expected
    engine = probe(config, findings, weights)
    # The first step keeps its activations. The next recomputes them, and finds short cuts for the last.
    for kept in (None, 0, 0):
        engine._runner.most = Most(kept)
        torch.default_generator.manual_seed(1)
        result = engine.step([batch])
        if result.skipped or not abs(result.loss - loss) <= 1e-5 * loss:
            raise _refusal(config, f"on a shrunken copy its loss is {result.loss:.6g}, not {loss:.6g}")
        for name, leaf in engine.state_dict()["optimizer"]["exp_avg"].items():
            ours = state.read(leaf)
            theirs = torch.zeros_like(ours) if gradients[name] is None else gradients[name]
            if not (ours - theirs).norm() <= 1e-3 * theirs.norm() + 1e-6 * result.grad_norm:
                raise _refusal(config, f"on a shrunken copy the gradient of {name} differs from autograd's")
    if engine.supports_packing:
        # Two examples in a row. Only the second has labels, so changing the first must not move the loss.
        first, row = torch.arange(12)[None] < 8, batch["input_ids"][:1]
        packed = {"position_ids": torch.arange(12)[None] % 8, "labels": row.masked_fill(first, -100)}
        losses = [engine.evaluate([packed | {"input_ids": each}]).loss for each in (row, row * ~first)]
        if not abs(losses[0] - losses[1]) <= 1e-5 * losses[0]:
            raise _refusal(config, "on a shrunken copy, examples packed into one row see each other")
    return findings
