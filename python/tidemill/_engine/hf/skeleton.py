"""A transformers model without memory, and its parameters sorted into the blocks of the host state."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

from tidemill._core import Error
from tidemill._engine.hf import families
from tidemill._engine.hf.source import first_line


@dataclass
class Weight:
    """One parameter. Tied parameters are one Weight with several names, and the first is the one stored."""

    shape: torch.Size
    trainable: bool
    names: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]


def build_model(config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    """On the default device, and set to return nothing but logits."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        for flag in ("output_attentions", "output_hidden_states", "output_router_logits"):
            if getattr(part, flag, False):
                setattr(part, flag, False)
        part.return_dict = True
    attention = families.attention_implementation(config)
    try:
        return AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attention, trust_remote_code=False
        )
    except Exception as error:  # A family's constructor may raise anything at a config it dislikes.
        raise Error(f"cannot build a {config.model_type} language model: {first_line(error)}") from error


class Skeleton:
    """`blocks[0]` is all that lies outside the layers, and `blocks[i + 1]` is layer i."""

    def __init__(
        self, config: PreTrainedConfig, dtype: torch.dtype = torch.float32, freeze: Sequence[str] = ()
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise Error(f"expected a transformers config, found a {type(config).__name__}")
        self.config = config
        with torch.device("meta"):
            self.model = build_model(config, dtype)
        self._prefix, self.layers = find_layers(self.model)
        self.blocks: list[list[Weight]] = [[] for _ in range(len(self.layers) + 1)]
        self._sort_parameters()
        self._freeze(freeze)
        stored = self.model.state_dict()
        self.persistent_buffers = {
            name: value for name, value in self.model.named_buffers() if name in stored
        }

    @property
    def weights(self) -> list[Weight]:
        return [weight for block in self.blocks for weight in block]

    @property
    def feed_forwards(self) -> list[nn.Module]:
        """Every layer's, if all are known to treat each token alone. Routers must see a whole micro-batch."""
        if not families.is_tested(self.config):
            return []
        found: list[Any] = [layer.mlp for layer in self.layers]
        return [] if any(hasattr(module, "experts") for module in found) else found

    def block_of(self, name: str) -> int:
        inside = name.startswith(self._prefix)
        return int(name.removeprefix(self._prefix).partition(".")[0]) + 1 if inside else 0

    def assign(self, name: str, tensor: torch.Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        module = self.model.get_submodule(owner)
        (module._parameters if attribute in module._parameters else module._buffers)[attribute] = tensor

    def fresh_buffers(self) -> dict[str, torch.Tensor]:
        """Every buffer as the family initialises it, on the CPU. To be called before weights are assigned."""
        blanks = {}
        for name, buffer in self.model.named_buffers(remove_duplicate=False):
            # What checkpoints hold must not depend on the compute dtype.
            widen = name in self.persistent_buffers and buffer.is_floating_point()
            blanks[name] = _blank(buffer.shape, torch.float32 if widen else buffer.dtype)
        return self._initialise(blanks)

    def fresh_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Every parameter as the family initialises it, with one block in memory at a time."""
        for block in self.blocks:
            values = self._initialise({weight.name: _blank(weight.shape, torch.float32) for weight in block})
            while values:
                yield values.popitem()

    def _initialise(self, blanks: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        originals = {name: self.model.get_parameter_or_buffer(name) for name in blanks}
        # A module's parents take part too: GPT-2's attention rescales its own projection.
        involved = _with_parents(blanks)
        for name, module in self.model.named_modules():
            module._is_hf_initialized = name not in involved
        for name, blank in blanks.items():
            self.assign(name, blank)
        self.model.initialize_weights()
        for name, blank in blanks.items():
            self.assign(name, originals[name])
            if blank.numel() and blank.is_floating_point() and blank.max().isnan():
                raise Error(f"transformers does not say how to initialise {name} of {self.config.model_type}")
        return blanks

    def _sort_parameters(self) -> None:
        found: dict[int, Weight] = {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if not parameter.is_floating_point():
                raise Error(f"cannot train {self.config.model_type}: {name} is {parameter.dtype}")
            weight = found.get(id(parameter))
            if weight is None:
                weight = found[id(parameter)] = Weight(parameter.shape, parameter.requires_grad)
                self.blocks[self.block_of(name)].append(weight)
            elif self.block_of(weight.name) != self.block_of(name):
                raise Error(f"cannot train {self.config.model_type}: {weight.name} is also used as {name}")
            weight.names.append(name)

    def _freeze(self, patterns: Sequence[str]) -> None:
        weights = self.weights
        for pattern in patterns:
            matched = [weight for weight in weights if any(fnmatchcase(n, pattern) for n in weight.names)]
            if not matched:
                raise Error(
                    f"freeze pattern {pattern!r} matches no parameter; "
                    f"names look like {weights[0].name} and {weights[-1].name}, and * matches any text"
                )
            for weight in matched:
                weight.trainable = False
        if not any(weight.trainable for weight in weights):
            raise Error("every parameter is frozen, so there is nothing to train")


def find_layers(model: Any) -> tuple[str, list[nn.Module]]:
    """The decoder's layers, and what their parameters' names start with."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    candidates = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == count and count
    }
    if not candidates:
        raise Error(f"cannot train {model.config.model_type}: found no list of {count} decoder layers in it")
    # A vision tower, or a layer's experts, may be a list of the same length.
    decoder = set(model.get_decoder().modules())
    name = max(
        candidates,
        key=lambda name: (candidates[name] in decoder, sum(p.numel() for p in candidates[name].parameters())),
    )
    return name + ".", list(candidates[name])


def _blank(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return torch.full(shape, torch.nan if dtype.is_floating_point else 0, dtype=dtype, device="cpu")


def _with_parents(names: Iterable[str]) -> set[str]:
    return {name.rsplit(".", up)[0] for name in names for up in range(1, name.count(".") + 1)} | {""}
