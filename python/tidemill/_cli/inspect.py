"""`tidemill inspect`: steps, tensors, and bytes by component."""

from typing import Annotated

import typer

from tidemill import Error
from tidemill._cli import flags, saved
from tidemill._cli.describe import Facts, describe
from tidemill._cli.terminal import note, print_json, print_table, printable
from tidemill._cli.units import format_size, plural

_LARGEST = 10
_SIZE_TITLES = ("raw", "stored", "ratio")


def _size_cells(facts: Facts) -> tuple[str, str, str]:
    ratio = "" if facts["ratio"] is None else f"{facts['ratio']:.3f}"
    return format_size(facts["raw_bytes"]), format_size(facts["stored_bytes"]), ratio


def _print_steps(summaries: list[Facts]) -> None:
    rows = [("step", *_SIZE_TITLES, "")]
    for facts in summaries:
        cells = ("", "", "unreadable") if "error" in facts else _size_cells(facts)
        rows.append(
            ("" if facts["step"] is None else str(facts["step"]), *cells, facts["path"].rpartition("/")[2])
        )
    print_table(rows, align=">>>><")
    print()


def _print_contents(facts: Facts, everything: bool) -> None:
    step = (
        f": step {facts['step']}, {plural(facts['ranks'], 'rank')}" if facts["kind"] == "checkpoint" else ""
    )
    print(f"{facts['path']}{step}\n")
    noun = "file" if facts["kind"] == "archive" else "tensor"
    items = facts[f"{noun}s"]
    rows = [
        (name, f"{each['tensors']:,}", *_size_cells(each))
        for name, each in facts.get("components", {}).items()
    ]
    total = ("total", f"{len(items):,}", *_size_cells(facts))
    print_table([("", f"{noun}s", *_SIZE_TITLES), *rows, total], align="<>>>>")

    shown = items if everything else sorted(items, key=lambda item: -item["raw_bytes"])[:_LARGEST]
    print()
    print_table(
        [(noun, "", *_SIZE_TITLES)]
        + [
            (printable(item["name"]), f"{item.get('dtype', '')}{item.get('shape', '')}", *_size_cells(item))
            for item in shown
        ],
        align="<<>>>",
    )
    if len(shown) < len(items):
        print(f"and {len(items) - len(shown):,} more, which --all lists")


def inspect(
    path: flags.SavedPath,
    everything: Annotated[bool, typer.Option("--all", help="List every tensor, not the largest.")] = False,
    json: flags.Json = False,
) -> None:
    """Show the steps, tensors and sizes in a file, a checkpoint or a folder of them."""
    found = saved.find(path)
    summaries: list[Facts] = []
    newest: Facts = {}
    for each in found:
        try:
            newest = describe(each)
        except Error as error:
            if len(found) == 1:
                raise
            note(f"error: {error}")
            summaries.append({"path": each.path, "step": each.step, "error": str(error)})
        else:
            summaries.append({key: value for key, value in newest.items() if key not in ("tensors", "files")})
    if json:
        print_json(newest | {"checkpoints": summaries})
    else:
        if len(found) > 1:
            _print_steps(summaries)
        if newest:
            _print_contents(newest, everything)
    if any("error" in facts for facts in summaries):
        raise typer.Exit(1)
