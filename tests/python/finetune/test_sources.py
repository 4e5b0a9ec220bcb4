import json
import re
import shutil
from pathlib import Path

import datasets
import pytest

import tidemill
from tidemill._finetune.data import sources
from tidemill._finetune.data.columns import Reading
from tidemill._finetune.data.findings import Findings
from tidemill._finetune.data.reading import read_examples


@pytest.fixture(autouse=True)
def offline_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def write(tmp_path):
    """Each file has one row, whose text is its name."""

    def write(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(json.dumps({"text": name}) if ".json" in name else name)

    return write


def read(name, **options):
    shards = sources.find_shards(Path(name), **options)
    texts = [example.text for example in read_examples(shards, Reading(), Findings())]
    return texts, " ".join(text for _, text in shards.remarks)


def test_a_folder_gives_its_shards_in_order_and_names_what_it_leaves(write, tmp_path):
    shards = ["d/more/0.jsonl", "d/part-9.jsonl", "d/part-10.jsonl"]
    write(
        *shards,
        "d/README.md",
        "d/.git/a.json",
        "d/_SUCCESS",
        "d/notes.txt",
        "d/run/run.json",
        "d/run/m.jsonl",
    )
    (tmp_path / "d/empty.jsonl").touch()
    (tmp_path / "d/more/up").symlink_to(tmp_path / "d")
    texts, remarks = read("d")
    assert texts == shards and remarks.startswith("not reading notes.txt;")


def test_a_folder_of_documents_is_read_whole(write):
    write(*(names := ["d/a test.md", "d/the train.txt"]))
    assert read("d") == (names, "")


@pytest.mark.parametrize(
    ("training", "others"),
    [
        (["_0.jsonl", "dev_docs.jsonl", "licenses.jsonl", "unit_test_gen.jsonl"], []),
        (["train.txt"], ["valid.txt", "test.txt"]),
        (["mine_train.jsonl", "train_more.jsonl"], ["mine.dev.jsonl", "test_1.jsonl"]),
    ],
)
def test_only_a_splits_name_leaves_a_file_out(write, training, others):
    write(*(f"d/{name}" for name in training + others))
    texts, remarks = read("d")
    assert texts == [f"d/{name}" for name in training] and all(name in remarks for name in others)


def test_splits_that_push_to_hub_wrote_are_chosen_by_name(write):
    write(*(f"d/data/{split}-00000-of-00001.jsonl" for split in ("train_sft", "train_gen")), "d/README.md")
    assert read("d:train_sft")[0] == ["d/data/train_sft-00000-of-00001.jsonl"]
    assert len(read("d/*")[0]) == 2
    with pytest.raises(tidemill.Error, match="name one of train_gen, train_sft"):
        read("d")


def test_a_glob_is_expanded_unless_a_file_has_that_name(write):
    write("a/1.jsonl", "a/b/2.jsonl", "a/3.csv", "a/[1].jsonl")
    assert read("a/**/?.jsonl")[0] == ["a/1.jsonl", "a/b/2.jsonl"]
    assert read("a/[1].jsonl")[0] == ["a/[1].jsonl"]


def test_held_out_files_in_a_folder_are_not_trained_on(write, capsys):
    write("d/train-0.jsonl", "d/test-0.jsonl", "d/validation/0.jsonl", "e/a.jsonl", "e/b.jsonl")
    assert read("d") == (
        ["d/train-0.jsonl"],
        "reading the split 'train', and not test (as in test-0.jsonl), validation (as in 0.jsonl)",
    )
    assert read("d", held_out=True)[0] == ["d/validation/0.jsonl"]
    assert read("d:test")[0] == ["d/test-0.jsonl"]
    [training], _ = sources.find_all([Path("e")], [Path("e/b.jsonl")])
    assert [file.name for file in training.files] == ["a.jsonl"]
    assert "not training on 1 file that --eval-data names" in capsys.readouterr().err


def test_a_folder_from_save_to_disk_gives_its_rows_and_not_its_caches():
    rows = datasets.Dataset.from_dict({"text": list("abcd")})
    datasets.DatasetDict({"train": rows, "extra": rows.select([3])}).save_to_disk(
        "d", num_shards={"train": 2, "extra": 1}
    )
    datasets.load_from_disk("d").map(lambda row: {"text": "mapped"})
    assert read("d") == (
        list("abcd"),
        "reading the split 'train', and not extra (as in data-00000-of-00001.arrow)",
    )
    assert read("d/train")[0] == list("abcd") and read("d:extra")[0] == ["d"]
    with pytest.raises(tidemill.Error, match="no split 'validation'; name one of extra, train"):
        read("d", held_out=True)


def test_a_data_set_is_loaded_by_name(write, tmp_path):
    write("tides/train.jsonl", "tides/test.jsonl")
    assert read("hf:tides") == (["tides/train.jsonl"], "reading the split 'train', and not test")
    # Offline, `datasets` finds a name from the Hub in its cache.
    shutil.move(tmp_path / "cache/tides", tmp_path / "cache/harbour___tides")
    assert read("harbour/tides")[0] == ["tides/train.jsonl"]
    assert (
        read("harbour/tides/default:test")[0]
        == read("harbour/tides", held_out=True)[0]
        == ["tides/test.jsonl"]
    )
    with pytest.raises(tidemill.Error, match="no such file, and no such data set"):
        read("harbour/other")


def test_a_mistyped_path_is_not_looked_for_on_the_hub(write, monkeypatch):
    write("data/a.jsonl")
    for name in ("data/train", "date/a.jsonl", "date/a.txt", "train"):
        with pytest.raises(tidemill.Error, match=f"cannot read {name}: No such file"):
            read(name)
    monkeypatch.setattr(sources, "find_spec", lambda name: None)
    with pytest.raises(tidemill.Error, match=re.escape("pip install datasets")):
        read("harbour/tides")
