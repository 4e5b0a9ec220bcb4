"""Patches the parts of Lightning's loop and of ModelCheckpoint that assume a save has ended on return."""

import functools
import os
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops.fit_loop import _FitLoop
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from tidemill._checkpoint import named, pending
from tidemill._checkpoint.options import warn_all
from tidemill._storage.location import PathLike, locate
from tidemill.integrations._lightning_contents import REPLACED, THEIR_METADATA


class Watch:
    """What a plugin is not told. ModelCheckpoint goes to the file system itself, and must find the
    files there that are still being written: else it reuses a name, or links to nothing. And the end of
    training needs a fence, since callbacks then put their final weights in place."""

    def __init__(self) -> None:
        self.steps = 0
        register_optimizer_step_post_hook(self._count)
        exists, link = ModelCheckpoint.file_exists, ModelCheckpoint._link_checkpoint

        @functools.wraps(exists)
        def file_exists(callback: Any, filepath: Any, trainer: Any) -> bool:
            if not os.path.exists(filepath):
                pending.join_all(_place(filepath))
            return exists(callback, filepath, trainer)

        @functools.wraps(link)
        def link_checkpoint(trainer: Any, filepath: str, linkpath: str) -> None:
            pending.join_all(_place(filepath))
            link(trainer, filepath, linkpath)

        find_last = ModelCheckpoint._find_last_checkpoints

        @functools.wraps(find_last)
        def find_last_checkpoints(callback: Any, trainer: Any) -> set[str]:
            found = find_last(callback, trainer)
            cut_off = {each for each in found if _is_cut_off(each)}
            warn_all(f"passing over {each}, whose save never finished" for each in cut_off)
            return found - cut_off

        end = _FitLoop.on_run_end

        @functools.wraps(end)
        def on_run_end(loop: Any) -> None:
            pending.fence_all()
            end(loop)

        _FitLoop.on_run_end = on_run_end  # type: ignore[method-assign,assignment]
        ModelCheckpoint._find_last_checkpoints = find_last_checkpoints  # type: ignore[method-assign,assignment]
        ModelCheckpoint.file_exists = file_exists  # type: ignore[method-assign,assignment]
        ModelCheckpoint._link_checkpoint = staticmethod(link_checkpoint)  # type: ignore[method-assign]

    def _count(self, *_: Any) -> None:
        if not is_compiling():
            self.steps += 1


def _is_cut_off(path: str) -> bool:
    """Whether it is the folder of a sharded save that was killed, and holds nothing older."""
    pending.join_all(_place(path))
    older = (f"{path}/{THEIR_METADATA}", f"{path}{REPLACED}")
    return os.path.isdir(path) and named.is_unfinished(locate(path)) and not any(map(os.path.exists, older))


def _place(path: PathLike) -> str:
    """As `locate` names it, but without making a client: other Trainers in the process come this way too."""
    text = os.fspath(path).removeprefix("file://")
    return text if "://" in text else os.path.realpath(text)


watch_lightning = functools.cache(Watch)
