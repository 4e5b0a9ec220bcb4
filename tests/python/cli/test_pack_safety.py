import json
import os
import signal
import subprocess
import sys

import pytest

import tidemill
from cli_support import everything
from tidemill import _core
from tidemill._archive import layout


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    for name in "ab":
        (tmp_path / "in" / name).write_bytes(os.urandom(5000))
    return tmp_path / "in"


@pytest.fixture
def archive(command, folder, tmp_path):
    assert command("pack", folder, tmp_path / "a.tide").code == 0
    return tmp_path / "a.tide"


def test_only_force_replaces(command, refused, folder, archive, tmp_path):
    (old := tmp_path / "old").mkdir()
    assert command("unpack", archive, old).code == 0  # An empty folder holds nothing to lose.
    (old / "stale").write_text("mine")
    assert "--force" in refused("pack", folder, archive)
    assert "--force" in refused("unpack", archive, old)
    assert command("unpack", archive, old, "--force").code == 0
    assert sorted(os.listdir(old)) == ["a", "b"]
    assert sorted(os.listdir(tmp_path)) == ["a.tide", "in", "old"]


def test_force_has_limits(refused, folder, archive, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    (tmp_path / "link").symlink_to(here)
    os.mkfifo(tmp_path / "pipe")
    assert "replace the input" in refused("pack", folder / "a", folder / "a", "--force")
    assert "replace the input" in refused("unpack", archive, tmp_path, "--force")
    assert "inside the input" in refused("pack", folder, folder / "new" / "a.tide", "--force")
    assert "it is a folder" in refused("pack", folder, here, "--force")
    assert "not a regular file" in refused("pack", folder, tmp_path / "pipe", "--force")
    assert "not a folder" in refused("unpack", archive, folder / "a", "--force")
    assert "never replaced" in refused("unpack", archive, tmp_path / "link", "--force")
    monkeypatch.chdir(here)
    assert "never replaced" in refused("unpack", archive, ".", "--force")


def test_mistaken_inputs_are_named(refused, folder, archive, tmp_path):
    tidemill.save({"a": 1}, tmp_path / "state.tide")
    out = tmp_path / "out"
    assert "No such file" in refused("pack", tmp_path / "absent", out)
    assert "local path" in refused("pack", folder, "memory://a.tide")
    assert "not a tidemill file" in refused("unpack", folder / "a", out)
    assert "is a folder" in refused("unpack", folder, out)
    assert "tidemill export" in refused("unpack", tmp_path / "state.tide", out)
    assert "tidemill unpack" in refused("export", archive, out)
    with pytest.raises(tidemill.Error, match="tidemill unpack"):
        tidemill.load(archive)


def test_damage_leaves_nothing_and_keeps_the_old_output(command, refused, folder, archive, tmp_path):
    data = bytearray(archive.read_bytes())
    data[8000] ^= 1
    archive.write_bytes(data)
    assert "of b@0 is damaged" in refused("unpack", archive, tmp_path / "new" / "parents" / "out")
    assert "damaged" in refused("unpack", archive, folder, "--force")
    assert command("verify", archive).code == 1


@pytest.mark.parametrize("change", [b"longer" * 1000, bytes(5000)])
def test_a_file_that_changes_fails_the_pack(command, folder, tmp_path, monkeypatch, change):
    spans = layout.spans

    def changing(*arguments):
        (folder / "a").write_bytes(change)
        os.utime(folder / "a", (1, 1))
        return spans(*arguments)

    monkeypatch.setattr(layout, "spans", changing)
    result = command("pack", folder, tmp_path / "a.tide")
    assert result.code == 1 and "written" in result.err
    assert os.listdir(tmp_path) == ["in"]


def row(kind, path, target="", tensors=0):
    return [kind, path, 0o644, 0, tensors, target]


ROOT = row("folder", "")


@pytest.mark.parametrize(
    "rows",
    [
        *([ROOT, row("file", name)] for name in ("../x", "{tmp}/x", "..", ".", "", "a//b", "a\0", "\ud800")),
        [ROOT, row("folder", "a"), row("folder", "a/.."), row("file", "a/../../x")],
        [ROOT, row("link", "a", ".."), row("file", "a/x")],
        [ROOT, row("link", "a", "{tmp}")],
        [ROOT, row("link", "a", ""), row("file", "a/x")],
        [ROOT, row("file", "a"), row("link", "a", "")],
        [row("link", "", "")],
        [row("file", ""), row("file", "a")],
        [row("file", "../x")],
        [ROOT, row("file", "a", tensors=1)],
        [ROOT, ["file", "a", 0o4755, 0, 0, ""]],
        [ROOT, *(row("folder", "/".join("a" * depth)) for depth in range(1, 102))],
        [ROOT, "a"],
        [],
    ],
)
def test_a_malformed_list_of_files_is_refused(command, refused, tmp_path, rows):
    text = json.dumps(["archive", 1, rows], separators=(",", ":")).replace("{tmp}", str(tmp_path))
    _core.Packer(tmp_path / "a.tide", "auto", 1).finish(text)
    assert "cannot read" in refused("unpack", tmp_path / "a.tide", tmp_path / "deep" / "out")
    assert command("verify", tmp_path / "a.tide").code == 1


def test_a_newer_archive_is_refused_by_name(refused, tmp_path):
    _core.Packer(tmp_path / "a.tide", "auto", 1).finish('["archive",3,{}]')
    assert "version 3" in refused("unpack", tmp_path / "a.tide", tmp_path / "out")


_CHILD = """
import os, resource, sys
from tidemill._cli import terminal
from tidemill._cli.main import main
{setup}
code = main(sys.argv[1:])
print([line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line][0], "torch" in sys.modules)
sys.exit(code)
"""


def in_child(*arguments, setup=""):
    return subprocess.run(
        [sys.executable, "-c", _CHILD.format(setup=setup), *map(str, arguments)],
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("setup", "code"),
    [
        *(
            (
                f"terminal._SECONDS_BETWEEN_LINES = 0; terminal.note = lambda _: os.kill(os.getpid(), {n})",
                128 + n,
            )
            for n in (int(signal.SIGINT), int(signal.SIGTERM))
        ),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))", 1),
    ],
    ids=["Ctrl-C", "SIGTERM", "no room"],
)
def test_an_interrupted_command_leaves_nothing(folder, archive, tmp_path, setup, code):
    before = everything(tmp_path)
    for arguments in (("pack", folder), ("unpack", archive)):
        result = in_child(*arguments, tmp_path / "out", setup=setup)
        assert result.returncode == code and "Traceback" not in result.stderr, result.stderr
        assert everything(tmp_path) == before


def test_a_large_tensor_streams_without_torch(tmp_path):
    size = 256 << 20
    header = json.dumps({"w": {"dtype": "F32", "shape": [256, size // 1024], "data_offsets": [0, size]}})
    with (tmp_path / "in").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(file.tell() + size)
    for arguments in (
        ("pack", tmp_path / "in", tmp_path / "a.tide", "--threads", 2),
        ("inspect", tmp_path / "a.tide"),
        ("verify", tmp_path / "a.tide"),
        ("unpack", tmp_path / "a.tide", tmp_path / "out", "--threads", 2),
    ):
        result = in_child(*arguments)
        peak_kib, torch_imported = result.stdout.split()[-2:]
        assert (result.returncode, torch_imported) == (0, "False")
        assert int(peak_kib) * 1024 < size / 2
    assert (tmp_path / "out").stat().st_size == (tmp_path / "in").stat().st_size
    (tmp_path / "out").unlink()
