"""What the ranks of test_manager.py run: torchtitan's real Trainer, on a small form of its debug model."""

import contextlib
import copy
import functools
import gc
import shutil
import sys
from dataclasses import dataclass
from unittest import mock

import titan_cpu

# isort: split
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchtitan_recipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan import train as entry_point
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import EMA
from torchtitan.config import Function
from torchtitan.config.parallelism import ParallelismConfig

import tidemill
from integration_support import assert_same, flip_a_bit, run_fragment, slow_checkpoints
from tidemill._cli.main import main
from tidemill.integrations.dcp import TidemillReader, TidemillWriter
from tidemill.integrations.torchtitan import TidemillCheckpointManager, use_tidemill

LENGTH = 8
LAYOUTS = {
    "fsdp": {},
    "tensor": {"tensor_parallel_degree": 2, "enable_sequence_parallel": False},
    "pipeline": {"pipeline_parallel_degree": 2, "num_pp_microbatches": 2},
}
titan_cpu.DROPOUT = 0.1
gc.freeze()  # Or torchtitan's many collections would spend their time on the imports.


def recipe(folder, /, manager=TidemillCheckpointManager, *, layout="fsdp", seed=0, ema=False, **options):
    """Five steps, each of two micro-batches, with a save after every second step and after the last."""
    config = torchtitan_recipe.llama(ParallelismConfig(**LAYOUTS[layout]), LENGTH)
    titan_cpu.fit(config, width=16, layers=2, heads=2)
    config.dump_folder, config.debug.seed, config.training.steps = str(folder), seed, 5
    config.training.num_tokens_per_train_step = 4 * LENGTH
    config.optim.ema = EMA.Config(decays=[0.5]) if ema else None
    config.checkpointer = manager and manager.Config(
        **{"interval": 2, "last_save_model_only": False} | options
    )
    return config


def outcome(trainer):
    engine = trainer.engine
    state = {name: value for part in engine.model_parts for name, value in part.state_dict().items()}
    state = {"model": state, "optimizer": engine.optim.optimizers.state_dict()}
    state["ema"] = engine.optim.ema.state_dict() if engine.optim.ema else {}
    whole = {
        key: {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in part.items()}
        for key, part in state.items()
    }
    return copy.deepcopy(
        whole | {"step": engine.num_completed_steps, "data": trainer.dataloader.state_dict()}
    )


def run(config, until=5):
    """Gives the state after step `until`, and the steps that were taken. With 0, it only loads."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        _clear_sharding_prop_cache()  # It would hand this Trainer the meshes of the last one.
    with contextlib.closing(config.build()) as trainer:
        taken, train_step = [], trainer.train_step

        def noted(batches):
            train_step(batches)
            taken.append(trainer.engine.num_completed_steps)

        trainer.train_step = noted
        trainer.should_continue_training = lambda: trainer.engine.num_completed_steps < until
        trainer.train()
        return outcome(trainer), taken


def on_rank_0(action):
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def steps(folder):
    return tidemill.Checkpointer(folder / "checkpoint").steps()


def to_be_killed(folder):
    run(recipe(folder, ema=True))


def resumes_after_a_kill(folder):
    expected, _ = run(recipe(folder / "plain", None, ema=True))
    assert steps(folder) == [2] and list(folder.glob("checkpoint/*-step-4.partial/rank-1.tide"))
    assert_same(run(recipe(folder, seed=1, ema=True, keep_latest_k=2)), (expected, [3, 4, 5]))
    assert steps(folder) == [4, 5]
    on_rank_0(lambda: flip_a_bit(next(folder.glob("checkpoint/*-step-5/rank-1.tide"))))
    with (
        pytest.warns(UserWarning, match="passing over") if dist.get_rank() == 0 else contextlib.nullcontext()
    ):
        assert_same(run(recipe(folder, seed=2, ema=True)), (expected, [5]))
    on_rank_0(lambda: go_back(folder / "checkpoint", 5))
    assert_same(run(recipe(folder, CheckpointManager, seed=3, ema=True), until=0)[0], expected)
    return expected


def go_back(folder, step):
    """As the manual says."""
    assert main(["convert", str(folder), f"{folder}/step-{step}", "--to", "dcp"]) == 0
    shutil.rmtree(folder / "step-999999999999")


def resumes_in_each_layout(folder):
    """Then each layout takes the checkpoint of the one before it, which has the same data positions."""
    before = None
    for layout in ("tensor", "pipeline"):
        expected, _ = run(recipe(folder / layout, layout=layout))
        again = recipe(folder / layout, layout=layout, seed=1, load_step=4, load_only=True)
        assert_same(run(again), (expected, [5]))
        assert steps(folder / layout) == [2, 4, 5]
        if before:
            loaded, _ = run(recipe(folder / "tensor", layout=layout, seed=1), until=0)
            for key in ("model", "optimizer"):
                assert_same(loaded[key], {name: before[key][name] for name in loaded[key]})
            assert (loaded["step"], loaded["data"]) == (5, before["data"])
        before = expected
    return before


def loads_on_one_rank(folder, stages, sharded):
    loaded, _ = run(recipe(folder / "pipeline", seed=1), until=0)
    for key in ("model", "optimizer"):
        assert_same(loaded[key], stages[0][key] | stages[1][key])
    assert (loaded["step"], loaded["data"]) == (5, stages[0]["data"])
    flip_a_bit(next(folder.glob("pipeline/checkpoint/*-step-5/rank-1.tide")))
    with pytest.warns(UserWarning, match="passing over"):
        assert run(recipe(folder / "pipeline"), until=0)[0]["step"] == 4
    shutil.rmtree(folder / "fsdp/checkpoint/step-5")
    with pytest.raises(ValueError, match="data-parallel degree"):
        run(recipe(folder / "fsdp", ema=True), until=0)
    loaded, _ = run(recipe(folder / "fsdp", ema=True, seed=1, exclude_from_loading=["dataloader"]), until=0)
    assert_same(loaded | {"data": None}, sharded | {"data": None})


def saves_lazily(folder):
    """The optimizer's hooks are taken away, as a CUDA graph would do, so the manager's fence must hold."""
    with slow_checkpoints() as disk, contextlib.closing(recipe(folder, interval=1).build()) as trainer:
        engine, batches = trainer.engine, trainer.microbatch_generator(trainer.dataloader)
        manager = engine.checkpointer
        trainer.train_step(batches)
        engine.save_checkpoint()
        with mock.patch.dict(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks, clear=True):
            trainer.train_step(batches)
            manager.maybe_wait_for_saving()
            expected = outcome(trainer)
            with disk.held():
                engine.save_checkpoint()
                trainer.train_step(batches)
                assert not manager.latest.done()
        manager.maybe_wait_for_saving()
        assert manager.latest.stats.lazy and manager.latest.stats.raw_bytes
        saved = tidemill.load(folder / "checkpoint")
        assert_same({name: saved[name] for name in expected["model"]}, expected["model"])
        assert_same(saved["optimizer"], expected["optimizer"])
        disk.failing = True
        engine.save_checkpoint()
        with pytest.raises(tidemill.Error, match="No space left"):
            trainer.close()


def follows_the_config(folder):
    final = {"last_save_model_only": True, "export_dtype": "bfloat16"}
    expected, _ = run(recipe(folder / "a", enable_first_step_checkpoint=True, keep_latest_k=0, **final))
    assert steps(folder / "a") == [1, 2, 4]
    exported = {name: torch.zeros_like(each).bfloat16() for name, each in expected["model"].items()}
    dcp.load(exported, checkpoint_id=folder / "a/checkpoint/step-5")
    assert_same(exported, {name: each.bfloat16() for name, each in expected["model"].items()})

    fourth, _ = run(recipe(folder / "a", load_step=4, load_only=True), until=0)
    begun, _ = run(recipe(folder / "b", seed=1, initial_load_path=str(folder / "a/checkpoint")), until=0)
    assert (begun["step"], fourth["step"]) == (0, 4)
    assert_same(begun["model"], fourth["model"])
    whole = {"initial_load_path": str(folder / "a/checkpoint"), "initial_load_model_only": False}
    assert_same(run(recipe(folder / "b", seed=1, **whole), until=0)[0], fourth)
    with pytest.raises(FileNotFoundError, match="load_step=3"):
        run(recipe(folder / "a", load_step=3))

    run(recipe(folder / "a", load_step=4, last_save_model_only=True, last_save_in_hf=True))
    (file,) = folder.glob("a/checkpoint/step-5/*.safetensors")
    assert_same(safetensors.torch.load_file(file)["model.norm.weight"], expected["model"]["norm.weight"])
    from_hf = recipe(folder / "c", seed=1, initial_load_path=str(file.parent), initial_load_in_hf=True)
    assert_same(run(from_hf, until=0)[0]["model"], expected["model"])

    seeding = recipe(folder / "d", seed=3)
    seeding.create_seed_checkpoint = True
    with contextlib.closing(seeding.build()) as trainer:
        trainer.engine.save_checkpoint(last_step=True)
        seeded = outcome(trainer)["model"]
    assert_same(run(recipe(folder / "d"), until=0)[0]["model"], seeded)


def refuses_before_training(folder):
    with pytest.raises(tidemill.Error, match=r"purge_exempt.*keep_every"):
        recipe(folder, purge_exempt=Function.Config(fn=bool)).build()
    with (
        mock.patch.object(dist, "get_backend", lambda *_: "fake"),
        pytest.raises(tidemill.Error, match="fake"),
    ):
        TidemillCheckpointManager(TidemillCheckpointManager.Config())
    with pytest.raises(tidemill.Error, match="cannot take the place of a Swapped"):
        use_tidemill(Swapped.Config())
    with tidemill.Checkpointer(folder / "checkpoint") as other:
        other.lock()
        with pytest.raises(tidemill.Error, match="writ"):
            recipe(folder).build()
    with mock.patch.dict(sys.modules), mock.patch("torchtitan.__version__", "0.3.0"):
        del sys.modules["tidemill.integrations._torchtitan_version"]
        with pytest.raises(tidemill.Error, match=r"needs torchtitan 0\.4\.x, and this is 0\.3\.0"):
            __import__("tidemill.integrations._torchtitan_version")


class Swapped(CheckpointManager):
    """torchtitan's own manager, with only the storage writer replaced."""

    @dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):
        pass

    def dcp_save(self, state_dict, checkpoint_id, **_):
        dcp.save(state_dict, storage_writer=TidemillWriter(checkpoint_id))


def moves_between_managers(folder):
    titan_cpu.DROPOUT = 0.0  # torchtitan does not save the random state.
    expected, _ = run(recipe(folder / "plain", None))
    stopped = functools.partial(pytest.raises, dcp.CheckpointException, match="tidemill wrote these")

    run(recipe(folder, CheckpointManager), until=2)
    assert run(recipe(folder, seed=1), until=4)[1] == [3, 4]
    with stopped():
        run(recipe(folder, CheckpointManager))
    assert_same(run(recipe(folder, seed=2)), (expected, [5]))

    run(recipe(folder, folder="memory://titan"), until=2)
    assert run(recipe(folder, folder="memory://titan"), until=3)[1] == [3]
    with stopped():
        run(recipe(folder, CheckpointManager, folder="memory://titan"))

    swapped = folder / "swapped"
    run(recipe(swapped, Swapped), until=4)
    with stopped():
        run(recipe(swapped, Swapped))
    load = dcp.load
    with mock.patch.object(
        dcp, "load", lambda sd, checkpoint_id: load(sd, storage_reader=TidemillReader(checkpoint_id))
    ):
        assert run(recipe(swapped, Swapped, seed=1), until=0)[0]["step"] == 4
    (swapped / "checkpoint/step-4/.metadata").unlink()  # Earlier releases wrote none.
    assert_same(run(recipe(swapped, seed=1)), (expected, [5]))


def starts_from_the_command_line(folder):
    config = recipe(folder / "fragment", CheckpointManager)
    run_fragment("torchtitan", 0, config=config)
    assert type(config.checkpointer) is TidemillCheckpointManager.Config

    torchtitan_recipe.stock = lambda: recipe(folder, CheckpointManager)
    override = 'tidemill.integrations.torchtitan.use_tidemill={"keep_latest_k": 2}'
    argv = ["train", "--module", "torchtitan_recipe", "--config", "stock", "--override", override]
    with mock.patch.object(sys, "argv", argv):
        entry_point.main()
    assert steps(folder) == [4, 5]
