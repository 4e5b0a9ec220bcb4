"""One `tidemill train` command from start to end. Each check comes before the work that it could save."""

import os
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import torch

from tidemill import CorruptionError, Error
from tidemill._cli.terminal import note, warn
from tidemill._cli.units import format_count, format_size
from tidemill._engine.engine import Engine
from tidemill._engine.hf import vocabulary
from tidemill._engine.hf.families import supports_packing
from tidemill._engine.hf.source import Source, config_from_text, first_line, resolve
from tidemill._engine.hf.stored import require_readable
from tidemill._finetune import disk_space, export, keeping, objectives
from tidemill._finetune import record as records
from tidemill._finetune.course import Course
from tidemill._finetune.data import display
from tidemill._finetune.data.builtin import PLAIN_TEMPLATE
from tidemill._finetune.dataset import Dataset, read_tokenizer
from tidemill._finetune.folder import RunFolder
from tidemill._finetune.inputs import Inputs
from tidemill._finetune.keeping import RunCheckpointer
from tidemill._finetune.loop import Loop, deferred_signals, step_seed
from tidemill._finetune.metrics import Metrics, best_line, scan
from tidemill._finetune.options import Options
from tidemill._finetune.planning import Planner
from tidemill._finetune.schedule import Schedule
from tidemill._finetune.scores.scoring import Scoring
from tidemill._finetune.summary import Saved, Summary, export_command
from tidemill._storage.publish import publishing
from tidemill._tensors import dtype_name

_SHOWN_CHARACTERS = 800


class Run:
    def __init__(self, options: Options) -> None:
        self._folder = RunFolder(options.out)
        self._options = options = keeping.inherit(options, self._folder)
        for place in options.offload_dir:
            if place.resolve().is_relative_to(self._folder.model.resolve()):
                raise Error(
                    f"--offload-dir {place} is where the model will be written; choose another folder"
                )
        self._name = os.path.expanduser(options.model)
        # A download waits for the other checks. Weights in a folder cost nothing to check now.
        source = resolve(self._name, weights=os.path.isdir(self._name))
        require_readable(source.config, f"model {options.model}")
        self._tokenizer = read_tokenizer(self._name, options.model)
        self._objective = objectives.choose(options, source.config, self._tokenizer)
        self._options = options = self._objective.options
        self._planner = Planner(options, source.config, files=source.weight_files)
        # The router loss would count a packed row's padding, which no mask marks.
        routed = options.router_loss
        if routed is None:
            routed = bool(getattr(source.config, "output_router_logits", False))
        text_routed = getattr(source.config.get_text_config(), "output_router_logits", False)
        masked = text_routed if options.router_loss is None else options.router_loss
        self._pack = options.pack and supports_packing(source.config) and not masked
        self._record = records.describe_settings(
            options,
            source.folder,
            seq_len=self._planner.seq_len,
            router_loss=routed,
            objective=self._objective.settings(),
        )
        if source.weight_files:
            self._record |= records.describe_weights(source.weight_files)
        self._config = source.config
        self._planner.resize(vocabulary.rows_needed(source.config, self._tokenizer))
        self._scoring = Scoring(self._objective, self._planner) if self._objective.frozen else None

    def start(self) -> Summary:
        options, folder, planner, record = self._options, self._folder, self._planner, self._record
        # The size of a step is known only once the data is tokenised, but the state alone may be too large.
        planner.require_fit(None)
        if self._scoring:
            self._scoring.require_fit()
        folder.mark()
        staging = int(planner.plan().staging_bytes)
        with RunCheckpointer(folder, options, staging) as checkpointer:
            checkpointer.lock_folder()
            course = Course(options, checkpointer, record)
            if course.is_new:
                folder.check_no_model()
            data = self._load_data(course)
            if self._scoring:
                record |= self._scoring.open(data, options.cache_dir or folder.cache)
                course.check()
            inputs, schedule = self._arrange(data, course)
            planner.require_fit(inputs.most_step_tokens)

            source = resolve(self._name).with_vocabulary(planner.sizes.vocab_size)
            if "weights_digest" not in record:
                record |= records.describe_weights(source.weight_files)
                course.check()
            folder.sweep(
                [*(corpus.path for corpus in data.corpora.values()), *data.corpus.version_1_caches()]
            )
            if course.rolls_back:
                checkpointer.check_mirror_allows_rolling_back()
            steps, step = schedule.steps, course.position().step
            course.announce()
            exported = folder.has_export(steps, options.export_dtype, merged=options.merge)
            if step == steps and not course.rolls_back and exported:
                checkpointer.lock()  # The mirror may lack the last checkpoints.
                return self._summary(inputs, checkpointer, steps, resumed=steps)

            self._announce(inputs, source, staging, fresh=course.before is None)
            if self._scoring and (signal := self._scoring.complete()):
                return self._summary(inputs, checkpointer, step, resumed=step or None, signal=signal)
            engine = self._load_engine(source, staging, restoring=course.before is not None)
            if course.before:
                resumed = _restore(engine, checkpointer, course)
                if resumed != step:
                    course.fall_back(resumed)
                    inputs, schedule = self._arrange(data, course)
                    course.announce()
                note(f"resuming from step {resumed} of {schedule.steps}")
            return self._train(engine, inputs, schedule, checkpointer, course)

    def _load_data(self, course: Course) -> Dataset:
        options, planner = self._options, self._planner
        cache = options.cache_dir or self._folder.cache
        data = self._objective.load_data(seq_len=planner.seq_len, cache=cache)
        data.report()
        self._record |= records.describe_data(options, data.corpus)
        course.check(data)
        data.refuse_errors(already_trained_on=course.keeps_its_data)
        # Checkpoints have the size that the run began with, whatever the tokenizer holds now.
        if course.before:
            planner.resize(vocabulary.size(config_from_text(course.load_config())))
        rows = planner.sizes.vocab_size
        outgrown = rows < vocabulary.rows_needed(self._config, self._tokenizer)
        cure = "; embeddings grow only when a run begins, as with --from-step 0 or another --out" * outgrown
        data.check_vocabulary(rows, cure)
        if outgrown:
            warn(f"the tokenizer has added tokens past the model's {rows:,} embeddings{cure}")
        self._record["execution"] = {
            "device": planner.device.type,
            "dtype": dtype_name(planner.dtype),
            "micro_batch_size": planner.rows,
            "pack": self._pack,
            "update": options.update,
            "compile": planner.compiles,
        }
        return data

    def _arrange(self, data: Dataset, course: Course) -> tuple[Inputs, Schedule]:
        options, planner, start = self._options, self._planner, course.position()
        layout = {"rows": planner.rows, "width": planner.seq_len, "pack": self._pack}
        inputs = Inputs(self._objective, data, layout, by_row=course.holds_out_rows, start=start)
        steps = options.steps or inputs.order.last_step(options.epochs or 1)
        if start.step > steps or (start.step == steps and course.changes):
            reason = (
                f"past the {steps} asked for" if start.step > steps else "so the changes would have no effect"
            )
            raise Error(
                f"{options.out} is already at step {start.step}, {reason}; "
                "raise --steps or --epochs, go back with --from-step, or choose another --out"
            )
        warmup = course.warmup_steps(steps)
        self._record |= {"steps": steps, "warmup_steps": warmup}
        course.carry_over()
        return inputs, Schedule(
            kind=options.schedule, peak=options.lr, floor=options.min_lr, warmup=warmup, steps=steps
        )

    def _announce(self, inputs: Inputs, source: Source, staging: int, *, fresh: bool) -> None:
        data, plan = inputs.data, self._planner.plan(inputs.most_step_tokens)
        data.report_mix(inputs.parts)
        if self._planner.lora and RunFolder(source.folder.absolute().parent).owns_model(source.folder):
            warn(
                f"the checkpoints need {self._options.model} as it is now, and the run that wrote it "
                "replaces it if it goes on; to be safe, train on a copy"
            )
        note(f"the first example, where {display.LEGEND} (`tidemill preview` shows more):")
        first = data.corpus.sequences(0)
        for line in display.example_lines(first, self._tokenizer, most_characters=_SHOWN_CHARACTERS):
            note(line)
        if fresh and source.grown_from:
            frozen = self._planner.sizes.frozen_ends
            note(
                f"note: the embeddings grow from {source.grown_from:,} to {self._planner.sizes.vocab_size:,} "
                "rows for the tokenizer's added tokens; each new row starts at the mean of the old"
                + ", and the embeddings and output head are trained whole beside the adapter"
                * bool(self._planner.lora and not frozen)
            )
            if frozen:
                warn(f"--freeze covers {' and '.join(frozen)}, so the new rows there are never learnt")
        trained = f", {format_count(plan.trainable)} trained" if plan.trainable < plan.parameters else ""
        beside = f"up to {format_size(staging)} more while saving"
        if plan.offload.disk_bytes:
            beside = f"{format_size(plan.offload.disk_bytes)} of state on disk"
        note(
            f"model: {format_count(plan.parameters)} parameters{trained}, on {self._planner.device} in "
            f"{dtype_name(self._planner.dtype)}; {format_size(plan.host_bytes)} of host memory, and {beside}"
        )
        saved = disk_space.checkpoint_bytes(self._options, plan.checkpoint_bytes, plan.trainable, fresh=fresh)
        saved += self._planner.export_bytes(self._options.export_dtype)
        scores = 0
        if self._scoring:
            used = self._record["steps"] * self._options.batch_size / len(data.corpus)
            scores = self._scoring.check(resuming=not fresh, share_used=used, own_cache=self._folder.cache)
        for warning in disk_space.warnings(self._options, saved, plan.offload.disk_bytes, scores):
            warn(warning)

    def _load_engine(self, source: Source, staging: int, *, restoring: bool) -> Engine:
        options = self._options
        make = Engine._for_restore if restoring else Engine.from_pretrained
        torch.manual_seed(step_seed(options.seed, 0))  # For a new adapter.
        return make(
            source,
            device=options.device,
            dtype=options.dtype,
            lr=options.lr,
            betas=(options.beta1, options.beta2),
            eps=options.eps,
            weight_decay=options.weight_decay,
            max_grad_norm=options.max_grad_norm or None,
            update=options.update,
            freeze=options.freeze,
            lora=self._planner.lora,
            offload_dir=options.offload_dir,
            router_loss=options.router_loss,
            device_memory=options.device_memory,
            fuse=options.fuse,
            compile=options.compile,
            trace=options.trace is not None,
            _budget=self._planner.budget._replace(staging=staging),
        )

    def _train(
        self,
        engine: Engine,
        inputs: Inputs,
        schedule: Schedule,
        checkpointer: RunCheckpointer,
        course: Course,
    ) -> Summary:
        options, folder = self._options, self._folder
        data, resumed = inputs.data, course.position().step
        if not self._objective.dropout:
            engine._templates.turn_dropout_off()
        assert engine._origin
        template = PLAIN_TEMPLATE if self._record["plain_template"] else data.chat_template
        origin = engine._origin = engine._origin.trained_with(template, self._record["stop_tokens"])
        if course.rolls_back:
            folder.roll_back(resumed)
        elif resumed:
            checkpointer.lock()  # The mirror begins to catch up.
        folder.begin(options)

        def write_model(path: Path) -> None:
            if self._planner.lora:
                engine.save_adapter(path / folder.adapter.name)
                if engine._state.adapter and (loader := engine._state.adapter.config.get("auto_mapping")):
                    note(f"note: load the adapter with AutoPeftModel, or onto {loader['base_model_class']}")
            if options.merge:
                engine.save_pretrained(path, dtype=options.export_dtype)
                export.note_left_out(origin)

        plots = folder.tensorboard if options.tensorboard else None
        trackers = {"wandb": options.wandb, "mlflow": options.mlflow}
        metrics = Metrics(
            folder.metrics,
            resumed,
            plots,
            settings=options.flags(),
            extra=self._objective.metrics,
            **trackers,
        )
        with closing(metrics), deferred_signals() as signals:
            loop = Loop(
                options=options,
                engine=engine,
                inputs=inputs,
                schedule=schedule,
                checkpointer=checkpointer,
                metrics=metrics,
                record=self._record,
                export=export.to_state(origin),
                signals=signals,
            )
            step = loop.run(resumed)
            stopped_by = signals[0] if signals else None
            if not stopped_by:
                folder.export(write_model, step, options.export_dtype)
            if options.trace:
                _write_trace(engine, options.trace)
            checkpointer.finish(signals)
            if not signals:
                folder.remove_unneeded_bases()
            metrics.status = "stopped" if stopped_by else "finished"
        return self._summary(
            inputs, checkpointer, step, resumed=resumed or None, saved=loop.saved, signal=stopped_by
        )

    def _summary(
        self,
        inputs: Inputs,
        checkpointer: RunCheckpointer,
        step: int,
        *,
        resumed: int | None,
        saved: list[Saved] | None = None,
        signal: int | None = None,
    ) -> Summary:
        last: dict[str, Any] = scan(self._folder.metrics, step)[1]
        since, forms = self._record["held_out_since"], checkpointer.forms()
        # Checkpoints that were copied without metrics.jsonl still have their losses.
        lines = [{"step": at, "eval_loss": form.metric} for at, form in forms.items() if since < at <= step]
        lines.insert(0, best_line(self._folder.metrics, since, step))
        evaluated: list[dict[str, Any]] = [line for line in lines if line.get("eval_loss") is not None]
        best: dict[str, Any] = min(evaluated, key=lambda line: line["eval_loss"], default={})
        stored = forms.get(best["step"]) if best else None
        elsewhere = stored.path.rpartition("/")[0] if stored and not checkpointer.is_local(stored) else None
        return Summary(
            step=step,
            steps=self._record["steps"],
            resumed_from=resumed,
            loss=last.get("loss"),
            eval_loss=last.get("eval_loss"),
            metrics={name: last.get(name) for name in self._objective.metrics},
            eval_metrics={name: last.get(f"eval_{name}") for name in self._objective.metrics},
            best_step=best.get("step"),
            best_eval_loss=best.get("eval_loss"),
            best_checkpoint=stored.path if stored else None,
            best_export=export_command(self._options.out, best["step"], elsewhere) if stored else None,
            keeps_best=bool(self._options.keep_best),
            data=inputs.data.counts(inputs.held_out),
            checkpoints=saved or [],
            model=None if signal else self._folder.model,
            adapter=self._folder.adapter if self._planner.lora and not signal else None,
            merged=self._options.merge,
            signal=signal,
        )


def _restore(engine: Engine, checkpointer: RunCheckpointer, course: Course) -> int:
    asked = course.position().step if course.rolls_back else None
    try:
        # The run's record has compared the model's config.json already.
        step = checkpointer.restore({"engine": engine}, asked, partial=True, accept_changes=True)
    except CorruptionError as error:
        if asked is None:
            raise
        raise course.cannot_go_back(first_line(error)) from None
    assert step is not None
    return step


def _write_trace(engine: Engine, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    is_stream = path.exists() and not path.is_file()  # Such as a pipe, which must not be replaced.
    with nullcontext(path) if is_stream else publishing(path.resolve()) as new:
        engine.write_trace(new)
