"""Mounted buckets and network file systems, as mounts.c simulates them for a child process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tidemill
from tidemill import Checkpointer

HERE = Path(__file__).parent
DISKS = ["plain", "unallocated", "buffered", "bad-write", "bad-sync", "fuse"]


@pytest.fixture(scope="module")
def mounts(tmp_path_factory):
    root = tmp_path_factory.mktemp("mounts")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", root / "mounts.so", HERE / "mounts.c"], check=True)
    preload = f"{root / 'mounts.so'} {os.environ.get('LD_PRELOAD', '')}"
    command = [sys.executable, "-W", "error::UserWarning", HERE / "on_mounts.py", root]
    command += ["gcsfuse", "mountpoint", "nfs", "smb"]
    command += [f"disk-{name}" for name in DISKS]
    printed = subprocess.check_output(command, env=os.environ | {"LD_PRELOAD": preload}, timeout=120)
    return root, json.loads(printed)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["gcsfuse", "mountpoint"])
def test_what_is_saved_without_renames_is_read_and_continued_from_an_ordinary_mount(mounts, name):
    run = mounts[0] / name / "run"
    marks = [".commit-by-manifest", ".lock"]
    assert sorted(os.listdir(run)) == [*marks, "000002-step-2", "000004-step-3", "000005-step-4"]
    assert sorted(os.listdir(run / "000004-step-3")) == ["manifest.tide", "rank-0.tide"]
    with Checkpointer(run, keep=2) as ckpt:
        assert ckpt.steps() == [2, 3]
        assert ckpt.load() == tidemill.load(run) == {"n": 3}
        (run / "000002-step-2" / "manifest.tide").unlink()  # As in the middle of a prune.
        with pytest.raises(tidemill.Error, match="has been pruned"):
            tidemill.load(run / "000002-step-2")
        ckpt.save(5, {"n": 5})
    assert sorted(os.listdir(run)) == [*marks, "000004-step-3", "000006-step-5"]


@pytest.mark.parametrize("name", ["nfs", "smb"])
def test_a_network_file_system_still_commits_by_rename(mounts, name):
    assert not (mounts[0] / name / "run" / ".commit-by-manifest").exists()
    assert Checkpointer(mounts[0] / name / "run").steps() == [2, 3]


@pytest.mark.parametrize("name", ["mountpoint", "nfs"])
def test_the_token_catches_a_second_writer_that_flock_lets_in(mounts, name):
    root, seen = mounts
    assert seen[name]["newer"] == "fine"
    assert "another writer has taken it over" in seen[name]["older"]
    assert Checkpointer(root / name / "two").steps() == [1, 2]


def test_the_trainers_folder_is_refused_where_folders_cannot_be_renamed(mounts):
    _, seen = mounts
    assert all("cannot rename a folder" in seen[name]["trainer"] for name in ("gcsfuse", "mountpoint"))
    assert seen["nfs"]["trainer"] == "fine"


def test_a_file_is_replaced_only_where_that_is_atomic(mounts):
    root, seen = mounts
    assert seen["gcsfuse"]["files"] == ["fine", "fine"]
    assert seen["mountpoint"]["files"][0] == "fine"
    assert "save under a new name" in seen["mountpoint"]["files"][1]
    assert [tidemill.load(root / name / "files/a.tide") for name in ("gcsfuse", "mountpoint")] == [2, 1]
    assert all(seen[name]["left"] == ["a.tide"] for name in ("gcsfuse", "mountpoint", "nfs", "smb"))


@pytest.mark.parametrize(
    ("name", "overlaps", "syncs_early"),
    [("plain", True, True), ("unallocated", False, True), ("fuse", False, False)],
)
def test_only_a_local_disk_gets_writes_side_by_side_and_early_syncs(mounts, name, overlaps, syncs_early):
    seen = mounts[1][f"disk-{name}"]
    assert (seen["save"], seen["left"]) == ("fine", [True])
    assert (seen["overlapping_writes"] > 0, seen["early_syncs"] > 0) == (overlaps, syncs_early)


def test_a_disk_that_refuses_direct_writes_gets_buffered_ones(mounts):
    assert mounts[1]["disk-buffered"]["left"] == [True]


@pytest.mark.parametrize("action", ["write", "sync"])
def test_one_failure_in_the_background_fails_the_save(mounts, action):
    seen = mounts[1][f"disk-bad-{action}"]
    assert seen["save"].startswith(f"cannot {action} ") and seen["save"].endswith("Input/output error")
    assert seen["left"] == []
