"""Tokenised data, cached in one file and mapped, so that it may exceed memory.

The file holds the tokens (uint32), the offset at which each sequence ends (uint64), a JSON footer and the
footer's length (uint64). It is only a cache: one that is damaged or of another version is made again.
"""

import hashlib
import json
import os
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import numpy as np

from tidemill._cli.terminal import progress
from tidemill._finetune.data.encode import Encoder, Report, Tokens
from tidemill._finetune.data.examples import Example, Reading, read_examples
from tidemill._finetune.data.files import DataError
from tidemill._storage.publish import publishing

# Raise this when the same file would be read or tokenised differently.
_VERSION = 1


class Corpus:
    """Sequences of tokens. `digest` depends on them alone, not on the name or format of their source."""

    def __init__(self, path: Path, footer: dict[str, Any]) -> None:
        self.path = path
        self.digest: str = footer["digest"]
        self.report = Report(**footer["report"])
        self._tokens = np.memmap(path, np.uint32, "r", shape=self.report.tokens)
        self._ends = np.memmap(path, np.uint64, "r", offset=self._tokens.nbytes, shape=footer["sequences"])

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> Tokens:
        return np.array(self._tokens[self._ends[index - 1] if index else 0 : self._ends[index]])

    def longest(self) -> int:
        return int(np.diff(self._ends, prepend=np.uint64(0)).max())


def _digest(file: IO[bytes], size: int, title: str) -> str:
    digest = hashlib.sha256()
    with progress(title, size) as update:
        while block := file.read(min(1 << 22, size - file.tell())):
            digest.update(block)
            update(file.tell())
    return digest.hexdigest()


def _key(paths: Sequence[Path], reading: Reading, encoder: Encoder) -> str:
    parts: list[object] = [_VERSION, asdict(reading), encoder.fingerprint()]
    for path in paths:
        with path.open("rb") as file:
            # The suffixes take part in deciding the format.
            parts += [path.suffixes[-3:], _digest(file, path.stat().st_size, f"reading {path.name}")]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _open_cached(path: Path) -> Corpus | None:
    try:
        with path.open("rb") as file:
            end = file.seek(-8, os.SEEK_END)
            length = int.from_bytes(file.read(8), "little")
            size = file.seek(end - length)
            footer = json.loads(file.read(length))
            file.seek(0)
            whole = size == 4 * footer["report"]["tokens"] + 8 * footer["sequences"]
            if whole and _digest(file, size, "checking the cached tokens") == footer["digest"]:
                return Corpus(path, footer)
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def _examples(paths: Sequence[Path], reading: Reading) -> Iterator[Example]:
    for path in paths:
        with progress(f"tokenising {path.name}", path.stat().st_size) as update:
            yield from read_examples(path, reading, update)


def _write(file: IO[bytes], sequences: Iterator[Tokens], report: Report) -> dict[str, Any]:
    digest = hashlib.sha256()
    ends = array("Q")
    for tokens in sequences:
        file.write(tokens.data)
        digest.update(tokens.data)
        ends.append(len(tokens) + (ends[-1] if ends else 0))
    file.write(ends)
    digest.update(ends)
    footer = {"digest": digest.hexdigest(), "sequences": len(ends), "report": asdict(report)}
    encoded = json.dumps(footer).encode()
    file.write(encoded + len(encoded).to_bytes(8, "little"))
    return footer


def load_corpus(paths: Sequence[Path], reading: Reading, encoder: Encoder, cache: Path) -> Corpus:
    """Tokenises the files, unless `cache` has them already. Several processes may share a cache."""
    path = cache / f"{_key(paths, reading, encoder)}.tokens"
    if corpus := _open_cached(path):
        return corpus
    cache.mkdir(parents=True, exist_ok=True)
    report = Report()
    with publishing(path, f"{path.stem}.") as new, new.open("wb") as file:
        footer = _write(file, encoder.sequences(_examples(paths, reading), report), report)
        if report.dropped_long and not report.tokens:
            raise DataError(paths[0], "every prompt fills the context before its answer; raise --seq-len")
        if not report.tokens:
            raise DataError(paths[0], "it is too short to give a token to learn")
    return Corpus(path, footer)
