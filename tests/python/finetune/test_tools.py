"""A chat with tool calls gives the same tokens however it is spelled or stored."""

import json

import pytest

from data_support import assistant, call, said, shown, user
from tidemill._finetune.data.builtin import PLAIN_TEMPLATE, builtin_template
from tiny_tokenizer import tiny_tokenizer

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
FUNCTION = {"name": "tide", "description": "High water", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"port": "Dövér", "days": 2}
ASKED, RESULT, ANSWER = user("When?"), {"role": "tool", "content": '{"at": 12}'}, assistant("Noon")
MADE = {"name": "tide", "arguments": ARGUMENTS}
AS_TEXT = {"name": "tide", "arguments": json.dumps(ARGUMENTS, separators=(",", ":"))}
EXPECTED = (
    f"System:\nYou can call these tools.\n<tools>\n{json.dumps(TOOLS[0])}\n</tools>\n\n"
    "User:\nWhen?\n\nAssistant:\n"
    '[<tool_call>\n{"name": "tide", "arguments": {"port": "Dövér", "days": 2}}\n</tool_call><|end|>]\n\n'
    'Tool:\n{"at": 12}\n\nAssistant:\n[Noon<|end|>]'
)


def chat(calling, result=RESULT, **columns):
    return {"messages": [ASKED, calling, result, ANSWER], **(columns or {"tools": TOOLS})}


def sharegpt(*turns):
    return [{"from": who, "value": value} for who, value in turns]


SPELLINGS = {
    "today": chat(assistant(None, tool_calls=[call(**MADE)])),
    "openai": chat(
        {"role": "assistant", "tool_calls": [call(**AS_TEXT, id="c1")]}, RESULT | {"tool_call_id": "c1"}
    ),
    "encoded-twice": chat(assistant("", tool_calls=[call("tide", json.dumps(AS_TEXT["arguments"]))])),
    "all-as-text": chat(assistant("", tool_calls=json.dumps([call(**MADE)])), tools=json.dumps(TOOLS)),
    "flat": chat(
        assistant("", tool_calls=[MADE]), RESULT | {"content": {"at": 12}}, tools=[json.dumps(FUNCTION)]
    ),
    "older-openai": chat(
        assistant(None, function_call=AS_TEXT),
        RESULT | {"role": "function", "name": "tide"},
        functions=[FUNCTION],
    ),
    "llama-factory": {
        "conversations": sharegpt(
            ("human", "When?"),
            ("function_call", json.dumps(MADE)),
            ("observation", RESULT["content"]),
            ("gpt", "Noon"),
        ),
        "tools": json.dumps([FUNCTION]),
    },
    "swift": chat({"role": "tool_call", "content": json.dumps(AS_TEXT)}, RESULT | {"role": "tool_response"}),
    "named-turn": chat({"role": "tool_call", "name": "tide", "content": AS_TEXT["arguments"]}),
    "arguments-outside": chat(
        assistant("", tool_calls=[{"function": {"name": "tide"}, "arguments": ARGUMENTS}])
    ),
    "filled-with-nulls": chat(assistant("", tool_calls=[call("tide", ARGUMENTS | {"phase": None})])),
    "parts": chat(assistant([{"type": "tool_call", "value": json.dumps(MADE)}])),
    "anthropic": chat(
        assistant([{"type": "tool_use", "id": "c1", "name": "tide", "input": ARGUMENTS}]),
        user([{"type": "tool_result", "tool_use_id": "c1", "content": RESULT["content"]}]),
        tools=[{"description": "High water", "input_schema": SCHEMA, "name": "tide"}],
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_tokens(load, name):
    tokenizer = tiny_tokenizer(PLAIN_TEMPLATE)
    corpus = load([SPELLINGS[name]], tokenizer)
    assert (shown(corpus, tokenizer), said(corpus), said(corpus, "error")) == ([EXPECTED], [], [])


def test_parquet_does_not_give_a_call_the_arguments_of_the_others(load):
    other = {"name": "moon", "parameters": {"type": "object", "properties": {"phase": {"type": "string"}}}}
    rows = [
        SPELLINGS["today"],
        chat(
            assistant(None, tool_calls=[call("moon", {"phase": "new"}), call("moon", {})]),
            tools=[{"type": "function", "function": other}],
        ),
        {"messages": [ASKED, ANSWER], "tools": None},
    ]
    rows = json.loads(json.dumps(rows, sort_keys=True))  # Older versions of pyarrow store them so.
    tokenizer = tiny_tokenizer(PLAIN_TEMPLATE)
    stored = load(rows, tokenizer, name="data.parquet")
    assert shown(stored, tokenizer) == shown(load(rows, tokenizer), tokenizer)
    assert "nulls are left out" in said(stored, "note")[0]


def test_a_null_that_the_data_means_is_kept(load):
    tokenizer = tiny_tokenizer(PLAIN_TEMPLATE)
    for arguments, name in (({"port": None}, "a.jsonl"), ('{"port": null}', "a.parquet")):
        corpus = load([chat(assistant(None, tool_calls=[call("tide", arguments)]))], tokenizer, name=name)
        assert '"arguments": {"port": null}' in shown(corpus, tokenizer)[0]


def test_calls_in_turns_of_their_own_join_the_answer_before_them(load):
    tokenizer = tiny_tokenizer(PLAIN_TEMPLATE)
    turns = sharegpt(("human", "When?"), ("gpt", "Wait"), *[("function_call", json.dumps(MADE))] * 2)
    assert (
        load([turns], tokenizer).digest
        == load([[ASKED, assistant("Wait", tool_calls=[MADE] * 2)]], tokenizer).digest
    )


def test_arguments_that_are_not_json_are_reported(load):
    corpus = load(
        [[ASKED, assistant("", tool_calls=[call("tide", '{"port": ')])]], tiny_tokenizer(PLAIN_TEMPLATE)
    )
    assert "are not a JSON object" in said(corpus)[0]


def test_a_key_of_a_call_that_is_not_used_is_reported(load):
    rows = [[ASKED, assistant("", tool_calls=[{"name": "tide", "port": "Dover"}])]]
    assert "the key 'port' of a tool call" in said(load(rows, tiny_tokenizer(PLAIN_TEMPLATE)))[0]


def test_what_hermes_data_has_written_out_is_not_written_twice(load):
    tokenizer = tiny_tokenizer(
        PLAIN_TEMPLATE.replace(
            "message.content or ''", "('<tool_response>' if message.role == 'tool') ~ message.content"
        )
    )
    system = {"role": "system", "content": f"<tools>{TOOLS}</tools>"}
    result = RESULT | {"content": "<tool_response>\n12\n</tool_response>"}
    corpus = load(
        [{"messages": [system, ASKED, assistant("<tool_call>"), result, ANSWER], "tools": TOOLS}], tokenizer
    )
    [text] = shown(corpus, tokenizer)
    assert (text.count("High water"), text.count("<tool_response>"), said(corpus)) == (1, 1, [])


def printing(calls, result="m.content"):
    return (
        "{% for m in messages %}{% if m.tool_calls %}{% for c in m.tool_calls %}{{ "
        + calls
        + " }}{% endfor %}"
        "{% else %}{{ " + result + " if m.role == 'tool' else m.content }}{% endif %}<|end|>{% endfor %}"
    )


JSON = 'tide{"port": "Dövér", "days": 2}'
NAME_AND_JSON = "c.function.name ~ c.function.arguments | tojson"


@pytest.mark.parametrize(
    ("template", "made", "result"),
    [
        (printing("c.function.name + c.function.arguments"), JSON, ""),
        (printing("c.function.name ~ c.function.arguments"), JSON, ""),
        (printing(f"{NAME_AND_JSON} if m.content is none"), JSON, ""),
        (printing(NAME_AND_JSON, "(m.name ~ m.content)"), JSON, "tide"),
        (
            printing(
                f"{NAME_AND_JSON} ~ (c.id if c.id | length == 9 else raise_exception('id'))",
                "(m.tool_call_id + m.content)",
            ),
            JSON + "call00000",
            "call00000",
        ),
    ],
    ids=["wants-text", "would-print-python", "wants-null", "wants-name", "wants-ids"],
)
@pytest.mark.parametrize("name", ["today", "openai", "llama-factory"])
def test_a_template_gets_calls_in_the_shape_that_it_needs(load, name, template, made, result):
    tokenizer = tiny_tokenizer(template)
    corpus = load([SPELLINGS[name] | {"tools": None}], tokenizer)
    assert shown(corpus, tokenizer) == [
        f'When?<|end|>[{made}<|end|>]{result}{{"at": 12}}<|end|>[Noon<|end|>]'
    ]
    assert not said(corpus) + said(corpus, "error")


def test_a_call_that_ends_with_a_token_of_its_own_makes_that_a_stop(load):
    tokenizer = tiny_tokenizer(
        printing(NAME_AND_JSON).replace("<|end|>", "{{ '<s>' if m.tool_calls else '<|end|>' }}")
    )
    stops = load([SPELLINGS["today"]], tokenizer).report.stop_tokens
    assert sorted(tokenizer.convert_ids_to_tokens(stops)) == ["<s>", "<|end|>"]


def test_a_token_that_follows_every_call_is_no_stop(load):
    source = printing(f"{NAME_AND_JSON} ~ '<s>'").replace("<|end|>", "{{ '<|end|>' if not m.tool_calls }}")
    tokenizer = tiny_tokenizer(source)
    corpus = load([SPELLINGS["today"]], tokenizer)
    assert f"[{JSON}<s><|end|>]" in shown(corpus, tokenizer)[0] and corpus.report.stop_tokens == [0]


def test_the_builtin_template_uses_chatml_where_the_model_knows_it(load):
    tokenizer = tiny_tokenizer()
    assert builtin_template(tokenizer) == PLAIN_TEMPLATE
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = builtin_template(tokenizer)
    assert shown(load([[ASKED, assistant("Noon", thinking="Hm")]], tokenizer), tokenizer) == [
        "<|im_start|>user\nWhen?<|im_end|>\n<|im_start|>assistant\n[<think>\nHm\n</think>\n\nNoon<|im_end|>]"
    ]
