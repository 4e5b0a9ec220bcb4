import shutil

import pytest
from transformers import GPT2Config

import tidemill


def assert_one_line(result, cause):
    assert (result.out, result.err.count("\n")) == ("", 1), result.err
    assert result.err.startswith("error: ") and cause in result.err


@pytest.mark.parametrize(
    ("changes", "code", "cause"),
    [
        ({"model": "./no/such/model"}, 1, "no/such/model"),
        ({"data": "missing.jsonl"}, 1, "cannot read missing.jsonl: No such file"),
        ({"data": "empty.txt"}, 1, "empty.txt: it is empty"),
        ({"data": "."}, 1, ".: it is empty"),
        ({"data": "*.jsonl"}, 1, "no file matches"),
        ({"data_weight": [1, 2]}, 2, "one --data-weight for each of the 1"),
        ({"eval_data": "empty.txt"}, 1, "empty.txt: it is empty"),
        ({"out": "empty.txt"}, 1, "cannot write to empty.txt"),
        ({"out": "empty.txt/run"}, 1, "cannot write to empty.txt/run"),
        ({"trace": "empty.txt/trace.json"}, 1, "cannot write to empty.txt"),
        ({"chat_template": "chatml"}, 1, "cannot read chatml"),
        ({"text_column": "body"}, 1, "expected the column 'body', found 'prompt', 'completion'"),
        ({"freeze": ["nothing"]}, 1, "nothing"),
        ({"device": "tpu"}, 1, "tpu"),
        ({"offload_dir": "empty.txt/state"}, 1, "cannot write to empty.txt/state"),
        ({"lora_alpha": 8}, 2, "--lora-alpha needs --lora-rank"),
        ({"no_merge": True}, 2, "--no-merge needs --lora-rank"),
        ({"out": "s3://bucket/run"}, 2, "s3://bucket/run is a URL"),
        ({"model": None}, 2, "--model"),
        ({"epochs": 1}, 2, "--steps or --epochs"),
        ({"steps": 0}, 2, "--steps"),
        ({"lr": "1,5"}, 2, "--lr"),
        ({"save_every": "often"}, 2, "a time such as 30m"),
        ({"warmup": 0.1}, 2, "a share such as 5%"),
        ({"dtype": "float16"}, 2, "bfloat16"),
        ({"encoding": "klingon"}, 2, "klingon"),
        ({"eval_every": 2}, 2, "needs --eval-data"),
        ({"update": "streaming"}, 2, "add --max-grad-norm 0"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(train, tmp_path, monkeypatch, changes, code, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    assert_one_line(train(code, **changes), cause)
    assert [path.name for path in tmp_path.iterdir()] == ["empty.txt"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("show-usage: true", "line 1: no flag 'show-usage'"),
        ("lr: 1\nbatchsize: 4", "line 2: no flag 'batchsize'; did you mean batch-size?"),
        ("lr: 1\nLR: 2", "line 2: LR is set twice"),
        ("keep: many", "line 1: keep: expected a whole number"),
        ("lr: [1, 2]", "line 1: lr takes one value"),
        ("train:\n  lr: 1", "line 1: expected `flag: value`"),
        ("freeze: *.mlp", "line 1: not valid YAML"),
        ("[" * 5000, "not valid YAML"),
        ("just words", "expected lines of"),
    ],
    ids=lambda value: value[:20],
)
@pytest.mark.usefixtures("deep_recursion")
def test_a_mistake_in_a_config_file_names_its_line(train, tmp_path, text, cause):
    (tmp_path / "run.yaml").write_text(text)
    assert_one_line(train(2, config=tmp_path / "run.yaml"), cause)


def test_it_says_so_when_started_under_several_ranks(train, monkeypatch, out):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert_one_line(train(2), "is one process, but was started as one of 2 ranks")
    assert not out.exists()


def test_a_model_that_cannot_take_the_data_is_refused(train, make_model):
    assert "but the model has only 100 embeddings" in train(1, model=make_model(vocab_size=100)).err
    short = make_model(GPT2Config(vocab_size=320, n_embd=8, n_layer=1, n_head=1, n_positions=32))
    assert "--seq-len 64 is more than the 32 positions" in train(1, model=short).err
    for path in short.glob("tokenizer*"):
        path.unlink()
    assert "tokenizer" in train(1, model=short, seq_len=None).err.splitlines()[-1]


@pytest.mark.parametrize("name", ["model/config.json", "metrics.jsonl", "run.json", "checkpoints/last.pt"])
def test_somebody_elses_files_are_left_alone(train, out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("{}")
    before = sorted(out.rglob("*"))
    assert_one_line(train(1), "which tidemill train did not write")
    assert sorted(out.rglob("*")) == before and (out / name).read_text() == "{}"


def test_another_programs_checkpoints_are_left_alone(train, out):
    with tidemill.Checkpointer(out / "checkpoints") as checkpointer:
        checkpointer.save(1, {"run": "mine"})
    assert_one_line(train(1), "which tidemill train did not write")


def test_unrelated_files_may_share_the_folder(train, data, out):
    (out / "cache").mkdir(parents=True)
    (out / "cache/notes.tokens").write_text("mine")
    train(data=shutil.copy(data, out))
    assert (out / "cache/notes.tokens").read_text() == "mine" and (out / data.name).exists()


def test_a_model_whose_checkpoints_were_deleted_is_not_overwritten(train, out):
    train()
    shutil.rmtree(out / "checkpoints")
    assert_one_line(train(1), "a finished model but no checkpoint")
