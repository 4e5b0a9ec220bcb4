"""State on disk gives the results of state in memory, and moves through checkpoints."""

import pytest
import torch

import tidemill
from engine import tiny
from engine.tiny import assert_same_bits, padded, plain, tiny_engine
from tidemill._engine import offload
from tidemill._engine.options import Simulation
from tidemill._engine.sizes import BlockSize

STREAMING = {"update": "streaming", "max_grad_norm": None}
# The embeddings take several segments, and a checkpoint's tiles cut across the rows of the layers' matrices.
WIDE = {"vocab_size": 9000, "hidden_size": 64, "intermediate_size": 2200, "num_hidden_layers": 3}


def traffic(engine):
    engine._state.optimizer.wait()
    return engine._state.optimizer.disk_traffic


def train(engine, steps=2, first=0):
    results = [engine.step([plain(seed=seed), padded(seed=seed)]) for seed in range(first, first + steps)]
    return [(result.loss, result.grad_norm) for result in results]


@pytest.mark.parametrize(
    ("tiers", "options"),
    [
        ([4, 0, 1, 3, 4], {}),
        ([3, 4, 2, 1, 0], {"dtype": "bfloat16"}),
        (4, {**STREAMING, "most": tiny.NOTHING}),
        (4, {**STREAMING, "dtype": "bfloat16", "most": tiny.ALL, "freeze": ["*.layers.[02].mlp.*"]}),
    ],
)
def test_training_on_disk_gives_the_same_bits(device, tmp_path, tiers, options):
    options = {"device": device, **options}
    simulation = Simulation(max_jitter_seconds=1e-4, poison=True)
    on_disk = tiny_engine(offload_dir=tmp_path, _tiers=tiers, _simulation=simulation, **options)
    in_memory = tiny_engine(**options)
    before = traffic(on_disk)
    assert train(on_disk) == train(in_memory)
    assert all(now > then for now, then in zip(traffic(on_disk), before, strict=True))
    assert on_disk.evaluate([plain()]) == in_memory.evaluate([plain()])
    assert_same_bits(on_disk, in_memory)


@pytest.mark.parametrize(("dtype", "tier"), [("float32", 4), ("bfloat16", 2)])
def test_a_checkpoint_moves_between_disk_and_memory_while_training_goes_on(tmp_path, dtype, tier):
    folders = [tmp_path / "a", tmp_path / "new" / "b"]
    on_disk = tiny_engine(config=WIDE, dtype=dtype, offload_dir=folders, _tiers=tier)
    in_memory = tiny_engine(config=WIDE, dtype=dtype)
    train(on_disk, 1)
    with tidemill.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, {"engine": on_disk})
        expected = train(on_disk, 1, first=1)
        ckpt.restore({"engine": in_memory})
        assert train(in_memory, 1, first=1) == expected
        ckpt.save(2, {"engine": in_memory})
        train(on_disk, 1)
        ckpt.restore({"engine": on_disk})
    assert_same_bits(on_disk, in_memory)
    first, second = (next(folder.iterdir()).read_bytes() for folder in folders)
    assert min(len(first.strip(b"\0")), len(second.strip(b"\0"))) > 0.4 * (len(first) + len(second))


def test_frozen_weights_on_disk_train_an_adapter_and_export_as_in_memory(device, tmp_path):
    tiny.tiny_model().bfloat16().save_pretrained(tmp_path / "base")
    results = []
    for name, options in (("memory", {}), ("disk", {"offload_dir": tmp_path / "state", "_tiers": 4})):
        torch.manual_seed(0)
        engine = tidemill.Engine.from_pretrained(
            tmp_path / "base", device=device, dtype="float32", lora={"r": 2}, lr=0.01, **options
        )
        losses = train(tiny.keeping(engine, tiny.MIXED))
        engine.save_pretrained(tmp_path / name)
        results.append((losses, (tmp_path / name / "model.safetensors").read_bytes()))
    assert results[0] == results[1]
    assert traffic(engine)[0] > 0


def test_a_skipped_step_leaves_the_state_on_disk_as_it_was(tmp_path):
    engine = tiny_engine(offload_dir=tmp_path, _tiers=4)
    train(engine, 1)
    tree = tiny.values(engine)
    tree["model"]["model.norm.weight"][0] = torch.inf
    engine.load_state_dict(tree)
    result = engine.step([plain()])
    assert result.skipped
    assert_same_bits(engine, tree)
    parts = ("forward", "loss", "backward", "transfer_wait", "update_wait", "other")
    assert sum(result.timings[part] for part in parts) == pytest.approx(result.timings["total"])
    assert result.timings["disk_wait"] <= result.timings["transfer_wait"]


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16", **STREAMING}])
def test_the_plan_gives_the_space_and_the_traffic(tmp_path, options):
    engine = tiny_engine(config=WIDE, offload_dir=tmp_path, _tiers=[4, 4, 3, 1], most=tiny.NOTHING, **options)
    planned = engine._options._budget.offload
    assert next(tmp_path.iterdir()).stat().st_size == pytest.approx(planned.disk_bytes, rel=0.01)
    engine.step([plain()])
    before = traffic(engine)
    engine.step([plain()])
    moved = [now - then for now, then in zip(traffic(engine), before, strict=True)]
    assert moved == pytest.approx([planned.read_bytes, planned.written_bytes], rel=0.01)


def test_less_room_moves_more_to_disk_in_the_order_of_least_traffic():
    blocks = [BlockSize(parameters=10**8, trainable=10**8, masters=0, published_bytes=0, expanded=0)] * 10
    rooms = [None, 14 * 10**9, 10**10, 5 * 10**9, 3 * 10**9, 10**9]
    plans = [offload.arrange(blocks, 2, streaming=False, room=room) for room in rooms]
    assert [max(plan.tiers) for plan in plans] == [0, 0, 1, 2, 3, 4]
    assert all(plan.memory_bytes <= room for plan, room in zip(plans[1:], rooms[1:], strict=True))
    assert all(plan.state_bytes + plan.gradient_bytes + plan.disk_bytes == 14 * 10**9 for plan in plans)
    assert plans[2].tiers.count(0) == 4
    assert offload.arrange(blocks, 2, streaming=False, room=0).tiers == (4,) * 10


def test_an_adapters_base_goes_to_disk_first_and_is_spread_over_the_layers():
    frozen = BlockSize(parameters=10**8, trainable=0, masters=0, published_bytes=2 * 10**8, expanded=0)
    blocks = [frozen, *[frozen._replace(trainable=10**5)] * 20]
    plan = offload.arrange(blocks, 2, streaming=False, room=3 * 10**9)
    layers = "".join(map(str, plan.tiers[1:]))
    assert plan.tiers[0] == offload.WEIGHTS and set(layers) == {"0", "4"}
    assert "0000" not in layers and "444" not in layers
