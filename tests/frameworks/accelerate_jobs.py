"""What the ranks of test_accelerate.py run, and the training that its tests in one process share."""

from frameworks import deepspeed_cpu  # isort: skip

import gc
import os
import warnings
from contextlib import contextmanager

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DataLoaderConfiguration, DistributedType, ProjectConfiguration, set_seed

import tidemill
from integration_support import assert_same
from tidemill.integrations.accelerate import TidemillAccelerator

BATCHES, EPOCHS = 6, 3  # Of each rank. An optimizer step takes two batches.
STEPS = BATCHES * EPOCHS


class Tally:
    def __init__(self):
        self.losses = []

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


def forget_accelerators():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def as_fsdp(kind, version=2):
    """Accelerate takes FSDP only on GPUs, though FSDP2 runs on the CPU."""

    class OnCpu(accelerate.Accelerator):
        def __init__(self, **options):
            super().__init__(**options)
            self.state.distributed_type = DistributedType.FSDP
            self.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
                fsdp_version=version, auto_wrap_policy="size_based_wrap", min_num_params=1000
            )

    return OnCpu if kind is accelerate.Accelerator else type("Ours", (kind, OnCpu), {})


class Run:
    """Training with dropout, shuffling, a scheduler, gradient accumulation and a registered object."""

    def __init__(self, kind=TidemillAccelerator, *, seed=0, fsdp=False, data=None, loader=None, **options):
        forget_accelerators()
        if dist.is_initialized():
            gc.freeze()  # With DeepSpeed imported, each restore searches the heap.
        config = DataLoaderConfiguration(**(data or {}))
        self.accelerator = accelerator = (as_fsdp(kind) if fsdp else kind)(
            **{"cpu": True, **options}, gradient_accumulation_steps=2, dataloader_config=config
        )
        set_seed(seed)
        layers = torch.nn.Linear(48, 65), torch.nn.Dropout(), torch.nn.Linear(65, 48)
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        size = 2 * BATCHES * accelerator.num_processes
        rows = torch.randn(size, 48, generator=torch.Generator().manual_seed(0))
        loader = torch.utils.data.DataLoader(rows, 2, shuffle=True, **(loader or {}))
        prepared = accelerator.prepare(model, optimizer, scheduler, loader)
        self.model, self.optimizer, self.scheduler, self.loader = prepared
        self.tally = Tally()
        accelerator.register_for_checkpointing(self.tally)
        set_seed(seed, device_specific=True)

    @property
    def step(self):
        return len(self.tally.losses)

    def train(self, after_batch=lambda run: None, until=STEPS):
        accelerator = self.accelerator
        while self.step < until:
            skips = self.step % BATCHES and not accelerator.use_stateful_dataloader
            for batch in (
                accelerate.skip_first_batches(self.loader, self.step % BATCHES) if skips else self.loader
            ):
                with accelerator.accumulate(self.model):
                    loss = (self.model(batch) - batch).square().mean()
                    accelerator.backward(loss)
                    self.optimizer.step()
                    self.scheduler.step()
                    self.optimizer.zero_grad()
                self.tally.losses.append(loss.item())
                after_batch(self)
                if self.step == until:
                    break
        return self

    def tensors(self):
        """Whole, so every rank calls it."""
        found = [*self.model.parameters()]
        found += [self.optimizer.state[each][key] for each in found for key in ("exp_avg", "exp_avg_sq")]
        return [
            (each.full_tensor() if hasattr(each, "full_tensor") else each).detach().clone() for each in found
        ]

    def outcome(self):
        return self.tensors(), self.tally.losses, self.scheduler.get_last_lr()

    def resumed(self, folder=None):
        self.accelerator.load_state(folder)
        return self

    @property
    def newest_save(self):
        return self.accelerator._writing.saver.newest


def saving(folder, *steps):
    return lambda run: run.step in steps and run.accelerator.save_state(folder / f"step_{run.step}")


def check_resumes(folder, steps, expected=None, **options):
    """A resumed run starts from another seed, so that all must come from the checkpoint."""
    expected = expected or Run(accelerate.Accelerator, **options).train().outcome()
    whole = Run(**options).train(saving(folder, *steps))
    whole.accelerator.wait_for_checkpoints()
    assert_same(whole.outcome(), expected)
    assert whole.newest_save.stats.lazy
    for step in steps:
        assert_same(Run(seed=1, **options).resumed(folder / f"step_{step}").train().outcome(), expected)
    return whole


def numbered(folder, limit=2):
    return {
        "project_config": ProjectConfiguration(
            str(folder), automatic_checkpoint_naming=True, total_limit=limit
        )
    }


def every_fourth(run):
    if run.step % 4 == 0:
        run.accelerator.save_state()


def train_numbered(folder, fsdp):
    Run(fsdp=fsdp, **numbered(folder)).train(every_fourth).accelerator.end_training()


@contextmanager
def warning_on_rank_0(text):
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        yield
    assert dist.get_rank() or any(text in str(each.message) for each in given)


def resume_after_kill(folder, fsdp):
    expected = Run(accelerate.Accelerator, fsdp=fsdp).train().outcome()
    run = Run(seed=1, fsdp=fsdp, **numbered(folder))
    with pytest.raises(tidemill.Error, match=r"no finished state.*such as .*checkpoint_1"):
        run.resumed(folder / "checkpoints" / "checkpoint_2")
    with warning_on_rank_0("checkpoint_2, whose save never finished"):
        assert run.resumed().step == 8
    assert_same(run.train(every_fourth).outcome(), expected)
    run.accelerator.wait_for_checkpoints()
    # In the middle of an epoch and of an accumulation, and on an epoch's last batch.
    whole = check_resumes(folder / "named", (3, 6), expected, fsdp=fsdp)
    whole.accelerator.save_state(folder / "last")
    tensors = whole.tensors()
    if not fsdp:
        check_resumes(folder / "stateful", (3, 6, 10), data={"use_stateful_dataloader": True})
        check_hooks(folder / "hooks")
        check_main_process_only(folder / "main")
    whole.accelerator.end_training()
    return tensors


def check_hooks(folder):
    """As in the scripts of diffusers, the main process saves the model in its own way."""

    def save(models, weights, output_dir):
        if dist.get_rank() == 0:
            torch.save(weights.pop(), os.path.join(output_dir, "mine.pt"))

    def load(models, input_dir):
        models.pop().load_state_dict(torch.load(os.path.join(input_dir, "mine.pt")))

    def without_a_bias(models, weights, output_dir):
        if dist.get_rank() == 0:
            del weights[0]["0.bias"]

    run = Run()
    with run.accelerator.register_save_state_pre_hook(save):
        run.train(saving(folder, 4), until=8)
    with run.accelerator.register_save_state_pre_hook(without_a_bias):
        run.accelerator.save_state(folder / "changed")
    run.accelerator.wait_for_checkpoints()
    assert "model" not in tidemill.load(folder / "step_4")
    resumed = Run(seed=1)
    with resumed.accelerator.register_load_state_pre_hook(load):
        assert_same(resumed.resumed(folder / "step_4").train(until=8).outcome(), run.outcome())
    other = Run(seed=2)
    with pytest.raises(tidemill.Error, match="model is here, but not in the state"):
        other.resumed(folder / "step_4")
    bias = other.model.module[0].bias.detach().clone()
    other.accelerator.load_state(folder / "changed", strict=False)
    assert_same(other.tensors()[:2], [run.tensors()[0], bias])


def check_main_process_only(folder):
    run = Run(checkpoint_options={"main_process_only": True}).train(until=4)
    if dist.get_rank() == 0:
        run.accelerator.save_state(folder)
        run.accelerator.wait_for_checkpoints()
    resumed = Run(seed=1, checkpoint_options={"main_process_only": True})
    with pytest.warns(UserWarning, match="saved by 1 ranks"):
        assert_same(resumed.resumed(folder).tensors(), run.tensors())
    assert torch.initial_seed() == (2 if dist.get_rank() else 0)
    impatient = Run(checkpoint_options={"timeout": 30})
    if dist.get_rank() == 0:
        impatient.accelerator._writing.ranks._stops.timeout = 0.05
        with pytest.raises(tidemill.Error, match="call save_state on every process"):
            impatient.accelerator.save_state(folder / "alone")


def resume_deepspeed(folder, stage):
    deepspeed_cpu.start()
    zero = {"stage": stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "zero_optimization": zero,
    }

    def start(kind=TidemillAccelerator, seed=0):
        return Run(
            kind, seed=seed, cpu=False, deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=dict(config))
        )

    expected = start(accelerate.Accelerator).train(until=10).tally.losses
    whole = start().train(saving(folder, 2, 4), until=10)
    assert whole.accelerator.distributed_type == DistributedType.DEEPSPEED and whole.newest_save.stats.lazy
    assert whole.tally.losses == expected
    resumed = start(seed=1).resumed(folder / "step_4").train(until=10)
    assert resumed.tally.losses == expected
    with pytest.warns(UserWarning, match="lacks the gradients that DeepSpeed has accumulated"):
        resumed.train(saving(folder, 11), until=11).accelerator.wait_for_checkpoints()


def reshard(folder):
    with pytest.warns(UserWarning, match="saved by 2"):
        return Run(seed=1, fsdp=True).resumed(folder).tensors()
