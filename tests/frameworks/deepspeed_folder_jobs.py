"""What the ranks of test_deepspeed.py run, to test tags, options and errors."""

from frameworks.deepspeed_model import Model, initialize, snapshot, train  # isort: skip

import os
import resource
import sys
import warnings
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from frameworks.deepspeed_jobs import attached, past_probation

import tidemill
from integration_support import assert_same, flip_a_bit, run_example, run_fragment
from tidemill.integrations.deepspeed import DeepSpeedCheckpoints, consolidate, to_deepspeed


def on_rank_0(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def tags(folder):
    plain = initialize(2, "bf16")
    train(plain)
    plain.save_checkpoint(folder, "last", {"by": "DeepSpeed"})
    engine, checkpoints = attached(2, "bf16", seed=1)

    def by(tag=None):
        return engine.load_checkpoint(folder, tag)[1]["by"]

    assert by() == "DeepSpeed"
    assert_same(snapshot(engine), snapshot(plain))
    engine.save_checkpoint(folder, "last", {"by": "tidemill"})
    engine.save_checkpoint(folder, "best", {"by": "another save of that step"}, save_latest=False)
    (folder / f"best/notes-{dist.get_rank()}.txt").write_text("mine")
    assert (by(), by("best")) == ("tidemill", "another save of that step")
    assert not list(folder.glob("last/*.pt")) and len(list(folder.glob("best/*.txt"))) == 2
    plain.save_checkpoint(folder, "last", {"by": "DeepSpeed again"})
    assert by() == "DeepSpeed again"

    on_rank_0(lambda: (folder / "latest").write_text("\ufeffbest\r\n"))
    assert by() == "another save of that step"
    on_rank_0((folder / "latest").unlink)
    with pytest.raises(tidemill.Error, match="such as best, last, but no file `latest`"):
        by()
    with pytest.raises(tidemill.Error, match="no such folder"):
        by("missing")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert engine.load_checkpoint(folder / "new") == (None, None)
    assert ["nothing was loaded" in str(each.message) for each in caught] == [True] * (dist.get_rank() == 0)

    engine.save_16bit_model(str(folder / "weights"))
    on_rank_0(lambda: Model().load_state_dict(torch.load(folder / "weights/pytorch_model.bin")))
    checkpoints.close()


def failures(folder):
    engine, checkpoints = past_probation(folder, 2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    engine.save_checkpoint(folder, "full")
    checkpoints.last_save._join()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (folder / "latest").read_text() == "global_step1"
    dist.barrier()
    with pytest.raises(tidemill.Error, match=r"full was not saved.*too large"):
        engine.save_checkpoint(folder, "next")
    assert engine.load_checkpoint(folder)[0] == str(folder / "next")
    with pytest.raises(tidemill.Error, match="never finished"):
        engine.load_checkpoint(folder, "full")

    with pytest.raises(tidemill.Error, match="tag"):
        engine.save_checkpoint(folder, "mixed" + "/." * dist.get_rank())
        checkpoints.wait()
    for value, problem in [(object(), "only pickle"), (tidemill.RngState(), r"save its state_dict\(\)")]:
        with pytest.raises(tidemill.Error, match=problem):
            engine.save_checkpoint(folder, "odd", {"odd": value})
            checkpoints.wait()

    train(engine)
    before = snapshot(engine)
    on_rank_0(lambda: flip_a_bit(max(folder.glob("next/*/*.tide")), 5000))
    with pytest.raises(tidemill.CorruptionError, match="rank 1"):
        engine.load_checkpoint(folder)
    assert_same(snapshot(engine), before)
    checkpoints.close()


class Renamed(Model):
    def __init__(self):
        super().__init__()
        self.add_module("other", self._modules.pop("down"))


def options(folder):
    for stage in (2, 3):
        saver, checkpoints = past_probation(folder / f"{stage}", stage, "bf16")
        saver.save_checkpoint(folder / f"{stage}", "lean", save_latest=False, exclude_frozen_parameters=True)
        checkpoints.wait()
        on_rank_0(lambda stage=stage: to_deepspeed(folder / f"{stage}", folder / f"{stage}-plain"))
        for chosen in [
            {"load_module_only": True},
            {"load_optimizer_states": False, "load_lr_scheduler_states": False},
        ]:
            (ours, _), theirs = attached(stage, "bf16", seed=1), initialize(stage, "bf16", seed=1)
            ours.load_checkpoint(folder / f"{stage}", **chosen)
            theirs.load_checkpoint(folder / f"{stage}-plain", **chosen)
            assert_same(snapshot(ours), snapshot(theirs))
        frozen = snapshot(ours)["weights"][1]
        ours.load_checkpoint(folder / f"{stage}", "lean", load_module_strict=False)
        assert_same(snapshot(ours), snapshot(saver))
        assert_same(snapshot(ours)["weights"][1], frozen)
        assert "frozen.weight" not in consolidate(folder / f"{stage}", "lean")
        assert "frozen.weight" not in consolidate(folder / f"{stage}", exclude_frozen_parameters=True)

    with pytest.raises(tidemill.Error, match="stage 2, and this engine has stage 3"):
        ours.load_checkpoint(folder / "2")
    with pytest.raises(tidemill.Error, match=r"has down.weight \[48, 97\] in group 0 where .* other.weight"):
        attached(2, "bf16", model=Renamed)[0].load_checkpoint(folder / "2", load_module_strict=False)
    engine, _ = attached(1, "bf16", seed=1)
    engine.load_checkpoint(folder / "2")
    assert engine.global_steps == 1
    custom = mock.Mock()
    engine.load_checkpoint(folder / "2", custom_load_fn=custom)
    assert custom.call_args.kwargs["src"].keys() == Model().state_dict().keys()

    elastic = {"zero": {"elastic_checkpoint": True}}
    engine, checkpoints = past_probation(folder / "elastic", 2, **elastic)
    engine.save_checkpoint(folder / "elastic")
    before = snapshot(engine)
    train(engine)
    engine.load_checkpoint(folder / "elastic", load_optimizer_states=False)
    assert_same(snapshot(engine)["masters"], before["masters"])

    for stage in (0, 2):
        engine, checkpoints = attached(stage)
        train(engine)
        engine.save_checkpoint(folder / f"for-one-{stage}")
        checkpoints.wait()


def on_one_rank(folder):
    engine, _ = attached(0, seed=1)
    engine.load_checkpoint(folder / "for-one-0")
    assert_same(engine.module.state_dict(), consolidate(folder / "for-one-0"))
    assert engine.global_steps == 1

    expected = consolidate(folder / "for-one-2")
    engine, _ = attached(2, seed=1)
    with pytest.raises(tidemill.Error, match="by 2 ranks, and DeepSpeed cannot reshard it for 1"):
        engine.load_checkpoint(folder / "for-one-2")
    engine.load_checkpoint(folder / "for-one-2", load_module_only=True)
    assert_same(engine.module.state_dict(), expected)

    from deepspeed.checkpoint import ds_to_universal

    tagged = to_deepspeed(folder / "for-one-2", folder / "b")
    arguments = ["--input_folder", tagged, "--output_folder", folder / "b/universal"]
    arguments += ["--num_extract_workers", 1, "--num_merge_workers", 1, "--inject_missing_state"]
    with mock.patch.object(sys, "argv", ["ds_to_universal", *map(str, arguments)]):
        ds_to_universal.main(ds_to_universal.parse_arguments())
    engine, _ = attached(2, checkpoint={"load_universal": True})
    engine.load_checkpoint(folder / "b")
    assert_same(engine.module.up.weight.detach(), expected["up.weight"])
    assert all(each["exp_avg"].any() for each in snapshot(engine)["moments"])
    train(engine)
    engine.save_checkpoint(folder / "b")
    train(engine)
    engine.load_checkpoint(folder / "b")
    assert engine.global_steps == 2

    with pytest.raises(tidemill.Error, match="exists already"):
        to_deepspeed(folder / "for-one-2", folder / "b")
    with pytest.raises(tidemill.Error, match="own format already"):
        consolidate(folder / "b", tagged.name)


def refusals(folder):
    def refused(engine, problem):
        with pytest.raises(tidemill.Error, match=problem):
            DeepSpeedCheckpoints(engine)

    refused(Model(), "found a Model")
    refused(initialize(1, checkpoint={"use_node_local_storage": True}), "use_node_local_storage")
    engine = initialize(3)
    # NVMe offload needs libaio, and a GPU.
    nvme = deepspeed.runtime.zero.offload_config.DeepSpeedZeroOffloadOptimizerConfig(device="nvme")
    with mock.patch.dict(vars(engine._config.zero_config), offload_optimizer=nvme):
        refused(engine, "NVMe offload")
    with mock.patch.object(engine.lr_scheduler, "state_dict", lambda: {"schedule": lambda step: 1}):
        refused(engine, "only pickle")
    with mock.patch.object(deepspeed, "__version__", "0.18.2"):
        refused(engine, "DeepSpeed 0.18.2; pip install")
    with mock.patch.object(deepspeed, "__version__", "1.0.0+abc"), pytest.warns(match="newer than tidemill"):
        DeepSpeedCheckpoints(engine)
    refused(engine, "only once")
    engine.module.frozen.bias.requires_grad_()
    with pytest.warns(match="does not save frozen.bias"):
        engine.save_checkpoint(folder)
    with pytest.raises(tidemill.Error, match="not the URL"):
        engine.save_checkpoint("memory://runs")
    with pytest.raises(tidemill.Error, match="cannot name the tag 'latest'"):
        engine.save_checkpoint(folder, "latest")

    config = {"train_micro_batch_size_per_gpu": 1}
    refused(deepspeed.initialize(model=Model(), config=config)[0], "no optimizer")
    for problem, model in [
        ("mixture-of-experts", lambda: deepspeed.moe.layer.MoE(4, torch.nn.Linear(4, 4), num_experts=2)),
        (
            "pipeline",
            lambda: deepspeed.PipelineModule([torch.nn.Linear(4, 4) for _ in range(2)], num_stages=2),
        ),
    ]:
        module = model()
        optimizer = torch.optim.AdamW(module.parameters())
        refused(deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0], problem)


def manual(folder):
    os.chdir(folder)
    for _ in range(2):
        run_example("deepspeed_zero.py", "example")
        dist.barrier()
    assert (folder / "example/latest").read_text() == "global_step20"

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "nothing was loaded")
        run_fragment("deepspeed", 0, engine=initialize(2), train=train)["checkpoints"].wait()
    on_rank_0(lambda: run_fragment("deepspeed", 1, model=Model()))
    assert initialize(2).load_checkpoint("runs/plain")[1]["epoch"] == 3
