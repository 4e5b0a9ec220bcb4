import pytest

from cli_support import everything


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def convert(command):
    """Returns what it warned of."""

    def run(*arguments):
        result = command("convert", *arguments)
        assert result.code == 0, result.err
        return result.err

    return run


@pytest.fixture
def refusal(command, tmp_path):
    """Returns the one line with which it fails, having left nothing behind."""

    def run(*arguments):
        before = everything(tmp_path)
        result = command("convert", *arguments)
        assert result.code == 1 and everything(tmp_path) == before, result.err
        assert result.err.startswith("error: ") and result.err[:-1].isprintable(), result.err
        return result.err

    return run
