import itertools
import json

import numpy as np
import pytest
from transformers import ByT5Tokenizer

import tidemill
from tidemill._finetune.data.corpus import load_corpus
from tidemill._finetune.data.encode import TARGET, Encoder
from tidemill._finetune.data.examples import Reading
from tiny_tokenizer import CHATML, tiny_tokenizer

TURNS = [
    ("system", "Be brief"),
    ("user", "Why?"),
    ("assistant", "the tide é"),
    ("user", "And?"),
    ("assistant", "end"),
]
CHAT = {"messages": [{"role": role, "content": content} for role, content in TURNS]}


@pytest.fixture
def load(tmp_path):
    def load(rows, tokenizer, *, name="data.jsonl", seq_len=200, **options):
        path = tmp_path / name
        path.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        encoder = Encoder(tokenizer, seq_len=seq_len, **options)
        return load_corpus([path], Reading(), encoder, tmp_path / "cache")

    return load


def shown(corpus, tokenizer):
    """Each sequence as text, with brackets around what carries loss."""
    return [
        "".join(
            ("[{}]" if target else "{}").format(tokenizer.decode([int(token & ~TARGET) for token in run]))
            for target, run in itertools.groupby(corpus[index], lambda token: token >= TARGET)
        )
        for index in range(len(corpus))
    ]


def test_a_chat_has_loss_on_its_answers_and_their_ends_only(load):
    tokenizer = tiny_tokenizer()
    assert shown(load([CHAT], tokenizer), tokenizer) == [
        "<|start|>system\nBe brief<|end|>\n<|start|>user\nWhy?<|end|>\n"
        "<|start|>assistant\n[the tide é<|end|>]\n"
        "<|start|>user\nAnd?<|end|>\n<|start|>assistant\n[end<|end|>]"
    ]


def test_a_template_that_rewrites_earlier_answers_gives_each_its_own_context(load):
    tokenizer = tiny_tokenizer(
        "{% for m in messages[1:] %}{{ m.role[0] ~ ':'"
        " ~ ('(hm)' if loop.last and m.role == 'assistant' else '')"
        " ~ m.content ~ '<|end|>' }}{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    assert shown(load([CHAT], tokenizer), tokenizer) == [
        "u:Why?<|end|>a:[(hm)the tide é<|end|>]",
        "u:Why?<|end|>a:the tide é<|end|>u:And?<|end|>a:[(hm)end<|end|>]",
    ]


def test_a_template_that_rewrites_the_prompt_once_answered_puts_no_loss_on_it(load):
    tokenizer = tiny_tokenizer(
        "{% for m in messages[1:] %}{% if m.role == 'user' %}"
        "{{ '(' ~ (messages[0].content if loop.last else '')"
        " ~ m.content ~ ')' }}{% else %}{{ m.content ~ '<|end|>' }}{% endif %}{% endfor %}"
    )
    assert shown(load([CHAT], tokenizer), tokenizer) == ["(Why?)[the tide é<|end|>](And?)[end<|end|>]"]


@pytest.mark.parametrize(
    ("opening", "printed"),
    [
        ("{{ strftime_now('%Y-%m-%d') }}", "2025-01-01"),
        ("{{ strftime_now('%A, %B %-d at %H:%M, 5%%d %') }}", "Wednesday, January 1 at 00:00, 5%d %"),
        ("{% if strftime_now is defined %}{{ strftime_now('%d ' ~ '%b') }}{% endif %}", "01 Jan"),
        ("{% macro year() %}{{ strftime_now(format='%Y') | int - 1 }}{% endmacro %}{{ year() }}", "2024"),
        ("\n{{ strftime_now('%y') }}", "\n25"),
        ("  {% set day = strftime_now('%j') %}{{ day }}", "001"),
    ],
)
@pytest.mark.parametrize("named", [False, True])
def test_a_template_that_prints_the_date_prints_the_same_one_every_day(load, opening, printed, named):
    tokenizer = tiny_tokenizer({"default": opening + CHATML} if named else opening + CHATML)
    assert shown(load([CHAT], tokenizer), tokenizer)[0].startswith(printed + "<|start|>")


def test_a_template_that_refuses_a_row_names_it(load):
    with pytest.raises(tidemill.Error, match=r"line 1: the chat template refuses this row: no system"):
        load([CHAT], tiny_tokenizer("{{ raise_exception('no system role') }}"))


def test_pairs_go_through_the_template_unless_told_otherwise(load):
    tokenizer = tiny_tokenizer(bos=True)
    rows = [
        {"prompt": "Why?", "completion": " the tide"},
        {"instruction": "Add", "input": "1 2", "output": "3"},
    ]
    assert shown(load(rows, tokenizer), tokenizer) == [
        "<|start|>user\nWhy?<|end|>\n<|start|>assistant\n[ the tide<|end|>]",
        "<|start|>user\nAdd\n\n1 2<|end|>\n<|start|>assistant\n[3<|end|>]",
    ]
    assert shown(load(rows, tokenizer, use_template=False), tokenizer) == [
        "<s>Why?[ the tide<|end|>]",
        "<s>### Instruction:\nAdd\n\n### Input:\n1 2\n\n### Response:\n[3<|end|>]",
    ]


def test_a_model_without_a_template_gets_a_plain_one_for_chats(load):
    tokenizer = tiny_tokenizer(None, bos=True)
    corpus = load([{"messages": CHAT["messages"][1:3]}], tokenizer)
    assert shown(corpus, tokenizer) == ["<s>User:\nWhy?\n\nAssistant:\n[the tide é<|end|>]"]
    assert corpus.report.plain_template


def test_a_tokenizer_without_offsets_finds_the_answer_too(load):
    tokenizer = ByT5Tokenizer()
    assert shown(load([{"prompt": "é?", "completion": "yes"}], tokenizer), tokenizer) == ["é?[yes</s>]"]


@pytest.mark.parametrize("name", ["data.txt", "data.jsonl"])
def test_a_long_text_is_split_and_gives_the_tokens_of_the_whole(load, name):
    tokenizer = tiny_tokenizer(bos=True)
    text = "".join(f"the tide {number} turns\n\n  the mill. " for number in range(6000)).strip()
    corpus = load(text if name == "data.txt" else [{"text": text}], tokenizer, name=name, seq_len=100)
    sequences = [corpus[index] for index in range(len(corpus))]
    assert (np.concatenate(sequences) & ~TARGET).tolist() == [*tokenizer(text)["input_ids"], 0]
    assert {len(sequence) for sequence in sequences[:-1]} == {100}
    assert all(sequence[0] < TARGET <= sequence[1:].min() for sequence in sequences)
    assert (corpus.report.rows, corpus.report.truncated) == (1, 0)


def test_an_example_whose_answer_is_cut_off_is_dropped_and_counted(load):
    tokenizer = tiny_tokenizer(None)
    pairs = [("12", "3"), ("123456", "7"), ("1234", "56789"), ("1", "")]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    corpus = load(rows, tokenizer, seq_len=6)
    assert shown(corpus, tokenizer) == ["12[3<|end|>]", "1234[56]"]
    report = corpus.report
    assert (report.rows, report.dropped_long, report.truncated, report.dropped_empty) == (4, 1, 1, 1)
    assert report.first["dropped_long"].endswith("line 2")
    with pytest.raises(tidemill.Error, match="raise --seq-len"):
        load(rows[1:2], tokenizer, seq_len=6)


def test_the_cache_is_used_until_data_tokenizer_or_cache_changes(load, tmp_path):
    tokenizer = tiny_tokenizer()
    first = load([CHAT], tokenizer)
    inode, tokens = first.path.stat().st_ino, first[0]
    assert load([CHAT], tiny_tokenizer(), name="moved.jsonl").path.stat().st_ino == inode
    assert load([CHAT, CHAT], tokenizer).digest != first.digest
    assert load([CHAT], tiny_tokenizer("x" + CHATML)).digest != first.digest
    assert load([CHAT | {"id": 1}], tokenizer).digest == first.digest

    good = first.path.read_bytes()
    for damaged in (b"", good[:-3], b"\x07" + good[1:], good[:-8] + b"\xff" * 8):
        first.path.write_bytes(damaged)
        assert np.array_equal(load([CHAT], tokenizer)[0], tokens)
    assert not list((tmp_path / "cache").glob("*.partial"))
