"""What kept checkpoints take in storage: whole, as differences, thinned to their weights, or both."""

from statistics import mean
from typing import NamedTuple

from tidemill import _core
from tidemill._cli.saved import find, visit
from tidemill._cli.terminal import warn
from tidemill._core import Error
from tidemill._state import thinning, tree
from tidemill._state.reader import held_entries, sizes

# Compression ratios on the fine-tune of bench/codec/differences.py, in float32, this many steps apart.
STEPS_APART = 100
_STATE_ALONE, _STATE_DIFFERENCE = 1.257, 1.450
_WEIGHTS_ALONE, _WEIGHTS_DIFFERENCE = 1.204, 1.828
_WEIGHTS_OF_STATE = 1 / 3  # Beside AdamW's two moments.
# See src/rewrite: the newest stand alone, and the others keep some tiles whole so that chains stay short.
_ALONE = 2
_TILES_KEPT_WHOLE = 1 / 3


class Shares(NamedTuple):
    """A checkpoint's stored size in each form, over a whole one's. Tiles that are kept whole are counted."""

    difference: float
    thinned: float
    thinned_difference: float


class Measured(NamedTuple):
    raw_bytes: int
    stored_bytes: int
    shares: dict[str, float]  # Those of `Shares` that the path shows.


class _Sample(NamedTuple):
    is_difference: bool
    thinned: bool
    raw_bytes: int
    stored_bytes: int
    thinned_bytes: int  # What thinning leaves of the stored bytes.


def _with_whole_tiles(share: float, whole: float = 1) -> float:
    return _TILES_KEPT_WHOLE * whole + (1 - _TILES_KEPT_WHOLE) * share


def complete(known: dict[str, float]) -> Shares:
    """Takes what is not known from the benchmark."""
    thinned = known.get("thinned", _WEIGHTS_OF_STATE * _STATE_ALONE / _WEIGHTS_ALONE)
    return Shares(
        difference=_with_whole_tiles(_STATE_ALONE / _STATE_DIFFERENCE),
        thinned=thinned,
        thinned_difference=thinned * _with_whole_tiles(_WEIGHTS_ALONE / _WEIGHTS_DIFFERENCE),
    )._replace(**known)


def _sample(reader: _core.Reader) -> _Sample:
    raw, stored = sizes(reader)
    dropped = 0
    for rank in range(reader.ranks):
        metadata = reader.metadata(rank)
        names = set() if tree.is_archive(metadata) else set(thinning.droppable(metadata))
        dropped += sum(size for name, *_, size in held_entries(reader, rank) if name in names)
    return _Sample(reader.base_name is not None, reader.thinned, raw, stored, stored - dropped)


def measure(path: str) -> Measured:
    """The newest checkpoint gives the size, the ratio and its weights' share, and older ones the rest."""
    *others, last = find(path)
    if others and last.is_file:
        raise Error(f"{path} holds several files; name one of them")
    (newest,) = visit([last], lambda saved: saved.read(_sample))
    if not newest.raw_bytes:
        raise Error(f"{path} holds no tensors, so it has no ratio")
    if newest.is_difference or newest.thinned:
        raise Error(f"{path} is thinned or stored as differences; give the folder that has the newer ones")
    differences = []
    for saved in others:
        try:
            if sample := saved.read(lambda reader: _sample(reader) if reader.base_name else None):
                differences.append(sample)
        except Error as error:
            warn(f"{saved.path} is not measured: {error}")

    size = newest.stored_bytes
    shares = {"thinned": newest.thinned_bytes / size}
    if unthinned := [each.stored_bytes for each in differences if not each.thinned]:
        shares["difference"] = mean(unthinned) / size
    if thinned := [each for each in differences if each.thinned] or differences:
        shares["thinned_difference"] = mean(each.thinned_bytes for each in thinned) / size
    # A folder of three has no chains, and so keeps no tiles whole. One that keeps more would.
    if len(others) <= _ALONE:
        for name, whole in (("difference", 1), ("thinned_difference", shares["thinned"])):
            if name in shares:
                shares[name] = _with_whole_tiles(shares[name], whole)
    return Measured(newest.raw_bytes, size, shares)


def kept_sizes(shares: Shares, keep: int, keep_whole: int) -> dict[str, float]:
    """By policy, in whole checkpoints. Thinning leaves the newest `keep_whole` their optimizer state."""
    alone, whole = min(keep, _ALONE), min(keep, keep_whole)
    thinned_alone = max(alone - whole, 0)
    return {
        "whole": keep,
        "differences": alone + (keep - alone) * shares.difference,
        "thinned": whole + (keep - whole) * shares.thinned,
        "thinned_differences": min(alone, whole)
        + max(whole - alone, 0) * shares.difference
        + thinned_alone * shares.thinned
        + (keep - whole - thinned_alone) * shares.thinned_difference,
    }
