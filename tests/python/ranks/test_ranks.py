"""Several real processes over gloo. The checks that they make on each rank are in job.py."""

import json
from pathlib import Path

import pytest
import torch

import tidemill
from checkpoint.training import fingerprint
from forked import drain, start
from ranks import job, plain_ranks
from torchrun import torchrun


@pytest.fixture(scope="module")
def saved_by_two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    state = job.make()
    job.train(state, 1)
    tidemill.Checkpointer(folder / "one").save(2, state).wait()
    torch.save(job.whole(state), folder / "one.pt")
    torchrun(2, job.__file__, folder)
    return folder


@pytest.mark.parametrize("kind", job.KINDS)
def test_two_ranks_checkpoint_restores_and_loads_in_one_process(saved_by_two, kind):
    expected = torch.load(saved_by_two / f"{kind}.pt")
    state = job.make(seed=1)
    assert tidemill.Checkpointer(saved_by_two / kind).restore(state) == 2
    assert fingerprint(job.whole(state)) == fingerprint(expected)
    assert torch.equal(next(iter(tidemill.load(saved_by_two / kind)["model"].values())), expected[0])


def test_one_process_loads_any_ranks_values(saved_by_two):
    assert [tidemill.load(saved_by_two / "per-rank", rank=rank)["position"] for rank in (0, 1)] == [0, 1]
    with pytest.raises(tidemill.Error, match="only a shard"):
        tidemill.load(next(saved_by_two.glob("own/*/rank-0.tide")))


def test_a_difference_of_two_ranks_converts_to_one_that_stands_alone(saved_by_two, tmp_path, command):
    def base_of(path):
        result = command("inspect", path, "--json")
        assert result.code == 0
        return json.loads(result.out)["base"]

    (difference,) = saved_by_two.glob("older/*-step-3")
    assert command("convert", difference, whole := tmp_path / difference.name).code == 0
    assert base_of(difference) and not base_of(whole)
    state = job.make(seed=1)
    assert tidemill.Checkpointer(tmp_path).restore(state) == 3
    assert fingerprint(job.whole(state)) == fingerprint(torch.load(saved_by_two / "older.pt"))


@pytest.mark.parametrize("size", [3, 4], ids=["three restore what two saved", "four on a grid"])
def test_more_ranks(saved_by_two, size):
    ranks = [start(plain_ranks.run_job, saved_by_two, size, rank) for rank in range(size)]
    assert [drain(channel) for _, channel in ranks] == [["passed"]] * size


@pytest.mark.parametrize("how", ["killed", "stuck"])
def test_a_lost_rank_commits_nothing_and_all_restore_the_step_before(tmp_path, how):
    (_, channel), (lost, _) = (start(plain_ranks.lose_a_rank, tmp_path, how, rank) for rank in (0, 1))
    messages = drain(channel)
    lost.kill()
    assert "step 2 was not saved: another rank has died, or did not take part within 5 s" in messages[0]
    ranks = [start(plain_ranks.restart, tmp_path, rank) for rank in (0, 1)]
    assert [drain(channel) for _, channel in ranks] == [[(1, 9)]] * 2
    assert [path.name[7:] for path in sorted((tmp_path / "run").glob("0*"))] == ["step-1", "step-3"]


def test_the_example_runs(tmp_path):
    assert "checkpoints: [5, 10]" in torchrun(
        2, Path(__file__).parents[3] / "examples/many_ranks.py", tmp_path
    )


def test_a_late_rank_costs_only_the_checkpoints_that_it_missed_and_all_stop_together(tmp_path):
    ranks = [start(plain_ranks.be_late, tmp_path, rank) for rank in range(3)]
    assert [drain(channel) for _, channel in ranks] == [[([1, 3, 6], [False, True], 3)]] * 3


def test_ranks_that_exit_straight_after_an_exchange_do_not_abort(tmp_path):
    assert torchrun(2, Path(__file__).with_name("quick_exit.py"), tmp_path).count("restored:") == 2
