"""Every release must resume from tests/fixtures/frameworks. Never write it again."""

import json
import shutil
from pathlib import Path

import pytest
from frameworks import deepspeed_cpu
from frameworks.stored_jobs import PROGRAMS

import forked
import forked_ranks

forked.preload(*deepspeed_cpu.PRELOADED, "frameworks.stored_jobs")

FIXTURES = Path(__file__).parents[1] / "fixtures" / "frameworks"


@pytest.mark.parametrize("name", PROGRAMS)
def test_two_ranks_resume_from_what_was_stored(tmp_path, name):
    expected = json.loads((FIXTURES / "expected.json").read_text())[name]
    found = forked_ranks.run(2, PROGRAMS[name], shutil.copytree(FIXTURES, tmp_path / "copy"), True)
    for (restored, stepped), (saved, went_on) in zip(found, expected, strict=True):
        assert restored == saved
        assert stepped == pytest.approx(went_on, rel=1e-5)  # Another CPU may round differently.
