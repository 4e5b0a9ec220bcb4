"""The scores of one corpus on disk, in pieces that each appear whole. docs/layouts.md specifies them."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tidemill import Error, _core
from tidemill._finetune.data.corpus import Corpus, read_footer
from tidemill._finetune.data.order import Indexes
from tidemill._storage.publish import publishing
from tidemill._tensors import view

# Raise this when the same model and tokens would give other files.
_VERSION = 1
# With its padding, a piece takes one pass of the model through a GPU. It is also the most that a kill loses.
_PIECE_TOKENS = 60_000
_PIECE_BYTES = 1 << 28
_END = np.dtype("<u8")


def record_type(top_k: int | None) -> np.dtype[Any]:
    """With `top_k` an example has a record for each label, and without, one for each sequence."""
    return np.dtype([("ids", "<i4", (top_k,)), ("log_probs", "<f4", (top_k,))] if top_k else "<f8")


def piece_tokens(top_k: int | None) -> int:
    return max(1, min(_PIECE_TOKENS, _PIECE_BYTES // record_type(top_k).itemsize))


class Scores:
    """`model` has all that the scores depend on, but for the tokens and `top_k`.

    The pieces take the examples in `order`, so that a short run needs only the first few. They depend on
    nothing else, so any number of ranks or of processes may share the folder.
    """

    def __init__(
        self, cache: Path, corpus: Corpus, order: Indexes, model: Mapping[str, Any], top_k: int | None
    ) -> None:
        self.corpus, self._type, tokens = corpus, record_type(top_k), piece_tokens(top_k)
        key = json.dumps([_VERSION, model, corpus.digest, corpus.sides, top_k, tokens], sort_keys=True)
        self.folder = cache / f"{hashlib.sha256(key.encode() + order.tobytes()).hexdigest()[:32]}.scores"
        self._order, self._places = order, np.argsort(order)
        lengths = corpus.lengths()[order]
        starts = lengths.cumsum() - lengths
        # The place of each piece's first example, and then the count of all.
        self._bounds = np.append(np.unique(starts // tokens, return_index=True)[1], len(corpus))
        self.piece_tokens: list[int] = np.add.reduceat(lengths, self._bounds[:-1]).tolist()
        records = corpus.report.target_tokens if top_k else corpus.sides * len(corpus)
        self.most_bytes = _END.itemsize * len(corpus) + self._type.itemsize * records

    def __getitem__(self, index: int) -> NDArray[Any]:
        """The records of one example."""
        piece = self.pieces_for(self._places[index] + 1) - 1
        examples, path = self.examples(piece), self._path(piece)
        try:
            with path.open("rb") as file:
                ends = np.frombuffer(file.read(_END.itemsize * len(examples)), _END, len(examples))
                place = self._places[index] - self._bounds[piece]
                start, end = int(ends[place - 1]) if place else 0, int(ends[place])
                file.seek(self._type.itemsize * start, os.SEEK_CUR)
                return np.frombuffer(
                    file.read(self._type.itemsize * (end - start)), self._type, end - start
                ).copy()
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it has been damaged"
            raise Error(f"cannot read {path}: {cause}; the same command makes it again and resumes") from None

    def examples(self, piece: int) -> Indexes:
        return self._order[self._bounds[piece] : self._bounds[piece + 1]]

    def pieces_for(self, examples: int) -> int:
        """How many pieces the first `examples` of the order lie in."""
        return int(np.searchsorted(self._bounds, examples))

    def present(self) -> list[int]:
        """From a listing, since a network file system remembers for a while that a name was not found."""
        names = set(os.listdir(self.folder)) if self.folder.is_dir() else set()
        return [piece for piece in range(len(self.piece_tokens)) if self._path(piece).name in names]

    def is_sound(self, piece: int) -> bool:
        footer = read_footer(self._path(piece))
        if not footer.get("size"):
            return False
        try:
            contents = np.fromfile(self._path(piece), np.uint8, footer["size"])
        except OSError:
            return False
        return footer.get("checksum") == self._checksum(piece, contents)

    def write(self, piece: int, records: Sequence[NDArray[Any]]) -> None:
        """`records` has those of each of the piece's examples."""
        ends = np.cumsum([len(each) for each in records]).astype(_END)
        contents = np.concatenate([each.view(np.uint8) for each in (ends, *records)])
        footer = json.dumps({"checksum": self._checksum(piece, contents)}).encode()
        self.folder.mkdir(parents=True, exist_ok=True)
        with publishing(self._path(piece), ".") as new, new.open("wb") as file:
            file.write(contents.data)
            file.write(footer + len(footer).to_bytes(8, "little"))

    def _path(self, piece: int) -> Path:
        return self.folder / f"{piece:06}.piece"

    def _checksum(self, piece: int, contents: NDArray[np.uint8]) -> str:
        """It covers the name, so that a sound piece in another's place is found too."""
        return _core.content_hash([(f"{self.folder.name}/{piece}", view(torch.from_numpy(contents)))])
