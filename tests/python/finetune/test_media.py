"""A row with an image, audio or video is refused by name, and a row without one is not."""

import pytest

from data_support import assistant, user
from tidemill._finetune.data.files import DataError
from tiny_tokenizer import tiny_tokenizer

PAIR = {"question": "What is it?", "answer": "A mill."}
CHAT = [user("What is it?"), assistant("A mill.")]
STORED = {"bytes": b"\x89PNG", "path": "1.png"}


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


@pytest.mark.parametrize(
    ("text", "column", "value", "name"),
    [
        ({"messages": CHAT}, "images", ["1.png"], "a.jsonl"),
        ({"messages": CHAT}, "images", [STORED], "a.parquet"),
        (PAIR, "Image", "coco/17.jpg", "a.jsonl"),
        (PAIR, "image_2", b"\x89PNG", "a.parquet"),
        (PAIR, "query_image", b"\x89PNG", "a.parquet"),
        (PAIR, "image_id", "17.jpg", "a.jsonl"),
        (PAIR, "diagram", STORED, "a.parquet"),
        (PAIR, "image_url", "https://example.org/1", "a.jsonl"),
        (PAIR, "video", "1.mp4", "a.jsonl"),
        (PAIR, "speech", {"array": [0.5], "sampling_rate": 16000}, "a.parquet"),
        (PAIR, "scan", "data:image/png;base64,AAAA", "a.jsonl"),
        ({"text": "A mill."}, "file_name", "1.JPG", "a.jsonl"),
        ({"input_ids": [5, 6]}, "pixel_values", [[0.0, 0.5]], "a.parquet"),
    ],
)
def test_a_column_is_refused_in_the_rows_that_fill_it(load, tokenizer, text, column, value, name):
    corpus = load([text | {column: None}, text | {column: value}], tokenizer, name=name)
    [line] = corpus.report.findings.lines("error")
    assert line.startswith(f"the column {column!r} holds an image, audio or video")
    assert "(1 row, the first at " in line and line.partition(")")[0].endswith("2")


def test_a_key_of_a_message_is_refused(load, tokenizer):
    corpus = load([{"messages": [CHAT[0] | {"images": ["AAAA"]}, CHAT[1]]}], tokenizer)
    assert corpus.report.findings.lines("error")[0].startswith("the message key 'images' holds an image")


@pytest.mark.parametrize(
    ("part", "named"),
    [
        ({"type": "image"}, "type 'image'"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, "type 'input_audio'"),
        ({"video": "1.mp4"}, "'video' in message 1"),
        ({"type": "text", "text": "a", "image": "1.png"}, "'image' in message 1"),
    ],
)
def test_a_part_of_a_message_is_refused(load, tokenizer, part, named):
    with pytest.raises(DataError, match=f"{named}.* train learns only text"):
        load([{"messages": [user([part, {"type": "text", "text": "What is it?"}]), CHAT[1]]}], tokenizer)


def test_what_only_mentions_images_is_not_refused(load, tokenizer):
    rows = [
        PAIR | {"images": [], "image": "", "videos": [None], "audio": "None"},
        PAIR | {"has_image": "no", "num_images": 0, "image_id": "17", "file_name": "mill.py"},
        {"messages": CHAT, "docker_image": "python:3.11", "image_name": "swe/mill.x86_64"},
        {"text": "See mill.png", "image_url": "https://example.org/mill.png"},
        {"messages": [user([{"type": "text", "text": "a", "image": None}]), CHAT[1]]},
    ]
    corpus = load(rows, tokenizer)
    assert len(corpus) == len(rows) and not corpus.report.findings.lines("error")
