"""One `tidemill train` command from start to end. Each check comes before the work that it could save."""

import gc
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tidemill import CorruptionError
from tidemill._cli.terminal import note, warn
from tidemill._engine.engine import Engine
from tidemill._engine.hf.source import Source, first_line
from tidemill._finetune import export, keeping, reports
from tidemill._finetune.beginning import Beginning, Start
from tidemill._finetune.data.builtin import PLAIN_TEMPLATE
from tidemill._finetune.dataset import Dataset
from tidemill._finetune.folder import RunFolder
from tidemill._finetune.inputs import Inputs
from tidemill._finetune.job import Job
from tidemill._finetune.keeping import RunCheckpointer
from tidemill._finetune.loop import Loop
from tidemill._finetune.metrics import Metrics
from tidemill._finetune.options import KEEPING, Options
from tidemill._finetune.schedule import Schedule
from tidemill._finetune.scores.scoring import Scoring
from tidemill._finetune.summary import Summary
from tidemill._finetune.team import Team
from tidemill._storage.publish import publishing

_MOST_SAVING_THREADS = 8


class Ending(NamedTuple):
    # Only rank 0 has one.
    summary: Summary | None
    # The one that stopped the run early.
    signal: int | None


class Run:
    """Every rank has one. Whatever is not given to `team` is quick, and cannot fail on one rank alone."""

    def __init__(self, options: Options, team: Team) -> None:
        def inherited() -> dict[str, Any]:
            found = keeping.inherit(options, RunFolder(options.out))
            return {name: getattr(found, name) for name in KEEPING}

        options = replace(options, **team.first(inherited))
        self._team = team
        self._job = job = team.in_turn(lambda: Job(options, team))
        if team.size > 1:
            job.planner.share(team.survey())
        self._require_same_model()
        frozen = job.objective.frozen
        self._scoring = team.in_turn(lambda: Scoring(job.objective, job.planner, team)) if frozen else None

    def start(self) -> Ending:
        job, team = self._job, self._team
        # The size of a step is known only once the data is tokenised, but the state alone may be too large.
        team.together(lambda: job.planner.require_fit(None))
        if self._scoring:
            team.together(partial(self._scoring.refuse_early, job.cache))
        team.first(job.folder.mark)
        team.require_shared(job.folder.path, "--out")
        staging = int(job.planner.plan().staging_bytes)
        threads = min(job.planner.host.cores, _MOST_SAVING_THREADS) if team.size > 1 else None
        make = partial(RunCheckpointer, job.folder, job.options, staging, threads=threads, **team.collective)
        with ExitStack() as opened:
            ending = self._run(team.together(lambda: opened.enter_context(make())), staging)
            team.together(opened.close)
        return ending

    def _run(self, checkpointer: RunCheckpointer, staging: int) -> Ending:
        job, team = self._job, self._team
        beginning = Beginning(job, team, checkpointer)
        data = self._load_data(beginning)
        inputs, schedule = beginning.arrange(data)
        team.together(lambda: job.planner.require_fit(inputs.most_step_tokens))
        downloads = "weights_digest" not in job.record
        source = team.in_turn(job.fetch_weights)
        self._require_same_model()
        if any(team.each(downloads)):
            beginning.check_record()
        start = beginning.settle(data)
        if start.is_finished:
            return self._end(inputs, checkpointer, start.step, resumed=start.step)

        self._announce(inputs, source, staging, fresh=not start.restores)
        while True:
            if self._scoring and (signal := self._scoring.complete()):
                return self._end(inputs, checkpointer, start.step, resumed=start.step or None, signal=signal)
            engine = team.together(partial(job.load_engine, source, staging, restoring=start.restores))
            if not start.restores:
                break
            resumed = team.together(partial(_restore, engine, checkpointer, start))
            if isinstance(resumed, CorruptionError):
                beginning.refuse_to_go_back(first_line(resumed))
            elif resumed != start.step:
                start = start._replace(step=resumed)
                inputs, schedule = beginning.fall_back(resumed, data)
                # If the batch size has grown since that step, the run now reaches further into the data.
                if self._find_missing_scores(inputs, fresh=False):
                    del engine
                    team.together(gc.collect)
                    continue
            note(f"resuming from step {start.step} of {schedule.steps}")
            break
        return self._train(engine, inputs, schedule, checkpointer, start)

    def _require_same_model(self) -> None:
        job = self._job
        model = {f"the config's {key}": value for key, value in job.record["config"].items()}
        model["the count of embeddings that the tokenizer needs"] = job.rows_needed
        # Until they are fetched, a rank that names a folder knows more than one that names the Hub's model.
        if all(self._team.each("weights_digest" in job.record)):
            model["the digest of the weights"] = job.record["weights_digest"]
        self._team.require_same("--model", model, "Give all hosts the same files")

    def _load_data(self, beginning: Beginning) -> Dataset:
        job, team = self._job, self._team
        data = team.in_turn(lambda: job.objective.load_data(seq_len=job.planner.seq_len, cache=job.cache))
        tokens: dict[str, Any] = {
            "the count of examples up to the end of each --data": data.corpus.source_ends
        }
        for flag, corpus in (("--data", data.corpus), ("--eval-data", data.held)):
            tokens[f"the digest of {flag}"] = corpus and corpus.digest
        tokens["the count of rows"] = int(data.corpus.starts_row.sum())
        team.require_same("the data", tokens, "Give all hosts the same files, tokenizer and chat template")
        beginning.check_data(data)
        if scoring := self._scoring:
            job.record |= team.in_turn(scoring.identify)
            teacher = {"the digest of its config and weights": job.record.get("teacher_digest")}
            team.require_same("--teacher", teacher, "Give all hosts the same files")
            beginning.check_record()
        return data

    def _announce(self, inputs: Inputs, source: Source, staging: int, *, fresh: bool) -> None:
        job, team = self._job, self._team
        team.first(lambda: reports.announce(job, inputs, source, staging, fresh=fresh))
        scores = self._find_missing_scores(inputs, fresh=fresh)
        found = team.together(lambda: reports.disk_warnings(job, inputs, scores, fresh=fresh))
        for warning in dict.fromkeys(text for of_a_rank in team.each(found) for text in of_a_rank):
            warn(warning)

    def _find_missing_scores(self, inputs: Inputs, *, fresh: bool) -> int:
        """Returns the bytes that they will take."""
        if not self._scoring:
            return 0
        job = self._job
        self._team.together(partial(self._scoring.open, inputs, job.record["steps"], job.cache))
        return self._scoring.check(resuming=not fresh, own_cache=job.folder.cache)

    def _train(
        self, engine: Engine, inputs: Inputs, schedule: Schedule, checkpointer: RunCheckpointer, start: Start
    ) -> Ending:
        job, team, options = self._job, self._team, self._job.options
        begin = partial(self._begin_writing, engine, inputs.data, checkpointer, start)
        with ExitStack() as logs:
            metrics = team.together(lambda: logs.enter_context(closing(begin())) if team.leads else None)
            assert engine._origin
            with team.deferred_signals() as signals:
                loop = Loop(
                    options=options,
                    team=team,
                    engine=engine,
                    inputs=inputs,
                    schedule=schedule,
                    checkpointer=checkpointer,
                    metrics=metrics,
                    record=job.record,
                    export=export.to_state(engine._origin),
                    signals=signals,
                )
                step = loop.run(start.step)
                stopped_by = signals[0] if signals else None
                if not stopped_by:
                    team.together(lambda: self._export(engine, step))
                if trace := options.trace:
                    team.first(lambda: _write_trace(engine, trace))
                team.together(lambda: checkpointer.finish(signals))
                if not signals:
                    team.first(job.folder.remove_unneeded_bases)
                if metrics:
                    metrics.status = "stopped" if stopped_by else "finished"
            team.together(logs.close)
        resumed = start.step or None
        return self._end(inputs, checkpointer, step, resumed=resumed, saved=loop.saved, signal=stopped_by)

    def _begin_writing(
        self, engine: Engine, data: Dataset, checkpointer: RunCheckpointer, start: Start
    ) -> Metrics:
        job, options, folder = self._job, self._job.options, self._job.folder
        assert engine._origin
        template = PLAIN_TEMPLATE if job.record["plain_template"] else data.chat_template
        engine._origin = engine._origin.trained_with(template, job.record["stop_tokens"])
        if start.rolls_back:
            folder.roll_back(start.step)
        elif start.step:
            checkpointer.lock()  # The mirror begins to catch up.
        folder.begin(options)
        return Metrics(
            folder.metrics,
            start.step,
            folder.tensorboard if options.tensorboard else None,
            settings=options.flags(),
            extra=job.objective.metrics,
            wandb=options.wandb,
            mlflow=options.mlflow,
        )

    def _export(self, engine: Engine, step: int) -> None:
        options, folder = self._job.options, self._job.folder

        def write_model(path: Path) -> None:
            if self._job.planner.lora:
                engine.save_adapter(path / folder.adapter.name)
                if engine._state.adapter and (loader := engine._state.adapter.config.get("auto_mapping")):
                    note(f"note: load the adapter with AutoPeftModel, or onto {loader['base_model_class']}")
            if options.merge:
                engine.save_pretrained(path, dtype=options.export_dtype)
                assert engine._origin
                export.note_left_out(engine._origin)

        if self._team.leads:
            folder.export(write_model, step, options.export_dtype)
        else:
            write_model(folder.model)  # It only sends its rows to rank 0.

    def _end(self, inputs: Inputs, checkpointer: RunCheckpointer, step: int, **how: Any) -> Ending:
        def summarise() -> Summary | None:
            return (
                reports.summarise(self._job, inputs, checkpointer, step, **how) if self._team.leads else None
            )

        return Ending(self._team.together(summarise), how.get("signal"))


def _restore(engine: Engine, checkpointer: RunCheckpointer, start: Start) -> int | CorruptionError:
    """Returns the step, or the damage to the checkpoint that --from-step names. All ranks get the same."""
    asked = start.step if start.rolls_back else None
    try:
        # The run's record has compared the model's config.json already.
        step = checkpointer.restore({"engine": engine}, asked, partial=True, accept_changes=True)
    except CorruptionError as error:
        if asked is None:
            raise
        return error
    assert step is not None
    return step


def _write_trace(engine: Engine, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    is_stream = path.exists() and not path.is_file()  # Such as a pipe, which must not be replaced.
    with nullcontext(path) if is_stream else publishing(path.resolve()) as new:
        engine.write_trace(new)
