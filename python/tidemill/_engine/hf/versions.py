"""Which versions of transformers tidemill can use. Importing this folder refuses one that is too old.

pyproject.toml does not bound transformers, so that the Checkpointer installs beside any version.
"""

import inspect
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import transformers

from tidemill._core import Error

OLDEST, FIRST_UNTESTED = "5.16.1", "5.28"
CURE = f"pip install 'transformers>={OLDEST},<{FIRST_UNTESTED}'"
TRAINER_OVERRIDES = (
    "_finalize_training", "_load_best_model", "_load_from_checkpoint", "_load_optimizer_and_scheduler",
    "_load_rng_state", "_maybe_log_save_evaluate", "_prepare_for_training", "_run_epoch", "_save_checkpoint",
)  # fmt: skip


def _at_least(version: str) -> bool:
    found, wanted = (list(map(int, re.findall(r"\d+", v)[:3])) for v in (transformers.__version__, version))
    return found >= wanted


def untested() -> str | None:
    """The start of a warning, if the installed version is newer than every tested one."""
    newer = _at_least(FIRST_UNTESTED)
    return f"transformers {transformers.__version__} is newer than tidemill has tested" if newer else None


class UnusableVersion(Error, ImportError):
    """Also an ImportError, for programs that treat the Engine as optional."""


def _refusal(reason: str) -> Error:
    return UnusableVersion(f"cannot use transformers {transformers.__version__}: {reason}; {CURE}")


@contextmanager
def importing_internals() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise _refusal(f"it lacks a part that the Engine needs ({error})") from error


def check_trainer(mixin: type) -> None:
    """On an untested version, refuses unless `Trainer.train` still reaches each of `mixin`'s overrides."""
    if not (doubt := untested()):
        return
    reached = ["train"]
    for name in reached:  # It grows by every name that a reached method mentions.
        if inspect.isfunction(method := inspect.unwrap(getattr(transformers.Trainer, name, len))):
            reached += set(method.__code__.co_names).difference(reached)
    for name in TRAINER_OVERRIDES:
        if name not in reached or not hasattr(transformers.Trainer, name):
            raise _refusal(f"its Trainer no longer calls {name}, which tidemill overrides")
        theirs = inspect.signature(getattr(transformers.Trainer, name))
        try:
            inspect.signature(getattr(mixin, name)).bind(**theirs.parameters)
        except TypeError:
            raise _refusal(f"its Trainer.{name}, which tidemill overrides, takes other arguments") from None
    warnings.warn(f"{doubt}: try resuming from a checkpoint before a long run, or {CURE}", stacklevel=2)


if not _at_least(OLDEST):
    raise _refusal(f"the Engine, its commands and the Trainer need {OLDEST} or later (checkpoints do not)")
