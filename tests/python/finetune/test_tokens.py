import numpy as np
import pytest
from transformers import ByT5Tokenizer

import tidemill
from data_support import assistant, call, said, shown, user
from tidemill._finetune.data.encode import TARGET, Encoder
from tidemill._finetune.data.template import Template
from tiny_tokenizer import CHATML, tiny_tokenizer

TURNS = [
    ("system", "Be brief"),
    ("user", "Why?"),
    ("assistant", "the tide é"),
    ("user", "And?"),
    ("assistant", "end"),
]
CHAT = {"messages": [{"role": role, "content": content} for role, content in TURNS]}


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


def stops(corpus, tokenizer):
    return tokenizer.convert_ids_to_tokens(corpus.report.stop_tokens)


TWO_ANSWERS = [[user("a"), assistant("b"), user("c"), assistant("d")]]
TURN = "{%% for m in messages %%}{{ %s }}{%% endfor %%}"


@pytest.mark.parametrize(
    ("template", "texts", "stop"),
    [
        # The model's own end token is another one, as a base model's is.
        (
            TURN % "m.content ~ '<|start|>\\n'",
            ["a<|start|>\n[b<|start|>]\nc<|start|>\n[d<|start|>]"],
            "<|start|>",
        ),
        # The next turn's role token ends an answer.
        (
            TURN % "('\\n<|start|>' if m.role == 'user' else ':') ~ m.content",
            ["\n<|start|>a[:b\n<|start|>]c[:d\n<|start|>]"],
            "<|start|>",
        ),
        (TURN % "m.content ~ '\\n'", ["a\n[b<|end|>]", "a\nb\nc\n[d<|end|>]"], "<|end|>"),
        # It opens an answer whether or not it is asked to.
        (
            TURN % "'<|start|>' ~ m.content ~ '<s>'" + "<|start|>",
            ["<|start|>a<s><|start|>[b<s>]<|start|>c<s><|start|>[d<s>]"],
            "<s>",
        ),
    ],
)
def test_each_answer_ends_in_a_token_with_loss_that_is_known_as_a_stop(load, template, texts, stop):
    tokenizer = tiny_tokenizer(template)
    corpus = load(TWO_ANSWERS, tokenizer)
    assert shown(corpus, tokenizer) == texts
    assert stops(corpus, tokenizer) == [stop]


def test_without_any_end_token_the_run_is_warned(load):
    tokenizer = tiny_tokenizer(None)
    tokenizer.eos_token = None
    corpus = load([{"prompt": "a", "completion": "b"}], tokenizer)
    assert "will not learn to stop" in said(corpus)[0] and not corpus.report.stop_tokens


@pytest.mark.parametrize(
    ("template", "bare", "marked"),
    [
        (None, {"text": "the tide"}, {"text": "<s>the tide<|end|>\n"}),
        (None, {"prompt": "a", "completion": "b"}, {"prompt": "<s>a", "completion": "b<|end|>"}),
        ("<s>" + CHATML, [user("a"), assistant("b")], [user("<s>a"), assistant("b<|end|>")]),
        *(
            (
                "<s>" + CHATML,
                {"prompt": "a", "completion": "b"},
                {"prompt": bos + "<|start|>user\na<|end|>\n<|start|>assistant\n", "completion": answer},
            )
            for bos, answer in (("<s>", "b<|end|>\n"), ("", "b"))
        ),
    ],
)
def test_text_that_has_its_special_tokens_gets_no_second_ones(load, template, bare, marked):
    tokenizer = tiny_tokenizer(template, bos=True)
    assert shown(load([marked], tokenizer), tokenizer) == shown(load([bare], tokenizer), tokenizer)


def test_rows_of_ids_are_taken_as_they_are(load):
    ids = list(range(10, 16))
    rows = [
        {"input_ids": ids},
        {"input_ids": ids[:4], "labels": [-100, -100, 12, -100]},
        {"input_ids": [0, *ids[:2], 0], "attention_mask": [0, 1, 1, 1], "completion_mask": [1, 0, 0, 1]},
        {"input_ids": ids, "assistant_masks": [0, 0, 1, 1, 1, 1]},
        {"input_ids": ids, "labels": [-100] * 6},
    ]
    corpus = load(rows, tiny_tokenizer(bos=True), seq_len=4)
    found = [
        [-int(token & ~TARGET) - 1 if token < TARGET else int(token & ~TARGET) for token in corpus[i]]
        for i in range(5)
    ]
    assert found == [[-11, 11, 12, 13], [-15, 15], [-11, -12, 12], [-11, -12, 0], [-11, -12, 12, 13]]
    assert (len(corpus), corpus.report.truncated, corpus.report.dropped_empty) == (5, 1, 1)
    assert (corpus.starts_row.tolist(), corpus.report.stop_tokens) == ([True, False, True, True, True], [0])


LONG = "the tide turns " * 200_000


@pytest.mark.parametrize(
    ("row", "start"),
    [
        ({"prompt": "a", "completion": LONG}, {"prompt": "a", "completion": LONG[:999]}),
        ([user("a"), assistant(LONG.replace(" ", ""))], [user("a"), assistant(LONG.replace(" ", "")[:999])]),
        ([user("a"), assistant("b"), user(LONG), assistant("d")], [user("a"), assistant("b")]),
        ([user("a"), assistant("b")] * 20_000, [user("a"), assistant("b")] * 20),
    ],
    ids=["pair", "no-spaces", "prompt", "turns"],
)
@pytest.mark.parametrize("template", [CHATML, None], ids=["template", "plain"])
def test_only_what_fits_of_a_huge_row_is_tokenised(load, monkeypatch, row, start, template):
    tokenizer, sizes, real = tiny_tokenizer(template), [], Encoder._call
    monkeypatch.setattr(Encoder, "_call", lambda *given: sizes.extend(map(len, given[1])) or real(*given))
    corpus = load([row], tokenizer, seq_len=40)
    assert 0 < sum(sizes) < 10_000 and corpus.report.truncated == 1
    assert corpus.digest == load([start], tokenizer, seq_len=40).digest


def test_a_long_trace_of_calls_is_rendered_only_as_far_as_it_fits(load, monkeypatch):
    sizes, render = [], Template.render
    monkeypatch.setattr(
        Template, "render", lambda *given, **more: sizes.append(len(given[1])) or render(*given, **more)
    )
    turns = [
        assistant("", tool_calls=[call("f", {"a": "0123456789" * 100})]),
        {"role": "tool", "content": "ok"},
    ]
    assert load([[user("a"), *turns * 50]], tiny_tokenizer(None), seq_len=200).report.truncated == 1
    assert max(sizes) == 4
