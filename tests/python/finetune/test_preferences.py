"""The layouts of preference data, and what is said of the pairs that cannot be learnt from."""

import csv
import json

import numpy as np
import pyarrow.parquet
import pytest

from data_support import assistant, call, said, shown, user
from tidemill import Error
from tidemill._finetune.data import batches, preference_batches
from tidemill._finetune.data.builtin import builtin_template
from tidemill._finetune.data.columns import Reading
from tidemill._finetune.data.corpus import load_corpus
from tidemill._finetune.data.encode import TARGET
from tidemill._finetune.data.preference_columns import PreferenceColumns
from tidemill._finetune.data.preference_encode import PreferenceEncoder
from tidemill._finetune.data.sources import find_shards
from tiny_tokenizer import CHATML, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
ASK, GOOD, BAD = "Who?", "Nobody.", "Ann."
SYSTEM = {"role": "system", "content": "Be brief."}
EARLIER = [user("Hi"), assistant("Hello")]
PLAIN = {"prompt": ASK, "chosen": GOOD, "rejected": BAD}


def write(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return find_shards(path)


@pytest.fixture
def pairs(tmp_path):
    def load(rows, tokenizer=TOKENIZER, *, suffix="jsonl", seq_len=500, columns=None, **options):
        reading = Reading(columns=PreferenceColumns(**columns or {}))
        encoder = PreferenceEncoder(tokenizer, seq_len=seq_len, **options)
        return load_corpus([write(tmp_path / f"data.{suffix}", rows)], reading, encoder, tmp_path / "cache")

    return load


def sides(corpus, tokenizer=TOKENIZER):
    return [text for index in range(len(corpus)) for text in shown(corpus.sequences(index), tokenizer)]


def whole(*before):
    return {"chosen": [*before, assistant(GOOD)], "rejected": [*before, assistant(BAD)]}


def sharegpt(speaker, text):
    return {"from": speaker, "value": text}


LAYOUTS = {
    "text": (PLAIN, []),
    "chats": ({"prompt": [*EARLIER, user(ASK)], **whole()}, EARLIER),
    "a chat and texts": (PLAIN | {"prompt": [SYSTEM, user(ASK)]}, [SYSTEM]),
    "text and turns": ({"prompt": ASK, **whole()}, []),
    "implicit": (whole(*EARLIER, user(ASK)), EARLIER),
    "repeated prompt": ({"prompt": [user(ASK)], **whole(user(ASK))}, []),
    "earlier turns apart": ({"prompt": EARLIER, **whole(user(ASK))}, EARLIER),
    "ultrafeedback": (
        {"prompt": ASK, "prompt_id": "7f", "messages": whole(user(ASK))["chosen"], **whole(user(ASK))},
        [],
    ),
    "orca": ({"system": "Be brief.", "question": ASK, "chosen": GOOD, "rejected": BAD}, [SYSTEM]),
    "system beside chats": ({"system": "Be brief.", "prompt": ASK, **whole(user(ASK))}, [SYSTEM]),
    "llama-factory": (
        {
            "conversations": [sharegpt("human", "Hi"), sharegpt("gpt", "Hello"), sharegpt("human", ASK)],
            "chosen": sharegpt("gpt", GOOD),
            "rejected": sharegpt("gpt", BAD),
        },
        EARLIER,
    ),
    "alpaca": (
        {"instruction": ASK, "input": "", "history": [["Hi", "Hello"]], "Chosen": GOOD, "Rejected": BAD},
        EARLIER,
    ),
    "ms-swift": ({"messages": [*EARLIER, user(ASK), assistant(GOOD)], "rejected_response": BAD}, EARLIER),
    "ms-swift text": ({"query": ASK, "response": GOOD, "rejected_response": BAD}, []),
    "openai": (
        {
            "input": {"messages": [user(ASK)], "parallel_tool_calls": True},
            "preferred_output": [assistant(GOOD)],
            "non_preferred_output": [assistant(BAD)],
        },
        [],
    ),
}


def expected(before):
    prompt = TOKENIZER.apply_chat_template([*before, user(ASK)], tokenize=False, add_generation_prompt=True)
    return [f"{prompt}[{answer}<|end|>\n]" for answer in (GOOD, BAD)]


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_pair_in_every_kind_of_file(pairs, name):
    row, before = LAYOUTS[name]
    for suffix in ("jsonl", "parquet", "csv"):
        corpus = pairs([row], suffix=suffix)
        assert sides(corpus) == expected(before), suffix
        assert not corpus.report.findings.entries


def test_columns_can_be_named(pairs):
    row = {"problem": ASK, "j": GOOD, "k": BAD}
    assert sides(pairs([row], columns={"prompt": "problem", "chosen": "j", "rejected": "k"})) == expected([])
    swapped = pairs([PLAIN], columns={"chosen": "rejected", "rejected": "chosen"})
    assert sides(swapped) == expected([])[::-1]
    with pytest.raises(Error, match="expected the column 'better', found 'problem', 'j', 'k'"):
        pairs([row], columns={"chosen": "better", "rejected": "k"})


def test_text_without_a_template_is_joined_and_ended(pairs):
    tokenizer = tiny_tokenizer(None, bos=True)
    corpus = pairs([PLAIN | {"rejected": "Ann.<|end|>"}], tokenizer)
    assert sides(corpus, tokenizer) == ["<s>Who?[Nobody.<|end|>]", "<s>Who?[Ann.<|end|>]"]


def test_whole_texts_are_cut_where_they_part_and_skip_the_template(pairs):
    start = "\n\nHuman: Who?\n\nAssistant:"
    rows = [
        {"chosen": f"{start} Nobody.", "rejected": f"{start} Ann."},
        {"chosen": f"{start} Nobody.", "rejected": f"{start} "},
        {"chosen": f"{start} Nobody.", "rejected": "\n\nHuman: Why?\n\nAssistant: Ann."},
    ]
    corpus = pairs(rows)
    assert sides(corpus) == [f"{start}[ Nobody.<|end|>]", f"{start}[ Ann.<|end|>]"]
    assert corpus.report.dropped_empty == 1
    assert "not put through the chat template" in said(corpus, "note")[0]
    assert "different prompts are dropped (1 row" in said(corpus)[0]


def test_a_row_that_has_lost_its_prompt_is_named(pairs):
    (warning,) = said(pairs([{"chosen": "It is Ann.", "rejected": "It is Bob."}, PLAIN]))
    assert "lack the prompt that others have" in warning and "line 1" in warning


def test_tools_and_later_turns_are_context_and_only_the_assistant_has_loss(pairs):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = builtin_template(tokenizer)
    calling = assistant("", tool_calls=[call("tides", {"port": "Dover"})])
    answer = [calling, {"role": "tool", "content": "12:04"}, assistant("Noon.")]
    row = {"prompt": ASK, "tools": [{"name": "tides"}], "chosen": answer, "rejected": BAD}
    corpus = pairs([row], tokenizer)
    chosen, rejected = sides(corpus, tokenizer)
    assert all('{"name": "tides"}' in side.partition("[")[0] for side in (chosen, rejected))
    learnt = tokenizer.decode([token & ~TARGET for token in corpus.sequences(0)[0] if token >= TARGET])
    assert "Dover" in learnt and "Noon." in learnt and "12:04" not in learnt and "12:04" in chosen


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (PLAIN | {"rejected": GOOD}, "two answers are the same are dropped"),
        (
            {"chosen": [user(ASK), assistant(GOOD)]} | {"rejected": [user(ASK), assistant(GOOD)]},
            "the same are",
        ),
        (PLAIN | {"chosen": "x" * 60 + "a", "rejected": "x" * 60 + "b"}, "as far as --seq-len reaches"),
        (whole(user(ASK)) | {"rejected": [user("Why?"), assistant(BAD)]}, "answer different prompts"),
        (PLAIN | {"weight": 0}, "marked as not for training"),
    ],
)
def test_a_pair_that_teaches_nothing_is_dropped_whole_and_named(pairs, row, words):
    corpus = pairs([PLAIN, row], seq_len=50)
    assert sides(corpus) == expected([])
    (warning,) = said(corpus)
    assert words in warning and "(1 row, the first at" in warning and "line 2" in warning
    assert corpus.report.rows == 2 and corpus.report.truncated == 0
    with pytest.raises(Error, match=words):
        pairs([row], seq_len=50)


def test_empty_sides_and_long_prompts_are_counted_by_the_pair(pairs):
    empty = [
        {"chosen": " "},
        {"rejected": None},
        {"prompt": ""},
        {"chosen": []},
        {"rejected": [assistant("")]},
    ]
    long = [{"prompt": "x" * 60}, {"prompt": "x" * 9000}, {"chosen": "y" * 9000, "rejected": "z" * 60}]
    corpus = pairs([PLAIN | change for change in empty + long], seq_len=50)
    report = corpus.report
    assert (report.rows, report.dropped_empty, report.dropped_long, report.truncated) == (8, 5, 2, 1)
    assert [len(side) for side in corpus.sequences(0)] == [50, 50] and len(corpus) == 1


def test_a_token_across_the_end_of_the_prompt_starts_the_loss_on_both_sides(pairs):
    corpus = pairs([{"prompt": "and ", "chosen": "mill", "rejected": "?"}], use_template=False)
    assert sides(corpus) == ["and[ mill<|end|>]", "and[ ?<|end|>]"]
    assert "loss begins inside the prompt" in said(corpus)[0]


def test_a_template_that_rewrites_a_side_drops_its_pair(pairs):
    tokenizer = tiny_tokenizer(CHATML.replace("m.content", "(m.content ~ '!' if loop.last else m.content)"))
    longer = PLAIN | {"chosen": [assistant(GOOD), user("Sure?"), assistant("Yes.")]}
    corpus = pairs([PLAIN, longer], tokenizer)
    assert len(corpus) == 1 and "rewrites earlier turns" in said(corpus)[0]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_scores_and_other_unused_columns_are_named(pairs, suffix):
    row = {"prompt": "Is it you, then?", **whole(user(ASK)), "score_chosen": 3.0, "score_rejected": 8.5}
    warnings = "\n".join(said(pairs([row], suffix=suffix)))
    assert all(f"the column '{name}' is not used" in warnings for name in row.keys() - {"chosen", "rejected"})
    assert "the rejected answer has the higher score" in warnings


def test_what_is_not_a_preference_is_refused(pairs):
    for row in ({"prompt": ASK, "completion": GOOD}, "Nobody.", {"messages": EARLIER}, {"chosen": GOOD}):
        with pytest.raises(Error, match="needs rows with a chosen and a rejected answer, and found the"):
            pairs([row])
    with pytest.raises(Error, match="read as plain text"):
        pairs(["Nobody."], suffix="txt")
    with pytest.raises(Error, match="'rejected' is False"):
        pairs([{"prompt": ASK, "completion": GOOD, "rejected": False}], suffix="csv")
    with pytest.raises(Error, match="'chosen' looks like messages, but is not valid JSON"):
        pairs([{key: str(turns).replace("},", "}") for key, turns in whole(user(ASK)).items()}], suffix="csv")
    unnamed = [{"problem": ASK, "chosen": GOOD, "rejected": other} for other in ("Not Ann.", BAD)]
    assert "name its column with --prompt-column" in said(pairs(unnamed), "error")[0]
    assert "holds an image" in said(pairs([PLAIN | {"images": ["1.jpg"]}]), "error")[0]


def test_supervised_training_points_to_dpo(load):
    with pytest.raises(Error, match=r"holds preferences.*pass --objective dpo"):
        load([PLAIN], TOKENIZER)


@pytest.mark.parametrize("pack", [True, False])
def test_both_sides_share_a_micro_batch_that_is_no_larger_than_planned(pack):
    random = np.random.default_rng(0)
    for count, rows in ((0, 1), (1, 1), (7, 1), (40, 3)):
        lengths = random.integers(2, 33, 2 * count).tolist()
        # Every token is its sequence's number.
        sequences = [np.full(length, number, np.uint32) for number, length in enumerate(lengths)]
        for sequence in sequences:
            sequence[len(sequence) // 2 :] |= TARGET
        seen = []
        for each in (arranged := preference_batches.arrange(lengths, rows=rows, width=32, pack=pack)):
            labels = batches.micro_batch(batches.pick(sequences, each))["labels"]
            assert labels.shape[0] <= 2 * rows and labels.shape[1] <= 32
            numbers, places = preference_batches.label_places(sequences, each, labels.shape[1])
            for pair, both in zip(numbers, labels.flatten()[places].tolist(), strict=True):
                for number, found in enumerate(both, 2 * pair):
                    assert [n for n in found if n >= 0] == [number] * ((lengths[number] + 1) // 2)
            seen += numbers
        assert sorted(seen) == list(range(count))
    assert len(arranged) < 14 if pack else len(arranged) == 14
