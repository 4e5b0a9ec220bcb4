"""`tidemill export`: a checkpoint's weights in a format that needs no tidemill, a tensor at a time."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tidemill import _core
from tidemill._cli import flags, model_flags, output, saved, trainer_job, weights
from tidemill._cli.export_job import FolderFlags, Job, Source, write_file
from tidemill._cli.terminal import note, print_json, say
from tidemill._cli.units import plural
from tidemill._core import Error
from tidemill._state.reader import read, read_tree
from tidemill._state.tree import children


def export(
    source: Annotated[str, typer.Argument(metavar="IN", help="A file, a checkpoint or a folder of them.")],
    out: Annotated[
        str,
        typer.Argument(
            metavar="OUT",
            help="A safetensors file, or NAME/ for an Engine's or a Trainer's folder.",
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

    def write(reader: _core.Reader) -> dict[str, Any]:
        job = Job(reader, out, rank, dtype, FolderFlags(model, tokenizer, chat_template, adapter), force)
        if (key is None or key.strip("/") == "model") and weights.is_trainers(read_tree(reader)):
            return trainer_job.export(job, from_output_dir=saved.is_in_output_dir(reader.path, source))
        return _export(job, key)

    done = read(lambda: saved.open_step(source, step), write)
    if json:
        print_json({"path": target} | done)
    else:
        part = done["key"] and f"{done['key']} in "
        say(f"{target}: {plural(done['tensors'], 'tensor')} from {part}{done['source']}")


def _export(job: Job, key: str | None) -> dict[str, Any]:
    reader = job.reader
    keys, chosen = weights.choose(read_tree(reader, job.rank or 0), key, reader.path)
    engine = weights.is_engine(chosen)
    found = weights.gather(reader, (*keys, "model") if engine else keys, job.ranks)
    folder = engine and not job.names_a_file
    job.check(folder=folder, folder_name=str(job.target.with_suffix("")) if engine else None)
    with job.writing(found, folder=folder, over_base=engine and "base" in children(chosen)) as (new, source):
        if folder:
            _write_folder(new, job.target, source, children(chosen), job.dtype, job.given)
        else:
            write_file(new, source, job.dtype)
    return job.summary(keys, len(found), folder=folder)


def _write_folder(
    folder: Path,
    target: Path,
    source: Source,
    engine: dict[str, Any],
    dtype: str | None,
    given: FolderFlags,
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
