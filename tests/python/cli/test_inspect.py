import json
import math
import os
import shutil
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import fsspec
import pytest
import torch

import tidemill
from tidemill._cli import saved, verify
from tidemill._storage.object_store import ObjectStore


@pytest.fixture
def run(tmp_path):
    """Three checkpoints, of which the last follows a rollback."""
    model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.Linear(96, 32))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(8, 64)).square().sum().backward()
    optimizer.step()
    state = {"a": model, "b": optimizer, "c": tidemill.Gradients(model), "d": tidemill.RngState()}
    with tidemill.Checkpointer(tmp_path / "run") as checkpointer:
        for step in (10, 20, 15):
            checkpointer.save(step, state)
    return tmp_path / "run"


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def test_inspect_gives_steps_and_components(command, run):
    facts = json.loads(command("inspect", run, "--json").out)
    assert [each["step"] for each in facts["checkpoints"]] == [10, 20, 15]
    weights = 4 * (65 * 96 + 97 * 32)
    raw = {name: each["raw_bytes"] for name, each in facts["components"].items()}
    assert (raw["weights"], raw["gradients"], raw["moments"]) == (weights, weights, 2 * weights + 4 * 4)
    assert sum(raw.values()) == facts["raw_bytes"]
    assert facts["stored_bytes"] == (run / "000003-step-15" / "rank-0.tide").stat().st_size
    assert facts["components"]["weights"]["ratio"] > 1.1

    text = command("inspect", run).out
    assert "000001-step-10" in text and "step 15, 1 rank" in text and "float32[96, 64]" in text
    assert "a/1.bias" not in text and "a/1.bias" in command("inspect", run, "--all").out


def test_plain_dicts_are_sorted_by_their_keys(command, tmp_path):
    state = {
        "model": {"w": 0},
        "optimizer": {"exp_avg": {"x.weight": 0}},
        "grads": {"x.bias": 0},
        "\x1b[2J": 0,
    }

    def fill(node):
        return {key: fill(child) for key, child in node.items()} if node else torch.ones(2)

    tidemill.save(fill(state), tmp_path / "a.tide")
    tensors = json.loads(command("inspect", tmp_path, "--json").out)["tensors"]
    assert [each["component"] for each in tensors] == ["weights", "moments", "gradients", "other"]
    assert "\x1b" not in command("inspect", tmp_path / "a.tide").out


def test_inspect_lists_the_files_of_an_archive(command, model, tmp_path):
    command("pack", model, tmp_path / "a.tide")
    files = json.loads(command("inspect", tmp_path / "a.tide", "--json").out)["files"]
    assert {each["name"]: each["raw_bytes"] for each in files} == {
        file.name: file.stat().st_size for file in model.iterdir()
    }
    assert "model.safetensors" in command("inspect", tmp_path / "a.tide").out


def test_verify_names_all_the_damage(command, run):
    assert (result := command("verify", run)).code == 0 and result.out.count("ok: ") == 3
    file = run / "000001-step-10" / "rank-0.tide"
    flip(file, file.stat().st_size // 2)
    flip(file, file.stat().st_size // 5)
    (run / "000003-step-15" / "rank-0.tide").unlink()
    result = command("verify", run, "--json")
    first, second, third = json.loads(result.out)["checked"]
    assert (result.code, first["status"], second["status"], third["status"]) == (
        1,
        "damaged",
        "ok",
        "damaged",
    )
    assert len(set(first["problems"])) == 2 and all(f"{file}: chunk 0 of " in p for p in first["problems"])
    assert "missing" in third["problems"][0] and third["step"] == 15

    result = command("inspect", run)
    assert result.code == 1 and "unreadable" in result.out and "step 20, 1 rank" in result.out


def test_verify_notices_a_change_to_any_byte(tmp_path):
    with tidemill.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"w": torch.arange(9.0), "n": 3})
    (checkpoint,) = saved.find(str(tmp_path))
    assert verify.check(checkpoint).status == "ok"
    for file in (tmp_path / "000001-step-1").iterdir():
        for offset in range(file.stat().st_size):
            flip(file, offset)
            assert verify.check(checkpoint).status == "damaged", (file.name, offset)
            flip(file, offset)


@pytest.mark.parametrize("name", ["inspect", "verify"])
def test_a_path_without_checkpoints_fails(command, tmp_path, name):
    (tmp_path / "notes.txt").write_text("These are not the bytes of a checkpoint.")
    for path, cause in (("", "holds no checkpoint"), ("absent", "No such"), ("notes.txt", "not a tidemill")):
        result = command(name, tmp_path / path)
        assert result.code == 1 and cause in result.out + result.err


def test_the_tools_do_not_import_torch(run, tmp_path):
    script = (
        "import sys; from tidemill._cli.main import main; run, out = sys.argv[1:]\n"
        "assert [main(['inspect', run]), main(['verify', run]), main(['export', run, out])] == [0, 0, 0]\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, run, tmp_path / "out"], check=True)


def test_the_tools_read_urls(command, run, tmp_path):
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    command("pack", run, tmp_path / "a.tide")
    for file in tmp_path.rglob("*.tide"):
        memory.pipe(f"{url}/{file.relative_to(tmp_path)}", file.read_bytes())
    try:
        assert json.loads(command("inspect", f"{url}/run", "--json").out)["step"] == 15
        assert command("verify", f"{url}/run").out.count("ok: ") == 3
        assert "4 tensors" in command("export", f"{url}/run", tmp_path / "weights").out
        assert command("unpack", f"{url}/a.tide", tmp_path / "back").code == 0
        assert command("verify", tmp_path / "back").out.count("ok: ") == 3
    finally:
        memory.rm(url, recursive=True)


def save_run(folder, *records):
    with tidemill.Checkpointer(folder / "checkpoints", keep=9) as checkpointer:
        for record in records:
            checkpointer.save(record["step"], {"w": torch.ones(2), "run": {"tidemill_run": 1} | record})


def log_of(losses):
    return "".join(json.dumps({"step": step, "loss": loss}) + "\n" for step, loss in losses.items())


def column(command, path, key):
    result = command("inspect", path, "--json")
    assert (result.code, result.err) == (0, "")
    return [each[key] for each in json.loads(result.out)["checkpoints"]]


def test_inspect_gives_the_time_of_any_checkpoint_or_file(command, run, tmp_path):
    noon = datetime(2024, 3, 1, 12).astimezone()
    tidemill.save({"run": {"loss": 1.0}}, tmp_path / "a.tide")
    for file in (run / "000001-step-10" / "manifest.tide", tmp_path / "a.tide"):
        os.utime(file, (0, noon.timestamp()))
    first, _, last = map(datetime.fromisoformat, column(command, run, "time"))
    assert first == noon and abs(last.timestamp() - time.time()) < 60
    for path in (run, run / "000001-step-10", tmp_path / "a.tide"):
        text = command("inspect", path).out
        assert "2024-03-01 12:00:00" in text and "loss" not in text


def test_inspect_gives_a_runs_losses_and_changes(command, tmp_path):
    changes = [{"step": 2, "changes": ["--lr was 0.1 and is now 0.01", "--data \x1b[2J"]}]
    save_run(
        tmp_path,
        {"step": 1, "loss": math.nan, "eval_loss": None},
        {"step": 2, "loss": 2.5, "eval_loss": None},
        {"step": 3, "loss": 1.5, "eval_loss": 1.75, "changes": changes},
    )
    (tmp_path / "metrics.jsonl").write_text(log_of({1: 9.0, 2: 9.0, 3: 9.0}))
    assert column(command, tmp_path, "loss") == [None, 2.5, 1.5]
    assert column(command, tmp_path, "eval_loss") == [None, None, 1.75]
    assert json.loads(command("inspect", tmp_path, "--json").out)["changes"] == changes

    table = command("inspect", tmp_path).out.splitlines()
    assert table[0].split()[:5] == ["step", "saved", "loss", "held-out", "loss"]
    assert "nan" in table[1].split() and "2.5000" in table[2] and "1.7500" in table[3]
    for path in (tmp_path, tmp_path / "checkpoints" / "000003-step-3"):
        text = command("inspect", path).out
        assert (
            ", loss 1.5000, held-out loss 1.7500\nchanged at step 2: --lr was 0.1 and is now 0.01\n" in text
        )
        assert "changed at step 2: --data \\x1b[2J" in text


def test_the_losses_of_release_1_come_from_its_log(command, tmp_path):
    run = shutil.copytree(Path(__file__).parents[2] / "fixtures/version-1/train/killed", tmp_path / "run")
    line = json.loads((run / "metrics.jsonl").read_text().splitlines()[3])
    for path in (run, run / "checkpoints", run / "checkpoints" / "000001-step-4"):
        assert column(command, path, "loss") == [line["loss"]]
        assert column(command, path, "eval_loss") == [line.get("eval_loss")]
    (run / "metrics.jsonl").write_text(log_of({3: 1.0}))
    assert column(command, run, "loss") == [None]
    (run / "metrics.jsonl").unlink()
    assert column(command, run, "loss") == [None]
    (run / "metrics.jsonl").mkdir()
    result = command("inspect", run)
    assert result.code == 0 and "warning: losses are not shown" in result.err


@pytest.mark.parametrize("kind", ["memory", "s3"])
def test_times_and_losses_at_a_url(command, tmp_path, request, kind):
    save_run(tmp_path, {"step": 2})
    (tmp_path / "metrics.jsonl").write_text(log_of({2: 2.0}))
    url = request.getfixturevalue("url") if kind == "s3" else f"memory://{tmp_path.name}"
    for file in (tmp_path / "metrics.jsonl", *tmp_path.rglob("*.tide")):
        upload = ObjectStore(url, {}).create(f"{url}/{file.relative_to(tmp_path)}")
        upload.append(file.read_bytes())
        upload.finish()
    for path in (url, f"{url}/checkpoints/000001-step-2/"):
        assert column(command, path, "loss") == [2.0]
        (saved_at,) = column(command, path, "time")
        assert abs(datetime.fromisoformat(saved_at).timestamp() - time.time()) < 60
