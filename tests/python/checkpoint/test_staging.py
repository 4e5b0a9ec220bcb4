"""The default size of staging memory."""

import os

import pytest

from checkpoint.children import save_with_little_address_space
from forked import drain, start
from tidemill import _core


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "8"}, 8),
        ({"LOCAL_WORLD_SIZE": "", "MPI_LOCALNRANKS": "-1"}, 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x16),8,2", "SLURM_TASKS_PER_NODE": "64(x18)"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "LOCAL_WORLD_SIZE": "8"}, 8),
    ],
)
def test_a_hosts_ranks_share_half_of_its_memory(monkeypatch, variables, ranks):
    for name in [name for name in os.environ if "LOCAL" in name or "SLURM" in name]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert _core.default_staging_bytes(1) == pytest.approx(_core.available_memory() / 2 / ranks, rel=0.1)


@pytest.mark.parametrize("staging_bytes", [None, 1 << 30])
def test_a_save_fits_under_a_limit_on_address_space(tmp_path, staging_bytes):
    assert drain(start(save_with_little_address_space, tmp_path, staging_bytes)[1]) == [[1]]
