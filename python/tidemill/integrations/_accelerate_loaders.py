"""Where a data loader that Accelerate has prepared stands, so that a resumed epoch gives the same batches.

A loader draws its order when an epoch begins, from generators that have moved on by the time of a save. So
their state at that moment is saved too, and a resumed epoch begins under it.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, SkipBatchSampler

from tidemill._state.extras import RngState

# How far the last epoch that began has got. It is LEFT once its loop has ended before the last batch.
_RUNNING, _LEFT, _DONE = "running", "left", "done"

_followed: weakref.WeakSet["Position"] = weakref.WeakSet()


class Position:
    """Follows one loader, and the copies that `skip_first_batches` makes of it."""

    def __init__(self, loader: Any) -> None:
        _follow_all_epochs()
        self._loader, self._base = loader, loader.base_dataloader
        self._start: dict[str, Any] | None = None
        self._phase, self._batches = _DONE, 0
        self._reading: Any = loader
        self._restored: dict[str, Any] | None = None  # Until the next epoch begins.
        self._had_workers = False  # The saved loader had persistent ones, and this one is yet to start them.
        if loader.use_stateful_dataloader and self._base.num_workers:
            # Preparing it has started workers, on an order that was drawn before anyone could note how.
            self._base.load_state_dict({})
        _followed.add(self)

    def state_dict(self) -> dict[str, Any]:
        if self._restored is not None:
            return {"position": self._restored}
        loader, reading = self._loader, self._reading
        on_last_batch = self._phase != _DONE and reading.end_of_dataloader
        has_own = loader.use_stateful_dataloader and reading is loader and self._start is not None
        position = {
            "epoch": reading.iteration + 1 if on_last_batch else loader.iteration,
            "phase": _DONE if on_last_batch else self._phase,
            "batches": self._batches,
            "start": self._start,
            **self._sources(),
            "has_iterator": _has_iterator(self._base) or self._had_workers,
            "torchdata": loader.state_dict() if has_own else None,
        }
        return {"position": position}

    def _restore_target(self) -> dict[str, None]:
        return {"position": None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, loader = state["position"], self._loader
        if saved["start"] is None:  # It had not been read yet.
            return self._set_sources(saved)
        if loader.use_stateful_dataloader:
            is_over = saved["phase"] == _DONE and saved["torchdata"] is not None
            self._base.load_state_dict(saved["torchdata"] if is_over else {})
            if is_over:  # This applies it now, so that the next epoch finds the loader as it was left.
                self._base.state_dict()
            loader.dl_state_dict = saved["torchdata"] or loader.dl_state_dict
        self._set_sources(saved)
        loader.set_epoch(saved["epoch"])
        self._restored, self._had_workers = saved, saved["has_iterator"] and self._base.persistent_workers

    def owns(self, loader: Any) -> bool:
        return loader is self._loader

    def was_copied_to(self, loader: Any) -> bool:
        samplers = [_unskipped(_batch_sampler(each)) for each in (loader, self._loader)]
        is_iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        return loader.dataset is self._loader.dataset and (is_iterable or samplers[0] is samplers[1])

    def epoch(self, loader: Any, begin: Callable[[Any], Any]) -> Iterator[Any]:
        saved, self._restored = self._restored, None
        self._batches, start = _skipped(loader), None
        try:
            with closing(begin(loader)) as batches:
                with ExitStack() as while_beginning:
                    start = self._begin(loader, saved, while_beginning)
                    first = list(islice(batches, 1))
                self._reading, self._start = loader, start
                # Popped, so that the list does not keep the batch alive.
                whole = chain((first.pop() for _ in range(len(first))), batches)
                for count, batch in enumerate(whole, self._batches + 1):
                    # All anew each time, since the script may have peeked with a second iterator.
                    self._reading, self._start, self._batches, self._phase = loader, start, count, _RUNNING
                    yield batch
            self._phase = _DONE
            if loader is not self._loader:  # Accelerate counts the epoch only on the copy.
                self._loader.iteration = start["epoch"] + 1
        finally:
            if self._phase == _RUNNING and self._start is start:
                self._phase = _LEFT

    def _begin(self, loader: Any, saved: dict[str, Any] | None, stack: ExitStack) -> dict[str, Any]:
        """Returns how the epoch starts. `stack` is closed once the loader has drawn its order."""
        goes_on = saved is not None and self._resume(loader, saved, stack)
        start = {"epoch": loader.iteration, "rng": RngState().state_dict(), **self._sources()}
        base, is_own = loader.base_dataloader, loader is self._loader
        had = (
            (saved["start"] if goes_on else saved)["has_iterator"] if saved else is_own and self._had_workers
        )
        self._had_workers &= not is_own
        start["has_iterator"] = had or _has_iterator(base)
        if had and not _has_iterator(base):
            # A new iterator draws a seed for its workers, which the saved run did not do at this point.
            stack.callback(setattr, base, "generator", base.generator)
            base.generator = torch.Generator().manual_seed(start["epoch"] + torch.initial_seed() % 2**63)
        return start

    def _resume(self, loader: Any, saved: dict[str, Any], stack: ExitStack) -> bool:
        """Goes back to the start of the saved epoch, unless another is beginning."""
        start, skipped, read = saved["start"], _skipped(loader), saved["batches"]
        is_stateful = loader is self._loader and loader.use_stateful_dataloader
        if loader.iteration not in (saved["epoch"], start["epoch"]):  # The script has chosen another.
            goes_on = False
        elif saved["phase"] == _DONE:
            goes_on = skipped >= max(read, 1)
        else:
            goes_on = saved["phase"] == _RUNNING or is_stateful or skipped > 0
        if goes_on:
            if is_stateful and saved["torchdata"] is not None:
                self._base.load_state_dict(saved["torchdata"])
                self._batches = read
            elif (skipped or is_stateful) and skipped != read:
                warnings.warn(
                    f"the resumed epoch skips {skipped} batches, but {read} of it had been read when the "
                    f"state was saved; call skip_first_batches(loader, {read}) to go on from there",
                    stacklevel=4,
                )
            stack.callback(RngState().load_state_dict, RngState().state_dict())
            RngState().load_state_dict(start["rng"])
            self._set_sources(start)
            loader.iteration = start["epoch"]
        return bool(goes_on)

    def _sources(self) -> dict[str, Any]:
        """What decides the order, beside the global generators and the epoch."""
        parts = self._parts()
        return {
            "generators": [each.get_state() for each in _generators(parts)],
            "seeds": [each.initial_seed for each in _seeded(parts)],
        }

    def _set_sources(self, saved: dict[str, Any]) -> None:
        parts = self._parts()
        generators, seeded = _generators(parts), _seeded(parts)
        if (len(generators), len(seeded)) != (len(saved["generators"]), len(saved["seeds"])):
            return warnings.warn(
                "a data loader draws its order in another way than the saved one, so its batches will differ",
                stacklevel=2,
            )
        for generator, state in zip(generators, saved["generators"], strict=True):
            generator.set_state(state)
        for sampler, seed in zip(seeded, saved["seeds"], strict=True):
            sampler.initial_seed = seed

    def _parts(self) -> list[Any]:
        """The loader, its dataset, and its samplers, which Accelerate nests."""
        parts = [self._base, self._base.dataset]
        for part in parts:
            inner = (
                vars(part).get(name) for name in ("batch_sampler", "sampler") if hasattr(part, "__dict__")
            )
            parts += [each for each in inner if each is not None and all(each is not p for p in parts)]
        return [*parts, getattr(self._base.dataset, "dataset", None)]


def _is_seedable(part: Any) -> bool:
    return isinstance(getattr(part, "initial_seed", None), int)


def _seeded(parts: list[Any]) -> list[Any]:
    return list(filter(_is_seedable, parts))


def _generators(parts: list[Any]) -> list[torch.Generator]:
    """A seedable sampler makes its generator late, and seeds it anew for each epoch."""
    found = (getattr(each, "generator", None) for each in parts if not _is_seedable(each))
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


def _has_iterator(base: Any) -> bool:
    """Whether the next epoch will use an iterator that has been made already."""
    is_kept = base.persistent_workers and base._iterator is not None
    return bool(
        is_kept or (getattr(base, "_initial_iter_for_state_dict", False) and not base._iterator._finished)
    )


def _batch_sampler(loader: Any) -> Any:
    return (
        loader.sampler if isinstance(loader.sampler, torch.utils.data.BatchSampler) else loader.batch_sampler
    )


def _unskipped(sampler: Any) -> Any:
    return _unskipped(sampler.batch_sampler) if isinstance(sampler, SkipBatchSampler) else sampler


def _skipped(loader: Any) -> int:
    sampler = _batch_sampler(loader)
    return int(loader.skip_batches + (sampler.skip_batches if isinstance(sampler, SkipBatchSampler) else 0))


@functools.cache
def _follow_all_epochs() -> None:
    """In the classes, since `skip_first_batches` makes a new loader that no Accelerator hears of."""

    def follow(kind: Any) -> None:
        begin = kind.__iter__

        @functools.wraps(begin)
        def epoch(loader: Any) -> Any:
            positions = list(_followed)
            found = [each for each in positions if each.owns(loader)]
            found = found or [each for each in positions if each.was_copied_to(loader)]
            return found[0].epoch(loader, begin) if found else begin(loader)

        kind.__iter__ = epoch

    follow(DataLoaderShard)
    follow(DataLoaderDispatcher)
