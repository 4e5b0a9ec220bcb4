"""Finds the options with which a run would fit. Nothing is advised that has not been planned."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tidemill import Error
from tidemill._finetune.options import Options
from tidemill._finetune.planning import Planner

_LORA_RANK = 16
_SHORTEST_SEQ_LEN = 128
_MOST_PIECES = 4
_EMBEDDINGS = ("*embed*", "*.wte.*", "*lm_head*")
# What a change costs the training. One that is not here changes at most the rounding.
_EFFECTS = {
    "max_grad_norm": "without gradient clipping",
    "dtype": "in mixed precision",
    "freeze": "with frozen embeddings",
    "lora_rank": "with LoRA instead of full fine-tuning",
    "batch_size": "with a smaller batch",
    "seq_len": "with examples cut shorter",
}
_TO_ACCEPT = {"max_grad_norm", "batch_size", "seq_len"}

Changes = dict[str, Any]


class Advice(NamedTuple):
    """`changes` are by the names of `Options`, and `planner` has them applied."""

    changes: Changes
    planner: Planner

    @property
    def effects(self) -> list[str]:
        """Empty if the training's result stays the same."""
        return [effect for name, effect in _EFFECTS.items() if name in self.changes]

    def then(self, **changes: Any) -> "Advice":
        return Advice(self.changes | changes, self.planner.changed(**changes))


class Machine(NamedTuple):
    host_memory: int
    # None if there is no limit to raise.
    device_memory: int | None
    # For the state, if the run has an offload folder.
    disk_bytes: int


class Advisor:
    """`tokens` is the most that the data puts in a step, if that is known.

    A run that `resumes` cannot change which tensors it trains, and must accept new hyperparameters.
    """

    def __init__(
        self, planner: Planner, options: Options, tokens: int | None = None, *, resumes: bool = False
    ) -> None:
        self._start, self._options, self._tokens = Advice({}, planner), options, tokens
        self._resumes = resumes

    def advice(self) -> list[Advice]:
        """The same training first. If that fits, others are named only where they do without the disk."""
        same = self._completed(self._start, disk=True)
        if same and "offload_dir" not in same.changes:
            return [same]
        starts = list(self._other_trainings())
        found = [same, *(self._completed(start, disk=not same) for start in starts)]
        found.append(self._with_smaller_steps(self._start, disk=not same, shorter=not same))
        if not any(found):
            found = [self._with_smaller_steps(start, disk=True, shorter=True) for start in starts]
        best = sorted(filter(None, found), key=lambda each: bool(each.effects))[:_MOST_PIECES]
        return list(map(self._accepted, best))

    def _accepted(self, advice: Advice) -> Advice:
        if self._resumes and not self._options.accept_changes and advice.changes.keys() & _TO_ACCEPT:
            return advice._replace(changes=advice.changes | {"accept_changes": True})
        return advice

    def machine(self) -> Machine:
        """The memory on which the run fits as it is. It is never less than the run has now."""
        planner = self._start.planner
        device, plan = planner.budget.device, planner.plan(self._tokens)
        if not plan.fits_device:
            device = _rounded_up(plan.device_bytes)
            plan = planner.changed(device_memory=device).plan(self._tokens)
        needed = plan.host_bytes + min(planner.budget.staging or 0, plan.checkpoint_bytes // planner.ranks)
        sharing = planner.host.ranks
        host = sharing * planner.budget.host if plan.fits_host else _rounded_up(sharing * needed)
        return Machine(host, device, sharing * plan.offload.disk_bytes)

    def _other_trainings(self) -> Iterator[Advice]:
        start, options = self._start, self._options
        if options.update != "streaming":
            yield start.then(update="streaming", **({"max_grad_norm": 0} if options.max_grad_norm else {}))
        if start.planner.device.type == "cuda" and options.dtype == "float32":
            yield start.then(dtype="bfloat16")
        if options.lora_rank is None and not self._resumes:
            with suppress(Error):  # The model has nothing to adapt.
                yield start.then(lora_rank=_LORA_RANK)
            # They stay on the device for the whole step, and matter little on the host.
            if not start.planner.plan(self._tokens).fits_device:
                frozen = start
                for pattern in _EMBEDDINGS:
                    if frozen.planner.sizes.outer.trainable >= start.planner.sizes.vocab_size:
                        with suppress(Error):  # The pattern matches nothing in this family.
                            frozen = frozen.then(freeze=[*frozen.planner.setup.freeze, pattern])
                if frozen.changes:
                    yield frozen

    def _with_smaller_steps(self, trial: Advice, *, disk: bool, shorter: bool) -> Advice | None:
        while True:
            if (batch_size := trial.planner.setup.batch_size) > trial.planner.ranks:
                trial = trial.then(batch_size=batch_size // 2)
            elif shorter and trial.planner.seq_len >= 2 * _SHORTEST_SEQ_LEN:
                trial = trial.then(seq_len=trial.planner.seq_len // 2)
            else:
                return None
            if found := self._completed(trial, disk=disk):
                return found

    def _completed(self, trial: Advice, *, disk: bool) -> Advice | None:
        """Adds the fewest of the options that keep the result, with which `trial` fits."""
        # Merging holds whole tensors in float32, and `tidemill export` can do it later.
        merges: list[Changes] = (
            [{}, {"merge": False}] if trial.planner.setup.lora and self._options.merge else [{}]
        )
        disks: list[Changes] = [{}]
        if disk and not self._options.offload_dir:
            disks.append({"offload_dir": [self._options.out / "offload"]})
        trials = (trial.then(**on_disk, **merge) for on_disk in disks for merge in merges)
        return next(filter(None, map(self._with_fewer_rows, trials)), None)

    def _with_fewer_rows(self, trial: Advice) -> Advice | None:
        while True:
            planner = trial.planner
            tokens = min(self._tokens or planner.step_tokens, planner.step_tokens)
            if planner.problem(tokens) is None:
                return trial
            spare = planner.budget.host - planner.plan(tokens).host_bytes
            if planner.budget.staging and spare >= 4 << 20:
                lower = trial.then(staging_memory=planner.host.ranks * spare // 2 >> 20 << 20)
                if lower.planner.problem(tokens) is None:
                    return lower
            if planner.rows == 1:
                return None
            trial = trial.then(micro_batch_size=planner.rows // 2)


def _rounded_up(size: float) -> int:
    """To whole MiB or GiB, with room for the next process to be a little larger than this one."""
    unit = 1 << 30 if size > 8 << 30 else 1 << 20
    return (int(1.02 * size) // unit + 1) * unit
