"""What `verify` and `inspect` can tell of an archive that needs a base."""

from typing import Any

from tidemill import _core
from tidemill._archive import members
from tidemill._archive.base import Advance, Base, needed_bytes
from tidemill._archive.members import BaseRecord
from tidemill._state import tree


def base_record(reader: _core.Reader) -> BaseRecord | None:
    """None for anything but such an archive. It checks the list of any archive's files."""
    return members.read(reader).base if reader.step is None and tree.is_archive(reader.metadata(0)) else None


def describe_base(reader: _core.Reader, record: BaseRecord) -> dict[str, Any]:
    return {"path": record.path, "tensors": len(record.tensors), "raw_bytes": needed_bytes(reader, record)}


def damage(reader: _core.Reader, record: BaseRecord, base: str | None, advance: Advance) -> list[str]:
    """A message for each damaged tensor. Without `base`, differences are checked as stored, and not decoded.

    `advance` is given raw bytes. A wrong base is an Error.
    """
    if base is None:
        return _core.Unpacker(reader, 0, {}).verify(advance)
    origin = Base(base)
    with origin.unchanged():
        return _core.Unpacker(reader, 0, origin.find(reader, record, 0, lambda _: None)).verify(advance)
