import json
import shutil

import pytest

from released.version_1 import FIXTURES


@pytest.fixture(scope="session")
def expected():
    """What version 1 had in memory when it saved, and the losses with which it went on."""
    return json.loads((FIXTURES / "expected.json").read_text())


@pytest.fixture
def copy_of(tmp_path):
    """Even a restore may write in a folder, so no test opens a fixture's folder in place."""
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / name)
