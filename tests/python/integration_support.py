"""What the integrations' tests share, in pytest's process and under torchrun."""

import re
import runpy
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from tidemill import _core

EXAMPLES = Path(__file__).parents[2] / "examples"
FRAGMENTS = {
    page.stem: found
    for page in (EXAMPLES.parent / "docs").glob("*.md")
    if (found := re.findall(r"^```py\n(.*?)^```", page.read_text(), re.M | re.S))
}


def run_fragment(page, number=0, **names):
    """Runs one of the manual's blocks marked `py`, given the names that it leaves to the reader."""
    names["__name__"] = "fragment"
    exec(compile(FRAGMENTS[page][number], page, "exec"), names)
    return names


def run_example(name, *arguments):
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
        runpy.run_path(str(EXAMPLES / name), run_name="example")


def assert_same(found, expected):
    """The same structure, types and bits."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert type(found) is type(expected) and found == expected


def flip_a_bit(path, offset=100):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


class Disk:
    """Holds back every background save of this process before it writes, or makes it fail."""

    def __init__(self):
        self.flowing = threading.Event()
        self.flowing.set()
        self.failing = False

    @contextmanager
    def held(self):
        self.flowing.clear()
        try:
            yield
        finally:
            self.flowing.set()

    def pass_through(self):
        assert self.flowing.wait(60), "the save was waited for while the disk was held"
        if self.failing:
            raise OSError("No space left on device")


class _GroupOfOne:
    """A checkpoint's writer calls its group before it creates a file, which gives the tests a way in."""

    rank = 0

    def __init__(self, disk):
        self._disk = disk

    def gather(self, message):
        return [message]

    def broadcast(self, message):
        if message.endswith(b".partial"):
            self._disk.pass_through()
        return message


@contextmanager
def slow_checkpoints():
    disk, real = Disk(), _core.Sink.checkpoint
    group = _core.Group(_GroupOfOne(disk))
    sink = mock.Mock(checkpoint=lambda folder, step, keep, _, files: real(folder, step, keep, group, files))
    with mock.patch.object(_core, "Sink", sink):
        yield disk
