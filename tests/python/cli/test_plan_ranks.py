"""`tidemill plan --gpus`, and how ranks divide a host and a step."""

import json
import os
from types import SimpleNamespace

import pytest
from transformers import LlamaConfig

from tidemill import _core
from tidemill._engine import host
from tidemill._finetune.share import Share

GIB = 1 << 30


@pytest.fixture
def plan(command, tmp_path):
    LlamaConfig(num_hidden_layers=4).save_pretrained(tmp_path)
    return lambda *flags: command("plan", "--model", tmp_path, "--gpu", "H100", "--batch-size", 16, *flags)


def test_ranks_divide_the_state_and_the_link_but_share_their_host(plan):
    one, four, eight = (
        json.loads(plan("--host-memory", "22GiB", "--json", *flags).out)
        for flags in ((), ("--gpus", 4), ("--gpus", 8, "--hosts", 4))
    )
    assert "peer_bytes" not in one and "gpus" not in one["assumptions"]
    for name in ("state_bytes", "gradient_bytes"):
        assert one[name] == 4 * four[name] == 8 * eight[name]
    assert one["tokens_a_step"] == four["tokens_a_step"] and one["stored_bytes"] == four["stored_bytes"]
    assert one["compute_seconds"] == pytest.approx(4 * four["compute_seconds"])
    assert four["peer_bytes"] == 3 * four["link_bytes"] and eight["link_bytes"] == four["link_bytes"] / 2
    assert eight["tokens_to_hide_transfers"] > 10 * four["tokens_to_hide_transfers"]  # The network is slow.

    # Each rank has an interpreter of its own.
    assert four["all_ranks_host_bytes"] == 4 * four["host_bytes"] > 22 * GIB
    assert one["fits"] and eight["fits"] and "of host memory for 4 ranks and has 22 GiB" in four["problem"]
    assert json.loads(plan("--gpus", 4, "--host-memory", four["machine"]["host_memory"], "--json").out)[
        "fits"
    ]


def test_a_plan_for_several_gpus_ends_with_their_command(plan, tmp_path):
    shown = plan("--gpus=4", "--hosts", 2, "--host-memory", "1TiB", "--data", "a.jsonl").out
    assert "has not been measured" in shown and "Host memory of each host, for 2 ranks" in shown
    assert shown.endswith(
        "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint FIRST_HOST:29400 --nproc-per-node 2 -m "
        f"tidemill train --model {tmp_path} --batch-size 16 --host-memory 1TiB --data a.jsonl --out DIR\n"
    )
    assert plan("--gpus", 4, "--hosts", 3).code == plan("--peer-speed", "1GiB/s").code == 2


@pytest.mark.parametrize(
    ("cpus", "quota", "cores"), [(range(8), 8, 4), (range(8, 16), 8, 8), (range(8), 6, 3)]
)
def test_ranks_share_the_memory_and_the_cores_of_their_own_host(monkeypatch, cpus, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(_core, "available_cores", lambda: quota)
    monkeypatch.setattr(_core, "available_memory", lambda: 100)
    monkeypatch.setattr(host, "_resident", lambda: 5)

    def each(mine):
        return mine and [mine, mine | {"free": 90, "held": 7, "cpus": list(cpus)}, mine | {"host": "far"}]

    assert host.Host.survey(SimpleNamespace(each=each)) == (2, 90 + 5 + 7, 7, cores)


def test_a_step_is_divided_by_work_and_a_rank_may_get_none():
    assert [Share(rank, 2).of([1, 9, 3, 2, 3]) for rank in range(2)] == [[1], [0, 2, 3, 4]]
    assert [Share(rank, 3).of([4, 4]) for rank in range(3)] == [[0], [1], []]
