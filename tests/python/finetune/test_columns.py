"""The columns that belong to an example are used, and any other that matters is reported."""

import pytest

from data_support import assistant, said, shown, user
from tidemill._finetune.data.builtin import PLAIN_TEMPLATE
from tiny_tokenizer import tiny_tokenizer

PROSE = "The mill turns twice a day, with the tide."
PAIR = {"prompt": "a", "completion": "b"}
CHAT = [user("a"), assistant("b")]


@pytest.fixture
def tokenizer():
    return tiny_tokenizer(PLAIN_TEMPLATE)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_llama_factorys_columns_make_one_chat(load, tokenizer, name):
    row = {
        "instruction": "c",
        "input": "d",
        "output": "e",
        "system": "s",
        "history": [["a", "b"]],
        "tools": '[{"name": "f"}]',
    }
    chat = {
        "messages": [{"role": "system", "content": "s"}, *CHAT, user("c\n\nd"), assistant("e")],
        "tools": [{"name": "f"}],
    }
    corpus = load([row], tokenizer, name=name)
    assert shown(corpus, tokenizer) == shown(load([chat], tokenizer), tokenizer) and not said(corpus)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("row", "unused"),
    [
        (PAIR | {"explanation": PROSE}, "explanation"),
        (PAIR | {"notes": [{"on": "潮が満ちると水車が回り始める"}]}, "notes"),
        (PAIR | {"towns": ["Paris on the Seine", "Rome", "Madrid", "Berlin"]}, "towns"),
        (PAIR | {"choices": ["y", "z"]}, "choices"),
        (PAIR | {"text": PROSE}, "text"),
        (PAIR | {"input": "c", "context": "d"}, "context"),
        (PAIR | {"history": "long"}, "history"),
        (PAIR | {"tools": "hammer"}, "tools"),
        ({"messages": [{"role": "system", "content": "x"}, *CHAT], "system": "z"}, "system"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:], "context": "z"}, "context"),
        ({"text": "a", "input_ids": [1, 2]}, "input_ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_column_that_is_left_out_is_named(load, tokenizer, row, unused, name):
    [line] = said(load([row, row], tokenizer, name=name))
    assert line.startswith(f"the column {unused!r} is not used (2 rows, the first at ")


def test_labels_ids_and_copies_are_not_worth_a_warning(load, tokenizer):
    incidental = {
        "id": "f" * 64,
        "url": "https://example.org/" + "a" * 40,
        "source": "the wiki",
        "score": 0.5,
    }
    rows = [
        {"instruction": "Say it", "output": PROSE, "text": f"### Say it\n### {PROSE}", "history": []}
        | incidental,
        {"messages": [user(PROSE), assistant("b")], "prompt": PROSE, "rejected": None},
        PAIR | {"rejected": False, "label": "no"},
        {"text": PROSE, "label": 0},
        {"text": PROSE, "label": False},
    ]
    corpus = load(rows, tokenizer)
    assert (len(corpus), said(corpus), said(corpus, "error")) == (5, [], [])


def test_another_split_beside_the_rows_is_named(load, tokenizer):
    assert "'test' is not used" in said(load([{"train": [PAIR], "test": [{"text": PROSE}]}], tokenizer))[0]


def test_preferences_are_refused_unless_the_answer_is_named(load, tokenizer):
    rows = [{"prompt": "a", "messages": CHAT, "chosen": CHAT, "rejected": [user("a"), assistant("z")]}]
    assert "--messages-column chosen" in said(load(rows, tokenizer), "error")[0]
    corpus = load(rows, tokenizer, columns={"messages": "chosen"})
    assert corpus.digest == load([CHAT], tokenizer).digest and not said(corpus, "error")


MARKS = [
    {"weight": 0},
    {"train": False},
    {"loss": False},
    {"loss_weight": 0.0},
    {"masked": True},
    {"mask": True},
    {"loss_mask": 0},
    {"train": "no"},
    {"Train": "false"},
]


@pytest.mark.parametrize("mark", MARKS, ids=str)
def test_a_marked_turn_is_context_without_loss(load, tokenizer, mark):
    corpus = load([[user("a"), assistant("bad", **mark), *CHAT]], tokenizer)
    assert shown(corpus, tokenizer) == [
        "User:\na\n\nAssistant:\nbad<|end|>\n\nUser:\na\n\nAssistant:\n[b<|end|>]"
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("mark", [*MARKS, {"label": False}, {"kto_tag": False}], ids=str)
def test_a_marked_row_is_left_out_and_counted(load, tokenizer, mark, name):
    corpus = load([PAIR | {"completion": "bad"} | mark, PAIR], tokenizer, name=name)
    assert corpus.digest == load([PAIR], tokenizer).digest
    assert "marked as not for training are left out (1 row" in said(corpus)[0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([user("a"), assistant("b", weight=0.5)], "counts as 1"),
        ([user("a", train=True), assistant("b")], "only the assistant's turns"),
        ([*CHAT, user("c")], "turns after a chat's last answer"),
        ([user("a"), assistant("b", train_detail=[{"train": False}])], "is not followed"),
        (PAIR | {"label": 0}, "the label 0"),
    ],
)
def test_what_cannot_be_followed_is_said(load, tokenizer, row, cause):
    assert cause in said(load([row], tokenizer))[0]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("a"), assistant("bad"), *CHAT], "loss_mask": [0, 0, 0, 1]},
        [user("a"), assistant([{"type": "text", "value": "bad", "loss_weight": 0.0}]), *CHAT],
    ],
)
def test_a_turn_can_be_marked_from_its_row_or_in_its_parts(load, tokenizer, row):
    assert (
        load([row], tokenizer).digest
        == load([[user("a"), assistant("bad", weight=0), *CHAT]], tokenizer).digest
    )


def test_any_number_of_columns_gives_a_bounded_report(load, tokenizer):
    assert len(said(load([PAIR | {f"c{number}": PROSE} for number in range(200)], tokenizer))) == 51
