import bz2
import csv
import gzip
import io
import json
import lzma
from dataclasses import replace

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

import tidemill
from tidemill._finetune.data import rows
from tidemill._finetune.data.columns import Columns, Reading
from tidemill._finetune.data.examples import Chat, Document, Empty
from tidemill._finetune.data.findings import Findings
from tidemill._finetune.data.reading import read_examples
from tidemill._finetune.data.sources import find_shards

PAIRS = [
    ("What is a tide?", 'The sea, "rising"; é 潮 🌊'),
    ("007", "NA"),
    ("When?", "Twice\na day\u2028or so"),
]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *PAIRS])
    return text.getvalue()


def parquet(values):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(values), sink, row_group_size=2)
    return sink.getvalue()


def arrow(new_writer):
    sink, values = io.BytesIO(), pyarrow.Table.from_pylist(ROWS)
    with new_writer(sink, values.schema) as writer:
        writer.write_table(values, max_chunksize=2)
    return sink.getvalue()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def jsonl(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


@pytest.fixture
def read(tmp_path):
    def read(name, content, **reading):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_examples(find_shards(path), Reading(**reading), Findings()))

    return read


SAME_PAIRS = {
    "clean.jsonl": JSONL,
    "bom.jsonl": "\ufeff" + JSONL,
    "boms-after-cat.jsonl": "".join("\ufeff" + line + "\n" for line in JSONL.split("\n")[:-1]),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n  \n\n"),
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-be-unmarked.jsonl": JSONL.encode("utf-16-be"),
    "utf32.jsonl": JSONL.encode("utf-32"),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "lines.json": JSONL,
    "indented-values.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "id-changes-type.jsonl": jsonl(
        *(row | {"id": id} for row, id in zip(ROWS, (1, "b", [None]), strict=True))
    ),
    "other-case.JSONL": JSONL.replace('"prompt"', '"Prompt "').replace('"completion"', '"COMPLETION"'),
    "question-answer.jsonl": JSONL.replace('"prompt"', '"question"').replace('"completion"', '"answer"'),
    "notepad.jsonl.txt": JSONL,
    "no-suffix": JSONL,
    "gzipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "gzipped-unsaid.jsonl": gzip.compress(JSONL.encode("utf-16")),
    "unpacked-by-a-browser.jsonl.gz": JSONL,
    "a.jsonl.zst": zstd(JSONL.encode()),
    "two-frames.jsonl.zstd": zstd(JSONL.encode()[:30]) + zstd(JSONL.encode()[30:]),
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\x04\0\0\0abcd" + zstd(JSONL.encode()),
    "a.csv.xz": lzma.compress(table().encode("utf-16")),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "stream.arrow": arrow(pyarrow.ipc.new_stream),
    "file.feather": arrow(pyarrow.ipc.new_file),
    "stream.arrow.zst": zstd(arrow(pyarrow.ipc.new_stream)),
    "clean.csv": table(),
    "excel.csv": "\ufeff" + table(delimiter=";").replace("\n", "\r\n") + ";\r\n;\r\n",
    "excel-unicode.csv.txt": table(delimiter="\t").encode("utf-16"),
    "sep-line.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Exported today\n\n" + table(("Prompt", " Completion ")),
    "fenced.csv": f"```csv\n{table()}```\n",
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "tabs.tsv.gz": gzip.compress(table(delimiter="\t").encode()),
    "clean.parquet": parquet(ROWS),
    "gzipped.parquet.gz": gzip.compress(parquet(ROWS)),
}


@pytest.mark.parametrize("name", SAME_PAIRS)
def test_files_as_people_save_them_give_the_same_pairs(read, name):
    assert [(pair.prompt, pair.completion) for pair in read(name, SAME_PAIRS[name])] == PAIRS


@pytest.mark.parametrize("block", [1, 2, 3, 7])
def test_json_is_the_same_wherever_the_buffer_cuts_it(read, monkeypatch, block):
    monkeypatch.setattr(rows, "BLOCK_CHARACTERS", block)
    pairs = read("a.json", json.dumps([row | {"x": [True, None, -1.5e-7]} for row in ROWS], indent=1))
    assert [(pair.prompt, pair.completion) for pair in pairs] == PAIRS
    assert [pair.where.rsplit(" ", 1)[1] for pair in pairs] == ["2", "11", "20"]


CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", jsonl({"messages": CHAT})),
        (
            "a.jsonl",
            jsonl({"Messages": [{"Role": m["role"].upper(), "Content": m["content"]} for m in CHAT]}),
        ),
        (
            "a.json",
            jsonl({"conversations": [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi"}]}),
        ),
        (
            "a.jsonl",
            jsonl({"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]}),
        ),
        *(
            (
                "a.jsonl",
                jsonl({"messages": [m | {"content": [{"type": "text", key: m["content"]}]} for m in CHAT]}),
            )
            for key in ("value", "content")
        ),
        ("a.jsonl", jsonl(CHAT)),
        ("a.txt", jsonl([CHAT])),
        ("a.jsonl", jsonl([{"from": m["role"], "text": m["content"]} for m in CHAT])),
        ("a.csv", f'prompt,completion\n"{CHAT[:1]}","{CHAT[1:]}"\n'),
        ("a.jsonl", jsonl({"prompt": "Hello", "completion": CHAT})),
        ("a.jsonl", jsonl({"messages": [json.dumps(m) for m in CHAT]})),
        ("a.jsonl", jsonl({"prompt": CHAT[:1], "completion": CHAT[1:]})),
        ("a.csv", f'id,messages\n1,"{CHAT}"\n'),
        ("a.parquet", parquet([{"messages": [m | {"tool_calls": None} for m in CHAT], "text": "a copy"}])),
    ],
)
def test_every_spelling_of_a_chat_is_the_same_chat(read, name, content):
    [chat] = read(name, content)
    assert replace(chat, where="", kind="") == Chat("", "", CHAT, [1], None)


def test_answers_in_a_prompt_or_with_no_weight_carry_no_loss(read):
    weighted = {"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT]}
    chats = read("a.jsonl", jsonl(weighted, {"prompt": [*CHAT, CHAT[0]], "completion": "Yes"}))
    assert [chat.answers for chat in chats] == [[3], [3]]


def test_alpaca_wins_over_its_rendered_copy(read):
    [pair] = read("a.json", json.dumps([{"instruction": "Add", "input": "1 2", "output": 3, "text": "copy"}]))
    assert (pair.prompt, pair.context, pair.completion, pair.alpaca) == ("Add", "1 2", "3", True)


def test_named_columns_win_over_detected_ones(read):
    content = "text,Q,A,answer\nt,q,a,other\n"
    [pair] = read("a.csv", content, columns=Columns(prompt="q", completion="A"))
    [document] = read("a.csv", content, columns=Columns(text="answer"))
    assert (pair.prompt, pair.completion, document.text) == ("q", "a", "other")


def test_rows_without_text_or_answer_are_kept_count_of(read):
    content = jsonl({"text": None}, {"prompt": "a", "completion": " "}, {"messages": CHAT[:1]}, "some text")
    content += jsonl({"messages": [CHAT[0] | {"content": None}, CHAT[1]]})
    assert [type(example) for example in read("a.jsonl", content)] == [Empty, Empty, Empty, Document, Empty]


def test_plain_text_comes_whole_in_blocks_cut_between_words(read):
    text = "  [1] The tide\n\nturns the mill. " * 9000
    blocks = read("a.txt", "\n" + text.replace("\n", "\r\n") + "\n\n")
    assert "".join(block.text for block in blocks) == text.rstrip()
    assert len(blocks) > 2
    assert all(block.text[0] == " " and not block.starts for block in blocks[1:])
    assert [block.ends for block in blocks] == [False] * (len(blocks) - 1) + [True]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        "“Hello”, said the miller.",
        "Вода крутит колесо мельницы.",
        "潮が満ちる。 The tide, 12 times.",
        '<meta charset="utf-16">',
    ],
)
def test_unicode_is_read_whatever_it_starts_with(read, text, encoding):
    assert read("a.txt", (text * 20).encode(encoding))[0].text == text * 20


def test_a_byte_order_mark_wins_over_the_named_encoding(read):
    for encoding in ("utf-8-sig", "utf-16"):
        assert read("a.txt", "café".encode(encoding), encoding="cp1252")[0].text == "café"


def test_a_column_that_cannot_be_decoded_matters_only_if_it_is_used(read):
    broken = pyarrow.array([b"\xff"]).view(pyarrow.string())
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"], "url": broken}), sink)
    assert read("a.parquet", sink.getvalue())[0].text == "a"
    with pytest.raises(tidemill.Error, match="cannot read the column 'url'"):
        read("a.parquet", sink.getvalue(), columns=Columns(text="url"))


def test_text_that_looks_like_code_is_never_parsed_as_code(read, monkeypatch):
    monkeypatch.setattr("ast.literal_eval", pytest.fail)
    row = {"prompt": "[1, 'a']", "completion": str(CHAT), "notes": "{'a': 1}"}
    assert read("a.jsonl", jsonl(row))[0].completion == str(CHAT)
    with pytest.raises(tidemill.Error, match="should be a list"):
        read("a.jsonl", jsonl({"messages": str([{"a": 1}] * 300_000)}))


def test_another_encoding_is_read_when_named(read):
    assert read("a.txt", "café".encode("cp1252"), encoding="cp1252")[0].text == "café"


BAD = [
    ("a.txt", "", "it is empty"),
    ("a.txt", " \n\n", "it is empty"),
    ("a.json", "[]", "it is empty"),
    ("a.csv", "text\n", "it is empty"),
    ("a.parquet", "", "it is empty"),
    ("a.txt", ("fine\n" * 5000 + "café").encode("cp1252"), "line 5001: not valid UTF-8.*--encoding"),
    ("a.jsonl", JSONL + "{'prompt': 1}\n", "line 4: not valid JSON"),
    ("a.jsonl", JSONL + '{"text": "a"\n' + JSONL, "line 4: not valid JSON"),
    ("a.jsonl", JSONL[:-9], "line 3: not valid JSON: Unterminated"),
    ("a.json", json.dumps(ROWS)[:-1], "never closed"),
    ("a.jsonl", JSONL + '{"prompt": "a"}', "line 4: expected the columns.*found 'prompt'.*--text-column"),
    (
        "a.jsonl",
        jsonl({"prompt": "a", "chosen": "b", "rejected": "c"}),
        "preferences.*--completion-column chosen",
    ),
    (
        "a.jsonl",
        jsonl({"conversations": CHAT[:1], "chosen": CHAT[1], "rejected": CHAT[1]}),
        "holds preferences",
    ),
    ("a.jsonl", jsonl([CHAT[0] | {"content": [{"type": "image_url"}]}]), "a part of type 'image_url'"),
    ("a.jsonl", jsonl([CHAT[0] | {"content": [{"type": "text", "body": "a"}]}]), "the keys type, body"),
    ("a.jsonl", jsonl([{"from": "function_call", "value": "f(1)"}]), "should be JSON with a name"),
    ("a.jsonl", jsonl({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}), "not shifted"),
    ("a.jsonl", jsonl({"input_ids": [1, 2, 3], "labels": [1, 2]}), "2 values for 3 tokens"),
    ("a.jsonl", jsonl({"input_ids": [[1, 2]]}), "a flat list of whole numbers"),
    ("a.jsonl", jsonl({"input_ids": [1, -2]}), "a negative id"),
    ("a.jsonl", jsonl({"text": "a", "train": False}), "marked as not for training"),
    ("a.arrow", arrow(pyarrow.ipc.new_file)[:-20], "cannot read it as Arrow"),
    ("a.jsonl.zst", zstd(JSONL.encode())[:-12], "damaged or cut short"),
    ("a.jsonl.xz", lzma.compress(JSONL.encode())[:-40], "damaged or cut short"),
    ("a.jsonl.bz2", bz2.compress(JSONL.encode())[:-12], "damaged or cut short"),
    ("a.jsonl", '{"text": {"a": 1}}', "line 1: 'text' should be text"),
    ("a.jsonl", '{"text": "\\ud83c"}', "line 1: 'text' has broken Unicode"),
    (
        "a.jsonl",
        jsonl({"messages": [{"role": "narrator", "content": "a"}]}),
        "message 1 has the role 'narrator'",
    ),
    ("a.jsonl", jsonl({"messages": [{"role": "user", "body": "a"}]}), "message 1 has no content"),
    ("a.jsonl", '{"text": ' + "[" * 100_000, "line 1: the row is nested too deeply"),
    ("a.jsonl", '{"text": "' + "a" * (40 << 20), "line 1: the row is over"),
    ("a.csv", "type,body\ntext,hello\ncode,print\n", "line 1: expected the columns.*found 'type', 'body'"),
    ("a.csv", "q;a\n1;2\n", "line 1: expected the columns.*found 'q', 'a'"),
    ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: 3 values under 2 columns"),
    ("a.csv", 'text\n"never closed\nmore\n', "line 2: not valid CSV"),
    ("a.csv", "text,Text\na,b\n", "two columns are named"),
    ("a.csv", b"PK\x03\x04\x14\0\x06\0\x08\0\0\0 a spreadsheet", "Office document"),
    ("a.txt", "%PDF-1.4\n1 0 obj", "a PDF"),
    ("a.bin", bytes(range(256)) * 9, "binary"),
    ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ("a.parquet", parquet(ROWS)[:-20], "cannot read it as Parquet"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "damaged or cut short"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BAD, ids=[cause for *_, cause in BAD])
@pytest.mark.usefixtures("deep_recursion")
def test_a_bad_file_is_refused_with_its_name_line_and_cause(read, name, content, cause):
    with pytest.raises(tidemill.Error, match=f"{name}.*{cause}"):
        read(name, content)
