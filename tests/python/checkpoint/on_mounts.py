"""What test_mounts.py runs with mounts.c preloaded. It prints what it saw as JSON."""

import json
import os
import sys
from pathlib import Path

import tidemill
from tidemill import Checkpointer, _core


def outcome(action):
    try:
        action()
    except tidemill.Error as error:
        return str(error)
    return "fine"


def use(mount):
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
