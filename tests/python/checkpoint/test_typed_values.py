"""Sets, dataclasses, enums, generators and the like: what `load` gives, and what `restore` fills in place."""

import dataclasses
import datetime
import enum
import functools
import json
import random
import sys
import uuid
from argparse import Namespace
from collections import Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import SWALR

import tidemill
from checkpoint.training import fingerprint, make_state, train
from tidemill import _core
from tidemill._cli.main import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

Phase = enum.Enum("Phase", "WARMUP TRAIN")
Level = enum.IntEnum("Level", "LOW HIGH")
Split = enum.StrEnum("Split", "TRAIN TEST")
Access = enum.Flag("Access", "READ WRITE")
Loss = enum.Enum("Loss", {"L1": functools.partial(abs), "PAIR": (1, 2)})
At = namedtuple("At", "epoch step")


@dataclasses.dataclass
class Run:
    model: object = None
    step: int = 0
    losses: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    rate: object = 0.1


class ByAttribute(dict):
    __getattr__ = dict.__getitem__


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Labelled(list):
    def __init__(self, label, items):
        super().__init__(items)
        self.label = label


class Holder:
    def __init__(self, **held):
        self.held = held

    def state_dict(self):
        return self.held

    def load_state_dict(self, state):
        self.held = state


VALUES = {
    "paths": [Path("a/b"), PureWindowsPath("c:/a")],
    "sets": [{1, (2, "a")}, frozenset({frozenset({Phase.TRAIN})}), set()],
    "deques": [deque([1.5]), deque([1, 2], maxlen=3)],
    "defaultdicts": [defaultdict(list, a=[1]), defaultdict(Counter), defaultdict(None, a=1)],
    "records": [Namespace(a=1, b=Namespace()), SimpleNamespace(a={1}), At(1, 2), Run(None, 3, [1]), Frozen()],
    "enums": [Phase.TRAIN, Level.HIGH, Split.TEST, Access.READ | Access.WRITE, Access(0), *Loss],
    "keys": {
        Phase.TRAIN: 1,
        Split.TEST: 2,
        At(1, 2): 3,
        Frozen(): 4,
        Path("a"): 5,
        (Level.LOW, torch.int8): 6,
    },
    "torch": [torch.bfloat16, torch.device("cuda", 3), torch.channels_last, torch.sparse_coo, nn.GELU],
    "subclasses": [torch.__version__, ByAttribute(a=1), OwnDict(a=1), Labelled("x", [1]), UserDict(a=1)],
    "time": [
        datetime.datetime(2020, 1, 2, 3, 4, 5, 6),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
        datetime.date(2020, 1, 2),
        datetime.time(1, 2),
        datetime.timedelta(-1, 2, 3),
    ],
    "others": [range(1, 9, 2), slice(3), Decimal("1.10"), Fraction(1, 3), uuid.UUID(int=7), bytearray(2000)],
    "annealing": [SWALR._cosine_anneal, SWALR._linear_anneal],
    "numpy dtypes": [np.dtype("float32"), np.dtype([("a", ">i2")])],
    "the old mark": {"__tidemill__": "path", "value": "a"},
}
GENERATORS = {
    "python": (random.Random, lambda each: each.gauss()),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda each: torch.randn(1, generator=each).item(),
    ),
    "numpy": (np.random.default_rng, lambda each: each.integers(1 << 30, dtype=np.uint32)),
    "legacy": (np.random.RandomState, lambda each: each.randn()),
    **{
        kind.__name__: (lambda seed, kind=kind: np.random.Generator(kind(seed)), lambda each: each.random())
        for kind in (np.random.MT19937, np.random.Philox, np.random.SFC64)
    },
}


def types(value):
    return [type(each) for each in value]


@pytest.mark.parametrize("name", VALUES)
def test_comes_back_with_its_type(loaded, restored, name):
    value = VALUES[name]
    for back in (
        loaded(value),
        restored({"x": None}, {"x": value})["x"],
        restored({"x": loaded(value)}, {"x": value})["x"],
    ):
        assert back == value
        assert types(back) == types(value)
        assert name == "sets" or repr(back) == repr(value)


def test_a_subclass_keeps_its_attributes(loaded, restored):
    own, labelled = loaded([OwnDict(a=1), Labelled("x", [1])])
    own.b = 2
    assert (own, labelled.label) == ({"a": 1, "b": 2}, "x")
    assert restored([labelled], [Labelled("y", [2, 3])])[0] is labelled
    assert (labelled, labelled.label) == ([2, 3], "y")


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_draws_what_it_would_have(loaded, restored, name):
    make, draw = GENERATORS[name]
    saved, live, in_object = make(1), make(2), make(3)
    draw(saved)
    state = {"deep": {"in": [live]}, "object": Holder(generator=in_object)}
    restored(state, {"deep": {"in": [saved]}, "object": Holder(generator=saved)})
    assert state["deep"]["in"][0] is live
    copies = [loaded(saved), live, in_object]
    for _ in range(3):
        assert [draw(each) for each in copies] == [draw(saved)] * 3


def test_a_numpy_generator_spawns_what_it_would_have(loaded):
    saved = np.random.default_rng(1)
    saved.bit_generator._seed_seq.spawn(2)
    children = [each.bit_generator._seed_seq.spawn(1)[0].state for each in (loaded(saved), saved)]
    assert children[0] == children[1]


def local_values():
    """Of classes that no module holds."""
    colour = enum.Enum("Colour", "RED BLUE")
    point = namedtuple("Point", "x y")
    config = dataclasses.make_dataclass("Config", ["rate"])
    return colour, point, config, type("Text", (str,), {})


def test_load_says_what_stands_in_for_a_class_that_it_cannot_find(loaded):
    colour, point, config, text = local_values()
    with pytest.warns(UserWarning) as caught:
        back = loaded(
            [colour.BLUE, colour.RED, point(1, 2), config(0.1), text("a"), defaultdict(lambda: 0, a=1)]
        )
    assert back == [2, 1, (1, 2), {"rate": 0.1}, "a", {"a": 1}]
    assert back[2].y == 2
    assert len(caught) == 5
    assert all("stands in" in str(each.message) for each in caught)


def test_keys_that_only_their_classes_tell_apart_are_not_merged(loaded):
    with pytest.raises(tidemill.Error, match="equal without their classes"), pytest.warns(UserWarning):
        loaded({local_values()[0].RED: "member", 1: "number"})


def test_restore_takes_the_classes_from_the_live_state(restored):
    colour, point, config, text = local_values()
    saved = {"c": colour.BLUE, "p": [point(1, 2), point(3, 4)], "f": config(0.5), "t": text("a")}
    saved |= {"keys": {colour.BLUE: torch.ones(2)}, "object": Holder(colour=colour.BLUE)}
    colour, point, config, text = local_values()
    live = {"c": colour.RED, "p": [point(0, 0)], "f": config(0), "t": text("")}
    live |= {"keys": {colour.BLUE: torch.zeros(2)}, "object": Holder(colour=None)}
    restored(live, saved)
    assert (live["c"], live["f"], live["t"], live["p"]) == (colour.BLUE, config(0.5), "a", [(1, 2), (3, 4)])
    assert types([*live["p"], live["t"]]) == [point, point, text]
    assert live["keys"][colour.BLUE].tolist() == [1, 1]
    assert live["object"].held == {"colour": colour.BLUE}


def test_a_member_is_found_by_name_when_the_enum_has_been_renumbered(restored):
    before, after = enum.Enum("Stage", "A C"), enum.Enum("Stage", "A B C")
    assert restored([after.A], [before.C]) == [after.C]
    with pytest.raises(tidemill.Error, match="0: Stage has no member 3"):
        restored([enum.Enum("Stage", "A B").A], [after.C])


def test_other_references_see_what_was_restored(restored):
    def state(n):
        counts = defaultdict(lambda: 7, {"a": n} if n else {})
        run = Run(None, n, [n] * n)
        return [{n}, deque([n] * n, 5), counts, Namespace(a=n), run, bytearray(n), ByAttribute(a=n)]

    live = state(0)
    losses = live[4].losses
    restored({"nested": {"in": list(live)}}, {"nested": {"in": state(2)}})
    assert live == state(2)
    assert losses == [2, 2]
    assert (live[2]["new"], live[1].maxlen) == (7, 5)


@pytest.mark.parametrize(
    "wrap",
    [
        Run,
        Frozen,
        lambda held: At(held, 1),
        lambda held: Namespace(held=held),
        lambda held: deque([held]),
        lambda held: defaultdict(list, held=held),
        lambda held: OwnDict(held=held),
        lambda held: Labelled(held, []),
        lambda held: Holder(inner=Run(held)),
    ],
)
def test_modules_and_tensors_inside_are_restored_in_place(restored, wrap):
    saved, live = ([nn.Linear(3, 2), nn.Parameter(torch.randn(1 << 14))] for _ in range(2))
    state = {"x": wrap(list(live))}
    assert type(restored(state, {"x": wrap(saved)})["x"]) is type(wrap(None))
    assert fingerprint(live) == fingerprint(saved)


def test_the_whole_state_may_be_a_dataclass(restored):
    saved, live = Run(nn.Linear(2, 2), 5, [1.0]), Run(nn.Linear(2, 2))
    assert fingerprint(vars(restored(live, saved))) == fingerprint(vars(saved))
    assert restored(Namespace(step=0), Namespace(step=5)).step == 5
    with pytest.raises(tidemill.Error, match="plain values cannot be restored in place"):
        restored(At(live.model, 0), At(saved.model, 5))
    with pytest.raises(tidemill.Error, match="a Namespace here"):
        restored(Namespace(step=0), 5)


def test_a_whole_state_that_copies_its_items_to_attributes_gets_both(restored):
    class Copying(dict):
        def __init__(self, **items):
            super().__init__(items)
            vars(self).update(items)

    live = restored(Copying(step=0), Copying(step=5))
    assert (live["step"], live.step) == (5, 5)


def test_an_optimizer_inside_a_dataclass_is_restored(restored):
    saved, first = make_state("sgd"), make_state("sgd")
    train(saved)
    restored(Run([first["model"], first["optimizer"]]), Run([saved["model"], saved["optimizer"]]))
    assert fingerprint(first["optimizer"]) == fingerprint(saved["optimizer"])


def test_a_defaultdict_makes_its_new_entries_with_the_live_factory(restored):
    def state():
        return {
            "counts": defaultdict(lambda: defaultdict(lambda: 9)),
            "meters": defaultdict(lambda: Holder(n=0)),
        }

    saved = state()
    saved["counts"]["a"]["b"] = saved["meters"]["loss"].held["n"] = 1
    live = restored(state(), saved)
    assert (live["counts"]["a"]["b"], live["counts"]["a"]["c"]) == (1, 9)
    assert live["meters"]["loss"].held == {"n": 1}


def test_one_live_value_in_two_places_takes_two_saved_values(restored):
    window, generator, frame = deque(), random.Random(), np.zeros(2)
    live = {"windows": [window] * 3, "generators": [generator] * 2, "frames": deque([frame] * 2)}
    saved = {
        "windows": [deque([1]), deque([2]), deque([1])],
        "generators": [random.Random(1), random.Random(2)],
        "frames": deque([np.ones(2), np.ones(3), np.ones(1)]),
    }
    restored(live, saved)
    assert live["windows"] == saved["windows"]
    assert live["windows"][0] is live["windows"][2] is window
    assert [each.random() for each in live["generators"]] == [each.random() for each in saved["generators"]]
    assert fingerprint(list(live["frames"])) == fingerprint(list(saved["frames"]))


def test_an_object_may_clear_its_own_container_before_it_loads(restored):
    class Window(Holder):
        def load_state_dict(self, state):
            self.held["last"].clear()
            self.held["last"].extend(state["last"])

    live = restored([Window(last=deque([0]))], [Window(last=deque([1, 2]))])
    assert live[0].held["last"] == deque([1, 2])


def test_an_optimizers_state_and_groups_may_hold_typed_values(restored):
    saved, live = (torch.optim.SGD([nn.Parameter(torch.ones(2))], 0.1) for _ in range(2))
    saved.param_groups[0]["phase"] = Phase.TRAIN
    saved.state[saved.param_groups[0]["params"][0]] = {"last": deque([1.0], 2), "at": At(1, 2)}
    restored([live], [saved])
    assert fingerprint(live) == fingerprint(saved)


def test_what_only_one_side_has_is_named(restored):
    old, new = (dataclasses.make_dataclass("C", ["a", name], slots=True) for name in ("gone", "added"))
    with pytest.warns(UserWarning) as caught:
        assert restored([new(0, 5)], [old(1, 2)]) == [new(1, 5)]
    assert [str(each.message) for each in caught] == [
        "restoring 0/added: it is not in the checkpoint, and keeps its value",
        "restoring 0: C has no field 'gone', so the saved value is not used",
    ]
    with pytest.warns(UserWarning, match="0/model: there is no object here"):
        assert restored([Run()], [Run(Holder(a=1))])[0].model == {"a": 1}
    with pytest.warns(UserWarning, match="has no 'new', so the restore removes that"):
        assert restored([defaultdict(int, new=1)], [defaultdict(int, a=1)]) == [{"a": 1}]
    with pytest.warns(UserWarning, match="maxlen is 1"):
        assert list(restored([deque(maxlen=1)], [deque([1, 2])])[0]) == [2]


@pytest.mark.parametrize(
    ("live", "saved", "cause"),
    [
        (np.random.default_rng(), np.random.Generator(np.random.SFC64()), "PCG64 generator here"),
        (random.Random(), torch.Generator(), "a Random here"),
        (Namespace(w=torch.ones(1)), Namespace(), "x/w: not in the checkpoint"),
        (Run(torch.ones(1)), Run(torch.ones(2)), r"x/model: float32\[1\] here"),
        ({torch.ones(1)}, {torch.ones(1)}, "use a list"),
    ],
)
def test_a_mismatch_is_reported_before_anything_changes(restored, live, saved, cause):
    state = {"first": {0}, "w": torch.zeros(1), "x": live}
    with pytest.raises(tidemill.Error, match=cause):
        restored(state, {"first": {1}, "w": torch.ones(1), "x": saved})
    assert (state["first"], state["w"].item()) == ({0}, 0)


def test_plain_containers_from_an_older_checkpoint_fill_typed_ones(restored):
    live = [Run(), deque(maxlen=4), At(0, 0), defaultdict(int)]
    restored(live, [{"model": None, "step": 3, "losses": [1]}, [1, 2], (3, 4), {"a": 1}])
    assert repr(live) == repr([Run(None, 3, [1]), deque([1, 2], 4), At(3, 4), defaultdict(int, a=1)])


def test_only_and_the_commands_see_through_typed_values(loaded, tmp_path, capsys):
    model = nn.Linear(2, 3)
    state = Namespace(run=Run(model, 4), best={Phase.TRAIN: 1, Phase.WARMUP: 2}, rng=torch.Generator())
    only = [("run", "step"), ("best", Phase.TRAIN)]
    assert loaded(state, only=only) == {"run": {"step": 4}, "best": {Phase.TRAIN: 1}}
    assert main(["inspect", str(tmp_path / "f"), "--json"]) == 0
    described = json.loads(capsys.readouterr().out)["tensors"]
    assert {each["name"]: each["component"] for each in described} == {
        "run/model/weight": "weights",
        "run/model/bias": "weights",
    }
    assert main(["export", str(tmp_path / "f"), str(tmp_path / "w.safetensors")]) == 0
    assert fingerprint(
        OrderedDict(sorted(load_file(tmp_path / "w.safetensors").items(), reverse=True))
    ) == fingerprint(model)


def write_tree(path, node):
    request = _core.Request()
    request.metadata = json.dumps(node)
    sink = _core.Sink.file(_core.Storage.local(), str(path))
    _core.Snapshotter("auto", 1, 0, 1, True).save(request, sink, False).result()


@pytest.mark.parametrize("tag", ["dataclass", "enum", "namedtuple", "record"])
@pytest.mark.parametrize("name", [["subprocess", "Popen"], ["this", "s"], ["builtins", "print"]])
def test_a_name_of_the_wrong_kind_is_neither_imported_nor_called(tmp_path, capsys, tag, name):
    write_tree(tmp_path / "f", [tag, ["list", ["list", *name], ["dict", "a", 1]]])
    with pytest.warns(UserWarning, match="stands in"):
        assert tidemill.load(tmp_path / "f") in ({"a": 1}, (1,))
    assert "this" not in sys.modules
    assert capsys.readouterr().out == ""


def test_a_generator_whose_position_is_out_of_range_is_refused(tmp_path):
    state = [
        "dict",
        "bit_generator",
        "MT19937",
        "state",
        ["dict", "key", ["list", *range(624)], "pos", 1 << 30],
    ]
    write_tree(tmp_path / "f", ["numpy_legacy_random", state])
    with pytest.raises(tidemill.Error, match="position is out of range"):
        tidemill.load(tmp_path / "f")


@pytest.mark.parametrize(
    ("indices", "coalesced"), [([0, 3], False), ([0, -1], False), ([1, 0], True), ([1, 1], True)]
)
def test_a_sparse_tensors_indices_are_checked_on_every_path(tmp_path, indices, coalesced):
    with torch.sparse.check_sparse_tensor_invariants(False):
        bad = torch.sparse_coo_tensor([indices], [1.0, 2.0], (3,), is_coalesced=coalesced)
    good = torch.ones(3).to_sparse()
    with tidemill.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, {"x": Holder(s=good), "y": good})
        path = ckpt.save(2, {"x": Holder(s=bad), "y": good}).wait()
    with pytest.raises(tidemill.CorruptionError, match="x/s/indices is not valid"):
        tidemill.load(path, only=["x"])
    live = {"x": Holder(s=good * 0), "y": None}
    with pytest.warns(UserWarning, match="x/s/indices is not valid"):
        assert ckpt.restore(live) == 1
    assert fingerprint(live) == fingerprint({"x": {"s": good}, "y": good})
