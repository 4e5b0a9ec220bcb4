import json
import subprocess
import sys

import fsspec
import pytest
import torch

import tidemill
from tidemill._cli import saved, verify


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
