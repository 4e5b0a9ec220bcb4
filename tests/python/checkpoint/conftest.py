import pytest

import tidemill


@pytest.fixture
def loaded(tmp_path):
    def through_a_file(value, **options):
        tidemill.save(value, tmp_path / "f")
        return tidemill.load(tmp_path / "f", **options)

    return through_a_file


@pytest.fixture
def restored(tmp_path):
    def into(live, saved):
        with tidemill.Checkpointer(tmp_path / "run") as ckpt:
            ckpt.save(1, saved)
        assert ckpt.restore(live) == 1
        return live

    return into
