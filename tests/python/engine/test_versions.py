"""What happens on a transformers that is too old, or newer than any that is tested."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import transformers
from transformers import masking_utils

import tidemill
from engine.tiny import FAMILIES, tiny_engine
from tidemill._engine.hf import stubs, versions
from tidemill.integrations.transformers import TidemillTrainerMixin

ROOT = Path(__file__).parents[3]
CURE = f"pip install 'transformers>={versions.OLDEST},<{versions.FIRST_UNTESTED}'"
NEWER = f"{versions.FIRST_UNTESTED}.0.dev0"
# This transformers has nothing but a version, so any import from it before the check raises ImportError.
TOO_OLD = """
import sys, types
sys.modules["transformers"] = types.ModuleType("transformers")
sys.modules["transformers"].__version__ = "5.9.0"
"""
USES = """
from contextlib import suppress
import tidemill
from tidemill._cli.main import main
for statement in sys.argv[1:]:
    try:
        exec(statement)
        print("done")
    except tidemill.Error as error:
        print(error)
"""


@pytest.fixture
def pretend(monkeypatch):
    return lambda version: monkeypatch.setattr(versions.transformers, "__version__", version)


def in_new_process(preparation, *statements, folder=None):
    command = [sys.executable, "-c", preparation + USES, *statements]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines(), result.stderr.splitlines()


def test_an_old_version_is_refused_by_the_engine_and_its_commands_and_by_nothing_else(tmp_path):
    tidemill.save(tiny_engine(), tmp_path / "engine.tide")
    (tmp_path / "data.txt").write_text("the tide turns")
    refused = ["train --model m --data data.txt --out run", "plan --model m", "export engine.tide folder"]
    allowed = ["export engine.tide weights.safetensors", "verify engine.tide"]
    out, err = in_new_process(
        TOO_OLD,
        "tidemill.Engine",
        *(f"assert main({command.split()}) == 1" for command in refused),
        *(f"assert main({command.split()}) == 0" for command in allowed),
        "with suppress(ImportError): from tidemill import Engine",
        "with tidemill.Checkpointer('saved') as checkpointer: checkpointer.save(1, {'step': 1})",
        folder=tmp_path,
    )
    assert out[0].startswith("cannot use transformers 5.9.0: ")
    assert out[0].endswith(f"need {versions.OLDEST} or later (checkpoints do not); {CURE}")
    assert [line for line in err if line.startswith("error")] == [f"error: {out[0]}"] * len(refused)
    assert out.count("done") == 7
    assert not (tmp_path / "folder").exists()


def test_internals_that_have_gone_are_an_error_with_a_cure():
    gone = "import sys, transformers.core_model_loading as loading; del loading.dot_natural_key"
    (message,), _ = in_new_process(gone, "tidemill.Engine")
    assert "dot_natural_key" in message
    assert message.endswith(CURE)


def test_the_trainer_extra_and_the_manual_give_the_tested_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert CURE.split("'")[1] in project["optional-dependencies"]["trainer"]
    assert CURE in (ROOT / "docs/install.md").read_text()


@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_newer_version_every_family_is_checked_and_passes(family, pretend):
    pretend(NEWER)
    with pytest.warns(UserWarning, match=f"transformers {NEWER} is newer .* matched autograd's"):
        tiny_engine(family)


def test_a_model_with_the_odd_width_of_gpt_oss_can_be_shrunk_and_checked(pretend):
    pretend(NEWER)
    with pytest.warns(UserWarning, match="matched autograd's"):
        tiny_engine("gpt_oss", config={"hidden_size": 2880, "num_attention_heads": 64})


def test_wrong_results_are_refused_on_a_newer_version_and_not_looked_for_on_a_tested_one(
    pretend, monkeypatch
):
    logits = stubs.StubbedModel.logits
    monkeypatch.setattr(stubs.StubbedModel, "logits", lambda self, hidden: 2 * logits(self, hidden))
    pretend(versions.OLDEST)
    tiny_engine()
    pretend("10.0.0")
    with pytest.raises(tidemill.Error, match=f"its loss is .*transformers 10.0.0 is newer .*{CURE}"):
        tiny_engine()


def test_a_newer_version_whose_masks_ignore_packing_is_refused(pretend, monkeypatch):
    pretend(NEWER)
    monkeypatch.setattr(masking_utils, "find_packed_sequence_indices", lambda position_ids: None)
    with pytest.raises(tidemill.Error, match="packed into one row see each other"):
        tiny_engine("gemma2", config={"initializer_range": 0.02})


def test_every_private_override_of_the_trainer_is_listed():
    shared = vars(TidemillTrainerMixin).keys() & set(dir(transformers.Trainer))
    assert {name for name in shared if name[0] == "_" and name[1] != "_"} == set(versions.TRAINER_OVERRIDES)


def test_a_newer_trainer_that_still_calls_the_overrides_gets_a_warning(pretend):
    pretend(NEWER)
    with pytest.warns(UserWarning, match=f"transformers {NEWER} is newer"):
        versions.check_trainer(TidemillTrainerMixin)


@pytest.mark.parametrize(
    ("method", "replacement", "reason"),
    [
        ("_load_rng_state", None, "no longer calls _load_rng_state"),
        ("_finalize_training", lambda self: None, "no longer calls _load_best_model"),
        ("_save_checkpoint", lambda self, model, trial, metrics: None, "_save_checkpoint.* other arguments"),
    ],
)
def test_a_newer_trainer_that_has_changed_is_refused(method, replacement, reason, pretend, monkeypatch):
    pretend(NEWER)
    if replacement:
        monkeypatch.setattr(transformers.Trainer, method, replacement)
    else:
        monkeypatch.delattr(transformers.Trainer, method)
    with pytest.raises(tidemill.Error, match=f"{reason}.*{CURE}"):
        versions.check_trainer(TidemillTrainerMixin)


@pytest.mark.parametrize(
    ("preparation", "reason"),
    [
        (TOO_OLD, f"need {versions.OLDEST} or later"),
        (
            "import sys; from transformers import Trainer; del Trainer._run_epoch\n"
            "sys.modules['transformers'].__version__ = '10.0.0'",
            "no longer calls",
        ),
    ],
    ids=["old", "new"],
)
def test_importing_the_trainer_integration_runs_the_checks(preparation, reason):
    (message,), _ = in_new_process(preparation, "import tidemill.integrations.transformers")
    assert reason in message
