"""One process. test_two_ranks.py has the rest."""

import io
import pickle
import sys
from collections import defaultdict
from enum import Enum
from types import ModuleType
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import tidemill
from integration_support import assert_same, flip_a_bit, slow_checkpoints
from tidemill._state.reader import form_of
from tidemill._storage.location import locate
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
    ("state", "message"),
    [
        ({"x": torch.ones(2), "bad": lambda: 0}, "nothing was saved in .*rank 0: .*pickle"),
        ({"x": torch.eye(2).to_sparse()}, "cannot save x: .*sparse"),
    ],
)
def test_a_failed_save_leaves_the_old_checkpoint_and_frees_the_folder(tmp_path, state, message):
    dcp.save({"x": torch.zeros(2)}, storage_writer=TidemillWriter(tmp_path))
    failed = TidemillWriter(tmp_path)
    with pytest.raises(CheckpointException, match=message):
        dcp.save(state, storage_writer=failed)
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
    dcp.save({"x": torch.randn(1000)}, storage_writer=TidemillWriter(tmp_path))
    flip_a_bit(next(tmp_path.glob("*/rank-0.tide")))
    with pytest.raises(CheckpointException, match="chunk 0 of x is damaged"):
        load()


@pytest.fixture
def caching():
    """DCP keeps its cache in the planners' base class."""
    names = [name for name in vars(dcp.SavePlanner) if name.startswith("_cached")]
    with mock.patch.multiple(dcp.SavePlanner, **{name: {} for name in names}):
        yield lambda: dcp.DefaultSavePlanner(enable_plan_caching=True)


@pytest.mark.parametrize("save", [dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result()])
def test_plans_are_cached_while_the_state_keeps_its_form(tmp_path, caching, save):
    def forms(value):
        flat, grown = {"a.b": value}, {"a": {"b": value}, "c": value.repeat(2)}
        return [flat, flat, {"a": {"b": value.double()}}, grown, grown, grown, flat, flat]

    cached = []

    class Watching(TidemillWriter):
        def prepare_global_plan(self, plans):
            cached.append(not plans[0].usable)
            return super().prepare_global_plan(plans)

    for step in range(8):
        state = forms(torch.full([3], float(step)))[step]
        save(state, storage_writer=Watching(tmp_path, step=step, keep=1), planner=caching())
        assert_same(tidemill.load(tmp_path), state)
    assert cached == [False, True, True, False, True, True, False, True]


def test_a_save_that_cannot_begin_leaves_the_cached_plans_right(tmp_path, caching):
    dcp.save({"a": torch.ones(1)}, storage_writer=TidemillWriter(tmp_path), planner=caching())
    state = {"a": torch.ones(1), "b": torch.ones(2)}
    with tidemill.Checkpointer(tmp_path) as other:
        other.lock()
        with pytest.raises(CheckpointException, match="writ"):
            dcp.save(state, storage_writer=TidemillWriter(tmp_path), planner=caching())
    dcp.save(state, storage_writer=TidemillWriter(tmp_path), planner=caching())
    assert_same(tidemill.load(tmp_path), state)


def test_a_folder_named_as_torchtitans_gets_a_metadata_file_that_stops_dcps_own_reader(url, monkeypatch):
    for name in ("step-9", "step-10", "other"):
        if name == "step-10":  # Only under torchtitan.
            monkeypatch.setitem(sys.modules, "torchtitan", ModuleType("torchtitan"))
        dcp.save({"x": torch.ones(2)}, storage_writer=TidemillWriter(), checkpoint_id=f"{url}/{name}")
        place = locate(f"{url}/{name}")
        assert place.storage.exists(f"{place.path}/.metadata") == (name == "step-10")
        assert_same(tidemill.load(f"{url}/{name}"), {"x": torch.ones(2)})


class Phase(Enum):
    WARM = 1


class Position:
    def __init__(self, seed):
        self.state = {"seen": [seed, seed], "order": torch.full([3], seed), "rng": {"key": seed}}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def trained(seed, *, named=False):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 64))
    model[2].weight = model[0].weight
    first, *rest = model.named_parameters() if named else model.parameters()
    optimizer = torch.optim.AdamW([{"params": rest}, {"params": [first], "lr": seed / 10}], lr=seed / 100)
    model(torch.randn(4, 64)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def whole_state(seed):
    model, optimizer = trained(seed)
    odd = {
        "tuple": (torch.full([2], seed), seed),
        "lists": [[seed], [{"deep": seed}], seed],
        "bytes": bytes([seed]) * 2000,
        "keys": {key: torch.tensor(seed) for key in (1, (1, "a"), None, Phase.WARM)},
        "counts": defaultdict(int, a=seed),
        "none": {},
    }
    return make_state(seed) | {"net": model, "optimizer": optimizer, "data": Position(seed), "odd": odd}


def plain(state):
    return {key: each.state_dict() if hasattr(each, "state_dict") else each for key, each in state.items()}


@pytest.mark.parametrize("one_file", [False, True])
def test_dcp_loads_what_was_saved_without_it(tmp_path, url, one_file):
    if one_file:
        tidemill.save(whole_state(1), path := f"{url}/state.tide")
    else:
        with tidemill.Checkpointer(path := url) as ckpt:
            ckpt.save(1, whole_state(1))
    state = whole_state(2)
    dcp.load(state, storage_reader=TidemillReader(path))
    assert_same(plain(state), plain(whole_state(1)))
    theirs = dcp.save(whole_state(1), checkpoint_id=tmp_path / "theirs")
    ours = TidemillReader(path).read_metadata()
    assert ours.planner_data == theirs.planner_data
    kinds = [{name: type(item) for name, item in each.state_dict_metadata.items()} for each in (ours, theirs)]
    assert kinds[0] == kinds[1]


@pytest.mark.parametrize(("named", "flat"), [(False, False), (True, False), (False, True)])
def test_an_optimizer_loads_under_get_state_dicts_names(tmp_path, named, flat):
    model, optimizer = trained(1, named=named)
    saved = {"model": torch.compile(model), "optim": optimizer.state_dict() if named else optimizer}
    tidemill.save(saved, tmp_path / "file")
    fresh, options = trained(2, named=named), StateDictOptions(flatten_optimizer_state_dict=flat)
    weights, moments = get_state_dict(*fresh, options=options)
    dcp.load({"model": weights, "optim": moments}, storage_reader=TidemillReader(tmp_path / "file"))
    assert_same((weights, moments), get_state_dict(model, optimizer, options=options))
    set_state_dict(*fresh, model_state_dict=weights, optim_state_dict=moments, options=options)
    assert_same(fresh[1].state_dict(), optimizer.state_dict())


def test_differences_load_and_a_thinned_checkpoint_gives_its_weights_only(tmp_path):
    with tidemill.Checkpointer(tmp_path, keep=3, keep_weights=1, differences=True) as ckpt:
        for step in range(1, 5):
            model, optimizer = trained(1)
            model[0].bias.data += step
            ckpt.save(step, {"model": model, "optimizer": optimizer})
            ckpt.wait()
    forms = [form_of(locate(tmp_path).storage, str(path)) for path in sorted(tmp_path.glob("*-step-*"))]
    assert forms[0].thinned and forms[1].base
    state = dict(zip(("model", "optimizer"), trained(2), strict=True))
    with pytest.raises(CheckpointException, match="has thinned"):
        dcp.load(state, storage_reader=TidemillReader(tmp_path, step=1))
    assert_same(state["model"].state_dict(), trained(2)[0].state_dict())
    for step, wanted in ((1, {"model": state["model"]}), (2, state)):
        dcp.load(wanted, storage_reader=TidemillReader(tmp_path, step=step))
        assert_same(plain(wanted), ckpt.load(step, only=wanted))


def test_a_load_does_not_spoil_a_lazy_save(tmp_path):
    state = dict(zip(("model", "optimizer"), trained(1), strict=True))
    tidemill.save({"model": trained(2)[0]}, tmp_path / "file")
    with slow_checkpoints() as disk, tidemill.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, state)
        ckpt.fence()  # Ends probation.
        ckpt.wait()
        with disk.held():
            handle = ckpt.save(2, state)
            dcp.load({"model": state["model"]}, storage_reader=TidemillReader(tmp_path / "file"))
    assert handle.stats.lazy
    assert_same(ckpt.load()["model"], trained(1)[0].state_dict())


@pytest.mark.parametrize(
    ("saved", "options", "message"),
    [
        ([1], {}, "DCP loads only a dict"),
        ({"a.b": 1, "a": {"b": 2}}, {}, "would both be a.b"),
        ({"a": 1}, {"step": 1}, "has no step"),
        ({"a": 1}, {"rank": 1}, "has no rank 1"),
    ],
)
def test_what_dcp_cannot_load_is_refused(tmp_path, saved, options, message):
    tidemill.save(saved, tmp_path / "file")
    with pytest.raises(CheckpointException, match=message):
        dcp.load({"a": 0}, storage_reader=TidemillReader(tmp_path / "file", **options))
