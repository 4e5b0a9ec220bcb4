"""Every piece of a chat reaches the tokens in its place, or the run says which did not."""

import re

import pytest

import tidemill
from data_support import assistant, call, said, shown, user
from tidemill._finetune.data.examples import Chat
from tidemill._finetune.data.pieces import Marked
from tiny_tokenizer import CHATML, tiny_tokenizer

# Every piece says the same, so that finding it somewhere in the text would prove nothing.
SAME = "the tide"
SYSTEM = {"role": "system", "content": SAME}
SCHEMA = {"type": "object", "properties": {SAME: {"type": "string"}}}
ROW = {
    "messages": [
        SYSTEM,
        user(SAME),
        assistant("", tool_calls=[call(SAME, {SAME: SAME, "n": 1})]),
        {"role": "tool", "content": SAME},
        assistant(SAME, reasoning_content=SAME),
    ],
    "tools": [{"name": SAME, "description": SAME, "parameters": SCHEMA}],
}
WHOLE = {
    "tools": "tools | tojson",
    "system": "m.content",
    "user": "m.content",
    "tool": "m.content | tojson",
    "reasoning": "m.reasoning_content",
    "answer": "m.content | trim",
    "call": "c.function | tojson(ensure_ascii=true)",
    "last": "''",
}


def template(**changes):
    text = (
        "{{ TOOLS }}{% for m in messages %}{{ SYSTEM if m.role == 'system' }}{{ USER if m.role == 'user' }}"
        "{{ TOOL if m.role == 'tool' }}{% if m.role == 'assistant' %}{{ REASONING }}{{ ANSWER }}"
        "{% for c in m.tool_calls or [] %}{{ CALL }}{% endfor %}{{ LAST }}{% endif %}<|end|>{% endfor %}"
    )
    return re.sub(r"[A-Z]{4,}", lambda name: f"({(WHOLE | changes)[name[0].lower()]})", text)


def lost(corpus, level):
    return [re.search(r"part of (.*?) \(", line)[1] for line in said(corpus, level) if "part of" in line]


@pytest.mark.parametrize(
    ("changes", "warnings", "errors"),
    [
        ({}, [], []),
        ({"user": "m.content | upper", "answer": "m.content | replace(' ', '\\n')"}, [], []),
        ({"tools": "''"}, ["the tool definitions"], []),
        ({"tools": "tools[0].function.name ~ tools[0].function.description"}, ["the tool definitions"], []),
        ({"user": "''"}, ["a user's turn"], []),
        ({"tool": "''"}, ["the tool results"], []),
        ({"tool": "''", "last": "messages[3].content if loop.index0 == 4"}, ["the tool results"], []),
        ({"reasoning": "''"}, ["the reasoning"], []),
        ({"call": "''"}, [], ["the tool calls"]),
        ({"call": "c.function.name"}, [], ["the tool calls"]),
        ({"call": "c.function.name ~ c.function.arguments.values() | list"}, [], ["the tool calls"]),
        ({"answer": "''"}, [], ["an answer"]),
        ({"answer": "m.content.split(' ')[0]"}, [], ["an answer"]),
        ({"answer": "m.content | replace('e t', '')"}, [], ["an answer"]),
    ],
    ids=str,
)
def test_what_a_template_leaves_out_is_named(load, changes, warnings, errors):
    corpus = load([ROW], tiny_tokenizer(template(**changes)))
    assert (lost(corpus, "warning"), lost(corpus, "error")) == (warnings, errors)


def test_a_loss_is_counted_by_row_from_the_first_and_names_a_cure(load):
    rows = [
        [user("a"), assistant(answer), user("b"), assistant(answer)]
        for answer in ("ok", "a\nb", "ok", "c\nd")
    ]
    [line] = said(
        load(rows, tiny_tokenizer(CHATML.replace("m.content", "m.content.split('\\n')[0]"))), "error"
    )
    assert re.search(
        r"an answer \(2 rows, the first at .*data.jsonl, line 2\).*--chat-template builtin", line
    )


def test_an_answer_outside_the_loss_is_lost(load):
    early = "{{ messages[-1].content }}<|start|>{{ '.<|end|>' if messages[-1].role == 'assistant' }}"
    assert said(load([[user("a"), assistant("b")]], tiny_tokenizer(early)), "warning")


@pytest.mark.parametrize(
    "field",
    [
        {"critique": "This answer could be a good deal longer"},
        {"reasoning_details": [{"type": "text", "text": "Hm"}]},
        {"result": {"at": 12}},
    ],
)
def test_a_field_of_a_turn_that_the_template_does_not_print_is_named(load, field):
    rows = [[user("a", name="Ann", metadata={"id": "7"}), assistant("b", **field)]]
    assert lost(load(rows, tiny_tokenizer()), "warning") == [f"a turn's {next(iter(field))!r}"]


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize(
    "source",
    [
        "{{ raise_exception('no') if messages[0].role != 'user' }}" + CHATML,
        CHATML.replace("in messages", "in messages if m.role in ('user', 'assistant')"),
    ],
    ids=["rejects", "ignores"],
)
def test_system_text_that_a_template_does_not_take_opens_the_users_turn(load, source, role):
    tokenizer = tiny_tokenizer(source)
    corpus = load([[{"role": role, "content": "Be brief"}, user("a"), assistant("b")]], tokenizer)
    assert shown(corpus, tokenizer) == ["<|start|>user\nBe brief\n\na<|end|>\n<|start|>assistant\n[b<|end|>]"]
    assert "opens the user's next turn (1 row" in said(corpus)[0]


def test_a_developers_turn_is_the_system_text_of_an_older_template(load):
    tokenizer = tiny_tokenizer(CHATML.replace("in messages", "in messages if m.role != 'developer'"))
    corpus = load([[{"role": "developer", "content": "Be brief"}, user("a"), assistant("b")]], tokenizer)
    assert shown(corpus, tokenizer)[0].startswith("<|start|>system\nBe brief") and not said(corpus)


@pytest.mark.parametrize(
    "answer",
    [
        assistant("<think>\nHm\n</think>\n\nb"),
        *(assistant("b", **{key: "Hm"}) for key in ("reasoning_content", "reasoning", "thinking")),
        assistant([{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "b"}]),
    ],
)
def test_reasoning_is_learnt_though_the_template_cuts_it_from_every_answer(load, answer):
    tokenizer = tiny_tokenizer(
        "{% for m in messages %}{{ m.content.split('</think>')[-1] | trim }}<|end|>{% endfor %}"
        "{{ '<think>\\n' if add_generation_prompt }}"
    )
    corpus = load([[user("a"), answer] * 2], tokenizer)
    thought = "<think>\n[Hm\n</think>\n\nb<|end|>]"
    assert shown(corpus, tokenizer) == [f"a<|end|>{thought}", f"a<|end|>b<|end|>a<|end|>{thought}"]
    assert corpus.starts_row.tolist() == [True, False] and not said(corpus) + said(corpus, "error")


def test_a_row_that_no_spelling_gets_through_names_a_cure(load):
    with pytest.raises(
        tidemill.Error, match=r"line 1: .* refuses this row: never; pass --chat-template builtin"
    ):
        load([ROW], tiny_tokenizer("{{ raise_exception('never') }}"))


def test_a_call_with_very_many_values_gets_a_bounded_number_of_marks():
    made = call("f", {"x": list(range(5000))})
    marked = Marked(Chat("", "", [user("a"), assistant("", tool_calls=[made])], [1], None)).chat
    values = next(iter(marked.messages[1]["tool_calls"][0]["function"]["arguments"].values()))
    assert values[0] != 0 and values[256:] == list(range(256, 5000))
