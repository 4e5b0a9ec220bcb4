"""A program or script written against version 1 keeps working.

surface.json is what that release offered. Names, optional parameters, flags and keys may be added. Nothing in
the record may go, be renamed, move among the positional parameters, become required or change its default.
"""

import ast
import json

import pytest
import torch

import tidemill
from released import surface
from released import version_1 as v1
from tidemill.integrations.transformers import TidemillTrainer

RELEASED = json.loads((v1.FIXTURES / "surface.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
# These take their options as **options, so a test below checks the defaults by their effect.
ENGINE_MAKERS = ("tidemill:Engine.from_config", "tidemill:Engine.from_pretrained")


def broken_calls(released, now, *, through_kwargs=False):
    """Says how a call that fitted the released parameters could fail or mean something else now."""
    current = {name: (position, kind, default) for position, (name, kind, default) in enumerate(now)}
    kinds = {kind for _, kind, _ in now}
    for position, (name, kind, default) in enumerate(released):
        if kind in VARIADIC:
            if kind not in kinds:
                yield f"{name} is gone"
            elif kind == "VAR_POSITIONAL" and [each[1] for each in now].index(kind) != position:
                yield f"{name} has moved"
        elif name not in current:
            if not (through_kwargs and kind == "KEYWORD_ONLY" and "VAR_KEYWORD" in kinds):
                yield f"{name} is gone"
        else:
            new_position, new_kind, new_default = current[name]
            if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
                yield f"{name} is now {new_kind}"
            if kind in POSITIONAL and new_position != position:
                yield f"{name} has moved"
            if default not in (None, new_default):
                yield f"the default of {name} was {default} and is now {new_default or 'gone'}"
    known = {name for name, _, _ in released}
    for name, kind, default in now:
        if name not in known and kind not in VARIADIC and default is None:
            yield f"{name} is new and required"


def broken_command_lines(released, now):
    """Likewise for a command. An argument is known by its position, since its name is never typed."""
    before, after = (dict(enumerate(each["arguments"])) | each["flags"] for each in (released, now))
    for name, old in before.items():
        if name not in after:
            yield f"{name} is gone"
            continue
        new = after[name]
        if not old["required"] and (new["required"] or new["default"] != old["default"]):
            yield f"the default of {name} was {old['default']!r} and is now {new['default']!r}"
        if old["repeatable"] and not new["repeatable"]:
            yield f"{name} can no longer be repeated"
        if old.get("takes_value") != new.get("takes_value"):
            yield f"{name} has changed whether it takes a value"
        for choice in set(old.get("choices", ())) - set(new.get("choices", ())):
            yield f"{name} no longer offers {choice}"
    for name in after.keys() - before.keys():
        if after[name]["required"]:
            yield f"{name} is new and required"


@pytest.mark.parametrize("module", RELEASED["names"])
def test_modules_keep_their_names(module):
    found = surface.find(module)
    assert [name for name in RELEASED["names"][module] if name not in found.__all__] == []
    assert [name for name in found.__all__ if not hasattr(found, name)] == []


@pytest.mark.parametrize("path", RELEASED["bases"])
def test_classes_keep_their_bases(path):
    kind = surface.find(path)
    assert [base for base in RELEASED["bases"][path] if not issubclass(kind, surface.find(base))] == []


@pytest.mark.parametrize("path", RELEASED["signatures"])
def test_calls_keep_their_meaning(path):
    released, now = RELEASED["signatures"][path], surface.parameters(surface.find(path))
    assert list(broken_calls(released, now, through_kwargs=path in ENGINE_MAKERS)) == []


@pytest.mark.parametrize("maker", ENGINE_MAKERS)
def test_an_engine_without_options_trains_as_one_with_the_released_defaults(maker, tmp_path):
    def outcome(**options):
        torch.manual_seed(0)
        model = v1.llama_config() if maker.endswith("from_config") else tmp_path / "model"
        engine = surface.find(maker)(model, **options)
        norms = [engine.step(v1.engine_batches(step)).grad_norm for step in (1, 2)]
        assert min(norms) > 1, "the steps must be clipped, or max_grad_norm goes untested"
        tidemill.save(engine, tmp_path / "state")
        return engine.device, engine.dtype, v1.engine_digests(tidemill.load(tmp_path / "state"))

    v1.llama().save_pretrained(tmp_path / "model")
    options = {name: ast.literal_eval(default) for name, _, default in RELEASED["signatures"][maker][1:]}
    assert outcome() == outcome(**options)


def test_the_trainer_keeps_its_checkpoint_options(tmp_path):
    defaults = {name: default for name, _, default in RELEASED["signatures"]["tidemill:Checkpointer"]}
    options = {name: ast.literal_eval(defaults[name]) for name in RELEASED["checkpoint_options"]}
    plain = v1.trainer(tmp_path, v1.Watch())
    TidemillTrainer(
        plain.model,
        plain.args,
        train_dataset=plain.train_dataset,
        callbacks=[v1.Watch(last=2)],
        checkpoint_options=options,
    ).train()
    assert tidemill.load(tmp_path / "checkpoint-2", only=["scheduler"])["scheduler"]["last_epoch"] == 2


def test_results_keep_their_fields(tmp_path):
    results = surface.results(tmp_path)
    for name, attributes in RELEASED["attributes"].items():
        assert [each for each in attributes if not hasattr(results[name], each)] == [], name
    assert set(RELEASED["timings"]) <= results["Engine.step()"].timings.keys()
    handle = results["Checkpointer.save()"]
    assert handle.done()
    assert handle.wait() == str(tmp_path / "000001-step-0")


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_command_lines_keep_their_meaning(name):
    assert list(broken_command_lines(RELEASED["commands"][name], surface.command_line(name))) == []


def test_json_keeps_its_keys(tmp_path):
    now = surface.json_keys(tmp_path)
    assert [
        (name, key) for name, keys in RELEASED["json"].items() for key in keys if key not in now[name]
    ] == []


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda path, step=None, more=0, *, keep=3, other=1: 0, None),
        (lambda path, step=None, keep=3: 0, None),
        (lambda path, step=None, *, keep=4: 0, "the default of keep was 3 and is now 4"),
        (lambda path, step, *, keep=3: 0, "the default of step was None and is now gone"),
        (lambda path, more=0, step=None, *, keep=3: 0, "step has moved"),
        (lambda path, *, step=None, keep=3: 0, "step is now KEYWORD_ONLY"),
        (lambda path, step=None, *, kept=3: 0, "keep is gone"),
        (lambda path, step=None, **options: 0, "keep is gone"),
        (lambda path, step=None, *, keep=3, other: 0, "other is new and required"),
    ],
)
def test_the_comparison_allows_only_additions(changed, complaint):
    released = surface.parameters(lambda path, step=None, *, keep=3: 0)
    assert list(broken_calls(released, surface.parameters(changed))) == ([complaint] if complaint else [])
