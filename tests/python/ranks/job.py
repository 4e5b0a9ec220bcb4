"""What each rank runs: `torchrun job.py FOLDER`. Every check is an assertion on every rank."""

import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tidemill
from checkpoint.training import fingerprint, flip
from tidemill import Checkpointer, Replicated
from tidemill._state.reader import open_reader
from tidemill._state.restorer import Restorer
from tidemill._storage.location import locate

KINDS = ["ddp", "fsdp2", "tensor-parallel"]


def make(kind=None, seed=0):
    """No size divides by three, and some not by two."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(71, 100), nn.ReLU(), nn.Linear(100, 53))
    mesh = kind and init_device_mesh("cpu", (dist.get_world_size(),))
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp2":
        fully_shard(model, mesh=mesh)
    elif kind == "tensor-parallel":
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def train(state, step):
    generator = torch.Generator().manual_seed(step)
    state["model"](torch.randn(4, 71, generator=generator)).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def whole(state):
    """The weights and moments, gathered without tidemill."""
    tensors = []
    for parameter in state["model"].parameters():
        tensors += [parameter, *state["optimizer"].state[parameter].values()]
    return [(each.full_tensor() if isinstance(each, DTensor) else each).detach().clone() for each in tensors]


def grouped(folder, **options):
    return Checkpointer(folder, group=dist.group.WORLD, timeout=120, **options)


def saves_lazily_and_resumes_exactly(folder, kind, rank):
    state = make(kind)
    with grouped(folder / kind, keep=1) as ckpt:
        assert ckpt.restore(state) is None
        for step in (1, 2, 3):
            train(state, step)
            if step == 2:
                expected = whole(state)
            if step < 3:
                ckpt.save(step, state)
    resumed = make(kind, seed=1)
    assert ckpt.restore(resumed) == 2
    train(resumed, 3)
    assert fingerprint(whole(resumed)) == fingerprint(whole(state))
    if rank == 0:
        torch.save(expected, folder / f"{kind}.pt")

    reader = open_reader(locate(folder / kind))
    shares = [sum(entry[3] for entry in reader.entries(each)) for each in range(2)]
    total = sum(each.nbytes for each in expected)
    assert total <= sum(shares) < total + 100
    assert min(shares) > total / 3


def restores_what_other_ranks_saved(folder, saved_as):
    for kind in KINDS:
        state = make(kind, seed=1)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            assert grouped(folder / saved_as).restore(state) == 2
        assert any("rank r takes the per-rank values" in str(each.message) for each in seen)
        assert fingerprint(whole(state)) == fingerprint(torch.load(folder / f"{saved_as}.pt"))


def per_rank_state(rank):
    torch.manual_seed(100 + rank)
    return {
        "rng": tidemill.RngState(),
        "position": rank,
        "expert": torch.full((3,), rank),
        "all": Replicated([0]),
    }


def keeps_per_rank_values_apart(folder, rank):
    state = per_rank_state(rank)
    state["all"].value = [7]
    with grouped(folder / "per-rank") as ckpt:
        ckpt.save(1, state)
    expected = torch.rand(1)
    state = per_rank_state(9)
    ckpt.restore(state)
    assert (state["position"], state["expert"][0], state["all"].value) == (rank, rank, [7])
    assert torch.rand(1) == expected


def gives_a_new_rank_its_own_generator(folder, rank):
    state = per_rank_state(9)
    with pytest.warns(UserWarning, match="saved by 2 ranks"):
        grouped(folder / "per-rank").restore(state)
    assert state["position"] == rank % 2
    assert torch.initial_seed() == (100 + rank if rank < 2 else 109)


def commits_nothing_unless_every_rank_agrees(folder, rank):
    drifted = make("ddp")
    drifted["model"].module[0].bias.data[5] += rank
    mesh = init_device_mesh("cpu", (2,))
    with grouped(folder / "failing") as ckpt:
        for step, state, cause in [
            (1, drifted, r"module\.0\.bias should be the same on ranks 0 and 1"),
            (1, Replicated({"epoch": rank}), "values differ"),
            (1, DTensor.from_local(torch.full((3,), rank), mesh, [Replicate()]), "values differ"),
            (1, DTensor.from_local(torch.ones(3), mesh, [Partial()]), "pending reduction"),
            (rank, {}, "same saves"),
            (1, {"bad": object() if rank == 1 else 0}, "cannot save bad"),
        ]:
            with pytest.raises(tidemill.Error, match=cause):
                ckpt.save(step, state).wait()
        ckpt.save(2, {})
    assert ckpt.steps() == [2]
    with pytest.raises(tidemill.Error, match="group="):
        Checkpointer(folder / f"alone-{rank}").save(1, make("fsdp2"))


def saves_fsdp_gradients_only_once_reduced(folder):
    model = make("fsdp2")["model"]
    model(torch.ones(4, 71)).sum().backward()
    expected = [each.grad.full_tensor() for each in model.parameters()]
    with torch.no_grad():
        model(torch.ones(4, 71))  # This leaves the parameters gathered.
    with grouped(folder / "gradients") as ckpt:
        ckpt.save(1, tidemill.Gradients(model))
        model.set_requires_gradient_sync(False)
        model(torch.ones(4, 71)).sum().backward()
        with pytest.raises(tidemill.Error, match="not reduced"):
            ckpt.save(2, tidemill.Gradients(model))
    assert fingerprint(list(ckpt.load().values())) == fingerprint(expected)


def keeps_a_partitioned_optimizer_per_rank(folder, rank):
    model = make("ddp")["model"]
    state = {"model": model, "optimizer": torch.optim.AdamW(model.module[2 * rank].parameters())}
    train(state, 1)
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    with grouped(folder / "zero") as ckpt:
        ckpt.save(1, state)
    assert fingerprint(ckpt.load(rank=rank)["optimizer"]) == fingerprint(state["optimizer"])


def falls_back_together(folder, rank):
    with grouped(folder / "damaged") as ckpt:
        paths = [ckpt.save(step, {"w": torch.full((9,), step)}).wait() for step in (1, 2)]
    if rank == 1:
        flip(Path(paths[1]) / "rank-1.tide", 30)
    dist.barrier()
    state = {"w": torch.full((9,), 0)}
    with warnings.catch_warnings(action="ignore"):
        assert ckpt.restore(state) == 1
    assert state["w"][0] == 1
    with pytest.raises(tidemill.Error, match=r"(?s)rank 1: .*int64\[10\] here"):
        ckpt.restore({"w": torch.full((9 + rank,), 0)}, step=1)


def rewrites_older_checkpoints(folder, rank):
    state, weights = make("fsdp2"), {}
    state["optimizer"].param_groups[0]["lr"] = 1e-6
    with grouped(folder / "older", keep=3, keep_best=1, keep_weights=1, differences=True) as ckpt:
        for step in range(1, 6):
            train(state, step)
            weights[step] = whole(state)
            ckpt.save(step, state, metric=step * (1 - 2 * rank))
    dist.barrier()
    assert (ckpt.steps(), ckpt.best_step()) == ([1, 2, 3, 4, 5], 1)
    assert len(list(folder.glob("older/*-step-[23]/rank-[01].*.tide"))) == 4
    with pytest.raises(tidemill.Error, match="keep_weights has thinned"):
        ckpt.restore(state, 2)
    ckpt.restore({"model": state["model"]}, 2, partial=True)
    assert torch.equal(whole(state)[0], weights[2][0])
    ckpt.restore(state, 3)
    assert fingerprint(whole(state)) == fingerprint(weights[3])
    if rank == 0:
        torch.save(weights[3], folder / "older.pt")


def reshards_a_difference(folder):
    state = make("fsdp2", seed=1)
    grouped(folder / "older").restore(state, 3)
    assert fingerprint(whole(state)) == fingerprint(torch.load(folder / "older.pt"))


def reads_only_its_own_shard(folder, rank):
    mesh = init_device_mesh("cpu", (2,))
    values = torch.arange(70.0).reshape(7, 10)
    with grouped(folder / "own") as ckpt:
        path = Path(ckpt.save(1, distribute_tensor(values, mesh, [Shard(0)])).wait())
    target = distribute_tensor(torch.zeros(7, 10), mesh, [Shard(0)])
    for turn in range(2):  # While one rank reads, the other's file is away.
        if rank == turn:
            other = path / f"rank-{1 - rank}.tide"
            other.rename(path / "away")
            Restorer(open_reader(locate(path)), rank, target).read()
            (path / "away").rename(other)
        dist.barrier()
    assert torch.equal(target.full_tensor(), values)


def shards_over_two_dimensions(folder, rank):
    values = torch.arange(11.0 * 9).reshape(11, 9)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    layouts = [[Replicate(), Shard(0)], [Shard(0), Shard(1)], [Shard(1), Shard(1)]]
    model = make()["model"]
    expected = {name: each.clone() for name, each in model.state_dict().items()}
    parallelize_module(model, mesh["model"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    stage = distribute_tensor(values + rank // 2, mesh["model"], [Shard(0)])
    with grouped(folder / "grid") as ckpt:
        tensors = [distribute_tensor(values, mesh, layout) for layout in layouts]
        ckpt.save(1, {"tensors": tensors, "model": model, "stage": stage})
    loaded = ckpt.load(rank=rank)
    torch.testing.assert_close(dict(loaded["model"]), expected, rtol=0, atol=0)
    assert torch.equal(loaded["stage"], values + rank // 2)
    others = [distribute_tensor(values * 0, mesh, layout) for layout in layouts[1:] + layouts[:1]]
    ckpt.restore({"tensors": others}, partial=True)
    assert all(torch.equal(each.full_tensor(), values) for each in others)


def check(folder):
    rank, size = dist.get_rank(), dist.get_world_size()
    if size == 2:
        for kind in KINDS:
            saves_lazily_and_resumes_exactly(folder, kind, rank)
        restores_what_other_ranks_saved(folder, "one")
        keeps_per_rank_values_apart(folder, rank)
        commits_nothing_unless_every_rank_agrees(folder, rank)
        saves_fsdp_gradients_only_once_reduced(folder)
        keeps_a_partitioned_optimizer_per_rank(folder, rank)
        falls_back_together(folder, rank)
        reads_only_its_own_shard(folder, rank)
        rewrites_older_checkpoints(folder, rank)
    elif size == 3:
        for kind in KINDS:
            restores_what_other_ranks_saved(folder, kind)
        gives_a_new_rank_its_own_generator(folder, rank)
        reshards_a_difference(folder)
    else:
        shards_over_two_dimensions(folder, rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    check(Path(sys.argv[1]))
