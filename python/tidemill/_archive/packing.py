"""Puts files into an archive, each tensor beside its counterpart in the base if there is one."""

import posixpath
from pathlib import Path

from tidemill import _core
from tidemill._archive import layout
from tidemill._archive.base import Advance, Base, BaseTensor
from tidemill._archive.members import Found


class Packing:
    def __init__(self, packer: _core.Packer, base: Base | None) -> None:
        self._packer = packer
        self._base = base
        self._count = 0
        self.matched = 0
        self.unmatched: list[layout.Placed] = []
        self.used: dict[int, BaseTensor] = {}  # By the positions of the tensors that need them.

    def add(self, item: Found, root: Path, advance: Advance) -> None:
        parts = layout.parts(item.source, item.size)
        matches = {}
        for index, part in enumerate(parts):
            if self._base and part.named:
                if match := self._base.match(part, posixpath.dirname(item.member.path)):
                    matches[index] = match
                else:
                    self.unmatched.append(part)
        spans = layout.spans(parts, item.member.path or root.name)
        bases = {index: match.for_core() for index, match in matches.items()}
        for index in self._packer.add(item.source, spans, advance, bases):
            self.used[self._count + index] = matches[index]
        self.matched += len(matches)
        self._count += len(spans)
        item.member.tensors = len(spans)
