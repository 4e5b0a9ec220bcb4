"""A block marked `python` in the manual is a whole program, and runs. Fragments are marked `py`."""

import inspect
import re
import textwrap
from pathlib import Path

import pytest

import tidemill
from tidemill.integrations import accelerate, dcp, lightning, transformers

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name} {number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
}


def public_methods(kind):
    members = inspect.getmembers(kind, inspect.isroutine)
    return [member for name, member in members if not name.startswith("_")]


DOCUMENTED = [
    *(getattr(tidemill, name) for name in tidemill.__all__ if name != "Engine" and "Error" not in name),
    *(
        getattr(module, name)
        for module in (accelerate, dcp, lightning, transformers)
        for name in module.__all__
    ),
    *public_methods(tidemill.Engine),
    *(getattr(tidemill.Checkpointer, name) for name in ("save", "restore", "load")),
]


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(EXAMPLES[name], name, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in tidemill.__all__ if name not in reference] == []


@pytest.mark.parametrize("thing", DOCUMENTED, ids=lambda thing: thing.__qualname__)
def test_a_docstring_names_every_parameter_and_has_an_example(thing):
    """A parameter is named in backticks, or before the colon of a line under `Args:`."""
    text, _, example = inspect.getdoc(thing).partition("\nExample:\n")
    mentions = re.findall(r"`(\w+)`", text) + re.findall(r"^    ([\w*, ]+):", text, re.M)
    named = re.findall(r"\w+", " ".join(mentions))
    assert [name for name in inspect.signature(thing).parameters if name not in ("self", *named)] == []
    assert example.strip()
    compile(textwrap.dedent(example), thing.__qualname__, "exec")
