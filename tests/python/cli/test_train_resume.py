import json
import shutil

import pytest

from cli_support import metrics, outcome, weights
from tidemill._cli.main import main


@pytest.fixture(scope="module")
def finished_run(train_flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    assert main(train_flags(out=out, save_every=2)) == 0
    return out


@pytest.fixture
def out(finished_run, tmp_path):
    """A copy of a run that has finished four steps."""
    return shutil.copytree(finished_run, tmp_path / "moved run")


def written(out):
    paths = [out / "metrics.jsonl", *out.glob("model/*"), *out.glob("checkpoints/*/*")]
    return {path: path.stat().st_mtime_ns for path in paths}


def test_a_finished_run_says_so_and_changes_nothing(train, out):
    before = written(out)
    assert "Already finished at step 4" in train().out
    assert written(out) == before


def test_a_lost_model_is_exported_again(train, finished_run, out):
    (out / "model/model.safetensors").unlink()
    train()
    assert outcome(out) == outcome(finished_run)


def test_more_steps_give_what_a_longer_run_would_though_everything_moved(train, model, data, out, tmp_path):
    moved_model = shutil.copytree(model, tmp_path / "elsewhere")
    moved_data = tmp_path / "resaved.json"
    moved_data.write_text(json.dumps([json.loads(line) for line in data.read_text().splitlines()]), "utf-16")
    result = train(steps=7, model=moved_model, data=moved_data, keep=1, save_every="1h")
    assert "was to have 4 steps and now has 7" in result.err and "resuming from step 4" in result.err
    train(steps=7, out=tmp_path / "longer")
    assert outcome(out) == outcome(tmp_path / "longer")
    assert len(list(out.glob("cache/*"))) == 1


def test_the_checkpoints_alone_are_enough_to_resume(train, out, tmp_path):
    shutil.copytree(out / "checkpoints", tmp_path / "other/checkpoints")
    train(steps=5, out=tmp_path / "other")
    train(steps=5)
    assert weights(tmp_path / "other/model") == weights(out / "model")


def test_a_damaged_newest_checkpoint_costs_only_its_steps(train, finished_run, out):
    newest = max(out.glob("checkpoints/*4*/*"), key=lambda path: path.stat().st_size)
    damaged = bytearray(newest.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    newest.write_bytes(damaged)
    shutil.rmtree(out / "model")
    assert "resuming from step 2" in train().err
    assert outcome(out) == outcome(finished_run)


def test_a_longer_run_does_not_warm_up_again(train, tmp_path):
    for steps in (4, 12):
        train(out=tmp_path / "other", steps=steps, warmup="50%")
    assert [line["lr"] for line in metrics(tmp_path / "other")] == [0.005] + [0.01] * 11


def test_files_that_a_user_put_beside_the_model_are_kept(train, out):
    (out / "model/README.md").write_text("mine")
    assert "is kept as" in train(steps=5).err
    assert (out / "model.old1/README.md").read_text() == "mine"
    assert weights(out / "model.old1") != weights(out / "model")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lr": 0.02, "seed": 1}, "--lr was 0.01 and is now 0.02; --seed was 0 and is now 1"),
        ({"batch_size": 2}, "--batch-size was 4 and is now 2"),
        ({"seq_len": 32}, "--seq-len was 64 and is now 32"),
        ({"warmup": "5%"}, "--warmup was 0 and is now 5%"),
        ({"freeze": ["*norm*"]}, "--freeze was not given and is now *norm*"),
        ({"chat_template": "none"}, "does not give the tokens"),
        ({"steps": 3}, "already at step 4, past the 3 asked for"),
    ],
)
def test_other_hyperparameters_are_refused_by_name(train, out, changes, cause):
    before = written(out)
    assert cause in train(1, **{"steps": 9} | changes).err.splitlines()[-1]
    assert written(out) == before


def test_another_model_or_other_data_is_refused(train, make_model, data, tmp_path):
    assert "its weights differ" in train(1, model=make_model(seed=1, attention_dropout=0.2)).err
    deeper = make_model(num_hidden_layers=3, attention_dropout=0.2)
    assert "num_hidden_layers was 2 and is now 3" in train(1, model=deeper).err
    edited = tmp_path / data.name
    edited.write_text(data.read_text().replace("7?", "8?"))
    assert f"--data {edited} does not give the tokens" in train(1, data=edited).err
    assert "the count of examples was 10 and is now 20" in train(1, data=[data, data]).err


def test_another_dtype_or_micro_batch_gets_a_notice(train, out):
    result = train(steps=5, dtype="bf16", micro_batch_size=1)
    assert "--dtype was float32 and is now bfloat16; --micro-batch-size was 4 and is now 1" in result.err
    assert [line["step"] for line in metrics(out)] == [1, 2, 3, 4, 5]


@pytest.mark.gpu
def test_another_device_gets_a_notice(train):
    assert "--device was cpu and is now cuda" in train(steps=5, device="cuda").err
