"""A transformers model without memory, and its parameters sorted into the blocks of the host state."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch
from torch import nn
from transformers import PreTrainedConfig

from tidemill._core import Error
from tidemill._engine import lora
from tidemill._engine.adapter import Adapter
from tidemill._engine.hf.models import build_model, find_layers, sliceable_feed_forwards
from tidemill._engine.hf.peft_files import Request
from tidemill._engine.published import PLAIN, Published, plain

# In elements, so that each expanded weight starts where the fastest kernels want it.
_ALIGNMENT = 128
# A `freeze` pattern for a model that only scores. A user's patterns that freeze everything are a mistake.
EVERYTHING = "<every parameter>"


@dataclass
class Weight:
    """One parameter. Tied parameters are one Weight with several names, and the first is the one stored."""

    shape: torch.Size
    trainable: bool
    names: list[str] = field(default_factory=list)
    # If it is frozen and held as it was published. Otherwise it is held as float32.
    form: Published | None = None
    # Whether checkpoints hold it. If not, they refer to the base model for it.
    saved: bool = True
    merged_adapter: lora.Target | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    def expands(self, dtype: torch.dtype) -> bool:
        """Whether what crosses the link is not yet what the device computes with."""
        return self.merged_adapter is not None or not (self.form is None or self.form.is_plain(dtype))

    @property
    def expanded_elements(self) -> int:
        return -(-self.shape.numel() // _ALIGNMENT) * _ALIGNMENT


class Skeleton:
    """`blocks[0]` is all that lies outside the layers, and `blocks[i + 1]` is layer i."""

    def __init__(
        self,
        config: PreTrainedConfig,
        dtype: torch.dtype = torch.float32,
        freeze: Sequence[str] = (),
        request: Request | None = None,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise Error(f"expected a transformers config, found a {type(config).__name__}")
        self.config = config
        with torch.device("meta"):
            self.model = build_model(config, dtype)
        self._prefix, self.layers = find_layers(self.model)
        self.adapter = request.resolve(config, self.model) if request else None
        for target in self.targets:
            lora.add_factors(self.model, target)
        self.blocks: list[list[Weight]] = [[] for _ in range(len(self.layers) + 1)]
        self._sort_parameters()
        if self.adapter:
            self._freeze_base(self.adapter)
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
        return sliceable_feed_forwards(self.config, self.layers)

    @property
    def targets(self) -> Sequence[lora.Target]:
        return self.adapter.targets if self.adapter else ()

    @property
    def saves_frozen(self) -> bool:
        return all(weight.saved for weight in self.weights)

    def hold_as_published(self, forms: Mapping[str, Published]) -> None:
        """Frozen weights keep the form that they have in `forms`, if it is narrower than float32."""
        frozen = [weight for weight in self.weights if not weight.trainable]
        for weight in frozen:
            form = next((forms[name] for name in weight.names if name in forms), None)
            if form is None or (self.adapter and weight.saved):
                continue
            if form.is_plain(
                torch.bfloat16, torch.float16
            ):  # With the config's rows, if the vocabulary grew.
                weight.form = plain(form.parts[0].new_empty(weight.shape))
            elif form.scheme != PLAIN and form.shape == weight.shape:
                weight.form = form
        # As float32, quantised weights would make each checkpoint up to eight times the size of the model.
        if not self.adapter and any(weight.form and weight.form.scheme != PLAIN for weight in frozen):
            for weight in frozen:
                weight.saved = False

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

    def _freeze_base(self, adapter: Adapter) -> None:
        trained = set(adapter.keys.values())
        merged = {target.weight: target for target in adapter.targets if target.merged}
        for weight in self.weights:
            weight.trainable = weight.saved = not trained.isdisjoint(weight.names)
            weight.merged_adapter = merged.get(weight.name)
            if weight.merged_adapter and weight.trainable:
                raise Error(f"{weight.name} cannot be both a LoRA target and among modules_to_save")

    def _freeze(self, patterns: Sequence[str]) -> None:
        weights = self.weights
        if EVERYTHING in patterns:
            for weight in weights:
                weight.trainable = False
            return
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


def _blank(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return torch.full(shape, torch.nan if dtype.is_floating_point else 0, dtype=dtype, device="cpu")


def _with_parents(names: Iterable[str]) -> set[str]:
    return {name.rsplit(".", up)[0] for name in names for up in range(1, name.count(".") + 1)} | {""}
