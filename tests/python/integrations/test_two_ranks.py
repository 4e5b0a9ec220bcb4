"""Real ranks under torchrun. The checks that run inside them are in integration_ranks.py."""

import os
import subprocess
import sys
import uuid
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp

import integration_ranks
import tidemill
from integration_ranks import CHECKS, whole
from integration_support import assert_same
from s3_server import free_port
from tidemill._state.reader import open_reader, sizes
from tidemill._storage.location import locate
from tidemill.integrations.dcp import TidemillReader, TidemillWriter
from tiny_trainer import tiny_trainer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def launch(tmp_path_factory, s3_server):
    folder, url = tmp_path_factory.mktemp("ranks"), f"s3://bucket/{uuid.uuid4().hex}"
    dcp.save(whole(3), storage_writer=TidemillWriter(folder / "from one"))
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    ended = subprocess.run(
        [*torchrun, f"--master-port={free_port()}", integration_ranks.__file__, folder, url],
        env={**os.environ, **s3_server.environment, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    return SimpleNamespace(folder=folder, url=url, ended=ended)


@pytest.mark.parametrize("check", [check.__name__ for check in CHECKS])
def test_on_both_ranks(launch, check):
    assert launch.ended.stdout.count(f"passed: {check}\n") == 2, launch.ended.stderr[-8000:]


def test_the_ranks_exit_cleanly(launch):
    assert launch.ended.returncode == 0, launch.ended.stderr[-8000:]


def test_one_process_loads_what_two_ranks_saved(launch):
    state = {"model": whole(0)}
    dcp.load(state, storage_reader=TidemillReader(launch.folder / "dcp"))
    assert_same(state["model"], whole(1))
    assert_same(tidemill.load(f"{launch.url}/dcp")["model"], whole(1))
    assert_same(tidemill.load(f"{launch.url}/run", rank=1), {"model": whole(2), "rank": 1})


@pytest.mark.filterwarnings("error:each of the")
def test_dcp_says_whose_values_one_process_takes_from_a_checkpointers_two_ranks(launch):
    def load(state, **options):
        dcp.load(state, storage_reader=TidemillReader(launch.folder / "checkpointer", **options))
        return state

    assert_same(load({"model": whole(0), "same": 0}), {"model": whole(1), "same": 7})
    with pytest.warns(UserWarning, match="has taken noise of rank 0, position of rank 0;"):
        load({"position": 9, "noise": torch.full([1], 9)})
    assert load({"position": 9}, rank=1) == {"position": 1}


@pytest.mark.filterwarnings("error:each of the")
def test_dcp_loads_the_trainers_and_lightnings_checkpoints(launch):
    for path, key in (("trainer/checkpoint-6", "model"), ("lightning/last.ckpt", "state_dict")):
        saved = tidemill.load(launch.folder / path)[key]
        state = {key: {name: torch.zeros_like(value) for name, value in saved.items()}}
        dcp.load(state, storage_reader=TidemillReader(launch.folder / path))
        assert_same(state[key], saved)


def test_the_trainers_replicas_are_stored_once_and_resume_in_one_process(launch, tmp_path):
    saved = launch.folder / "trainer/checkpoint-6"
    trainer = tiny_trainer(tmp_path)
    with pytest.warns(UserWarning, match="saved by 2 ranks and 1 are resuming"):
        trainer.train(str(saved))
    assert (
        sizes(open_reader(locate(saved)))[0] < 1.2 * sizes(open_reader(locate(tmp_path / "checkpoint-8")))[0]
    )
