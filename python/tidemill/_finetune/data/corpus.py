"""Tokenised data, cached in one file and mapped, so that it may exceed memory.

The file holds the tokens (uint32), the offset at which each sequence ends (uint64), whether each is the first
of its row (uint8), a JSON footer and the footer's length (uint64). It is only a cache: one that is damaged
or of another version is made again. A preference is two sequences in a row, the chosen side first.
"""

import hashlib
import json
import os
from array import array
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tidemill._cli.terminal import counting, progress
from tidemill._finetune.data.columns import Reading
from tidemill._finetune.data.encode import Encoder, Report, Tokens
from tidemill._finetune.data.files import DataError
from tidemill._finetune.data.findings import Findings
from tidemill._finetune.data.reading import read_examples
from tidemill._finetune.data.sources import Shards
from tidemill._storage.publish import publishing

# Raise this when the same file would be read or tokenised differently.
_VERSION = 3


class Corpus:
    """Examples, of `sides` sequences of tokens each.

    `digest` depends on the tokens alone, not on the name or format of their source.
    """

    def __init__(self, path: Path, footer: dict[str, Any]) -> None:
        self.path = path
        self.digest: str = footer["digest"]
        self.report = Report(**footer["report"] | {"findings": Findings(**footer["report"]["findings"])})
        self.sides: int = footer.get("sides", 1)
        self.unit = "pair" if self.sides > 1 else "example"
        # For each source, the count of examples up to its end.
        self.source_ends: list[int] = [end // self.sides for end in footer["source_ends"]]
        # The name that version 1 gave the tokens of the same files.
        self.version_1_key: str = footer["version_1_key"]
        self._tokens = np.memmap(path, np.uint32, "r", shape=self.report.tokens)
        ends = np.memmap(path, np.uint64, "r", offset=self._tokens.nbytes, shape=footer["sequences"])
        self._sequence_ends, self._ends = ends, ends[self.sides - 1 :: self.sides]
        offset = self._tokens.nbytes + ends.nbytes
        self.starts_row = np.memmap(path, np.bool_, "r", offset=offset, shape=len(ends))[:: self.sides]

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> Tokens:
        """All the tokens of an example."""
        return np.array(self._tokens[self._ends[index - 1] if index else 0 : self._ends[index]])

    def sequences(self, index: int) -> list[Tokens]:
        tokens, ends = self[index], self._sequence_ends[index * self.sides :][: self.sides].astype(np.int64)
        return np.split(tokens, ends[:-1] - ends[-1])

    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self._ends, prepend=np.uint64(0)).view(np.int64)

    def longest(self) -> int:
        """The most tokens that an example can take up, since a pair's sides may be padded to one length."""
        return self.sides * int(np.diff(self._sequence_ends, prepend=np.uint64(0)).max())

    def version_1_caches(self) -> dict[Path, str]:
        """The files that version 1 left beside this one, with their digests."""
        footers = {path: read_footer(path) for path in self.path.parent.glob("*.tokens")}
        return {
            path: each["digest"]
            for path, each in footers.items()
            if "digest" in each and "checksum" not in each
        }


def _hash(file: IO[bytes], size: int, digest: "hashlib._Hash", advance: Callable[[int], None]) -> str:
    while block := file.read(min(1 << 22, size)):
        digest.update(block)
        advance(len(block))
        size -= len(block)
    return digest.hexdigest()


def _keys(sources: Sequence[Shards], reading: Reading, encoder: Encoder) -> tuple[str, str]:
    """The file's name today, and the one that version 1 gave it."""
    paths = [path for source in sources for path in source.files]
    parts: list[object] = [encoder.fingerprint()]
    with counting("reading the data", sum(path.stat().st_size for path in paths)) as advance:
        for path in paths:
            with path.open("rb") as file:
                # The suffixes take part in deciding the format.
                parts += [path.suffixes[-3:], _hash(file, path.stat().st_size, hashlib.sha256(), advance)]
    first = asdict(reading)
    del first["columns"]["history"], first["columns"]["tokens"]
    today = [_VERSION, asdict(reading), [len(source.files) for source in sources], encoder.media_tokens]
    now, then = (
        hashlib.sha256(json.dumps(key + parts).encode()).hexdigest()[:32] for key in (today, [1, first])
    )
    return now, then


def read_footer(path: Path) -> dict[str, Any]:
    """With the `size` of what precedes it. Empty if it is damaged."""
    try:
        with path.open("rb") as file:
            end = file.seek(-8, os.SEEK_END)
            length = int.from_bytes(file.read(8), "little")
            size = file.seek(end - length)
            return {**json.loads(file.read(length)), "size": size}
    except (OSError, ValueError, TypeError):
        return {}


def _open_cached(path: Path) -> Corpus | None:
    footer, digest = read_footer(path), hashlib.sha256()
    try:
        rows = footer["sequences"]
        if footer["size"] != 4 * footer["report"]["tokens"] + 9 * rows:
            return None
        with path.open("rb") as file, counting("checking the cached tokens", footer["size"]) as advance:
            found = [_hash(file, size, digest, advance) for size in (footer["size"] - rows, rows)]
        return Corpus(path, footer) if found == [footer["digest"], footer["checksum"]] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _write(file: IO[bytes], sources: Sequence[Shards], reading: Reading, encoder: Encoder) -> dict[str, Any]:
    digest, report = hashlib.sha256(), Report()
    ends, starts_row, source_ends = array("Q"), bytearray(), []
    for source in sources:
        with progress(
            f"tokenising {source.name.name}", sum(path.stat().st_size for path in source.files)
        ) as update:
            for tokens, first in encoder.sequences(
                read_examples(source, reading, report.findings, update), report
            ):
                file.write(tokens.data)
                digest.update(tokens.data)
                ends.append(len(tokens) + (ends[-1] if ends else 0))
                starts_row.append(first)
        source_ends.append(len(ends))
    if not report.tokens:
        causes = report.findings.lines("error")
        causes += ["every prompt fills the context before its answer; raise --seq-len"] * bool(
            report.dropped_long
        )
        if encoder.sides > 1:
            causes.append(": ".join(["no pair is left to learn from", *report.findings.lines("warning")]))
        raise DataError(sources[0].name, next(iter(causes), "it is too short to give a token to learn"))
    footer = {"sequences": len(ends), "source_ends": source_ends, "report": asdict(report)}
    footer["sides"] = encoder.sides
    for name, section in (("digest", ends.tobytes()), ("checksum", bytes(starts_row))):
        file.write(section)
        digest.update(section)
        footer[name] = digest.hexdigest()
    return footer


def load_corpus(sources: Sequence[Shards], reading: Reading, encoder: Encoder, cache: Path) -> Corpus:
    """Tokenises the files, unless `cache` has them already. Several processes may share a cache."""
    key, version_1_key = _keys(sources, reading, encoder)
    path = cache / f"{key}.tokens"
    if corpus := _open_cached(path):
        return corpus
    cache.mkdir(parents=True, exist_ok=True)
    with publishing(path, f"{path.stem}.") as new, new.open("wb") as file:
        footer = _write(file, sources, reading, encoder) | {"version_1_key": version_1_key}
        encoded = json.dumps(footer).encode()
        file.write(encoded + len(encoded).to_bytes(8, "little"))
    return Corpus(path, footer)
