"""What test_mounts.py runs with mounts.c preloaded. It prints what it saw as JSON."""

import ctypes
import json
import os
import sys
from pathlib import Path

import torch

import tidemill
from tidemill import Checkpointer, _core


def outcome(action):
    try:
        action()
    except tidemill.Error as error:
        return str(error)
    return "fine"


def write_much(disk):
    counts = {
        name: ctypes.c_int.in_dll(ctypes.CDLL(None), name) for name in ("overlapping_writes", "early_syncs")
    }
    for count in counts.values():
        count.value = 0
    values = torch.arange(9 << 20, dtype=torch.int32)
    seen = {"save": outcome(lambda: tidemill.save(values, disk / "a.tide", codec="none"))}
    seen["left"] = [torch.equal(tidemill.load(path), values) for path in disk.iterdir()]
    return seen | {name: count.value for name, count in counts.items()}


def use(mount):
    if mount.name.startswith("disk-"):
        return write_much(mount)
    seen = {}
    with Checkpointer(mount / "run", keep=2) as ckpt:
        for step, value in [(1, 1), (2, 2), (3, 0), (3, 3)]:
            ckpt.save(step, {"n": value})
    if mount.name != "smb":
        killed = _core.Folder(_core.Storage.local(), str(mount / "run"))
        Path(killed.begin(4), "manifest.tide").write_bytes(b"TIDEMILL")
        killed.unlock()
        older, newer = Checkpointer(mount / "two"), Checkpointer(mount / "two")
        older.save(1, {}).wait()
        seen["newer"] = outcome(lambda: newer.save(2, {}).wait())
        seen["older"] = outcome(lambda: older.save(3, {}).wait())
        seen["trainer"] = outcome(_core.Folder(_core.Storage.local(), str(mount / "trainer"), True).lock)
    seen["files"] = [outcome(lambda n=n: tidemill.save(n, mount / "files" / "a.tide")) for n in (1, 2)]
    return seen | {"left": os.listdir(mount / "files")}


if __name__ == "__main__":
    print(json.dumps({name: use(Path(sys.argv[1], name)) for name in sys.argv[2:]}))
