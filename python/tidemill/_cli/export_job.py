"""What every kind of `tidemill export` shares: the request, its checks, and reading the weights."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tidemill import _core
from tidemill._archive import safetensors_format
from tidemill._cli import output
from tidemill._cli.terminal import counting, note
from tidemill._cli.weights import Keys, Weight
from tidemill._core import Error
from tidemill._storage import publish

_CASTABLE = ("float16", "bfloat16", "float32", "float64")
# Not any suffix, since folders have names such as llama-3.1-8b.
_OTHER_FORMATS = {
    *(".bin", ".ckpt", ".distcp", ".ggml", ".gguf", ".h5", ".hdf5", ".joblib", ".json", ".keras", ".msgpack"),
    *(
        ".nemo",
        ".npy",
        ".npz",
        ".onnx",
        ".pb",
        ".pickle",
        ".pkl",
        ".pt",
        ".pt2",
        ".pte",
        ".pth",
        ".safetensor",
    ),
    *(".tflite", ".tide", ".torch", ".7z", ".bz2", ".gz", ".tar", ".tgz", ".xz", ".zip", ".zst"),
}


@dataclass(frozen=True)
class FolderFlags:
    model: str | None
    tokenizer: str | None
    chat_template: str | None
    adapter: bool


@dataclass(frozen=True)
class Source:
    reader: _core.Reader
    weights: dict[str, Weight]
    advance: Callable[[int], None]

    def read(self, name: str) -> memoryview:
        """In a mapping of its own, which unlike the heap goes back to the system when dropped."""
        import numpy as np

        weight = self.weights[name]
        size = safetensors_format.byte_size(weight.dtype, weight.shape)
        values = memoryview(mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE))[:size]
        request = _core.RestoreRequest()
        request.rank = weight.rank
        address = np.frombuffer(values, np.uint8).ctypes.data
        request.add(weight.stored_name, address, weight.dtype, weight.shape, (), -1, None)
        _core.restore(self.reader, request)
        self.advance(size)
        return values

    def tensor(self, name: str, cast: str | None = None) -> Any:
        import torch

        from tidemill._tensors import torch_dtype

        if name not in self.weights:
            raise Error(f"cannot export {self.reader.path}: its config asks for {name}, which it lacks")
        weight, values = self.weights[name], self.read(name)
        dtype = torch_dtype(weight.dtype)
        flat = torch.frombuffer(values, dtype=dtype) if len(values) else torch.empty(0, dtype=dtype)
        return flat.view(weight.shape).to(torch_dtype(cast) if cast else dtype)


@dataclass(frozen=True)
class Job:
    reader: _core.Reader
    out: str  # As it was typed, since a last slash has a meaning.
    rank: int | None
    dtype: str | None
    given: FolderFlags
    force: bool

    @property
    def target(self) -> Path:
        return output.local_path(self.out)

    @property
    def names_a_file(self) -> bool:
        return self.target.suffix.lower() == ".safetensors"

    @property
    def ranks(self) -> range:
        return range(self.reader.ranks) if self.rank is None else range(self.rank, self.rank + 1)

    def check(self, *, folder: bool, folder_name: str | None) -> None:
        """`folder_name` is the output that would give a folder, if any would."""
        target = self.target
        if target.suffix.lower() in _OTHER_FORMATS and not (folder and self.out.endswith("/")):
            or_folder = f", or {folder_name} for a Hugging Face folder" if folder_name else ""
            raise Error(
                f"cannot write {target}: export makes no {target.suffix} files; "
                f"give {target.with_suffix('.safetensors')}{or_folder}"
            )
        for name, value in asdict(self.given).items():
            if value and not folder:
                flag = "--" + name.replace("_", "-")
                raise Error(
                    f"{flag} goes only with an Engine's or a Trainer's checkpoint that is exported to a "
                    "folder"
                )

    @contextmanager
    def writing(
        self, found: dict[str, Weight], *, folder: bool, over_base: bool, counted: bool = True
    ) -> Iterator[tuple[Path, Source]]:
        """Yields where to write what then becomes the output, and the weights."""
        total = sum(safetensors_format.byte_size(each.dtype, each.shape) for each in found.values())
        # Most of a merged model comes from the base, whose size the checkpoint does not tell.
        counted = counted and not (folder and over_base)
        with (
            output.staged(self.target, source=self.reader.path, folder=folder, force=self.force) as new,
            counting("exporting", total) if counted else nullcontext(lambda _: None) as advance,
        ):
            yield new, Source(self.reader, found, advance)
            if over_base and not folder:
                note("note: the file has only what was trained; export to a folder for the whole model")
            publish.sync_tree(new)

    def summary(self, keys: Keys, tensors: int, *, folder: bool) -> dict[str, Any]:
        place = {"source": self.reader.path, "step": self.reader.step, "key": "/".join(keys)}
        kind = "peft" if self.given.adapter else "transformers" if folder else "safetensors"
        return place | {"tensors": tensors, "format": kind}


def write_file(path: Path, source: Source, dtype: str | None) -> None:
    dtypes = {
        name: dtype if dtype and weight.dtype in _CASTABLE else weight.dtype
        for name, weight in source.weights.items()
    }
    # Widest first leaves every tensor aligned for readers that map the file.
    names = sorted(dtypes, key=lambda name: -_core.element_size(dtypes[name]))
    values = (
        source.read(n) if dtypes[n] == source.weights[n].dtype else source.tensor(n, dtypes[n]) for n in names
    )
    safetensors_format.write(
        path, ((name, dtypes[name], source.weights[name].shape) for name in names), values
    )
