"""One process. test_two_ranks.py has the rest."""

import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

import tidemill
from integration_support import assert_same, flip_a_bit
from tidemill.integrations.dcp import TidemillReader, TidemillWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def make_state(seed, device="cpu"):
    torch.manual_seed(seed)
    tied = torch.randn(600, 500, device=device)
    return {
        "model": {"a.weight": tied, "b.weight": tied, "turned": torch.randn(7, 5, device=device).t()},
        "list": [torch.randn(3).bfloat16(), {"inner": torch.tensor(seed)}],
        "empty": torch.zeros(0, 4),
        "plain": {"step": seed, "betas": (0.9, seed), "anything": {seed, "a set"}},
    }


# In the background, DCP itself first copies the state to the host.
@pytest.mark.parametrize("background", [False, pytest.param(True, marks=pytest.mark.encodes_nothing)])
def test_a_state_comes_back(tmp_path, device, background):
    if background:
        state = make_state(1, device)
        future = dcp.async_save(state, storage_writer=TidemillWriter(tmp_path))
        state["model"]["a.weight"].zero_()
        future.result()
    else:
        dcp.save(make_state(1, device), storage_writer=TidemillWriter(tmp_path))
    state = make_state(2, device)
    dcp.load(state, storage_reader=TidemillReader(tmp_path))
    assert_same(state, make_state(1, device))


def test_tidemill_load_gives_the_tensors_and_dcps_bytes_as_they_are(tmp_path):
    dcp.save(make_state(1), storage_writer=TidemillWriter(tmp_path))
    loaded, expected = tidemill.load(tmp_path), make_state(1)
    opaque = loaded.pop("plain")
    assert {key: torch.load(io.BytesIO(value)) for key, value in opaque.items()} == expected.pop("plain")
    assert_same(loaded, expected)
    stored = {path.name: path.stat().st_size for path in tmp_path.glob("*/*")}
    assert stored.keys() == {"manifest.tide", "rank-0.tide"}
    assert stored["rank-0.tide"] < 0.9 * 2 * expected["model"]["a.weight"].nbytes


def test_dcp_can_rebuild_a_state_from_the_metadata_alone(tmp_path):
    dcp.save(make_state(1), storage_writer=TidemillWriter(tmp_path))
    state = {}
    planner = dcp.default_planner._EmptyStateDictLoadPlanner()
    dcp.state_dict_loader._load_state_dict(state, TidemillReader(tmp_path), planner=planner, no_dist=True)
    assert_same(state, make_state(1))


def test_steps_retention_and_checkpoint_id(url):
    for step in (1, 2, 3, 3):
        writer = pickle.loads(pickle.dumps(TidemillWriter(step=step, keep=2)))
        dcp.save({"x": torch.tensor(step)}, storage_writer=writer, checkpoint_id=url)
    assert tidemill.Checkpointer(url).steps() == [2, 3]
    for reader, expected in ((TidemillReader(url), 3), (TidemillReader(url, step=2), 2)):
        state = {"x": torch.tensor(0)}
        dcp.load(state, storage_reader=reader)
        assert state["x"] == expected


def test_a_load_converts_the_dtype_as_dcp_does(tmp_path):
    value = torch.randn(40)
    dcp.save({"x": value, "other": 1}, storage_writer=TidemillWriter(tmp_path))
    state = {"x": torch.zeros(40, dtype=torch.bfloat16)}
    dcp.load(state, storage_reader=TidemillReader(tmp_path))
    assert_same(state, {"x": value.bfloat16()})


def test_a_planner_may_reuse_one_buffer(tmp_path):
    class Doubling(dcp.DefaultLoadPlanner):
        buffer = torch.zeros(4)

        def resolve_tensor(self, read_item):
            return self.buffer

        def commit_tensor(self, read_item, tensor):
            self.state_dict[read_item.dest_index.fqn].copy_(2 * tensor)

    dcp.save({"a": torch.ones(4), "b": torch.full([4], 3.0)}, storage_writer=TidemillWriter(tmp_path))
    state = {"a": torch.zeros(4), "b": torch.zeros(4)}
    dcp.load(state, storage_reader=TidemillReader(tmp_path), planner=Doubling())
    assert_same(state, {"a": torch.full([4], 2.0), "b": torch.full([4], 6.0)})


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"x": torch.ones(2), "bad": lambda: 0}, {}, "nothing was saved in .*rank 0: .*pickle"),
        ({"x": torch.eye(2).to_sparse()}, {}, "cannot save x: .*sparse"),
        ({"x": torch.ones(2)}, {"planner": dcp.DefaultSavePlanner(enable_plan_caching=True)}, "plan_caching"),
    ],
)
def test_a_failed_save_leaves_the_old_checkpoint_and_frees_the_folder(tmp_path, state, options, message):
    dcp.save({"x": torch.zeros(2)}, storage_writer=TidemillWriter(tmp_path))
    failed = TidemillWriter(tmp_path)
    with pytest.raises(CheckpointException, match=message):
        dcp.save(state, storage_writer=failed, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".lock", "000001-step-0"]
    assert_same(tidemill.load(tmp_path), {"x": torch.zeros(2)})
    dcp.save({"x": torch.ones(2)}, storage_writer=TidemillWriter(tmp_path))
    assert_same(tidemill.load(tmp_path), {"x": torch.ones(2)})


def test_saving_without_collectives_is_refused(tmp_path):
    with pytest.raises(tidemill.Error, match="use_collectives=False"):
        dcp.save({"x": 1}, storage_writer=TidemillWriter(tmp_path), use_collectives=False)


def test_a_load_names_the_real_cause(tmp_path):
    def load():
        dcp.load({"x": torch.zeros(1000)}, storage_reader=TidemillReader(tmp_path))

    with pytest.raises(CheckpointException, match="holds no tidemill checkpoint"):
        load()
    with pytest.raises(tidemill.Error, match="holds no tidemill checkpoint"):
        TidemillReader(tmp_path).read_metadata()
    with tidemill.Checkpointer(tmp_path) as ckpt:
        ckpt.save(0, {"x": torch.zeros(1000)})
    with pytest.raises(CheckpointException, match="not saved through DCP"):
        load()
    dcp.save({"x": torch.randn(1000)}, storage_writer=TidemillWriter(tmp_path))
    flip_a_bit(next(tmp_path.glob("*/rank-0.tide")))
    with pytest.raises(CheckpointException, match="chunk 0 of x is damaged"):
        load()
