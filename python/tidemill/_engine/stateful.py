"""The Engine as a holder of state: saving, restoring and exporting, and the guards on its use."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig

from tidemill import _core
from tidemill._arguments import AcceptedChanges, accepted_changes
from tidemill._core import Error
from tidemill._engine import state
from tidemill._engine.adapter import Read
from tidemill._engine.gathering import write_on_first_rank
from tidemill._engine.hf import peft_files
from tidemill._engine.hf.export import export
from tidemill._engine.hf.origin import Origin
from tidemill._engine.hf.templates import Templates
from tidemill._engine.options import Options
from tidemill._engine.peers import Peers


class Stateful:
    """A part of `Engine`, which sets these attributes."""

    config: PreTrainedConfig
    _options: Options
    _ranks: Peers
    _state: state.HostState
    _pipeline: _core.Pipeline
    _templates: Templates
    _origin: Origin | None
    _restoring: bool
    _process: int
    _lock: threading.RLock

    @property
    def steps(self) -> int:
        """The number of updates applied, which leaves out skipped steps. Ask it after an interrupt."""
        return self._state.optimizer.steps

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, dtype: str | torch.dtype = "float32"
    ) -> None:
        """Writes a Hugging Face folder: after `from_pretrained`, the source's files with the new weights.

        That includes the source's tokenizer, unless the folder has one. A LoRA adapter is merged into the
        weights. With `group=`, every rank calls this and rank 0 writes. See docs/export.md.

        Args:
            folder: Is created if needed. A model in it is replaced, and other files are left alone.
            dtype: "float32", or "bfloat16" for half the size.
        Raises:
            Error: The folder cannot be written, or an update or a restore stopped half way.
        Example:
            engine.save_pretrained("my-model", dtype="bfloat16")
        """

        def write(values: Read, progress: Callable[[], object]) -> None:
            adapter = self._state.adapter
            if self._state.base and self._origin:
                self._state.base.spare(folder, self._origin.folder)
            peft_files.check_none_in(folder, merged=adapter is not None)
            read = adapter.merging(values) if adapter else values
            export(folder, self.config, read, dtype=dtype, origin=self._origin, progress=progress)

        with self._ranks.call("export"), self._exclusive():
            self._require_whole("export")
            write_on_first_rank(self._state, self._ranks, write)

    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Writes the LoRA adapter alone, in float32, for PEFT's `PeftModel.from_pretrained` or for `lora=`.

        With `group=`, every rank calls this and rank 0 writes.

        Args:
            folder: Is created if needed. An adapter in it is replaced, and other files are left alone.
        Raises:
            Error: The Engine has no adapter, the folder cannot be written, or an update stopped half way.
        Example:
            engine.save_adapter("my-adapter")
        """
        with self._ranks.call("save the adapter"), self._exclusive():
            adapter, base = self._state.adapter, self._state.base
            if adapter is None:
                raise Error("cannot save an adapter: this Engine was made without lora=; use save_pretrained")
            self._require_whole("save the adapter")
            write = partial(
                peft_files.save,
                folder,
                adapter,
                base=base.name if base else "",
                origin=self._origin,
                blank=self._state.blank,
            )
            write_on_first_rank(self._state, self._ranks, lambda values, _progress: write(values))

    def state_dict(self) -> dict[str, Any]:
        """Returns the weights, optimizer state and config as handles to the Engine's memory, not copies.

        With `group=` they are this rank's rows, which only a Checkpointer with the same group can save.

        Example:
            tidemill.save(engine.state_dict(), "engine.tide")
        """
        with self._exclusive():
            self._require_whole("save")
            return self._state.tree()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, accept_changes: AcceptedChanges = False
    ) -> None:
        """Loads the weights and the optimizer's state. The Engine keeps its own config and options.

        Args:
            state_dict: What `state_dict` returned, or `tidemill.load` read. Each rank takes its rows.
            accept_changes: The settings of the config that may differ from the saved ones, or True for any.
        Raises:
            Error: The model, `freeze`, the adapter's base, or a setting that changes the computation differs.
        Example:
            engine.load_state_dict(tidemill.load("engine.tide"), accept_changes=["rope_theta"])
        """
        accepted = accepted_changes(accept_changes)
        found = self._changes(state_dict, accepted) if isinstance(state_dict, Mapping) else []
        changes = [problem for _, problem in found]
        with self._exclusive(), torch.no_grad():
            self._state.load_tree(state_dict, changes, in_place=self._restoring)
            self._restoring = False

    def _restore_target(self) -> dict[str, Any]:
        """For the Checkpointer: the tree to decode into."""
        with self._exclusive():
            return self._state.tree()

    def _begin_restore(self) -> None:
        """For the Checkpointer: the Engine is unusable from here until `load_state_dict`."""
        with self._exclusive():
            self._state.optimizer.begin_overwrite()
            self._restoring = True

    def _changes(self, saved: Mapping[Any, Any], accepted: bool | tuple[str, ...]) -> list[tuple[str, str]]:
        """For the Checkpointer too, which asks before it reads any tensor."""
        return self._state.changes(saved, accepted, self.config, self._templates.model)

    def _with_own_config(self, tree: dict[str, Any]) -> dict[str, Any]:
        """For the Checkpointer, which has compared the configs before it read anything."""
        tree |= self._state.descriptions()
        return tree

    def _owns(self, handle: object) -> bool:
        return self._state.owns(handle)

    def _stays_torn_after(self, parts: list[dict[str, Any]]) -> bool:
        """For the Checkpointer: whether restoring only these parts would hide a failed update."""
        with self._exclusive():
            return not self._restoring and self._state.is_torn() and not self._state.is_all_in(parts)

    def _load_part(self, part: dict[str, Any]) -> dict[str, Any]:
        """For the Checkpointer, which has restored into a `state_dict()`, or into a dict in one."""
        self._begin_restore()
        tree = self._restore_target()
        if "config" in part:
            tree |= self._with_own_config(part)
        elif "step" in part:
            tree["optimizer"] |= part
        Stateful.load_state_dict(self, tree)
        return part

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise Error("an Engine cannot be used in a forked process: its state stays with the parent")
        with self._lock:
            if self._pipeline.running:
                raise Error("an Engine cannot be used from inside its own step, as by a signal handler")
            yield

    def _require_whole(self, action: str) -> None:
        if self._state.optimizer.torn:
            if failure := self._state.optimizer.failure:
                raise Error(f"cannot {action}: an update stopped half way: {failure}")
            cause = "a restore" if self._restoring else "an update"
            raise Error(
                f"cannot {action}: {cause} stopped half way, so the layers are from different steps; "
                "restore a checkpoint first"
            )
