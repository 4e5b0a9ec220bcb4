"""What `tidemill train` says at the end."""

import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tidemill._cli.terminal import say
from tidemill._cli.units import format_duration, format_size, plural

# A checkpoint's "step", and these figures of its save.
Saved = dict[str, Any]
FIGURES = ("raw_bytes", "stored_bytes", "ratio", "stall_seconds", "durable_seconds")


def size(saved: Saved) -> str:
    raw, stored = format_size(saved["raw_bytes"]), format_size(saved["stored_bytes"])
    return f"{raw} stored in {stored}, ratio {saved['ratio']:.2f}"


def export_command(out: Path, step: int, mirror: str | None = None) -> str:
    source = mirror or str(out)
    return shlex.join(["tidemill", "export", source, str(out / f"step-{step}"), "--step", str(step)])


@dataclass(frozen=True, kw_only=True)
class Summary:
    """`checkpoints` are those that this command wrote. `signal` is the one that stopped it early."""

    step: int
    steps: int
    resumed_from: int | None
    loss: float | None
    eval_loss: float | None
    # The objective's own figures, of the last step.
    metrics: dict[str, float | None]
    eval_metrics: dict[str, float | None]
    best_step: int | None
    best_eval_loss: float | None
    best_checkpoint: str | None
    best_export: str | None
    keeps_best: bool
    data: dict[str, int]
    checkpoints: list[Saved]
    model: Path | None
    adapter: Path | None
    merged: bool
    signal: int | None = None

    def as_json(self) -> dict[str, Any]:
        hidden = ("signal", "keeps_best", "merged", *(() if self.adapter else ("adapter",)))
        figures = {name: value for name, value in asdict(self).items() if name not in hidden}
        figures |= figures.pop("metrics")
        figures |= {f"eval_{name}": value for name, value in figures.pop("eval_metrics").items()}
        return {"finished": self.model is not None} | figures

    def print(self) -> None:
        losses = (("loss", self.loss), ("held-out loss", self.eval_loss))
        shown = "".join(f", {name} {value:.4f}" for name, value in losses if value is not None)
        if self.model is None:
            say(f"Stopped at step {self.step} of {self.steps}{shown}. The same command resumes.")
        elif self.resumed_from == self.steps:
            say(f"Already finished at step {self.step}{shown}. More --steps or --epochs go on from there.")
        else:
            say(f"Finished {plural(self.step, 'step')}{shown}.")
        for title, metrics in (("Last step", self.metrics), ("Held out", self.eval_metrics)):
            if known := [f"{name} {value:.4f}" for name, value in metrics.items() if value is not None]:
                say(f"{title}: {', '.join(known)}.")
        if self.best_step is not None:
            if self.best_step == self.step and self.model:
                advice = " That is the final model."
            elif self.best_export:
                advice = f" `{self.best_export}` gives that model."
            else:
                cure = "" if self.keeps_best else "; --keep-best 1 keeps the best from now on"
                advice = f" No checkpoint of it is kept{cure}."
            say(f"Best held-out loss: {self.best_eval_loss:.4f} at step {self.best_step}.{advice}")
        if self.checkpoints:
            *earlier, last = self.checkpoints
            stall = format_duration(sum(saved["stall_seconds"] for saved in earlier))
            say(f"Checkpoint: {size(last)}.")
            # No step follows the last one, so its stall would flatter: all of its write is waited for.
            during = f"{stall} for {plural(len(earlier), 'checkpoint')} on the way, and " if earlier else ""
            final = format_duration(last["durable_seconds"])
            say(f"Training stood still {during}{final} for the final save.")
        if self.adapter:
            say(f"Adapter: {self.adapter}")
        if self.model and self.merged:
            say(f"Model: {self.model}")
