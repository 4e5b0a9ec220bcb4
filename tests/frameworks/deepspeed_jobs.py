"""What the ranks of test_deepspeed.py run, to test training and resuming."""

from frameworks.deepspeed_model import Model, initialize, snapshot, train  # isort: skip

import warnings
from contextlib import contextmanager
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.fp16.loss_scaler import LossScalerBase
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

import tidemill
from integration_support import Disk, assert_same
from tidemill import _core
from tidemill._checkpoint.request import Prepared
from tidemill.integrations.deepspeed import DeepSpeedCheckpoints, consolidate, to_deepspeed


class _Held:
    """A writer calls its group before it reads a tensor."""

    def __init__(self, real, disk):
        self.rank, self.gather, self._real, self._disk = real.rank, real.gather, real, disk

    def broadcast(self, message):
        self._disk.pass_through()
        return self._real.broadcast(message)


@contextmanager
def writer_held():
    """Gives the addresses of the storages that saves have left to be read later."""
    disk, group, start, lazy = Disk(), _core.Group, Prepared.start, set()

    def noting(prepared, *args, **kwargs):
        lazy.update(prepared.lazy)
        start(prepared, *args, **kwargs)

    with (
        disk.held(),
        mock.patch.object(_core, "Group", lambda real: group(_Held(real, disk))),
        mock.patch.object(Prepared, "start", noting),
    ):
        yield lazy


def large_trained_storages(engine):
    """Those that this rank saves."""
    inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
    tensors = [*inner.state, *(each for state in inner.state.values() for each in state.values())]
    if engine.zero_optimization_stage() < 3 and dist.get_rank() == 0:
        tensors.append(engine.module.up.weight)
    elif engine.zero_optimization_stage() == 0:
        return set()
    large = [each for each in tensors if torch.is_tensor(each) and each.nbytes >= 4096]
    assert len(large) >= 3
    return {each.untyped_storage().data_ptr() for each in large}


def attached(*args, **kwargs):
    engine = initialize(*args, **kwargs)
    return engine, DeepSpeedCheckpoints(engine)


def past_probation(folder, *args, **kwargs):
    engine, checkpoints = attached(*args, **kwargs)
    train(engine)
    engine.save_checkpoint(folder)
    train(engine)
    checkpoints.wait()
    return engine, checkpoints


def unpickled(tagged):
    files = {each.name: torch.load(each, weights_only=False) for each in tagged.glob("*.pt")}
    for contents in files.values():
        zero = contents.get("optimizer_state_dict", {})
        if isinstance(scaler := zero.get("loss_scaler"), LossScalerBase):
            zero["loss_scaler"] = type(scaler), vars(scaler)
    return files


def widened(weights):
    return {name: each.float() if each.is_floating_point() else each for name, each in weights.items()}


def same_as_deepspeed(folder, cases):
    for name, settings in cases.items():
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", module="tidemill")
                _same_as_deepspeed(folder / name, **settings)
        except BaseException as error:
            error.add_note(f"in the case {name}")
            raise


def _same_as_deepspeed(folder, **settings):
    overflows = settings.get("precision") == "fp16"
    client_state = {"epoch": 3, "seen": {1, 2}, "order": torch.arange(5)}

    def go_on(engine):
        return train(engine, overflow=overflows) + train(engine, 2), snapshot(engine)

    plain = initialize(**settings)
    train(plain, 2)
    plain.save_checkpoint(folder / "theirs", client_state=client_state)
    trained = [(name, each) for name, each in plain.module.named_parameters() if each.requires_grad]
    masters = {name: deepspeed.utils.safe_get_full_fp32_param(each) for name, each in trained}
    at_save, afterwards = snapshot(plain), go_on(plain)
    assert plain.skipped_steps == overflows

    engine, checkpoints = past_probation(folder / "ours", **settings)
    with writer_held() as lazy:
        engine.save_checkpoint(folder / "ours", client_state=client_state)
        assert lazy >= large_trained_storages(engine)
        assert_same(go_on(engine), afterwards)
        assert (folder / "ours/latest").read_text() == "global_step1"
        dist.barrier()
    checkpoints.wait()
    assert checkpoints.last_save.stats.lazy

    resumed, _ = attached(seed=1, **settings)
    path, found = resumed.load_checkpoint(folder / "ours")
    assert path == str(folder / "ours/global_step2")
    assert_same({key: found[key] for key in client_state}, client_state)
    assert_same(snapshot(resumed), at_save)
    assert_same(go_on(resumed), afterwards)

    if dist.get_rank() == 0:
        theirs = unpickled(folder / "theirs/global_step2")
        assert theirs
        assert_same(unpickled(to_deepspeed(folder / "ours", folder / "back")), theirs)
    elif settings["stage"]:
        weights = consolidate(folder / "ours")
        assert_same({name: weights[name] for name in masters}, masters)
        if "data_types" not in settings:  # The script fails on the checkpoints of BF16_Optimizer.
            expected = widened(get_fp32_state_dict_from_zero_checkpoint(folder / "theirs"))
            assert_same({name: weights[name] for name in expected}, expected)
        assert weights.keys() == Model().state_dict().keys()
        assert weights["head.weight"].is_set_to(weights["embed.weight"])
    elif "precision" in settings:
        with pytest.warns(match="16-bit weights, widened"):
            assert_same(consolidate(folder / "ours")["embed.weight"], at_save["weights"][0].float())


def only_the_step_is_lazy(folder):
    for stage in (2, 3):
        engine, checkpoints = past_probation(folder / f"{stage}", stage, "bf16")
        weight, frozen = engine.module.up.weight, engine.module.frozen.weight
        before = snapshot(engine)
        with writer_held():
            engine.save_checkpoint(folder / f"{stage}", "set")
            getattr(frozen, "ds_tensor", frozen).data.zero_()
            deepspeed.utils.safe_set_full_fp32_param(weight, torch.zeros(97, 48))
            deepspeed.utils.safe_set_full_optimizer_state(weight, torch.zeros(97, 48), "exp_avg")
        engine.load_checkpoint(folder / f"{stage}")  # A rollback, in an engine that has trained.
        assert_same(snapshot(engine), before)

        with writer_held():
            engine.save_checkpoint(folder / f"{stage}", "spoilt")
            engine.backward(engine(torch.arange(8)))
            engine.step()  # It only accumulates, so there is no fence yet.
            next(iter(engine.optimizer.optimizer.state.values()))["exp_avg"].add_(1)
        with pytest.raises(tidemill.Error, match="exp_avg"), pytest.warns(match="Later saves copy"):
            checkpoints.close()
        assert (folder / f"{stage}/latest").read_text() == "set"

        with mock.patch.object(engine.optimizer, "step", side_effect=KeyError), pytest.raises(KeyError):
            train(engine)
        with pytest.raises(tidemill.Error, match="cut short by an exception"):
            engine.save_checkpoint(folder / f"{stage}", "torn")
        engine.load_checkpoint(folder / f"{stage}")
        with pytest.raises(KeyError):
            engine.load_checkpoint(folder / f"{stage}", custom_load_fn=mock.Mock(side_effect=KeyError))
        with pytest.raises(tidemill.Error, match="cut short by an exception"):
            engine.save_checkpoint(folder / f"{stage}", "torn")
        engine.load_checkpoint(folder / f"{stage}")
        engine.save_checkpoint(folder / f"{stage}", "whole")
        checkpoints.close()

    engine, checkpoints = past_probation(folder / "freed", 2)
    with writer_held():
        engine.save_checkpoint(folder / "freed")
        engine.destroy()
        next(iter(engine.optimizer.optimizer.state.values()))["exp_avg"].add_(1)
    checkpoints.close()


def muon_is_copied(folder):
    muon = {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}
    torch.compiler.set_stance("force_eager")
    engine, _ = past_probation(folder, 2, optimizer=muon, zero={"reduce_scatter": False})
    before = snapshot(engine)
    with writer_held() as lazy:
        engine.save_checkpoint(folder)
        assert not lazy
        train(engine)
    engine.load_checkpoint(folder)
    assert_same(snapshot(engine), before)


def train_and_save(folder, stage, steps):
    engine, checkpoints = attached(stage, "bf16")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "nothing was loaded")
        engine.load_checkpoint(folder)
    first = engine.global_steps
    while engine.global_steps < steps:
        train(engine)
        engine.save_checkpoint(folder, "last" if stage == 2 else None)
    checkpoints.wait()
    return first, snapshot(engine)


def resume_beside_a_plain_run(folder, stage, steps):
    first, resumed = train_and_save(folder, stage, steps)
    plain = initialize(stage, "bf16")
    train(plain, steps)
    assert_same(resumed, snapshot(plain))
    return first
