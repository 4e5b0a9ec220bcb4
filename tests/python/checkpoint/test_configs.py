"""OmegaConf's containers in a state."""

import dataclasses
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import tidemill

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("content", [{"a": [1, {"b": "${c}"}], "c": Path("p"), "d": "???"}, [1, {"a": None}]])
def test_comes_back_as_written_and_with_its_flags(loaded, content):
    config = OmegaConf.create(content, flags={"struct": True})
    back = loaded(config)
    assert (type(back), OmegaConf.to_container(back)) == (type(config), content)
    assert OmegaConf.is_struct(back)


def test_is_restored_in_place_with_its_nested_parts(restored):
    def config(n):
        content = {"optimizer": {"rate": n, "same": "${.rate}"}, "sizes": [n] * (3 - n), "more": [n] * n}
        return OmegaConf.create(content, flags={"readonly": True})

    live = config(0)
    part = live.optimizer
    restored({"config": live}, {"config": config(2)})
    assert OmegaConf.to_container(live) == OmegaConf.to_container(config(2))
    assert (part.same, OmegaConf.is_readonly(part)) == (2, True)


def test_a_part_keeps_the_values_that_it_took_from_the_whole(loaded):
    assert loaded(OmegaConf.create({"width": 8, "model": {"width": "${width}"}}).model).width == 8


def test_no_resolver_runs(loaded, restored):
    config = OmegaConf.create({"a": "${unregistered:1}"})  # Resolving it would raise.
    for back in (loaded(config), restored(OmegaConf.create({"a": 1}), config)):
        assert OmegaConf.to_container(back) == {"a": "${unregistered:1}"}


def test_a_value_that_a_structured_config_refuses_changes_nothing(restored):
    live = OmegaConf.structured(dataclasses.make_dataclass("Sizes", [("m", int, 0), ("n", int, 0)]))
    with pytest.raises(tidemill.Error, match="could not be converted"):
        restored([live], [OmegaConf.create({"m": 1, "n": "text"})])
    assert live == {"m": 0, "n": 0}


def test_without_the_library_a_dict_stands_in(tmp_path, monkeypatch):
    tidemill.save(OmegaConf.create({"a": [1]}), tmp_path / "f")
    monkeypatch.delitem(sys.modules, "omegaconf")
    with pytest.warns(UserWarning, match="omegaconf.* stands in"):
        assert repr(tidemill.load(tmp_path / "f")) == "{'a': [1]}"
    assert "omegaconf" not in sys.modules
