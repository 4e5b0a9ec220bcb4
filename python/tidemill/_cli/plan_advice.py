"""What `plan` and `train` say of a run that does not fit: the commands that would, and on what machine."""

from collections.abc import Sequence
from typing import Any

import typer

from tidemill._cli import config as config_file
from tidemill._cli.command_line import with_flags
from tidemill._cli.gpus import GPUS
from tidemill._cli.units import format_duration, format_size
from tidemill._engine.memory import DEVICE_SHARE
from tidemill._finetune.advice import Advice, Advisor
from tidemill._finetune.folder import RunFolder
from tidemill._finetune.options import Options
from tidemill._finetune.pace import Pace
from tidemill._finetune.planning import Planner


class WayOut:
    def __init__(
        self,
        context: typer.Context,
        planner: Planner,
        options: Options,
        *,
        tokens: int | None = None,
        pace: Pace | None = None,
        start: Sequence[str] = (),
    ) -> None:
        """`start` is as `with_flags` takes it."""
        resumes = config_file.given(context, "out") and options.from_step != 0
        resumes = resumes and RunFolder(options.out).has_checkpoint()
        advisor, budget = Advisor(planner, options, tokens, resumes=resumes), planner.budget
        self._advice = [_describe(each, context, pace, start) for each in advisor.advice()]
        self._machine = machine = advisor.machine()
        self._needs = []
        if machine.device_memory and machine.device_memory != budget.device:
            large = (gpu for gpu in GPUS if DEVICE_SHARE * gpu.free_bytes >= machine.device_memory)
            gpu = next(large, None) if planner.device.type == "cuda" else None
            example = f" (as on the {gpu.name})" if gpu else ""
            self._needs.append(f"{format_size(machine.device_memory)} of device memory{example}")
        if more_memory := machine.host_memory != planner.host.ranks * budget.host:
            self._needs.append(f"{format_size(machine.host_memory)} of host memory")
        if machine.disk_bytes and (not self._needs or more_memory):
            self._needs.append(f"{format_size(machine.disk_bytes)} of disk for --offload-dir")

    def as_json(self) -> dict[str, Any]:
        return {"advice": self._advice, "machine": self._machine._asdict()}

    def lines(self) -> list[str]:
        lines = []
        for each in self._advice:
            costs = [f"{format_size(each['offloaded_bytes'])} on disk"] if each["offloaded_bytes"] else []
            costs += ["the adapter is not merged"] if "--no-merge" in each["flags"] else []
            costs += [f"{format_duration(each['step_seconds'])} a step"] if each["step_seconds"] else []
            how = "with the same result" if each["same_result"] else " and ".join(each["effects"])
            detail = f" ({', '.join(costs)})" if costs else ""
            lines += ["", f"This fits, {how}{detail}:", f"  {each['command']}"]
        start = "As it is, the run" if self._advice else "No other flags make it fit. It"
        return [*lines, "", f"{start} would fit a machine with {', and '.join(self._needs)}."]


def _describe(
    advice: Advice, context: typer.Context, pace: Pace | None, start: Sequence[str]
) -> dict[str, Any]:
    flags = dict(_flag(name, value) for name, value in advice.changes.items())
    return {
        "command": with_flags(context, flags, start=start),
        "flags": flags,
        "same_result": not advice.effects,
        "effects": advice.effects,
        "offloaded_bytes": advice.planner.host.ranks * advice.planner.plan().offload.disk_bytes,
        "step_seconds": pace.step(advice.planner).seconds if pace else None,
    }


def _flag(name: str, value: Any) -> tuple[str, list[str]]:
    if value is False:
        return f"--no-{name}", []
    if name == "staging_memory":
        value = f"{value >> 20}MiB"
    elif value is True:
        value = []
    return "--" + name.replace("_", "-"), list(map(str, value if isinstance(value, list) else [value]))
