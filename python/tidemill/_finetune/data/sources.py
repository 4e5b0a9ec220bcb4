"""Finds the files behind a `--data` flag: a file, a folder, a glob, or a data set on the Hub."""

import glob
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from tidemill._cli.terminal import note, one_line
from tidemill._cli.units import plural
from tidemill._finetune.data.files import DataError
from tidemill._finetune.data.rows import format_by_name

_HUB_PREFIX = "hf:"
_ABOUT_THE_DATA = re.compile(
    r"(?i)\..*|_(SUCCESS|(common_)?metadata)|(readme|licen[cs]e)(\.(md|txt|rst))?"
    r"|(dataset_infos?|dataset_dict|state)\.json"
)
_TRAINING = ("train", "training")
_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")


@dataclass
class Shards:
    """`name` is what the user typed. `remarks` say what was left out, each with its level."""

    name: Path
    files: list[Path] = field(default_factory=list)
    remarks: list[tuple[str, str]] = field(default_factory=list)


def _listed(names: Collection[object]) -> str:
    return ", ".join(map(str, list(names)[:3])) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _in_order(paths: Collection[Path]) -> list[Path]:
    """The same on every file system, and with shard 9 before shard 10."""
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)), str(path)))


def _split_off(name: Path) -> tuple[str, str | None]:
    match = None if os.path.lexists(name) else re.fullmatch(r"(.+)(?<!^hf):(\w+)", str(name))
    return (match[1], match[2]) if match else (str(name), None)


def on_hub(name: Path) -> bool:
    """Whether it names no local path, and is not a mistyped one either."""
    place = _split_off(name)[0]
    if os.path.lexists(place):
        return False
    shaped = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(/[\w.-]+)?", place)
    local = not shaped or os.path.lexists(shaped[1]) or format_by_name(place) or place.endswith(".txt")
    if local and not place.startswith(_HUB_PREFIX):
        return False
    if not find_spec("datasets"):
        raise DataError(
            name, "there is no such file, and a data set from the Hub needs `pip install datasets`"
        )
    return True


def _such_as(splits: Collection[str], split: str) -> str:
    return f" (as in {splits[split][0].name})" if isinstance(splits, dict) else ""


def _pick(shards: Shards, splits: Collection[str], asked: str | None, held_out: bool) -> str:
    wanted = (
        [asked] if asked else [*(_HELD_OUT if held_out else _TRAINING), *(splits if len(splits) == 1 else ())]
    )
    chosen = next((split for split in wanted if split in splits), None)
    if chosen is None:
        cure = f"name one of {', '.join(splits)} after a colon" if splits else "it is not divided into any"
        raise DataError(shards.name, f"it has no split {wanted[0]!r}; {cure}")
    if others := [f"{split}{_such_as(splits, split)}" for split in splits if split != chosen]:
        shards.remarks.append(("note", f"reading the split {chosen!r}, and not {_listed(others)}"))
    return chosen


def _download(shards: Shards, held_out: bool) -> list[Path]:
    import datasets

    name = shards.name
    place, split = _split_off(name)
    place = place.removeprefix(_HUB_PREFIX)
    with_config = place.count("/") == 2 and not os.path.isdir(place)
    try:
        splits = datasets.load_dataset(*place.rsplit("/", 1) if with_config else [place])
    except Exception as error:  # Its builders and the Hub's client raise many kinds.
        raise DataError(
            name, f"there is no such file, and no such data set loads: {one_line(error)}"
        ) from None
    return [
        Path(file["filename"]) for file in splits[_pick(shards, list(splits), split, held_out)].cache_files
    ]


def _saved_to_disk(folder: Path) -> list[Path] | None:
    """The shards of a `datasets` folder, which may also hold the caches of `map` and `filter`."""
    state = folder / "state.json"
    try:
        return [folder / entry["filename"] for entry in json.loads(state.read_bytes())["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (saved := _saved_to_disk(folder)) is not None:
        yield from saved
        return
    for path in folder.iterdir():
        if _ABOUT_THE_DATA.fullmatch(path.name):
            continue
        if not path.is_dir():
            yield path
        elif not (path / "run.json").exists() and (real := path.resolve()) not in above:
            yield from _walk(path, above | {real})


def _split_of(path: Path) -> str:
    """A name counts if it is a split's, or starts or ends with one as a word. A document's may by chance."""
    pushed = re.fullmatch(r"(([a-z]+)\w*)-\d{5}-of-\d{5}.*", path.name)  # As `push_to_hub` names shards.
    if pushed and pushed[2] in _TRAINING + _HELD_OUT:
        return pushed[1]
    for part in path.parts:
        words = re.findall(r"[a-z]+", re.sub(r"(\.\w+)?(\.(gz|zstd?|xz|bz2))?$", "", part.lower(), count=1))
        ends = [*words[:1], *words[-1:]] if format_by_name(part) else words[:1] * (len(words) == 1)
        # "dev" and "eval" are common words, unless they stand alone or last.
        if found := [
            word
            for word in ends
            if word in _TRAINING + _HELD_OUT and (word not in ("dev", "eval") or word == words[-1])
        ]:
            return str(found[0])
    return "train"


def _in_folder(shards: Shards, folder: Path, split: str | None, held_out: bool) -> list[Path]:
    files = _in_order(list(_walk(folder, frozenset([folder.resolve()]))))
    if tables := [file for file in files if format_by_name(file.name)]:
        if others := [file.relative_to(folder) for file in files if not format_by_name(file.name)]:
            shards.remarks.append(
                ("warning", f"not reading {_listed(others)}; name such files in flags of their own")
            )
        files = tables
    splits: dict[str, list[Path]] = {}
    named = (folder / "dataset_dict.json").exists()
    for file in files:
        inside = file.relative_to(folder)
        splits.setdefault(inside.parts[0] if named else _split_of(inside), []).append(file)
    if not files:
        raise DataError(shards.name, "the folder holds no data files")
    return splits[_pick(shards, splits, split, held_out)]


def find_shards(name: Path, *, held_out: bool = False, taken: Collection[Path] = ()) -> Shards:
    """`held_out` prefers a validation split. Of a folder or a glob, the files in `taken` are left out."""
    place, split = _split_off(name)
    shards = Shards(name)
    if on_hub(name):
        files = _download(shards, held_out)
    elif os.path.isdir(place):
        files = _in_folder(shards, Path(place), split, held_out)
    elif not os.path.lexists(name) and re.search(r"[*?[]", str(name)):
        found = [Path(path) for path in glob.glob(str(name), recursive=True)]
        found = [path for path in found if not _ABOUT_THE_DATA.fullmatch(path.name)] or found
        files = _in_order({file for path in found for file in (_walk(path) if path.is_dir() else [path])})
        if not files:
            raise DataError(name, "no file matches this pattern")
    else:
        return Shards(name, [name])
    real = {path.resolve() for path in taken}
    rest = [file for file in files if file.resolve() not in real]
    if 0 < len(rest) < len(files):
        left = plural(len(files) - len(rest), "file")
        shards.remarks.append(("note", f"not training on {left} that --eval-data names"))
    shards.files = rest or files
    return shards


def find_all(data: Sequence[Path], held_out: Sequence[Path]) -> tuple[list[Shards], list[Shards]]:
    held = [find_shards(name, held_out=True) for name in held_out]
    taken = [file for shards in held for file in shards.files]
    found = [find_shards(name, taken=taken) for name in data]
    for shards in (*found, *held):
        for level, text in shards.remarks:
            note(f"{level}: {shards.name}: {text}")
    return found, held
