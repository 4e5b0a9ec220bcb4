"""What a run says before it loads the model, and when it ends."""

from typing import Any

from tidemill._cli.terminal import note, warn
from tidemill._cli.units import format_count, format_size
from tidemill._engine.hf.source import Source
from tidemill._finetune import disk_space
from tidemill._finetune.data import display
from tidemill._finetune.folder import RunFolder
from tidemill._finetune.inputs import Inputs
from tidemill._finetune.job import Job
from tidemill._finetune.keeping import RunCheckpointer
from tidemill._finetune.metrics import best_line, scan
from tidemill._finetune.summary import Saved, Summary, export_command
from tidemill._tensors import dtype_name

_SHOWN_CHARACTERS = 800


def announce(job: Job, inputs: Inputs, source: Source, staging: int, *, fresh: bool) -> None:
    options, planner = job.options, job.planner
    data, plan = inputs.data, planner.plan(inputs.most_step_tokens)
    data.report_mix(inputs.parts)
    if planner.lora and RunFolder(source.folder.absolute().parent).owns_model(source.folder):
        warn(
            f"the checkpoints need {options.model} as it is now, and the run that wrote it "
            "replaces it if it goes on; to be safe, train on a copy"
        )
    note(f"the first example, where {display.LEGEND} (`tidemill preview` shows more):")
    first = data.corpus.sequences(0)
    for line in display.example_lines(first, job.tokenizer, most_characters=_SHOWN_CHARACTERS):
        note(line)
    if fresh and source.grown_from:
        frozen = planner.sizes.frozen_ends
        note(
            f"note: the embeddings grow from {source.grown_from:,} to {planner.sizes.vocab_size:,} "
            "rows for the tokenizer's added tokens; each new row starts at the mean of the old"
            + ", and the embeddings and output head are trained whole beside the adapter"
            * bool(planner.lora and not frozen)
        )
        if frozen:
            warn(f"--freeze covers {' and '.join(frozen)}, so the new rows there are never learnt")
    trained = f", {format_count(plan.trainable)} trained" if plan.trainable < plan.parameters else ""
    beside = f"up to {format_size(staging)} more while saving"
    if plan.offload.disk_bytes:
        beside = f"{format_size(plan.offload.disk_bytes)} of state on disk"
    devices, each = str(planner.device), ""
    if planner.ranks > 1:
        devices, each = f"{planner.ranks} {planner.device.type} ranks", ", for each rank"
    note(
        f"model: {format_count(plan.parameters)} parameters{trained}, on {devices} in "
        f"{dtype_name(planner.dtype)}; {format_size(plan.host_bytes)} of host memory, and {beside}{each}"
    )
    if idle := max(0, planner.ranks - options.batch_size):
        warn(
            f"--batch-size {options.batch_size} counts the examples of all {planner.ranks} ranks together, "
            f"so {idle} of them will have none; raise it"
        )


def disk_warnings(job: Job, inputs: Inputs, scores_bytes: int, *, fresh: bool) -> list[str]:
    """Those of this rank's host."""
    options, planner = job.options, job.planner
    plan = planner.plan(inputs.most_step_tokens)
    saved = disk_space.checkpoint_bytes(options, plan.checkpoint_bytes, plan.trainable, fresh=fresh)
    saved += planner.export_bytes(options.export_dtype)
    return disk_space.warnings(options, saved, planner.host.ranks * plan.offload.disk_bytes, scores_bytes)


def summarise(
    job: Job,
    inputs: Inputs,
    checkpointer: RunCheckpointer,
    step: int,
    *,
    resumed: int | None,
    saved: list[Saved] | None = None,
    signal: int | None = None,
) -> Summary:
    """Only for rank 0."""
    options, planner = job.options, job.planner
    last: dict[str, Any] = scan(job.folder.metrics, step)[1]
    since, forms = job.record["held_out_since"], checkpointer.forms()
    # Checkpoints that were copied without metrics.jsonl still have their losses.
    lines = [{"step": at, "eval_loss": form.metric} for at, form in forms.items() if since < at <= step]
    lines.insert(0, best_line(job.folder.metrics, since, step))
    evaluated: list[dict[str, Any]] = [line for line in lines if line.get("eval_loss") is not None]
    best: dict[str, Any] = min(evaluated, key=lambda line: line["eval_loss"], default={})
    stored = forms.get(best["step"]) if best else None
    elsewhere = stored.path.rpartition("/")[0] if stored and not checkpointer.is_local(stored) else None
    return Summary(
        step=step,
        steps=job.record["steps"],
        resumed_from=resumed,
        loss=last.get("loss"),
        eval_loss=last.get("eval_loss"),
        metrics={name: last.get(name) for name in job.objective.metrics},
        eval_metrics={name: last.get(f"eval_{name}") for name in job.objective.metrics},
        best_step=best.get("step"),
        best_eval_loss=best.get("eval_loss"),
        best_checkpoint=stored.path if stored else None,
        best_export=export_command(options.out, best["step"], elsewhere) if stored else None,
        keeps_best=bool(options.keep_best),
        data=inputs.data.counts(inputs.held_out),
        checkpoints=saved or [],
        model=None if signal else job.folder.model,
        adapter=job.folder.adapter if planner.lora and not signal else None,
        merged=options.merge,
        signal=signal,
    )
