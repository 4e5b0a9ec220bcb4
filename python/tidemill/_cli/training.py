"""The part of `tidemill train` that needs PyTorch."""

from collections.abc import Callable

import typer

from tidemill._finetune.run import Run  # First, since it refuses an old transformers.

# isort: split
from tidemill._cli.command_line import torchrun
from tidemill._cli.launcher import Launch
from tidemill._cli.plan_advice import WayOut
from tidemill._cli.terminal import print_json
from tidemill._finetune.joining import joined
from tidemill._finetune.options import Options
from tidemill._finetune.planning import DoesNotFitError
from tidemill._finetune.team import ReportedElsewhere


def run(
    context: typer.Context, options: Options, launch: Launch, check: Callable[[], None], *, json: bool
) -> None:
    try:
        with joined(options, launch) as team:
            team.together(check)
            summary, signal = Run(options, team).start()
            if summary and json:
                print_json(summary.as_json())
            elif summary:
                summary.print()
    except ReportedElsewhere:
        raise typer.Exit(1) from None
    except DoesNotFitError as error:
        hosts = launch.ranks // launch.local_ranks
        start = [*torchrun(launch.ranks, hosts), "train"] if launch.ranks > 1 else []
        for line in WayOut(context, error.planner, options, tokens=error.tokens, start=start).lines():
            error.add_note(line)
        raise
    if signal:
        raise typer.Exit(128 + signal)
