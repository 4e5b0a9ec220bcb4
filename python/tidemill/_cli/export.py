"""`tidemill export`: a checkpoint's weights in a format that needs no tidemill, a tensor at a time."""

import mmap
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from tidemill import _core
from tidemill._archive import safetensors_format
from tidemill._cli import flags, model_flags, output, saved, weights
from tidemill._cli.terminal import counting, note, print_json, say
from tidemill._cli.units import plural
from tidemill._cli.weights import Weight
from tidemill._core import Error
from tidemill._state.reader import read, read_tree
from tidemill._state.tree import children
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
class _FolderFlags:
    model: str | None
    tokenizer: str | None
    chat_template: str | None
    adapter: bool


@dataclass(frozen=True)
class _Source:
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


def export(
    source: Annotated[str, typer.Argument(metavar="IN", help="A file, a checkpoint or a folder of them.")],
    out: Annotated[
        str,
        typer.Argument(
            metavar="OUT",
            help="A safetensors file; for an Engine or Trainer a folder, unless so named.",
        ),
    ],
    step: Annotated[int | None, flags.count("Of a folder. [default: the newest]", at_least=0)] = None,
    key: Annotated[
        str | None, typer.Option(metavar="A/B", help="The part of the state. [default: its only model]")
    ] = None,
    rank: Annotated[int | None, flags.count("Only what this rank saved. [default: all]", at_least=0)] = None,
    dtype: Annotated[str | None, model_flags.dtype("Cast floats to this.")] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="NAME|DIR", help="Use this model's tokenizer. [default: the original's]"),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME|DIR", help="The model that training began with, if it has moved."),
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(metavar="FILE", help="A Jinja template. [default: the one trained with]")
    ] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a LoRA adapter alone, for PEFT. [default: merge it]")
    ] = False,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Write a checkpoint's weights as safetensors, or an Engine's or a Trainer's as a Hugging Face folder."""
    target = output.local_path(out)
    done = read(
        lambda: saved.open_step(source, step),
        lambda reader: _export(
            reader, out, key, rank, dtype, _FolderFlags(model, tokenizer, chat_template, adapter), force
        ),
    )
    if json:
        print_json({"path": target} | done)
    else:
        part = done["key"] and f"{done['key']} in "
        say(f"{target}: {plural(done['tensors'], 'tensor')} from {part}{done['source']}")


def _export(
    reader: _core.Reader,
    out: str,
    key: str | None,
    rank: int | None,
    dtype: str | None,
    given: _FolderFlags,
    force: bool,
) -> dict[str, Any]:
    target = output.local_path(out)
    root = read_tree(reader, rank or 0)
    trainer = weights.is_trainers(root) and (key or "model").strip("/") == "model"
    keys, chosen = weights.choose(root, "model" if trainer else key, reader.path)
    engine = weights.is_engine(chosen)
    ranks = range(reader.ranks) if rank is None else range(rank, rank + 1)
    # DeepSpeed's shards are flat, so its own code must join them.
    joined = trainer and "deepspeed" in children(root)
    found = (
        {}
        if joined and not children(chosen)
        else weights.gather(reader, (*keys, "model") if engine else keys, ranks)
    )
    folder = (engine or trainer) and target.suffix.lower() != ".safetensors"
    if target.suffix.lower() in _OTHER_FORMATS and not (folder and out.endswith("/")):
        or_folder = f", or {target.with_suffix('')} for a Hugging Face folder" if engine or trainer else ""
        raise Error(
            f"cannot write {target}: export makes no {target.suffix} files; "
            f"give {target.with_suffix('.safetensors')}{or_folder}"
        )
    for name, value in asdict(given).items():
        if value and not folder:
            flag = "--" + name.replace("_", "-")
            raise Error(
                f"{flag} goes only with an Engine's or a Trainer's checkpoint that is exported to a folder"
            )

    over_base = (engine and "base" in children(chosen)) or (trainer and "peft" in children(root))
    total = sum(safetensors_format.byte_size(each.dtype, each.shape) for each in found.values())
    with (
        output.staged(target, source=reader.path, folder=folder, force=force) as new,
        # Most of a merged model comes from the base, whose size the checkpoint does not tell.
        nullcontext(lambda _: None)
        if joined or (folder and over_base)
        else counting("exporting", total) as advance,
    ):
        tensors = _Source(reader, found, advance)
        count = len(found)
        if trainer and (folder or joined):
            count = _write_trainers(new, target if folder else None, tensors, joined, dtype, given)
        elif folder:
            _write_folder(new, target, tensors, children(chosen), dtype, given)
        else:
            _write_file(new, tensors, dtype)
        if over_base and not folder:
            note("note: the file has only what was trained; export to a folder for the whole model")
        publish.sync_tree(new)
    place = {"source": reader.path, "step": reader.step, "key": "/".join(keys)}
    kind = "peft" if given.adapter else "transformers" if folder else "safetensors"
    return place | {"tensors": count, "format": kind}


def _write_file(path: Path, source: _Source, dtype: str | None) -> None:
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


def _write_trainers(
    new: Path, folder: Path | None, source: _Source, joined: bool, dtype: str | None, given: _FolderFlags
) -> int:
    """`folder` is where it will be, or None for one file. Returns how many tensors the checkpoint has."""
    from tidemill._cli import trainer_export, trainer_peft_export
    from tidemill.integrations._trainer_record import Record

    reader = source.reader
    trained = trainer_export.Trained.of(source.weights, source.tensor, reader if joined else None)
    if folder is None:
        trained.cast(dtype).write(new)
        return len(trained.blanks)
    record = Record.of(reader, read_tree(reader))
    if given.adapter and not record:
        raise Error(f"{reader.path} holds no adapter; leave out --adapter")
    files = trainer_export.small_files(reader.path, given.model, given.tokenizer, given.chat_template)
    new.mkdir()
    if record:
        record.base.spare(folder, *filter(None, [given.model]), whole=True)
        write = trainer_peft_export.write_adapters if given.adapter else trainer_peft_export.write_merged
        write(new, trained, record, files, given.model or record.base.name, dtype)
    else:
        trainer_export.write_model(new, trained.cast(dtype), files)
    return len(trained.blanks)


def _write_folder(
    folder: Path,
    target: Path,
    source: _Source,
    engine: dict[str, Any],
    dtype: str | None,
    given: _FolderFlags,
) -> None:
    from tidemill._checkpoint.files import loading
    from tidemill._engine.adapter import Adapter, Read
    from tidemill._engine.base import Base
    from tidemill._engine.hf import export as engine_export
    from tidemill._engine.hf import peft_files
    from tidemill._engine.state import VERSIONS
    from tidemill._finetune import base_weights
    from tidemill._finetune.export import Request
    from tidemill._finetune.folder import MARK

    if engine["version"] not in VERSIONS:
        raise Error(f"cannot export an Engine's state of version {engine['version']}; upgrade tidemill")
    top = children(read_tree(source.reader))
    run = {}
    if MARK in children(top.get("run")):
        run = loading("cpu", top.keys() & {"run", "export"}, 0)(source.reader)
    request = Request(
        config_text=engine["config"],
        generation_config=engine["generation_config"],
        record=run.get("run"),
        export=run.get("export"),
        checkpoint=source.reader.path,
        model=given.model,
        tokenizer=given.tokenizer,
        chat_template=given.chat_template,
    )
    base = Base.from_text(engine["base"]) if "base" in engine else None
    adapter = Adapter.from_text(engine["adapter"]) if engine.get("adapter") else None
    if base:
        base.spare(target, *request.places(base.name), whole=True)
    if given.adapter:
        if not adapter or not base:
            raise Error(f"{source.reader.path} holds no LoRA adapter; leave out --adapter")
        origin = request.resolve()[1] if request.export or given.tokenizer else None
        peft_files.save(
            folder, adapter, lambda name: source.tensor(name, dtype), given.model or base.name, origin
        )
        return
    config, origin = request.resolve()
    values: Read = source.tensor
    if base:
        note(f"reading the frozen weights from {given.model or base.name}")
        values = base_weights.completing(values, base, config, request.places(base.name))
    values = adapter.merging(values) if adapter else values
    engine_export.export(folder, config, values, dtype=dtype or "float32", origin=origin)
