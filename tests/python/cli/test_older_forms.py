"""`inspect`, `verify`, `export`, `convert` and `cost` on differences and thinned checkpoints."""

import json
import shutil
import signal
import threading
import time

import pytest
import torch
from safetensors.torch import load_file

import tidemill
from checkpoint.drifting import state_at, stored_bytes
from integration_support import assert_same
from tidemill import _core


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Steps 1 and 2 are thinned, and each up to 4 is a difference from a later one."""
    folder = tmp_path_factory.mktemp("older")
    with tidemill.Checkpointer(folder, keep=4, keep_weights=2, differences=True) as checkpointer:
        for step in range(1, 7):
            checkpointer.save(step, state_at(step), metric=step / 4)
            checkpointer.wait()
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


def at(folder, step):
    return folder / f"{step:06}-step-{step}"


def test_inspect_tells_each_form_and_counts_only_what_is_held(command, saved):
    facts = json.loads(command("inspect", saved, "--json").out)
    listed = facts["checkpoints"]
    assert [(each["metric"], each["thinned"]) for each in listed] == [(n / 4, n < 3) for n in range(1, 7)]
    assert [each["base"] for each in listed[2:]] == [at(saved, 4).name, at(saved, 5).name, None, None]
    assert [each["raw_bytes"] // (64 * 256) for each in listed] == [6, 6, 10, 10, 10, 10]
    assert [(bool(x["time"]), bool(x["rewritten"])) for x in listed] == [(n > 4, n < 5) for n in range(1, 7)]
    assert list(listed[0]["components"]) == ["weights"]
    assert facts["total"]["stored_bytes"] == sum(file.stat().st_size for file in saved.glob("*/rank-*"))
    printed = command("inspect", saved).out
    assert "metric" in printed and f"thinned, differences from {listed[0]['base']}" in printed


def test_a_difference_that_was_copied_out_says_what_it_lacks(command, saved, tmp_path):
    assert f"differences from {at(saved, 4).name}: a copy" in command("inspect", at(saved, 3)).out
    alone = shutil.copytree(at(saved, 3), tmp_path / "alone")
    assert json.loads(command("inspect", alone, "--json").out)["lacks"] == at(saved, 4).name
    assert f"it lacks its base {at(saved, 4).name}" in command("inspect", alone).out
    assert at(saved, 4).name in command("convert", alone, tmp_path / "new" / "whole").err
    assert list(tmp_path.iterdir()) == [alone]


@pytest.mark.parametrize("harm", ["flipped", "no file", "bad manifest", "no folder"])
def test_verify_names_all_that_one_file_takes_with_it(command, folder, harm):
    cause = at(folder, 5) / ("manifest.tide" if harm == "bad manifest" else "rank-0.tide")
    if harm == "no folder":
        shutil.rmtree(cause := at(folder, 5))
    elif harm == "no file":
        cause.unlink()
    else:
        data = bytearray(cause.read_bytes())
        for offset in range(40, len(data) * 9 // 10, 4096):
            data[offset] ^= 1
        cause.write_bytes(data)
    result = json.loads(command("verify", folder, "--json").out)
    damaged = [each["path"] for each in result["checked"] if each["status"] == "damaged"]
    assert result["damage"] == [{"path": str(cause), "checkpoints": damaged}]
    assert str(at(folder, 3)) in damaged and str(at(folder, 6)) not in damaged
    assert f"{cause} takes {len(damaged)} checkpoints with it:" in command("verify", folder).out
    if harm != "no folder":
        [alone] = json.loads(command("verify", at(folder, 5), "--json").out)["damage"]
        assert sorted(alone["checkpoints"]) == damaged


@pytest.mark.parametrize("step", [1, 3])
def test_export_reads_through_bases(command, saved, tmp_path, step):
    assert command("export", saved, tmp_path / "a.safetensors", "--step", step).code == 0
    found = load_file(tmp_path / "a.safetensors")
    assert_same({name: found[name] for name in ("weight", "frozen")}, state_at(step)["model"])


def test_convert_makes_a_checkpoint_that_loads_and_resumes_alone(command, folder, tmp_path):
    (at(folder, 3) / "notes.txt").write_text("mine")
    copy = tmp_path / "new" / "000001-step-3"
    assert "is of step 6" in command("convert", folder, copy).err
    result = command("convert", folder, copy, "--step", 3, "--json")
    assert json.loads(result.out)["not_copied"] == ["notes.txt"] and "notes.txt" in result.err
    assert "thinned" in command("convert", at(folder, 1), tmp_path / "thin").err
    assert "replaces nothing" in command("convert", folder, tmp_path / "thin").err
    shutil.rmtree(folder)
    assert_same(tidemill.load(copy), state_at(3))
    assert_same(tidemill.load(tmp_path / "thin", only=["model"])["model"], state_at(1)["model"])
    state = state_at(0)
    assert tidemill.Checkpointer(copy.parent).restore(state) == 3
    assert_same(state, state_at(3))


def test_convert_writes_to_and_reads_from_a_url(command, saved, url, tmp_path):
    assert command("convert", saved, url, "--step", 3).code == 0
    assert "replaces nothing" in command("convert", saved, url).err
    assert command("convert", url, tmp_path / "back").code == 0
    assert_same(tidemill.load(tmp_path / "back"), state_at(3))


@pytest.mark.parametrize("remote", [False, True])
def test_ctrl_c_stops_a_conversion_and_leaves_nothing(command, saved, tmp_path, monkeypatch, remote):
    import fsspec

    def interrupted(reader, storage, folder, proceed):
        copy_whole(reader, storage, folder, proceed)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while True:
            proceed()
            time.sleep(0.01)

    copy_whole = _core.copy_whole
    monkeypatch.setattr(_core, "copy_whole", interrupted)
    place = f"memory://{tmp_path.name}" if remote else tmp_path
    assert command("convert", saved, f"{place}/copy").code == 130
    assert not list(tmp_path.iterdir()) and not fsspec.filesystem("memory").find(tmp_path.name)


@pytest.mark.parametrize("step", [1, 3])
def test_convert_gives_pytorch_differences_and_what_thinning_left(command, saved, tmp_path, step):
    result = command("convert", saved, tmp_path / "a.pt", "--step", step)
    found, expected = torch.load(tmp_path / "a.pt", weights_only=True), state_at(step)
    assert_same(found["model"], expected["model"])
    if step == 1:
        assert "is left out: keep_weights has thinned" in result.err
    else:
        assert_same(found, expected)


def test_cost_measures_a_folder_and_predicts_its_size(command, saved):
    flags = ("cost", "--checkpoint", saved, "--keep", 6, "--keep-whole", 4)
    policies = json.loads(command(*flags, "--json").out)["policies"]
    assert policies["thinned_differences"]["stored_bytes"] == pytest.approx(stored_bytes(saved), rel=0.03)
    assert command(*flags).out.count(", measured") == 4
    assert "give the folder" in command("cost", "--checkpoint", at(saved, 1)).err


def test_cost_counts_the_newest_and_the_tiles_kept_whole(command):
    def shares(*flags):
        result = json.loads(command("cost", "--json", "--parameters", "405B", *flags).out)
        assert result["policies"]["whole"]["storage_cost"] == pytest.approx(result["lazy"]["storage_cost"])
        return [each["share"] for each in result["policies"].values()]

    whole, differences, thinned, both = shares()
    assert 1 / 3 / 4 < both < thinned < 0.5 < differences < whole == 1
    given = ("--difference-share", 0.8, "--thinned-share", 0.4, "--thinned-difference-share", 0.2)
    assert shares("--keep", 10, *given) == pytest.approx([1, 0.84, 0.58, 0.42])
    assert shares("--keep", 2, "--keep-whole", 1, *given) == pytest.approx([1, 1, 0.7, 0.7])
