"""`tidemill export` of a Trainer's checkpoint: whether it gives a file or a folder, and who writes that."""

from dataclasses import astuple
from pathlib import Path
from typing import Any

from tidemill._cli import weights
from tidemill._cli.export_job import Job, Source, write_file
from tidemill._cli.terminal import note
from tidemill._core import Error
from tidemill._state.reader import read_tree
from tidemill._state.tree import children

_KEYS = ("model",)


def export(job: Job, *, from_output_dir: bool) -> dict[str, Any]:
    parts = children(read_tree(job.reader))
    # DeepSpeed's shards are flat, so its own code must join them.
    joined, over_base = "deepspeed" in parts, "peft" in parts
    if joined and job.rank is not None:
        raise Error(f"cannot export one rank of {job.reader.path}, which DeepSpeed saved; leave out --rank")
    found = {} if joined and not children(parts["model"]) else weights.gather(job.reader, _KEYS, job.ranks)
    # Without any of these the command has always given a file, which scripts rely on.
    signs = job.out.endswith("/"), from_output_dir, joined, over_base, *astuple(job.given)
    folder = any(signs) and not job.names_a_file
    job.check(folder=folder, folder_name=f"{job.target.with_suffix('')}/")
    with job.writing(found, folder=folder, over_base=over_base, counted=not joined) as (new, source):
        if folder or joined:
            count = _write_model(job, new, source, folder=folder, joined=joined)
        else:
            write_file(new, source, job.dtype)
            count = len(found)
    if not folder and not job.names_a_file:
        note(
            "note: this is one safetensors file; for a folder that from_pretrained loads, end the name with /"
        )
    return job.summary(_KEYS, count, folder=folder)


def _write_model(job: Job, new: Path, source: Source, *, folder: bool, joined: bool) -> int:
    """Returns how many tensors the checkpoint has."""
    from tidemill._cli import trainer_export, trainer_peft_export
    from tidemill.integrations._trainer_record import Record

    reader, given = job.reader, job.given
    trained = trainer_export.Trained.of(source.weights, source.tensor, reader if joined else None)
    if not folder:
        trained.cast(job.dtype).write(new)
        return len(trained.blanks)
    record = Record.of(reader, read_tree(reader))
    if given.adapter and not record:
        raise Error(f"{reader.path} holds no adapter; leave out --adapter")
    files = trainer_export.small_files(reader.path, given.model, given.tokenizer, given.chat_template)
    new.mkdir()
    if record:
        record.base.spare(job.target, *filter(None, [given.model]), whole=True)
        write = trainer_peft_export.write_adapters if given.adapter else trainer_peft_export.write_merged
        write(new, trained, record, files, given.model or record.base.name, job.dtype)
    else:
        trainer_export.write_model(new, trained.cast(job.dtype), files)
    return len(trained.blanks)
