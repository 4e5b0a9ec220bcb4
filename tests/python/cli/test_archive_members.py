"""An archive's list of members is parsed in Python, out of reach of the C++ fuzz target."""

import json
import os
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tidemill import _core

CONTENTS = b"tide"
SOUND = [
    ["folder", "", 0o755, 0, 0, ""],
    ["folder", "a", 0o755, 0, 0, ""],
    ["file", "a/b", 0o644, 0, 1, ""],
    ["file", "b", 0o644, 0, 0, ""],
    ["link", "a/c", 0o777, 0, 0, "b"],
]

_PARTS = ["a", "b", "c", "", ".", "..", "\0", "\x1b", "\udcff", "\ud800", "é", "\udcc3\udca9", "x" * 300]
PATHS = st.lists(st.sampled_from(_PARTS), max_size=3).map("/".join)
NUMBERS = st.sampled_from([-1, 0, 1, 2, 0o400, 0o4755, True, 2**31, 2**63 - 1, 1 - 2**63, 2**64, 0.5])
COLUMNS = [st.sampled_from(["file", "folder", "link"]), PATHS, NUMBERS, NUMBERS, NUMBERS, PATHS]
JUNK = st.recursive(st.none() | st.floats() | NUMBERS | PATHS, st.lists, max_leaves=4)


@st.composite
def edited_rows(draw):
    rows = [list(row) for row in SOUND]
    for _ in range(draw(st.integers(1, 3))):
        index, column = draw(st.integers(0, len(rows) - 1)), draw(st.integers(0, 5))
        match draw(st.sampled_from(["cell", "cell", "cell", "junk", "copy", "drop"])):
            case "cell":
                rows[index][column] = draw(COLUMNS[column])
            case "junk":
                rows[index][column] = draw(JUNK)
            case "copy":
                rows.append([rows[index][0], draw(PATHS), *rows[index][2:]])
            case "drop":
                del rows[index]
    return rows


@settings(max_examples=60, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(edited_rows())
@example(SOUND)
@example([None, {}])
def test_any_list_is_refused_in_one_line_or_unpacked_inside_the_output(command, tmp_path, rows):
    with tempfile.TemporaryDirectory(dir=tmp_path) as name:
        (source := Path(name, "source")).write_bytes(CONTENTS)
        archive, out = Path(name, "a.tide"), Path(name, "deep", "out")
        packer = _core.Packer(archive, "none", 1)
        packer.add(source, [_core.FileSpan("t", "uint8", [len(CONTENTS)])], lambda _: None)
        packer.finish(json.dumps(["archive", 1, rows], separators=(",", ":")))

        result, inspected = command("unpack", archive, out, "--threads", 1), command("inspect", archive)
        assert (inspected.out + inspected.err + result.err).replace("\n", "").isprintable()
        if result.code:
            assert rows != SOUND and (result.code, result.err.count("\n")) == (1, 1)
            assert inspected.code == 1 or "File name too long" in result.err
            assert sorted(os.listdir(name)) == ["a.tide", "source"]
            return
        assert inspected.code == 0
        assert sorted(os.listdir(name)) == ["a.tide", "deep", "source"] and os.listdir(out.parent) == ["out"]
        assert 1 + len([*out.rglob("*")]) == len(rows)
        for kind, member, _, _, tensors, target in rows:
            path = out / member
            assert path.resolve().is_relative_to(out) and path.is_symlink() == (kind == "link")
            if kind == "link":
                assert path.resolve() == out / target
            elif kind == "file":
                path.chmod(0o600)
                assert path.read_bytes() == CONTENTS * tensors
