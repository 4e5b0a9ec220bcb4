"""A run's output folder. Nothing in it that somebody else wrote is changed or removed."""

import itertools
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tidemill import Error, _core
from tidemill._cli.terminal import note, to_json
from tidemill._cli.units import plural
from tidemill._finetune import bases
from tidemill._finetune.options import Options
from tidemill._storage.location import locate
from tidemill._storage.publish import publishing, sync

# The key that marks run.json, and a checkpoint's "run", as ours. Its value is their layout's version.
MARK = "tidemill_run"
VERSION = 1


def check_writable(folder: Path) -> None:
    """Creates nothing, so that a command that fails early leaves no empty folder."""
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}") from None


def _holds_anything(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)


class RunFolder:
    """The checkpoints' writer lock guards all of it: only reading and `mark` may come before that."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.model = path / "model"
        self.adapter = self.model / "adapter"
        self.cache = path / "cache"
        self.tensorboard = path / "tensorboard"
        self._marker = path / "run.json"

    def _read_marker(self) -> dict[str, Any]:
        try:
            marker = json.loads(self._marker.read_bytes())
        except (FileNotFoundError, IsADirectoryError, ValueError):
            return {}
        return marker if isinstance(marker, dict) and MARK in marker else {}

    def _write_marker(self, **entries: object) -> None:
        with publishing(self._marker, ".run.") as new:
            new.write_text(to_json({MARK: VERSION} | entries, indent=2) + "\n")

    def _has_our_checkpoint(self) -> bool:
        """True of a folder to which only a run's checkpoints were copied."""
        if not self.checkpoints.is_dir() or os.path.lexists(self._marker):
            return False
        from tidemill._checkpoint.checkpointer import Checkpointer

        try:
            with Checkpointer(self.checkpoints) as checkpointer:
                saved = checkpointer.load(only=["run"])
        except Error:
            return False
        return bool(saved) and isinstance(saved.get("run"), dict) and MARK in saved["run"]

    def check_ours(self) -> None:
        names = (self.checkpoints, self.metrics, self.model, self._marker)
        taken = [path.name for path in names if _holds_anything(path)]
        if taken and not self._read_marker() and not self._has_our_checkpoint():
            raise Error(
                f"{self.path} holds {' and '.join(taken)}, which tidemill train did not write; "
                "choose another --out"
            )

    def mark(self) -> None:
        """Comes before anything else is written, so that a folder is known as ours after any kill."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not self._read_marker():
            self._write_marker()

    def owns_model(self, folder: Path) -> bool:
        return folder.name == self.model.name and bool(self._read_marker())

    def check_no_model(self) -> None:
        if _holds_anything(self.model):
            raise Error(
                f"{self.path} holds a finished model but no checkpoint to go on from; choose another --out"
            )

    def _unused(self, stem: str) -> Path:
        names = (self.path / f"{stem}{number}" for number in itertools.count(1))
        return next(path for path in names if not os.path.lexists(path))

    def _committed(self) -> list[Any]:
        place = locate(self.checkpoints)
        return list(_core.Folder(place.storage, place.path).checkpoints())

    def _committed_paths(self) -> list[Path]:
        return [Path(each.path) for each in self._committed()]

    def remove_unneeded_bases(self) -> None:
        bases.remove_copies(self.checkpoints, self._committed_paths())

    def has_checkpoint(self) -> bool:
        return self.checkpoints.is_dir() and bool(self._committed())

    def roll_back(self, step: int) -> None:
        """Moves what came after `step` into a run folder of its own, where no resume or export can take it
        for this run's. The newest checkpoint goes first, so a kill leaves a run that is only shorter.
        """
        self._leave_mirror()
        later = [Path(each.path) for each in self._committed() if each.step > step]
        if not later:
            return
        aside = RunFolder(self._unused("rolled-back"))
        with publishing(aside.path, ".run.") as new:
            (new / self.checkpoints.name).mkdir(parents=True)
            for file in filter(Path.exists, (self._marker, self.metrics)):
                shutil.copy(file, new)
        bases.leave_copies(self._committed_paths(), later, aside.checkpoints)
        # A run that has been extended still has the model of its earlier end.
        if with_model := self._read_marker().get("export", {}).get("step", 0) > step and self.model.exists():
            self.model.rename(aside.model)
        for checkpoint in reversed(later):
            shutil.move(checkpoint, aside.checkpoints)
        for folder in (aside.checkpoints, aside.path, self.checkpoints, self.path):
            sync(folder)
        self.remove_unneeded_bases()
        moved = plural(len(later), "later checkpoint") + f" and all of {self.model}" * with_model
        note(f"moved {moved} to {aside.path}, which stays until you remove it")

    def _leave_mirror(self) -> None:
        """With a new run mark, a mirror that holds the old course is refused instead of resumed from."""
        for mark in list(self.checkpoints.glob(f"{_core.RUN_PREFIX}*")):
            mark.rename(mark.with_name(_core.RUN_PREFIX + secrets.token_hex(8)))
            sync(self.checkpoints)

    def begin(self, options: Options) -> None:
        """Records the flags, and that `model/` is no longer known to be the newest checkpoint's."""
        first = self.version_1_flags()
        self._write_marker(flags=options.flags(), model_files=self._model_files(), version_1_flags=first)

    def version_1_flags(self) -> dict[str, Any]:
        """The last that version 1 was given. Its checkpoints keep too little to be exported without them."""
        return dict(self._read_marker().get("version_1_flags", self.flags()))

    def flags(self) -> dict[str, Any]:
        return dict(self._read_marker().get("flags", {}))

    def places(self, given: str) -> list[Path]:
        """Where a path among the run's flags may lead now. The folder that it was relative to is not kept."""
        depths = [len(Path(flags.get("out", "")).parts) for flags in (self.version_1_flags(), self.flags())]
        parents = self.path.absolute().parents
        roots = [*(parents[depth - 1] for depth in depths if 0 < depth <= len(parents)), Path.cwd()]
        return list(dict.fromkeys(base / os.path.expanduser(given) for base in roots))

    def _model_files(self) -> list[str]:
        """What the last export wrote, which the next may not write again."""
        marker = self._read_marker()
        return list(marker.get("export", {}).get("files") or marker.get("model_files", ()))

    def sweep(self, caches_in_use: Iterable[Path]) -> None:
        """Removes what killed or refused commands left, but no whole scores, which may have taken hours."""
        in_use = {path.name for path in caches_in_use}
        ours = "[0-9a-f]" * 32
        caches = (f"cache/{ours}.tokens", f"cache/{ours}.*.partial", f"cache/{ours}.scores/.*.partial")
        for pattern in (*caches, ".run.*.partial", ".model.*partial", ".model.replaced"):
            for path in self.path.glob(pattern):
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                elif path.name not in in_use:
                    path.unlink(missing_ok=True)

    def has_export(self, step: int, dtype: str, *, merged: bool) -> bool:
        export = self._read_marker().get("export", {})
        current = (export.get("step"), export.get("dtype")) == (step, dtype)
        current = current and (not merged or "config.json" in export["files"])
        return current and all((self.model / name).exists() for name in export["files"])

    def export(self, write: Callable[[Path], None], step: int, dtype: str) -> None:
        with publishing(self.model, ".model.") as new:
            new.mkdir()
            write(new)
            files = sorted(path.relative_to(new).as_posix() for path in new.rglob("*"))
            if os.path.lexists(self.model):
                self._spare_foreign_model([*files, *self._model_files()])
        self._write_marker(**self._read_marker() | {"export": {"step": step, "dtype": dtype, "files": files}})

    def _spare_foreign_model(self, written: list[str]) -> None:
        if self.model.is_dir() and not self.model.is_symlink():
            ours = {*written, *(path.name for path in self.model.glob("model*.safetensors*"))}
            if all(path.relative_to(self.model).as_posix() in ours for path in self.model.rglob("*")):
                return
        kept = self.model.rename(self._unused("model.old"))
        note(f"{self.model} held files that this run did not write, so it is kept as {kept}")
