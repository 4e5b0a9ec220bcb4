"""Two ranks agree on what became of a checkpoint, and on how their folder is committed."""

import os

import pytest

from forked import drain, start
from ranks.troubled import restore_after_trouble


@pytest.mark.parametrize("marks", [[], [".commit-by-manifest"]])
def test_neither_a_mismatch_nor_a_prune_on_one_rank_is_blamed_on_the_checkpoint(tmp_path, marks):
    (tmp_path / "run").mkdir()
    for mark in marks:
        (tmp_path / "run" / mark).touch()
    ranks = [start(restore_after_trouble, tmp_path, rank) for rank in (0, 1)]
    assert [drain(channel) for _, channel in ranks] == [[[2], (3, 3)]] * 2
    assert sorted(os.listdir(tmp_path / "run")) == [*marks, ".lock", "000003-step-3"]
