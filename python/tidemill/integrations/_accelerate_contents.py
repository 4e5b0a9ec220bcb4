"""What `save_state` stores, under which keys, and how it is restored. See docs/accelerate.md."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper
from torch.nn import Module

from tidemill._checkpoint import files, pending
from tidemill._checkpoint.named import NamedFolders
from tidemill._state import optimizers, tree
from tidemill._state.extras import RngState
from tidemill._state.reader import read_at, read_tree
from tidemill.integrations import _deepspeed_state
from tidemill.integrations._accelerate_loaders import Position
from tidemill.integrations._accelerate_state import Accumulated, Replicas

_DEEPSPEED_SAVE_OPTIONS = ("client_state", "exclude_frozen_parameters")


def _numbered(name: str, values: Iterable[Any]) -> dict[str, Any]:
    return {f"{name}_{index}" if index else name: value for index, value in enumerate(values)}


class Contents:
    """What an Accelerator does not keep itself."""

    def __init__(self) -> None:
        self.wrappers: dict[int, Module] = {}  # By the id of the model in each.
        self._positions: dict[int, Position] = {}
        # By id, whether a backward pass has run since each optimizer's last step.
        self._unstepped: dict[int, bool] = {}

    def follow(self, accelerator: Any) -> None:
        self.follow_loaders(accelerator)
        for engine in accelerator._models if _has_engines(accelerator) else ():
            _deepspeed_state.refuse_unsupported(engine)

    def follow_loaders(self, accelerator: Any) -> list[Position]:
        for loader in accelerator._dataloaders:
            if id(loader) not in self._positions:
                self._positions[id(loader)] = Position(loader)
        return [self._positions[id(each)] for each in accelerator._dataloaders]

    def note_backward(self, accelerator: Any) -> None:
        for wrapper in () if _has_engines(accelerator) else accelerator._optimizers:
            optimizer = optimizers.innermost(wrapper)
            if id(optimizer) not in self._unstepped and hasattr(optimizer, "_optimizer_step_post_hooks"):
                optimizer.register_step_post_hook(self._note_step)
            self._unstepped[id(optimizer)] = True

    def _note_step(self, optimizer: Any, *_: Any) -> None:
        self._unstepped[id(optimizer)] = False

    def to_save(
        self, accelerator: Any, folder: Path, options: dict[str, Any], *, together: bool
    ) -> dict[str, Any]:
        """Runs the pre-hooks."""
        models = _run_save_hooks(accelerator, folder, together)
        state = self._beside_models(accelerator)
        state["progress"] = {"step": accelerator.step, "sync_gradients": accelerator.sync_gradients}
        is_accumulating = not accelerator.sync_gradients or any(self._unstepped.values())
        if _has_engines(accelerator):
            if is_accumulating:
                warnings.warn(
                    f"{folder} lacks the gradients that DeepSpeed has accumulated, so a resumed run will "
                    "differ; save when accelerator.sync_gradients is true",
                    stacklevel=3,
                )
            given = {name: options[name] for name in _DEEPSPEED_SAVE_OPTIONS if name in options}
            if unused := sorted(options.keys() - given.keys()):
                warnings.warn(f"save_state does not use {', '.join(unused)}", stacklevel=3)
            return (
                _numbered("deepspeed", (_deepspeed_state.capture(each, **given) for each in models)) | state
            )
        if is_accumulating:
            state["gradients"] = list(map(Accumulated, accelerator._models))
        state["replicas"] = list(map(Replicas, self.wrappers.values()))
        return _numbered("model", models) | state

    def _beside_models(self, accelerator: Any) -> dict[str, Any]:
        # A DeepSpeed engine holds its own optimizer, and the scheduler of its configuration.
        own = [] if _has_engines(accelerator) else accelerator._optimizers
        schedulers = (
            each for each in accelerator._schedulers if not isinstance(each, DeepSpeedSchedulerWrapper)
        )
        return {
            **_numbered("optimizer", (getattr(each, "optimizer", each) for each in own)),
            **_numbered("scheduler", (getattr(each, "scheduler", each) for each in schedulers)),
            **_numbered("dataloader", self.follow_loaders(accelerator)),
            **_numbered("custom", accelerator._custom_objects),
            **({} if accelerator.scaler is None else {"scaler": accelerator.scaler}),
            "rng": RngState(),
        }

    def restore(self, accelerator: Any, saves: NamedFolders, folder: Path, options: dict[str, Any]) -> None:
        """Runs the pre-hooks."""
        location = saves.locate(folder)
        pending.fence_all()  # Hooks may write to the models.
        # By key, whether it is an object. Every rank reads rank 0's, so all decide alike.
        saved = read_at(
            location,
            lambda reader: {
                key: isinstance(node, tree.Object) for key, node in tree.children(read_tree(reader)).items()
            },
        )
        options = {name: value for name, value in options.items() if name != "map_location"}
        models = [] if _is_sharded(accelerator) else list(accelerator._models)
        for hook in accelerator._load_model_state_pre_hook.values():
            hook(models, str(folder))
        name = "deepspeed" if _has_engines(accelerator) else "model"
        models_by_key = _numbered(name, accelerator._models if _is_sharded(accelerator) else models)
        state: dict[str, Any] = self._beside_models(accelerator) | {"progress": {}}
        _compare(folder, saved.keys() - {"replicas", "gradients"}, state, models_by_key)
        for key, model in models_by_key.items():
            if _has_engines(accelerator):
                _deepspeed_state.restore(model, location.path, key, ranks=saves.ranks, **options)
            elif _is_sharded(accelerator) or (saved[key] and not options):
                state[key] = model
            else:
                weights = read_at(location, files.loading("cpu", [key], 0))[key]
                model.load_state_dict(weights, **options)
        gradients = [] if _has_engines(accelerator) else list(map(Accumulated, accelerator._models))
        if "gradients" in saved:
            state["gradients"] = gradients
        saves.restore(location, state, partial=True)
        accelerator.step = state["progress"]["step"]
        accelerator.gradient_state._set_sync_gradients(state["progress"]["sync_gradients"])
        self._unstepped = dict.fromkeys(self._unstepped, False)
        if "gradients" in saved:
            self.note_backward(accelerator)
        else:
            for each in gradients:
                each.clear()


def _has_engines(accelerator: Any) -> bool:
    return bool(accelerator.distributed_type.value == "DEEPSPEED")


def _is_sharded(accelerator: Any) -> bool:
    """Accelerate then saves and loads the models whatever its hooks do."""
    return accelerator.distributed_type.value in ("FSDP", "DEEPSPEED")


def _compare(folder: Path, saved: set[str], state: dict[str, Any], models: dict[str, Any]) -> None:
    """Data loaders may come and go, as Accelerate allows. Nothing else may."""
    here = state.keys() | models.keys()
    problems = []
    for key in sorted(saved ^ here):
        problem = f"{key} is {'in the state, but not here' if key in saved else 'here, but not in the state'}"
        if key.startswith("dataloader"):
            state.pop(key, None)
            warnings.warn(f"{problem}, so it was not restored from {folder}", stacklevel=5)
        else:
            problems.append(problem)
    if problems:
        raise tree.Mismatch(
            f"cannot load {folder}: {'; '.join(problems)}. Prepare and register the same objects as the run "
            "that saved it, in the same order"
        )


def _run_save_hooks(accelerator: Any, folder: Path, together: bool) -> list[Any]:
    """Returns what the hooks have left to save: a model, or a dict of weights that they have changed."""
    models, hooks = accelerator._models, accelerator._save_model_state_pre_hook.values()
    weights = [] if _is_sharded(accelerator) or not hooks else [each.state_dict() for each in models]
    given = [(each, dict(each)) for each in weights]
    for hook in hooks:
        hook(models, weights, str(folder))
    if not given:
        return list(models)

    def model_of(left: dict[str, Any]) -> int | None:
        index = next((index for index, (each, _) in enumerate(given) if each is left), None)
        before = {} if index is None else given[index][1]
        is_whole = left.keys() == before.keys() and all(left[key] is before[key] for key in left)
        return index if is_whole else None

    # Hooks often act on the main process alone, whose weights are the ones that Accelerate saves.
    choice = [list(map(model_of, weights))]
    if together:
        broadcast_object_list(choice)
    return [
        models[index] if index is not None else _copied(weights[at]) if accelerator.is_main_process else None
        for at, index in enumerate(choice[0])
    ]


def _copied(weights: dict[str, Any]) -> dict[str, Any]:
    """Or else they would pass for DDP's parameters, which the ranks share out among themselves."""
    return {
        key: each.to("cpu", copy=True) if torch.is_tensor(each) else each for key, each in weights.items()
    }
