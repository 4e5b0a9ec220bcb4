"""The part of a PEFT model that a Trainer's checkpoint stores: all that loading the base does not give."""

import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from tidemill import _core
from tidemill._checkpoint.ranks import Ranks
from tidemill._core import Error
from tidemill._engine.base import Base
from tidemill._state import shards, tree, wrappers
from tidemill._state.reader import read_tree
from tidemill.integrations import _trainer_frozen as frozen
from tidemill.integrations import _trainer_record as record

_EXTRA = "_extra_state"


def has_adapters(model: Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def base_of(model: Any) -> Any:
    """The transformers model inside a PeftModel. Any other model is its own."""
    return model.get_base_model() if has_adapters(model) and hasattr(model, "get_base_model") else model


class Adapters:
    """Made before Accelerate shards or casts the model, whose modules stay the same. Calls are collective.

    It goes by the modules' own tables, since a quantised base's `state_dict()` is slow and cannot be loaded.
    """

    def __init__(self, model: Any, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._slots: dict[str, tuple[Module, str]] = {}
        self._shards: dict[str, Any] = {}
        self._watch: frozen.Watch | None = None
        self._layers: list[tuple[Module, dict[str, Any]]] = []  # PEFT's dicts, with what they held.
        self._reshard()
        own, changing = self._survey()
        keys = self._file_keys()
        named = {name for each in keys.values() for name in (each or {}).values()}
        stored = ranks.decide(lambda: self._with_ties(own | changing | named | self._not_from_files()))
        self._stored: dict[str, None] = dict.fromkeys(stored)
        ranks.together(self._refuse_quantised)
        self._watched = [
            name
            for name, (module, _) in self._slots.items()
            if name not in self._stored and not frozen.is_quantised(module)
        ]
        base = base_of(model)
        configs = {name: record.settings(config) for name, config in model.peft_config.items()}
        origin = getattr(base, "name_or_path", "") or ""
        copies = {name for name in self._stored if ".original_module." in name}
        self._record = record.Record(
            Base(origin, frozen.digests(model, self._stored, ranks.rank)),
            configs,
            _active(model),
            keys,
            sorted((own | copies) - named),
            "base_model.model." if base is model else "",
        )
        self.text = self._record.to_text() if ranks.rank == 0 else None

    def begin(self) -> None:
        """Once the model is prepared and restored."""
        self._reshard()
        # After an evaluation FSDP2 may show gathered copies, which even its `reshard` can leave in place.
        parameters = (name for name, (module, key) in self._slots.items() if key in module._parameters)
        self._shards = {
            name: each for name, each in self.values(parameters).items() if shards.is_dtensor(each)
        }
        self._watch = frozen.Watch(self.values(self._watched))
        self._layers = [
            (each, dict(each._modules))
            for each in self._model.modules()
            if isinstance(each, torch.nn.ModuleDict) and any(name in each for name in self._record.configs)
        ]

    def follow_adapters(self) -> None:
        """Records which are active now. It refuses new ones, whose tensors a checkpoint would lack."""
        if self._model.peft_config.keys() != self._record.configs.keys() or any(
            table._modules != held for table, held in self._layers
        ):
            raise Error(
                "cannot save: an adapter was added, deleted or replaced after training began; add every "
                "adapter before calling train(), and reset one in place"
            )
        if (active := _active(self._model)) != self._record.active:
            self._record.active = active
            self.text = self.text and self._record.to_text()

    def take_in_changes(self) -> None:
        """From now on, stores the weights of the base that have been unfrozen or written to."""
        now = self.values(self._watched)
        found = {name for name, each in now.items() if each.requires_grad}
        found = (found | (self._watch.changed(now) if self._watch else set())).difference(self._stored)
        if not self._ranks.any(bool(found)):
            return
        if not self._ranks.alone:  # A write may show in only one rank's shard.
            everyones: list[Any] = [None] * self._ranks.size
            dist.all_gather_object(everyones, found)
            found = set().union(*everyones)
        self._stored |= dict.fromkeys(self._with_ties(found))
        warnings.warn(
            f"{len(found)} frozen weights, such as {min(found)}, have been unfrozen or changed, so "
            "checkpoints now store them beside the adapter",
            stacklevel=2,
        )

    @property
    def names(self) -> list[str]:
        return list(self._stored)

    def state_dict(self, names: Iterable[str]) -> dict[str, Any]:
        # Detaching a DTensor is slow, and it is stored the same without.
        return {
            name: value.detach() if type(value) is torch.nn.Parameter else value
            for name, value in self.values(names).items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            module, key = self._slots[name]
            if key == _EXTRA:
                module.set_extra_state(value)
            elif key in module._buffers and module._buffers[key] is not value:
                module._buffers[key] = value  # Parameters are always filled in place.

    def names_in(self, reader: _core.Reader, *, accept_changes: bool) -> list[str]:
        """What to restore, after checking that the checkpoint is of these adapters over this base."""
        self._reshard()
        root = read_tree(reader)
        if (saved := record.Record.of(reader, root)) is None:
            raise Error(
                f"cannot resume from {reader.path}: it holds a whole model, and this one has PEFT adapters; "
                "export it, load that as the base, and do not resume"
            )
        held = tree.children(tree.children(root).get("model"))
        problems = self._ranks.decide(lambda: self._differences(saved, held))
        _refuse_changes(reader.path, problems, accept_changes)
        self._stored |= dict.fromkeys(name for name in self._slots if name in held)
        return [name for name in self._stored if name in held or name not in saved.base.digests]

    def check_plain(self, path: str, *, accept_changes: bool) -> None:
        """The plain Trainer compares no settings when it loads its own checkpoint."""
        for adapter, here in self._record.configs.items():
            file = Path(path, "" if adapter == "default" else adapter, "adapter_config.json")
            if file.is_file():
                saved = json.loads(file.read_bytes())
                _refuse_changes(path, record.changed_settings(adapter, saved, here), accept_changes)

    def complete_plain(self, path: str) -> None:
        """Where other adapters lie in folders below it, the plain Trainer passes over the default one."""
        if any(Path(path).glob("*/adapter_config.json")) and Path(path, "adapter_config.json").is_file():
            self._model.load_adapter(path, "default", is_trainable="default" in self._record.active)

    def _differences(self, saved: record.Record, held: Iterable[str]) -> list[str]:
        here, found = self._record, []
        if (here.configs.keys(), here.active) != (saved.configs.keys(), saved.active):
            found.append(
                f"the adapters are {list(here.configs)} with {here.active} active here, and were "
                f"{list(saved.configs)} with {saved.active} active"
            )
        for name in here.configs.keys() & saved.configs.keys():
            found += record.changed_settings(name, saved.configs[name], here.configs[name])
        # A weight that is stored here has no digest, and one that has changed has an old one.
        now = {name: text for name, text in here.base.digests.items() if name not in self._stored}
        names = (here.base.digests.keys() | saved.base.digests.keys()).difference(held)
        if differing := [name for name in names if now.get(name) != saved.base.digests.get(name)]:
            found.append(saved.base.refusal(here.base.name, min(differing)))
        return found

    def _survey(self) -> tuple[set[str], set[str]]:
        """Fills the slots. Gives the adapters' own tensors, and the others that training may change."""
        own, changing = set(), set()
        tables: list[str] = []  # The prefixes of PEFT's dicts, which are keyed by adapter.
        for path, module in self._model.named_modules(remove_duplicate=False):
            prefix = record.canonical(f"{path}.") if path else ""
            tables = [each for each in tables if prefix.startswith(each.rpartition(".")[0])]
            if type(module).__name__ in ("ModuleDict", "ParameterDict", "BufferDict"):
                tables += (prefix + adapter for adapter in self._model.peft_config)
            keys = [key for key, each in (module._parameters | module._buffers).items() if each is not None]
            keys += [_EXTRA] * (type(module).get_extra_state is not Module.get_extra_state)
            for key in keys:
                if key in module._non_persistent_buffers_set:
                    continue
                self._slots[name := prefix + key] = module, key
                if any(f"{name}.".startswith(f"{each}.") for each in tables):
                    own.add(name)
                elif key in module._parameters:
                    changing.update([name] * module._parameters[key].requires_grad)
                elif not frozen.is_quantised(module):
                    changing.add(name)
        return own, changing

    def _embeddings(self) -> set[str]:
        """The names of the base's embeddings and output head, inside whatever PEFT has wrapped them in."""
        base, found = base_of(self._model), set()
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            if (layer := getattr(base, getter, lambda: None)()) is not None:
                inside = set(layer.modules())
                found |= {name for name, (module, _) in self._slots.items() if module in inside}
        return found

    def _not_from_files(self) -> set[str]:
        """Frozen weights that were drawn at random, so that the next run would have others."""
        weights = {
            name: module._parameters[key]
            for name, (module, key) in self._slots.items()
            if key in module._parameters and not frozen.is_quantised(module)
        }
        loaded = {name for name, each in weights.items() if getattr(each, "_is_hf_initialized", False)}
        found = weights.keys() - loaded if loaded else set()
        return found | (self._embeddings() if frozen.is_resized(base_of(self._model)) else set())

    def _file_keys(self) -> dict[str, dict[str, str] | None]:
        from peft import get_peft_model_state_dict

        blanks = {name: torch.empty(0, device="meta") for name in self._slots}
        name_of = {id(blank): name for name, blank in blanks.items()}
        found: dict[str, dict[str, str] | None] = dict.fromkeys(self._model.peft_config)
        for adapter, config in self._model.peft_config.items():
            if config.is_prompt_learning:  # PEFT would run its encoder, which may draw random numbers.
                continue
            try:
                chosen = get_peft_model_state_dict(self._model, dict(blanks), adapter, False, False)
            except (RuntimeError, IndexError, KeyError, ValueError):  # It wanted values.
                continue
            if all(id(each) in name_of for each in chosen.values()):
                found[adapter] = {key: name_of[id(each)] for key, each in chosen.items()}
        return found

    def _with_ties(self, names: set[str]) -> list[str]:
        values = self.values(name for name, (_, key) in self._slots.items() if key != _EXTRA)
        chosen = {id(values[name]) for name in names & values.keys()}
        return [name for name in self._slots if name in names or id(values.get(name)) in chosen]

    def _refuse_quantised(self) -> None:
        for name, value in self.values(self._stored).items():
            usable = type(shards.local(value)) in (torch.Tensor, torch.nn.Parameter)
            if isinstance(value, torch.Tensor) and not usable and not wrappers.is_wrapper(value):
                raise Error(
                    f"tidemill's Trainer cannot store {name}, which is a {type(value).__name__}; leave the "
                    "modules that you train or resize unquantised, with llm_int8_skip_modules"
                )

    def values(self, names: Iterable[str]) -> dict[str, Any]:
        found = {}
        for name in names:
            module, key = self._slots[name]
            table = module._parameters if key in module._parameters else module._buffers
            found[name] = module.get_extra_state() if key == _EXTRA else self._shards.get(name, table[key])
        return found

    def _reshard(self) -> None:
        """Makes FSDP2 drop its gathered copies, as it does for `state_dict`."""
        for module in self._model.modules() if hasattr(self._model, "reshard") else ():
            for hook in module._state_dict_pre_hooks.values():
                hook(module, "", False)


def _active(model: Any) -> list[str]:
    active = model.active_adapters
    return list(active() if callable(active) else active)


def _refuse_changes(path: str, problems: list[str], accepted: bool) -> None:
    if problems and not accepted:
        raise Error(
            f"cannot resume from {path}: {'; '.join(problems)}. If you mean that, pass "
            'checkpoint_options={"accept_changes": True}'
        )
    for problem in problems:
        warnings.warn(f"restoring {path}: {problem}", stacklevel=2)
