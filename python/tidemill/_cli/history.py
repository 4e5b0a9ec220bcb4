"""When a checkpoint was saved, and what a `tidemill train` run says of it: its losses and its changes."""

import io
import os
import re
import struct
from datetime import UTC, datetime
from typing import IO, Any

from tidemill import Error
from tidemill._cli.saved import Saved
from tidemill._cli.terminal import warn
from tidemill._finetune.folder import MARK
from tidemill._finetune.metrics import whole_lines
from tidemill._state import tree
from tidemill._storage.location import locate
from tidemill._storage.object_store import ObjectStore

_LOSSES = ("loss", "eval_loss")

Facts = dict[str, Any]


def _number(node: object) -> float | None:
    match node:
        case tree.Value("float", [str(bits)]) if re.fullmatch("[0-9a-f]{16}", bits):  # NaN or an infinity.
            return float(struct.unpack(">d", bytes.fromhex(bits))[0])
        case float() | int():
            return float(node)
    return None


def describe_run(state: tree.Node) -> Facts:
    """`loss`, `eval_loss` and `changes`, or nothing if `tidemill train` did not save this state."""
    run = tree.children(tree.children(state).get("run"))
    if MARK not in run:
        return {}
    changes = [
        {"step": each["step"], "changes": [str(text) for text in tree.children(each.get("changes")).values()]}
        for each in map(tree.children, tree.children(run.get("changes")).values())
        if isinstance(each.get("step"), int)
    ]
    return {name: _number(run.get(name)) for name in _LOSSES} | {"changes": changes}


class History:
    """Looks up what the checkpoints under `path` do not record. What cannot be read is a warning."""

    def __init__(self, path: str) -> None:
        self._given = path.rstrip("/")
        self._store = None if locate(path).local else ObjectStore(self._given, {})
        self._logged: dict[int, Facts] | None = None

    def times(self, saved: Saved) -> Facts:
        """A rewrite replaces the manifest and renames the files. The time of the save is then not known."""
        time = self._committed(saved)
        if time is None or saved.is_file or saved.storage.exists(f"{saved.path}/rank-0.tide"):
            return {"time": time, "rewritten": None}
        return {"time": None, "rewritten": time}

    def _committed(self, saved: Saved) -> str | None:
        """The manifest is written last, to commit a checkpoint."""
        path = saved.path if saved.is_file else f"{saved.path}/manifest.tide"
        try:
            if self._store:
                found = self._store.modified(path)
            else:
                found = datetime.fromtimestamp(os.stat(path).st_mtime, UTC)
        except FileNotFoundError:  # Pruned a moment ago.
            return None
        except (Error, OSError, ValueError) as error:
            warn(f"the time of {saved.path} is not shown: {error}")
            return None
        return found.astimezone(UTC).isoformat(timespec="seconds") if found else None

    def missing_losses(self, saved: Saved, facts: Facts) -> Facts:
        """Release 1 kept a run's losses only in metrics.jsonl."""
        folder = saved.path.rpartition("/")[0]
        is_a_runs = "loss" in facts and not saved.is_file and folder.endswith("/checkpoints")
        if not is_a_runs or facts["loss"] is not None:
            return {}
        if self._logged is None:
            self._logged = {}
            try:
                self._logged = self._read_log(folder.removesuffix("/checkpoints"))
            except FileNotFoundError:  # Only the checkpoints were copied.
                return {}
            except (Error, OSError) as error:
                warn(f"losses are not shown: {error}")
        line = self._logged.get(facts["step"], {})
        return {name: _number(line.get(name)) for name in _LOSSES if facts[name] is None}

    def _read_log(self, run: str) -> dict[int, Facts]:
        """The losses of each step. The file may be long, so it is read once."""
        name = f"{run}/metrics.jsonl"
        file: IO[bytes]
        if self._store is None:
            file = open(name, "rb")  # noqa: SIM115
        else:
            # A store reaches only what lies below its URL, and `run` lacks any password that it has.
            url = self._given.removesuffix(self._store.url.removeprefix(run))
            size, read = ObjectStore(url, {}).open(name)
            file = io.BytesIO(read(0, size) if size else b"")
        with file:
            return {line["step"]: {key: line.get(key) for key in _LOSSES} for line in whole_lines(file)}
