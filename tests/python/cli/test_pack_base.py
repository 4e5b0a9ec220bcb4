"""`pack --base`, and what `unpack`, `verify` and `inspect` make of its archives."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tidemill import _core
from tidemill._archive import layout


def write(folder, *shards):
    folder.mkdir(parents=True, exist_ok=True)
    for number, shard in enumerate(shards):
        save_file(shard, folder / f"model-{number}.safetensors")
    return folder


def contents(root):
    return {path.relative_to(root): path.is_file() and path.read_bytes() for path in root.rglob("*")}


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    return {f"{name}.weight": torch.randn(64, 96, generator=generator).bfloat16() for name in "abc"}


def nudged(tensor):
    return (tensor.float() + 1e-4 * torch.randn(tensor.shape)).to(tensor.dtype)


BASE = weights(0)
TUNED = BASE | {name: nudged(BASE[name]) for name in ("a.weight", "b.weight")}


@pytest.fixture
def base(tmp_path):
    return write(tmp_path / "base", BASE)


@pytest.fixture
def tuned(tmp_path):
    folder = write(tmp_path / "tuned", *({name: tensor} for name, tensor in reversed(TUNED.items())))
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
def pack(command, tmp_path):
    """Packs, checks that it comes back, and gives the JSON with the notes."""

    def run(source, *flags):
        result = command("pack", source, tmp_path / "a.tide", "--force", "--json", *flags)
        assert result.code == 0, result.err
        assert command("unpack", tmp_path / "a.tide", tmp_path / "back", "--force").code == 0
        assert contents(tmp_path / "back") == contents(source)
        return json.loads(result.out) | {"notes": result.err}

    return run


@pytest.fixture
def archive(command, base, tuned, tmp_path):
    assert f"keep {base}" in command("pack", tuned, tmp_path / "a.tide", "--base", base).out
    return tmp_path / "a.tide"


def test_a_fine_tune_in_other_shards_costs_a_fraction(pack, base, tuned):
    facts = pack(tuned, "--base", base)
    assert (facts["base"], facts["matched_tensors"], facts["notes"]) == (str(base), 3, "")
    assert facts["stored_bytes"] < pack(tuned)["stored_bytes"] / 4


def test_each_chunk_takes_its_smallest_form(pack, tmp_path):
    # Wider than a tile, and over a batch, so that neither lines up with the rows.
    before = torch.randn(300, 4099)
    after = before.clone()
    after[:256, :1000] = 0
    after[-1, -1] += 1
    base = write(tmp_path / "base", {"w": before})
    assert pack(write(tmp_path / "tuned", {"w": after}), "--base", base)["stored_bytes"] < before.nbytes / 4
    assert pack(write(tmp_path / "tuned", {"w": before}), "--base", base)["stored_bytes"] < 700


@pytest.mark.parametrize(
    ("tensors", "said"),
    [
        (
            {name: each.float() for name, each in TUNED.items()},
            "for 3 of 3 tensors, such as a.weight, float32",
        ),
        (weights(1), "saved nothing"),
    ],
)
def test_a_base_that_saves_nothing_is_not_needed(pack, base, tmp_path, tensors, said):
    tuned = write(tmp_path / "tuned", tensors)
    facts = pack(tuned, "--base", base)
    assert said in facts["notes"] and facts["base"] is None
    written = (tmp_path / "a.tide").read_bytes()
    pack(tuned)
    assert (tmp_path / "a.tide").read_bytes() == written and b'["archive",1,' in written


def test_a_prefix_on_either_side_still_matches(pack, base, tmp_path):
    headed = {f"transformer.{name}": each for name, each in TUNED.items()} | {"head": torch.ones(3)}
    tuned = write(tmp_path / "tuned", headed)
    assert "for 1 of 4 tensors, such as head" in pack(tuned, "--base", base)["notes"]
    assert pack(base, "--base", tuned)["matched_tensors"] == 3


def test_the_models_of_a_pipeline_may_share_names(pack, tmp_path):
    for root in ("base", "tuned"):
        for seed in (1, 2):
            write(tmp_path / root / f"encoder_{seed}", weights(seed))
    assert pack(tmp_path / "tuned", "--base", tmp_path / "base")["ratio"] > 30


def test_the_base_may_move_and_be_sharded_anew(command, refused, base, tuned, archive, tmp_path):
    shutil.rmtree(base)
    assert f"needs its base, the model that was in {base}" in refused("unpack", archive, tmp_path / "out")
    moved = write(tmp_path / "moved", *({name: tensor} for name, tensor in BASE.items()))
    assert command("unpack", archive, tmp_path / "out", "--base", moved).code == 0
    assert contents(tmp_path / "out") == contents(tuned)


def test_the_base_may_be_a_file_or_a_cached_name(pack, refused, base, tuned, tmp_path, monkeypatch):
    assert pack(tuned, "--base", base / "model-0.safetensors")["matched_tensors"] == 3
    cached = tmp_path / "hub" / "models--harbour--tide"
    (snapshot := cached / "snapshots" / "abc").mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    (snapshot / "model.safetensors").symlink_to(base / "model-0.safetensors")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    assert pack(tuned, "--base", "harbour/tide")["base"] == str(snapshot)
    assert "Hugging Face cache" in refused("pack", tuned, tmp_path / "b.tide", "--base", "harbour/absent")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"a.weight": TUNED["a.weight"]}, "other values in 1 of the 3 tensors needed, such as a.weight"),
        ({"c.weight": -BASE["c.weight"]}, "other values in 1 of the 3 tensors needed, such as c.weight"),
        (
            {"b.weight": BASE["b.weight"].half()},
            "lacks 1 of the 3 tensors needed, such as b.weight, bfloat16",
        ),
    ],
)
def test_a_wrong_base_is_not_damage(command, refused, base, archive, tmp_path, change, said):
    write(base, BASE | change)
    error = refused("unpack", archive, tmp_path / "deep" / "out")
    assert "is not the base of" in error and said in error and "damaged" not in error
    result = command("verify", archive, "--base", base)
    assert result.code == 1 and result.out.startswith("unreadable: ") and said in result.out


def test_verify_and_inspect_say_what_is_needed(command, base, archive):
    assert command("verify", archive, "--base", base).code == 0
    shutil.rmtree(base)
    result = command("verify", archive)
    assert result.code == 0 and f"needs its base, which was in {base}" in result.out
    assert f"needs 3 tensors (36 KiB) of its base, which was in {base}" in command("inspect", archive).out
    facts = json.loads(command("inspect", archive, "--json").out)
    assert facts["base"] == {"path": str(base), "tensors": 3, "raw_bytes": 3 * 64 * 96 * 2}


def test_a_damaged_difference_is_found_without_the_base(command, refused, base, archive, tmp_path):
    data = bytearray(archive.read_bytes())
    data[data.index(b"differences") - 30] ^= 1  # In the last chunk.
    archive.write_bytes(data)
    for flags in ([], ["--base", base]):
        result = command("verify", archive, *flags)
        assert (
            result.code == 1 and result.out.startswith("damaged: ") and ":a.weight is damaged" in result.out
        )
    assert "damaged" in refused("unpack", archive, tmp_path / "out")


def test_the_base_is_never_the_input_or_the_output(refused, base, tuned, archive, tmp_path):
    for source, origin in [(tuned, tuned), (tuned, tmp_path), (base, base / "model-0.safetensors")]:
        assert "outside the input" in refused("pack", source, tmp_path / "b.tide", "--base", origin)
    assert "replace the base" in refused(
        "pack", tuned, base / "model-0.safetensors", "--base", base, "--force"
    )
    assert "replace the base" in refused("unpack", archive, base, "--force")


def test_what_cannot_be_a_base_is_refused(command, base, tuned, archive, tmp_path):
    os.truncate(base / "model-0.safetensors", 5000)
    for origin, said in [(archive, "unpack it first"), (base, "cut short"), ("s3://b/m", "local path")]:
        result = command("pack", tuned, tmp_path / "b.tide", "--base", origin)
        assert result.code == 1 and said in result.err and not (tmp_path / "b.tide").exists()


def test_a_base_that_changes_fails_the_pack(command, base, tuned, tmp_path, monkeypatch):
    spans = layout.spans
    monkeypatch.setattr(layout, "spans", lambda *each: os.utime(*base.iterdir(), (1, 1)) or spans(*each))
    result = command("pack", tuned, tmp_path / "a.tide", "--base", base)
    assert result.code == 1 and "changed meanwhile" in result.err and not (tmp_path / "a.tide").exists()


HASH = "0" * 32


@pytest.mark.parametrize(
    ("version", "rest"),
    [
        (1, []),
        (2, []),
        (2, [["/base", []]]),
        (2, [["/base", [[0, "w", HASH]]]]),
        (2, [["/base", [[1, "w", "0"]]]]),
        (2, [["base", [[1, "w", HASH]]]]),
    ],
)
def test_a_record_that_does_not_fit_is_damage(command, refused, base, tmp_path, version, rest):
    file = base / "model-0.safetensors"
    parts = layout.parts(file, file.stat().st_size)
    packer = _core.Packer(tmp_path / "a.tide", "auto", 1)
    bases = {1: _core.BaseTensor(file, parts[1].start, parts[1].size)}
    assert packer.add(file, layout.spans(parts, "m"), lambda _: None, bases) == [1]
    packer.finish(json.dumps(["archive", version, [["file", "", 0o644, 0, len(parts), ""]], *rest]))
    assert "base" in refused("unpack", tmp_path / "a.tide", tmp_path / "out", "--base", base)
    assert command("verify", tmp_path / "a.tide").out.startswith("damaged: ")
