"""Finds the class that a checkpoint names. Nothing is imported, and a class is taken only as the kind that
its tag expects."""

import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

from tidemill._core import Error

# The module and the qualified name. The module is None if the class could not be found in it.
Name: TypeAlias = list[Any]


class UnknownClass(Error):
    pass


def look_up(module: str | None, name: str) -> Any:
    found: Any = sys.modules.get(module or "")
    for part in name.split("."):
        # Not getattr, with which a lazy module would import something.
        found = getattr(found, "__dict__", {}).get(part)
    return found


def is_findable(kind: type) -> bool:
    return look_up(kind.__module__, kind.__qualname__) is kind


def name_of(kind: type) -> Name:
    return [kind.__module__ if is_findable(kind) else None, kind.__qualname__]


def label(name: Name) -> str:
    """For a message. The text is the file's, so it is escaped."""
    return ascii(".".join(filter(None, name[:2]))[:200])[1:-1]


class Classes:
    def __init__(self, *, stand_ins: bool = True) -> None:
        """Without `stand_ins`, a class that is not found is an error."""
        self._stand_ins = stand_ins
        self._live: dict[str, dict[type, None]] = {}
        self._reported: set[str] = set()

    def learn(self, kind: type) -> None:
        """A class from the state that is being restored, which need not be findable."""
        self._live.setdefault(kind.__qualname__, {})[kind] = None

    def find(self, name: Name, fits: Callable[[Any], bool]) -> Any:
        module, qualified = name[:2]
        live = [kind for kind in self._live.get(qualified, ()) if fits(kind)]
        if same_module := [kind for kind in live if kind.__module__ == module]:
            return same_module[0]
        kind = look_up(module, qualified)
        # A finaliser would run on whatever attributes the file gave it.
        if isinstance(kind, type) and fits(kind) and not hasattr(kind, "__del__"):
            return kind
        return live[0] if live else None

    def missing(self, name: Name, stand_in: str) -> None:
        """Says, once for each class, what takes the place of its instances."""
        cure = "import it before loading" if name[0] else "restore into a state that holds one"
        if not self._stand_ins:
            raise UnknownClass(f"the checkpoint refers to the class {label(name)}; {cure}")
        self.warn(f"the class {label(name)} was not found, so {stand_in} stands in for it; {cure}")

    def warn(self, text: str) -> None:
        if text not in self._reported:
            self._reported.add(text)
            warnings.warn(text, stacklevel=2)
