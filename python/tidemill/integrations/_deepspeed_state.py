"""A DeepSpeed engine's state under one key of a checkpoint, for every integration that meets an engine.

    refuse_unsupported(engine)                               # Before training.
    ckpt.save(step, {"deepspeed": capture(engine), ...})     # On every rank, with group=WORLD.
    client_state = restore(engine, folder, "deepspeed")      # On every rank.
    weights = consolidate(folder, "deepspeed")               # In any one process.

DeepSpeed's own code makes the state and applies it. Its CheckpointEngine is replaced meanwhile.
"""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist

from tidemill._checkpoint import pending
from tidemill._checkpoint.ranks import Ranks
from tidemill._checkpoint.steps import Torn
from tidemill._core import Error
from tidemill._state import optimizers
from tidemill._state.flatten import Flattened, Loadable
from tidemill._state.tree import Mismatch, uncompiled
from tidemill.integrations import _deepspeed_export, _deepspeed_fence
from tidemill.integrations._deepspeed_layout import MODEL, OPTIM, Saved, Source, reading, stored
from tidemill.integrations._deepspeed_support import refuse_unsupported

__all__ = ["capture", "consolidate", "loading", "refuse_unsupported", "restore"]

_READ_TIMEOUT_SECONDS = 3600.0
_NEGLIGIBLE = 1e-9  # In float32, one minus this is one.


def capture(
    engine: Any, client_state: Mapping[str, Any] | None = None, *, exclude_frozen_parameters: bool = False
) -> object:
    """A value to put under a top-level key of the state that every rank saves, with the world as its group.

    It reads the engine during each save, so it may be kept and saved again. It makes no collective call. This
    also installs the fence, so master weights, optimizer state and trainable parameters are saved lazily.
    As with DeepSpeed, only stage 3 keeps each rank's `client_state` and buffers; other stages keep rank 0's.
    `Checkpointer.restore` cannot fill this value: leave its key out, pass partial=True, and call `restore`.
    """
    refuse_unsupported(engine)
    _deepspeed_fence.install(engine)
    return DeepSpeedState(engine, client_state or {}, exclude_frozen_parameters)


class DeepSpeedState:
    def __init__(self, engine: Any, client_state: Mapping[str, Any], exclude_frozen: bool) -> None:
        self._engine, self._client_state, self._exclude_frozen = engine, client_state, exclude_frozen

    def state_dict(self) -> dict[str, Any]:
        engine, files = self._engine, _Files()
        if engine in _deepspeed_fence.changing:
            raise Torn(
                "cannot save the DeepSpeed engine: a step or a load is running or was cut short by an "
                "exception, so some parameters may be updated and others not. Save between steps"
            )
        _deepspeed_fence.begin_save(engine)
        stage = int(engine.zero_optimization_stage())
        changes = {
            "checkpoint_engine": files,
            "save_non_zero_checkpoint": True,
            "_copy_recovery_script": lambda _: None,
        }
        if stage == 3:
            changes["module_state_dict"] = _as_if_partitioned(engine.module_state_dict)
        else:  # DeepSpeed would make a second copy of each frozen parameter, on the host.
            changes["_get_param_fragment_func"] = torch.Tensor.detach
        with _changed(engine, changes):
            if stage == 3 or engine.global_rank == 0:
                engine._save_checkpoint("", "", self._client_state, self._exclude_frozen)
                # An object in either would come back as its state_dict, where DeepSpeed gives the object.
                scheduler = files.saved[MODEL][1]["lr_scheduler"]
                Flattened(Loadable({"client_state": dict(self._client_state), "lr_scheduler": scheduler}))
            if engine.save_zero_checkpoint:
                engine._save_zero_checkpoint("", "")
        if stage == 3:
            _warn_of_unsaved(engine, files.saved[MODEL][1])
        return stored(stage, files.saved)

    def load_state_dict(self, _: object) -> None:
        raise Error("a DeepSpeed engine is restored by its integration, and not by Checkpointer.restore")


def _warn_of_unsaved(engine: Any, model: dict[str, Any]) -> None:
    """Stage 3 stores a parameter only as a master weight, or as a frozen one."""
    optimized = {name for group in model["param_shapes"] for name in group}
    names = (
        name
        for each, name in engine.param_names.items()
        if each.requires_grad and getattr(each, "ds_numel", 0)
    )
    if unsaved := [name for name in names if name not in optimized]:
        warnings.warn(
            f"DeepSpeed does not save {', '.join(unsaved[:5])}: it requires a gradient, but the optimizer "
            "does not have it. Call requires_grad_(False) on it",
            stacklevel=2,
        )


def _as_if_partitioned(module_state_dict: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """DeepSpeed frees the parameters that are gathered, and gathers them again, which makes ranks wait."""

    def partitioned(**options: Any) -> dict[str, Any]:
        state = module_state_dict(keep_vars=True, **options)
        placeholders: dict[torch.dtype, torch.Tensor] = {}
        for name, value in state.items():
            if hasattr(value, "ds_id"):
                if value.dtype not in placeholders:
                    placeholders[value.dtype] = torch.empty(0, dtype=value.dtype, device="cpu")
                state[name] = placeholders[value.dtype]
            elif torch.is_tensor(value):
                state[name] = value.detach()
        return state

    return partitioned


def restore(
    engine: Any,
    source: Source,
    key: str,
    *,
    load_module_only: bool = False,
    load_module_strict: bool = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    custom_load_fn: Callable[..., Any] | None = None,
    ranks: Ranks | None = None,
) -> dict[str, Any]:
    """Restores the engine from what `capture` stored under `key`, and returns DeepSpeed's client state.

    Every rank calls it, with the same checkpoint: an open reader, one checkpoint's folder, or a folder whose
    last commit is meant. The options are those of `engine.load_checkpoint`. `load_module_only` restores the
    weights alone, and works on a checkpoint that `keep_weights` has thinned. After a save with
    `exclude_frozen_parameters`, pass `load_module_strict=False`. `ranks` spares a new connection.

    If any rank cannot read its part or does not match it, all raise, and the engine is unchanged.
    """
    refuse_unsupported(engine)
    pending.fence_all()
    whole = load_optimizer_states and not load_module_only
    ranks = ranks or Ranks(dist.group.WORLD, _READ_TIMEOUT_SECONDS)
    ranks.renew()
    files = ranks.together(
        lambda: reading(source, key, lambda saved: _read(engine, saved, load_module_only, whole))
    )
    shards = [str(rank) for rank in range(dist.get_world_size())]
    changes = {
        "checkpoint_engine": files,
        "load_universal_checkpoint": lambda: False,
        # DeepSpeed would look on the disk for both, and asserts that the first exists.
        "_get_all_ckpt_names": lambda *_: [os.devnull],
        "_get_all_zero_checkpoint_names": lambda *_: shards,
    }
    with loading(engine, whole), _changed(engine, changes):
        _, client_state = type(engine).load_checkpoint(
            engine,
            "",
            "",
            load_module_strict=load_module_strict,
            load_optimizer_states=load_optimizer_states,
            load_lr_scheduler_states=load_lr_scheduler_states,
            load_module_only=load_module_only,
            custom_load_fn=custom_load_fn,
        )
    return dict(client_state)


@contextmanager
def loading(engine: Any, whole: bool) -> Iterator[None]:
    """Around DeepSpeed's load_checkpoint. `whole` is whether that loads the optimizer's state."""
    was_torn = engine in _deepspeed_fence.changing
    _deepspeed_fence.changing.add(engine)
    yield
    if whole or not was_torn:
        _deepspeed_fence.changing.discard(engine)
    if whole and type(inner := optimizers.innermost(engine.optimizer)).__name__ == "DeepSpeedCPUAdam":
        _replay_bias_correction(inner)


def _replay_bias_correction(adam: Any) -> None:
    """Its C++ multiplies by the betas in each step, but rounds differently after a load: it calls pow()."""
    steps = max((int(state.get("step", 0)) for state in adam.state.values()), default=0)
    betas = adam.param_groups[-1]["betas"]
    if max(betas) ** steps < _NEGLIGIBLE:
        return
    nothing = [torch.zeros(1, dtype=torch.float32, device="cpu") for _ in range(4)]
    for step in range(1, steps + 1):
        adam.ds_opt_adam.adam_update(adam.opt_id, step, 0.0, *betas, 1.0, 0.0, True, *nothing)


def _read(engine: Any, saved: Saved, module_only: bool, moments: bool) -> "_Files":
    stage, rank, size = int(engine.zero_optimization_stage()), engine.global_rank, dist.get_world_size()
    needs_shards = stage == 3 or (engine.save_zero_checkpoint and not module_only)
    refusal = f"cannot restore {saved.path}: it was saved"
    cure = "convert it to a universal checkpoint, as docs/deepspeed.md describes"
    if 3 not in (stage, saved.stage):
        cure = f"pass load_module_only=True for the weights alone, or {cure}"
    if stage != saved.stage and (
        3 in (stage, saved.stage) or (0 in (stage, saved.stage) and not module_only)
    ):
        raise Mismatch(
            f"{refusal} with ZeRO stage {saved.stage}, and this engine has stage {stage}. "
            f"Use that stage, or {cure}"
        )
    if needs_shards and saved.ranks != size:
        raise Mismatch(
            f"{refusal} by {saved.ranks} ranks, and DeepSpeed cannot reshard it for {size}. "
            f"Start {saved.ranks} ranks, or {cure}"
        )
    files = _Files()
    files.loaded[os.devnull] = model = saved.read(rank if stage == 3 else 0, MODEL, moments=moments)
    if needs_shards:
        _expect_same_parameters(engine, model["param_shapes"], saved.path)
        for each in range(size) if engine.zero_elastic_checkpoint() else [rank]:
            files.loaded[str(each)] = saved.read(each, OPTIM, moments=moments)
    return files


def _expect_same_parameters(engine: Any, saved: list[dict[str, torch.Size]], path: str) -> None:
    """The shards are flat, and DeepSpeed would fill them from another model's if only the sizes agreed."""

    def listed(groups: list[dict[str, torch.Size]]) -> list[str]:
        return [
            f"{uncompiled(name)} {list(shape)} in group {index}"
            for index, group in enumerate(groups)
            for name, shape in group.items()
        ]

    for theirs, ours in zip_longest(
        listed(saved), listed(engine._get_zero_param_shapes()), fillvalue="nothing"
    ):
        if theirs != ours:
            raise Mismatch(
                f"cannot restore {path}: its optimizer has {theirs} where this engine's has {ours}. Use the "
                "same trainable parameters, parameter groups, sub_group_size and round_robin_gradients"
            )


def consolidate(
    source: Source, key: str, *, exclude_frozen_parameters: bool = False
) -> dict[str, torch.Tensor]:
    """The module's whole state_dict in float32, from what `capture` stored under `key`.

    It runs DeepSpeed's zero_to_fp32 in this one process, with no process group, and reads no optimizer
    moments. Tied weights share their memory. Parameters that the save excluded are missing.
    """
    return reading(
        source, key, lambda saved: _deepspeed_export.float32_weights(saved, exclude_frozen_parameters)
    )


class _Files:
    """The part of DeepSpeed's CheckpointEngine that moves the contents of files."""

    def __init__(self) -> None:
        self.saved: dict[str, tuple[str, Any]] = {}
        self.loaded: dict[str, Any] = {}

    def save(self, state_dict: dict[str, Any], path: str) -> None:
        part = MODEL if path.endswith(f"{MODEL}.pt") else OPTIM
        if part in self.saved:
            raise Error(f"cannot save DeepSpeed's state: it has an unexpected file, {path}")
        self.saved[part] = os.path.basename(path), state_dict

    def load(self, path: str, map_location: object = None) -> Any:
        return self.loaded[path]


@contextmanager
def _changed(engine: Any, changes: Mapping[str, object]) -> Iterator[None]:
    """Sets attributes of this one engine for a while."""
    attributes = vars(engine)
    before = {name: attributes[name] for name in changes if name in attributes}
    attributes.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del attributes[name]
        attributes.update(before)
