"""`tidemill verify`: reads every byte, and names what is damaged."""

from dataclasses import asdict

import typer

from tidemill._cli import flags, saved
from tidemill._cli.check import check
from tidemill._cli.terminal import print_json, printable
from tidemill._cli.units import format_size


def verify(path: flags.SavedPath, json: flags.Json = False) -> None:
    """Read every byte of a file, a checkpoint or a folder of them. Exits with 1 if any is damaged."""
    verdicts = []
    for each in saved.find(path):
        verdict = check(each)
        if verdict.problems and each.path not in (now.path for now in saved.find(path)):
            continue  # A run that is still going has pruned it.
        verdicts.append(verdict)
        if not json:
            size = "" if verdict.problems else f" ({format_size(verdict.stored_bytes)})"
            print(f"{verdict.status}: {verdict.path}{size}", flush=True)
            for problem in verdict.problems:
                print(f"  {printable(problem)}")
    ok = bool(verdicts) and not any(verdict.problems for verdict in verdicts)
    if json:
        print_json({"ok": ok, "checked": [asdict(verdict) for verdict in verdicts]})
    if not ok:
        raise typer.Exit(1)
