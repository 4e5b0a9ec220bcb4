"""`tidemill inspect`: steps, losses, tensors, and bytes by component, without reading any tensor."""

import itertools
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Annotated, Any

import typer

from tidemill import Error, _core
from tidemill._archive import checking, members
from tidemill._cli import flags
from tidemill._cli.history import History, describe_run
from tidemill._cli.saved import Saved, find, visit
from tidemill._cli.terminal import note, print_json, print_table, say
from tidemill._cli.units import format_size, plural
from tidemill._state import tree
from tidemill._state.components import COMPONENTS, classify
from tidemill._state.reader import held_entries, read_tree, sizes

_LARGEST = 10
_SIZE_TITLES = ("raw", "stored", "ratio")
_TIMES = {"saved": "time", "rewritten": "rewritten"}
_LOSSES = {"loss": "loss", "held-out loss": "eval_loss"}

Facts = dict[str, Any]


def _sizes(raw: int, stored: int) -> Facts:
    return {"raw_bytes": raw, "stored_bytes": stored, "ratio": raw / stored if stored else None}


def _total(items: Iterable[Facts]) -> Facts:
    items = list(items)
    return _sizes(sum(item["raw_bytes"] for item in items), sum(item["stored_bytes"] for item in items))


def _tensors(reader: _core.Reader, first: tree.Node) -> list[Facts]:
    """The shards of a tensor, and the copies that several ranks saved, count as one."""
    found: dict[tuple[object, ...], Facts] = {}
    for rank in range(reader.ranks):
        components = classify(read_tree(reader, rank) if rank else first)
        for name, dtype, shape, raw, stored in held_entries(reader, rank):
            described = {
                "name": name,
                "dtype": dtype,
                "shape": shape,
                "component": components.get(name, "other"),
            }
            tensor = found.setdefault((name, dtype, *shape), described | _sizes(0, 0))
            tensor |= _total([tensor, _sizes(raw, stored)])
    return list(found.values())


def _files(reader: _core.Reader) -> Iterator[Facts]:
    entries = iter(reader.entries(0))
    for member in members.parse(reader):
        if member.kind == "file":
            own = list(itertools.islice(entries, member.tensors))
            name = member.path or (own[0][0].rpartition("@")[0] if own else "")
            yield {"name": name} | _total(_sizes(raw, stored) for *_, raw, stored in own)


def _form(reader: _core.Reader) -> Facts:
    lacks = None
    try:
        reader.base()
    except _core.CorruptionError:
        lacks = reader.base_name
    return {"metric": reader.metric, "thinned": reader.thinned, "base": reader.base_name, "lacks": lacks}


def _describe(reader: _core.Reader) -> Facts:
    facts = {"path": reader.path, "step": reader.step, "ranks": reader.ranks} | _sizes(*sizes(reader))
    if tree.is_archive(reader.metadata(0)):
        if record := checking.base_record(reader):
            facts["base"] = checking.describe_base(reader, record)
        return facts | {"kind": "archive", "files": list(_files(reader))}
    state = read_tree(reader)
    tensors = _tensors(reader, state)
    components = {}
    for component in COMPONENTS:
        if own := [tensor for tensor in tensors if tensor["component"] == component]:
            components[component] = {"tensors": len(own)} | _total(own)
    kind = "file" if reader.step is None else "checkpoint"
    facts |= _form(reader)
    return facts | describe_run(state) | {"kind": kind, "components": components, "tensors": tensors}


def _size_cells(facts: Facts) -> tuple[str, str, str]:
    ratio = "" if facts["ratio"] is None else f"{facts['ratio']:.3f}"
    return format_size(facts["raw_bytes"]), format_size(facts["stored_bytes"]), ratio


def _history_cells(facts: Facts) -> dict[str, str]:
    """What is known of the time and the losses, by title."""
    cells = {}
    for title, key in _TIMES.items():
        if facts.get(key):
            cells[title] = f"{datetime.fromisoformat(facts[key]).astimezone():%Y-%m-%d %H:%M:%S %Z}"
    cells |= {title: f"{facts[key]:.4f}" for title, key in _LOSSES.items() if facts.get(key) is not None}
    # A run's metric is its held-out loss.
    if facts.get("metric") not in (None, facts.get("eval_loss")):
        cells["metric"] = f"{facts['metric']:.6g}"
    return cells


def _form_cell(facts: Facts) -> str:
    parts = ["thinned"] if facts.get("thinned") else []
    if facts.get("base"):
        parts.append(f"differences from {facts['base']}" + " (missing or damaged)" * bool(facts["lacks"]))
    return ", ".join(parts)


def _print_form(facts: Facts) -> None:
    if facts.get("thinned"):
        say("thinned to its weights: it holds no optimizer state and no gradients")
    if facts.get("lacks"):
        say(
            f"it lacks its base {facts['lacks']}, without which it cannot be read; copy that beside it, "
            "or run `tidemill convert` where it came from"
        )
    elif facts.get("base"):
        say(
            f"stored as differences from {facts['base']}: a copy of this folder alone would lack that one "
            "and its bases, and `tidemill convert` makes a copy that stands alone"
        )


def _print_steps(summaries: list[Facts], total: Facts) -> None:
    known = [_history_cells(facts) for facts in summaries]
    titles = [title for title in (*_TIMES, *_LOSSES, "metric") if any(title in each for each in known)]
    rows = [("step", *titles, *_SIZE_TITLES, "", "")]
    for facts, history in zip(summaries, known, strict=True):
        cells = ("", "", "unreadable") if "error" in facts else _size_cells(facts)
        step, name = "" if facts["step"] is None else str(facts["step"]), facts["path"].rpartition("/")[2]
        rows.append((step, *(history.get(title, "") for title in titles), *cells, name, _form_cell(facts)))
    rows.append(("all", *("" for _ in titles), *_size_cells(total), "", ""))
    print_table(rows, align=">" * (len(rows[0]) - 2) + "<<")
    say()


def _print_contents(facts: Facts, everything: bool) -> None:
    step = (
        f": step {facts['step']}, {plural(facts['ranks'], 'rank')}" if facts["kind"] == "checkpoint" else ""
    )
    say(f"{facts['path']}{step}")
    if cells := _history_cells(facts):
        say(", ".join(f"{title} {cell}" for title, cell in cells.items()))
    if facts["kind"] == "checkpoint":
        _print_form(facts)
    if facts["kind"] == "archive" and (base := facts.get("base")):
        needed = f"{plural(base['tensors'], 'tensor')} ({format_size(base['raw_bytes'])})"
        say(f"needs {needed} of its base, which was in {base['path']}")
    for each in facts.get("changes", []):
        for change in each["changes"]:
            say(f"changed at step {each['step']}: {change}")
    say()
    noun = "file" if facts["kind"] == "archive" else "tensor"
    items = facts[f"{noun}s"]
    rows = [
        (name, f"{each['tensors']:,}", *_size_cells(each))
        for name, each in facts.get("components", {}).items()
    ]
    total = ("total", f"{len(items):,}", *_size_cells(facts))
    print_table([("", f"{noun}s", *_SIZE_TITLES), *rows, total], align="<>>>>")

    shown = items if everything else sorted(items, key=lambda item: -item["raw_bytes"])[:_LARGEST]
    say()
    print_table(
        [(noun, "", *_SIZE_TITLES)]
        + [
            (item["name"], f"{item.get('dtype', '')}{item.get('shape', '')}", *_size_cells(item))
            for item in shown
        ],
        align="<<>>>",
    )
    if len(shown) < len(items):
        say(f"and {len(items) - len(shown):,} more, which --all lists")


def inspect(
    path: flags.SavedPath,
    everything: Annotated[bool, typer.Option("--all", help="List every tensor, not the largest.")] = False,
    json: flags.Json = False,
) -> None:
    """Show the steps, times, losses and sizes in a file, a checkpoint or a folder of them."""
    found = find(path)
    history = History(path)

    def describe(saved: Saved) -> Facts:
        try:
            facts = saved.read(_describe)
        except Error as error:
            if len(found) == 1 or isinstance(error, _core.Gone):
                raise
            note(f"error: {error}")
            return {"path": saved.path, "step": saved.step, "time": None, "error": str(error)}
        return facts | history.missing_losses(saved, facts) | history.times(saved)

    summaries: list[Facts] = []
    newest: Facts = {}
    for facts in visit(found, describe):
        newest = newest if "error" in facts else facts
        summaries.append({key: value for key, value in facts.items() if key not in ("tensors", "files")})
    total = _total(facts for facts in summaries if "error" not in facts)
    if json:
        print_json(newest | {"checkpoints": summaries, "total": total})
    else:
        if len(found) > 1:
            _print_steps(summaries, total)
        if newest:
            _print_contents(newest, everything)
    if any("error" in facts for facts in summaries):
        raise typer.Exit(1)
