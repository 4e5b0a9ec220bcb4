import json
import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from data_support import assistant, call, user

CALLING = [user("When?"), assistant(None, tool_calls=[call("tide", {"at": 1})])]


@pytest.fixture
def write(tmp_path):
    def write(*rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


@pytest.fixture
def preview(command, train_flags):
    return lambda **changes: command("preview", *train_flags(**changes)[1:])


def test_preview_shows_what_train_counts_without_weights_or_a_run_folder(
    preview, train, model, out, tmp_path
):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    result = preview(model=bare, out=out, eval_fraction=0.2, examples=2)
    assert result.code == 0 and not out.exists()
    first = "  | <|start|>user\n  | 0?<|end|>\n  | <|start|>assistant\n  | ⟦the tide turns <|end|>⟧\n"
    assert first in result.out and "Example 10 of 10" in result.out and result.out.count("Example") == 2

    facts, trained = (
        json.loads(preview(eval_fraction=0.2, json=True).out),
        train(eval_fraction=0.2, json=True),
    )
    assert facts["data"].items() > json.loads(trained.out)["data"].items() and facts["stop_tokens"] == [
        "<|end|>"
    ]
    assert [span["loss"] for span in facts["examples"][0]["spans"]] == [False, True]
    assert first in trained.err


def test_the_data_stays_text_in_the_terminal(preview, train, write):
    data = write({"text": "\x1b[2J\nerror: no"})
    for printed in (preview(data=data).out, train(data=data, steps=1).err):
        assert "\x1b" not in printed and "[2J\n  | error: no" in printed


def test_a_lost_answer_is_refused_and_the_cure_gives_a_model_that_calls(
    preview, train, write, make_model, out
):
    flags = {"model": make_model(), "data": write([user("a"), assistant("b")], CALLING), "seq_len": 128}
    shown = preview(**flags)
    assert shown.code == 1 and "⟦<|end|>⟧" in shown.out
    refusal = train(1, **flags).err.splitlines()[-1]
    assert "the tool calls (1 row, the first at" in refusal and "--chat-template builtin" in refusal
    assert refusal == shown.err.splitlines()[-1] and not (out / "metrics.jsonl").exists()

    train(**flags, chat_template="builtin", steps=150)
    model, tokenizer = (kind.from_pretrained(out / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    prompt = tokenizer.apply_chat_template(CALLING[:1], add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**prompt, max_new_tokens=80, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert (
        tokenizer.decode(new) == '<tool_call>\n{"name": "tide", "arguments": {"at": 1}}\n</tool_call><|end|>'
    )


def test_held_out_data_is_split_by_row(preview, write, tmp_path):
    (template := tmp_path / "rewrites.jinja").write_text(
        "{% for m in messages %}{{ '!' if loop.last and m.role == 'assistant' }}"
        "{{ m.content }}<|end|>{% endfor %}"
    )
    chat, flags = (
        [user("a"), assistant("b")] * 3,
        {"chat_template": template, "eval_fraction": 0.4, "json": True},
    )
    assert "leaves none of 1 row" in preview(data=write(chat), **flags).err
    assert json.loads(preview(data=write(chat, chat, chat), **flags).out)["data"]["held_out"] == 3
    (tmp_path / "a.txt").write_text(text := "0123456789" * 63)
    for data in (tmp_path / "a.txt", write({"text": text})):
        assert json.loads(preview(data=data, **flags).out)["data"]["held_out"] == 4


def test_weights_decide_how_much_of_each_source_is_trained_on(train, write, out):
    data = [
        write(*[{"input_ids": [5] * size}] * count, name=f"{size}.jsonl")
        for size, count in ((2, 2), (12, 18))
    ]
    said = train(data=data, data_weight=[3, 1], steps=1, batch_size=20).err
    assert json.loads((out / "metrics.jsonl").read_text())["tokens"] == 15 * 2 + 5 * 12
    assert "75.0% of each epoch, which is 7.5 passes over its 2 examples" in said
    assert "--data-weight was 3 1 and is now not given" in train(1, data=data, steps=2, batch_size=20).err
