"""Describes the public surface as plain data, in the same way for a release's record and for today's code."""

import inspect
import pkgutil
from unittest import mock

import typer.main

import tidemill
from released import version_1


def find(path):
    """`path` is a module, a colon and attributes, as in "tidemill:Checkpointer.save"."""
    return pkgutil.resolve_name(path)


def parameters(function):
    """Each as [name, kind, the default's repr or None], without `self`."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]


def command_line(name):
    """The arguments and flags of a command, or with None those that come before any command."""
    built = []
    build = typer.main.get_command

    # The parser is caught on its way to the user, so that this needs no private module's name.
    def keep(app):
        built.append(build(app))
        return built[-1]

    with mock.patch.object(typer.main, "get_command", keep):
        result = version_1.command(*filter(None, [name]), "--help")
    assert result.code == 0, result.err
    command = built[-1].commands[name] if name else built[-1]
    arguments, flags = [], {}
    for each in command.params:
        facts = {"required": each.required, "default": each.default, "repeatable": each.multiple}
        if each.param_type_name == "argument":
            arguments.append(facts)
            continue
        words = (each.metavar or "").split("|")
        facts |= {"takes_value": not each.is_flag, "choices": [word for word in words if word.islower()]}
        for flag in each.opts + each.secondary_opts:
            flags[flag] = facts
    return {"arguments": arguments, "flags": flags}


def results(folder):
    """One of each object that the API returns without naming its class."""
    engine = version_1.engine()
    with tidemill.Checkpointer(folder) as checkpointer:
        handle = checkpointer.save(0, {"engine": engine})
    return {
        "Engine": engine,
        "Engine.step()": engine.step(version_1.engine_batches(1)),
        "Engine.evaluate()": engine.evaluate(version_1.engine_batches(1)),
        "Checkpointer.save()": handle,
        "Checkpointer.save().stats": handle.stats,
        "Replicated": tidemill.Replicated(1),
    }


def json_keys(folder):
    """The keys that each command prints with --json, and those of metrics.jsonl."""
    run = version_1.command_json
    for name in ("model", "data.jsonl"):
        (folder / name).symlink_to(version_1.FIXTURES / "train" / name)
    printed = {
        "train": run(*version_1.train_flags(folder, "out")),
        "metrics.jsonl": version_1.metrics(folder / "out"),
        "inspect": run("inspect", folder / "out"),
        "verify": run("verify", folder / "out"),
        "export": run("export", folder / "out", folder / "exported"),
        "pack": run("pack", version_1.FIXTURES / "values.tide", folder / "packed"),
        "inspect an archive": run("inspect", folder / "packed"),
        "unpack": run("unpack", folder / "packed", folder / "unpacked"),
        "plan": run("plan", "--model", folder / "model", "--device", "cpu", "--tflops", 1),
        "cost": run("cost", "--parameters", "1B"),
    }
    return {name: sorted(set(_keys(value))) for name, value in printed.items()}


def _keys(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, prefix + "[].")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from _keys(item, f"{prefix}{key}.")
