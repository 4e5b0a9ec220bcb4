"""The cache of a frozen model's scores, as distillation uses it."""

import gc
import json
import shutil
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import tidemill
from cli_support import metrics, outcome
from tidemill._engine.engine import Engine
from tidemill._finetune import disk_space
from tidemill._finetune.metrics import Metrics
from tidemill._finetune.scores import cache
from tidemill._finetune.scores.plan import ScoringPlan
from train_support import put_all_on_disk, signal_after


@pytest.fixture(scope="module")
def teacher(make_model):
    return make_model(
        seed=1, hidden_size=48, num_hidden_layers=4, initializer_range=0.2, attention_dropout=0.5
    )


@pytest.fixture
def distill(train, teacher, monkeypatch):
    monkeypatch.setattr(cache, "_PIECE_TOKENS", 60)
    return lambda code=0, **changes: train(code, **{"objective": "distill", "teacher": teacher} | changes)


@pytest.fixture
def engines(monkeypatch):
    """Of each Engine that is made: what it trains and holds, and whether an earlier one was still alive."""
    made, real = [], Engine.__init__

    def make(engine, *arguments, **named):
        crowded = any(each.alive() for each in made)
        real(engine, *arguments, **named)
        memory, budget = engine._memory, engine._options._budget
        made.append(
            SimpleNamespace(
                alive=weakref.ref(engine._state),
                crowded=crowded,
                trained=sum(block.trainable for block in memory.blocks),
                slots=engine._pipeline.device_bytes,
                layers=sum(map(memory.sent_bytes, memory.blocks)),
                on_disk=budget.offload.disk_bytes if budget.offload else 0,
            )
        )

    monkeypatch.setattr(Engine, "__init__", make)
    gc.disable()  # The teacher must go without a collection that happens to come in time.
    yield made
    gc.enable()


def pieces(folder):
    return {path.relative_to(folder): path.read_bytes() for path in sorted(folder.glob("cache/*.scores/*"))}


def test_the_teacher_is_loaded_once_frozen_and_streamed_and_gone_before_the_student(
    distill, engines, data, device
):
    distill(steps=2, eval_data=data, device=device)
    teacher, student = engines
    assert teacher.trained == 0 < student.trained and not student.crowded
    assert 0 < teacher.slots < teacher.layers
    assert "its scores are cached" in distill(steps=3, eval_data=data, device=device).err
    assert [each.trained for each in engines[2:]] == [student.trained]


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora-on-disk"])
def test_stops_in_scoring_and_in_training_change_no_bit(
    distill, engines, data, out, tmp_path, monkeypatch, lora
):
    other = tmp_path / "other.jsonl"
    other.write_text("".join(json.dumps({"text": "the mill grinds " * n}) + "\n" for n in range(1, 6)))
    flags = {"data": [data, other], "data_weight": [2, 1], "eval_data": data, "eval_every": 1, "keep_best": 1}
    flags |= {"label_weight": 0.1} | ({"lora_rank": 2, "lora_dropout": 0.1} if lora else {})
    distill(out=tmp_path / "straight", **flags)
    if lora:
        put_all_on_disk(monkeypatch)
        flags["offload_dir"] = tmp_path / "state"

    signal_after(monkeypatch, cache.Scores, "write", 2)
    signal_after(monkeypatch, Metrics, "add_step", 2)
    assert "Stopped at step 0 of 4" in distill(143, **flags).out
    first = {path: path.stat().st_ino for path in out.glob("cache/*.scores/*")}
    assert len(first) == 2 < len(pieces(tmp_path / "straight"))
    (next(iter(first)).parent / ".killed.partial").mkdir()
    assert "Stopped at step 2 of 4" in distill(143, **flags).out
    assert first == {path: path.stat().st_ino for path in first}
    distill(**flags)
    assert pieces(out) == pieces(tmp_path / "straight")
    assert outcome(out) == outcome(tmp_path / "straight")
    assert [bool(each.on_disk) for each in engines[2:]] == [lora] * 4


def test_a_damaged_or_deleted_cache_is_made_again_from_the_original_model(distill, model, out, tmp_path):
    """The teacher is the model that the student began as, and the student has moved on."""
    distill(teacher=model, label_weight=0.5, steps=5, out=tmp_path / "straight")
    distill(teacher=model, label_weight=0.5, steps=3)
    whole = pieces(out)
    flipped, cut, swapped, sound = (out / name for name in list(whole)[:4])
    flipped.write_bytes(bytes(byte ^ (at == 100) for at, byte in enumerate(flipped.read_bytes())))
    cut.write_bytes(cut.read_bytes()[:5])
    shutil.copy(sound, swapped)
    assert "3 pieces of the teacher's cached scores" in distill(teacher=model, label_weight=0.5, steps=4).err
    assert pieces(out) == whole
    shutil.rmtree(out / "cache")
    assert f"computed from {model}" in distill(teacher=model, label_weight=0.5, steps=5).err
    assert pieces(out) == whole and outcome(out) == outcome(tmp_path / "straight")


def test_a_cache_that_goes_during_training_is_an_error_with_a_cure(distill, out, monkeypatch):
    monkeypatch.setattr(Metrics, "add_step", lambda *_: shutil.rmtree(next(out.glob("cache/*.scores"))))
    assert "the same command makes it again" in distill(1).err


def test_changes_on_resume(distill, train, teacher, make_model, data, out, tmp_path):
    held = {"eval_data": data}
    train(steps=1, **held)
    assert "--objective was sft and is now distill" in distill(1, **held).err
    distill(steps=2, accept_changes=True, **held)
    assert tidemill.load(out / "checkpoints", only=["run"])["run"]["held_out_since"] == 1
    assert "--top-k was 32 and is now 4" in distill(1, top_k=4, **held).err
    assert "--label-weight was 0 and is now 0.5" in distill(1, label_weight=0.5, **held).err

    moved = shutil.copytree(teacher, tmp_path / "moved")
    assert "its scores are cached" in distill(teacher=moved, steps=3, **held).err
    retrained = make_model(seed=2, hidden_size=48, num_hidden_layers=4)
    shutil.copy(retrained / "model.safetensors", moved)
    assert f"--teacher {moved} has other weights" in distill(1, teacher=moved, **held).err
    before = pieces(out)
    assert "remove it to free the space" in distill(teacher=moved, accept_changes=True, **held).err
    assert before.items() < pieces(out).items()
    assert tidemill.load(out / "checkpoints", only=["run"])["run"]["held_out_since"] == 3
    assert ["kl" in line for line in metrics(out)] == [False, True, True, True]


def test_the_teacher_must_fit_the_machine_only_while_scores_are_missing(distill, out, tmp_path, monkeypatch):
    distill(steps=3)
    monkeypatch.setattr(ScoringPlan, "problem", lambda _: "needs more")
    assert "needs more" in distill(1, out=tmp_path / "new").err and not (tmp_path / "new").exists()
    distill(steps=4)
    next(out.glob("cache/*.scores/*")).unlink()
    assert "needs more" in distill(1, steps=5).err


def test_runs_share_a_cache_dir_only_for_the_same_scores(distill, tmp_path):
    def scored(name, **changes):
        return (
            "is not loaded"
            not in distill(out=tmp_path / name, steps=1, cache_dir=tmp_path / "c", **changes).err
        )

    assert scored("first") and not scored("other-student", lr=0.1, label_weight=0.5, lora_rank=2)
    assert scored("k", top_k=4) and scored("dtype", dtype="bfloat16") and scored("tokens", seq_len=20)


def test_the_warnings_count_the_caches_space(distill, out, monkeypatch):
    monkeypatch.setattr(disk_space.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    said = distill(steps=1).err
    assert "the cached scores take" in said and "with the cached scores, may take" in said


def test_a_short_run_scores_only_what_it_reaches_and_grows_into_the_long_one(
    distill, data, out, tmp_path, monkeypatch
):
    """The mixture repeats examples of one source in an epoch, and leaves some of the other for the next."""
    other = tmp_path / "other.jsonl"
    other.write_text("".join(json.dumps({"text": "the mill grinds " * n}) + "\n" for n in range(1, 7)))
    monkeypatch.setattr(cache, "_PIECE_TOKENS", 1)  # An example each.
    flags = {"data": [data, other], "data_weight": [5, 1], "eval_fraction": 0.125, "batch_size": 7}
    flags |= {"eval_every": 1, "seed": 3}
    distill(steps=3, out=tmp_path / "straight", **flags)
    assert "only the data that this run reaches" in distill(steps=1, **flags).err
    assert 2 < len(pieces(out)) <= 2 + 7
    assert "only the data" not in distill(steps=3, **flags).err
    assert len(pieces(out)) == 16 and pieces(out) == pieces(tmp_path / "straight")
    assert outcome(out) == outcome(tmp_path / "straight")


def test_a_fall_back_that_reaches_further_scores_the_rest(distill, engines, out, monkeypatch):
    monkeypatch.setattr(cache, "_PIECE_TOKENS", 1)
    distill(steps=2, batch_size=1, save_every=1)
    file = max(out.glob("checkpoints/*step-2/*"), key=lambda path: path.stat().st_size)
    contents = bytearray(file.read_bytes())
    contents[len(contents) // 3] ^= 1
    file.write_bytes(contents)
    assert "resuming from step 1 of 3" in distill(steps=3, batch_size=3, accept_changes=True).err
    assert len(pieces(out)) == 1 + 3 + 3 and not any(each.crowded for each in engines)


def test_a_piece_is_as_the_manual_says(distill, out):
    distill(steps=1, top_k=3)
    contents = next(iter(pieces(out).values()))
    size = len(contents) - 8 - int.from_bytes(contents[-8:], "little")
    assert list(json.loads(contents[size:-8])) == ["checksum"]
    ends = np.frombuffer(contents, "<u8", 8)
    examples = next(n for n in range(1, 9) if 8 * n + 24 * int(ends[n - 1]) == size)
    records = np.frombuffer(contents[8 * examples : size], "<i4").reshape(-1, 2, 3)
    ids, values = records[:, 0], records[:, 1].copy().view("<f4")
    assert 0 <= ids.min() < ids.max() < 320 and (np.diff(values) <= 0).all() and (values < 0).all()
