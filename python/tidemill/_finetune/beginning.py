"""Where a command begins. Rank 0 reads the run's folder and decides, and the other ranks are told."""

from typing import NamedTuple, NoReturn

from tidemill import Error
from tidemill._cli.terminal import warn
from tidemill._engine.hf import vocabulary
from tidemill._engine.hf.source import config_from_text
from tidemill._finetune import record as records
from tidemill._finetune.course import Course
from tidemill._finetune.data.order import Position
from tidemill._finetune.dataset import Dataset
from tidemill._finetune.inputs import Inputs
from tidemill._finetune.job import Job
from tidemill._finetune.keeping import RunCheckpointer
from tidemill._finetune.schedule import Schedule
from tidemill._finetune.share import Share
from tidemill._finetune.team import Team


class Start(NamedTuple):
    step: int
    restores: bool
    rolls_back: bool
    # The last step is saved and exported.
    is_finished: bool


class Beginning:
    """All ranks call its public methods, which are in the order of their use."""

    _course: Course  # Only rank 0 has one.

    def __init__(self, job: Job, team: Team, checkpointer: RunCheckpointer) -> None:
        self._job, self._team, self._checkpointer = job, team, checkpointer
        team.first(self._open)

    def check_data(self, data: Dataset) -> None:
        rows = self._team.first(lambda: self._check_data(data))
        self._team.together(lambda: self._job.planner.resize(rows))

    def check_record(self) -> None:
        """For when it has gained an entry."""
        self._team.first(lambda: self._course.check())

    def arrange(self, data: Dataset) -> tuple[Inputs, Schedule]:
        job, team, options = self._job, self._team, self._job.options
        position, by_row = team.first(lambda: (self._course.position(), self._course.holds_out_rows))
        layout = {"rows": job.planner.rows, "width": job.planner.seq_len, "pack": job.pack}
        share = Share(team.rank, team.size, whole_micro_batches=job.has_router_loss)
        inputs = team.together(
            lambda: Inputs(job.objective, data, layout, by_row=by_row, start=Position(*position), share=share)
        )
        steps = job.record["steps"] = options.steps or inputs.order.last_step(options.epochs or 1)
        warmup = team.first(lambda: self._lay_course(steps))
        return inputs, Schedule(
            kind=options.schedule, peak=options.lr, floor=options.min_lr, warmup=warmup, steps=steps
        )

    def settle(self, data: Dataset) -> Start:
        return Start(*self._team.first(lambda: self._settle(data)))

    def fall_back(self, step: int, data: Dataset) -> tuple[Inputs, Schedule]:
        """For when the newest checkpoint's tensors were damaged, and that of `step` was restored."""
        self._team.first(lambda: self._course.fall_back(step))
        arranged = self.arrange(data)
        self._team.first(lambda: self._course.announce())
        return arranged

    def refuse_to_go_back(self, cause: str) -> None:
        def refuse() -> NoReturn:
            raise self._course.cannot_go_back(cause)

        self._team.first(refuse)

    def _open(self) -> None:
        self._checkpointer.lock_folder()
        self._course = Course(self._job.options, self._checkpointer, self._job.record)
        if self._course.is_new:
            self._job.folder.check_no_model()

    def _check_data(self, data: Dataset) -> int:
        """Returns the rows of the embeddings."""
        job, course = self._job, self._course
        data.report()
        job.record |= records.describe_data(job.options, data.corpus)
        course.check(data)
        data.refuse_errors(already_trained_on=course.keeps_its_data)
        rows = job.planner.sizes.vocab_size
        # Checkpoints have the size that the run began with, whatever the tokenizer holds now.
        if course.before:
            rows = vocabulary.size(config_from_text(course.load_config()))
        outgrown = rows < job.rows_needed
        cure = "; embeddings grow only when a run begins, as with --from-step 0 or another --out" * outgrown
        data.check_vocabulary(rows, cure)
        if outgrown:
            warn(f"the tokenizer has added tokens past the model's {rows:,} embeddings{cure}")
        job.record["execution"] = job.execution()
        if self._team.size > 1:
            job.record["ranks"] = self._team.size
        return rows

    def _lay_course(self, steps: int) -> int:
        """Returns the steps of warm-up."""
        options, course, start = self._job.options, self._course, self._course.position()
        if start.step > steps or (start.step == steps and course.changes):
            reason = (
                f"past the {steps} asked for" if start.step > steps else "so the changes would have no effect"
            )
            raise Error(
                f"{options.out} is already at step {start.step}, {reason}; "
                "raise --steps or --epochs, go back with --from-step, or choose another --out"
            )
        warmup = self._job.record["warmup_steps"] = course.warmup_steps(steps)
        course.carry_over()
        return warmup

    def _settle(self, data: Dataset) -> Start:
        options, folder, course = self._job.options, self._job.folder, self._course
        folder.sweep([*(corpus.path for corpus in data.corpora.values()), *data.corpus.version_1_caches()])
        if course.rolls_back:
            self._checkpointer.check_mirror_allows_rolling_back()
        steps, step = self._job.record["steps"], course.position().step
        course.announce()
        exported = folder.has_export(steps, options.export_dtype, merged=options.merge)
        if is_finished := step == steps and not course.rolls_back and exported:
            self._checkpointer.lock()  # The mirror may lack the last checkpoints.
        return Start(step, course.before is not None, course.rolls_back, is_finished)
