"""Tells an input's format from its contents, and an output's from its name. It does not import torch."""

import re
import warnings
from pathlib import PurePosixPath

from tidemill._archive.layout import LEGACY_MAGIC, is_safetensors
from tidemill._convert.files import Files
from tidemill._core import Error
from tidemill._storage.location import Location

TIDEMILL, TIDEMILL_FILE, TORCH, DCP = ALL = ("tidemill", "tidemill-file", "torch", "dcp")
HEAD_BYTES = 32

# Any other name is a tidemill checkpoint's folder, since folders have names such as llama-3.1-8b.
_SUFFIXES = {
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), TORCH),
    **dict.fromkeys((".distcp", ".dcp"), DCP),
    ".tide": TIDEMILL_FILE,
}


def is_torch_file(head: bytes) -> bool:
    return head.startswith(b"PK\3\4") or (head.startswith(b"\x80") and LEGACY_MAGIC in head)


def found(source: Location, files: Files) -> str:
    """TIDEMILL for whatever is neither of the others: its reader says what is wrong."""
    if source.is_folder():
        names = source.storage.names(source.path)
        if source.is_checkpoint():
            return TIDEMILL
        # Before .metadata, which a TidemillWriter leaves for torchtitan too.
        if any(re.fullmatch(r"\d+-step-\d+", name) for name in names):
            if ".metadata" in names and any(name.endswith(".distcp") for name in names):
                message = f"passing over DCP's files in {source.path}, since it holds tidemill's checkpoints"
                warnings.warn(f"{message}; to convert those files, move them to a new folder", stacklevel=1)
            return TIDEMILL
        if ".metadata" in names:
            return DCP
        if "checkpoints" in names:
            return TIDEMILL
        if any(re.fullmatch(r"__\d+\.metadata", name) for name in names):
            raise Error(
                f"{source.path} was saved with use_collectives=False, so no file describes all of it; "
                "load it with dcp.load, and save it again with dcp.save's defaults"
            )
        if any(name.endswith(".distcp") for name in names):
            raise Error(f"{source.path} has no .metadata, so DCP did not finish it, or a copy left that out")
        return TIDEMILL
    if source.path.endswith((".distcp", "/.metadata")):
        raise Error(f"{source.path} is a part of a DCP checkpoint; give its folder")
    if is_torch_file(head := files.head(HEAD_BYTES)):
        return TORCH
    if is_safetensors(head):
        raise Error(
            f"{source.path} is safetensors, which convert does not read; `tidemill pack` compresses it"
        )
    return TIDEMILL


def named(out: str) -> str:
    suffix = "" if out.endswith("/") else PurePosixPath(out).suffix.lower()
    if suffix == ".safetensors":
        raise Error("convert writes no safetensors; `tidemill export` does")
    return _SUFFIXES.get(suffix, TIDEMILL)
