import gc
import os
import pickle

import accelerate
import pytest
import torch
from accelerate.utils import ProjectConfiguration
from frameworks import accelerate_jobs as jobs
from frameworks.accelerate_jobs import Run, saving

import forked
import forked_ranks
import tidemill
from integration_support import assert_same, flip_a_bit, slow_checkpoints
from tidemill.integrations import _accelerate_folders, _accelerate_loaders
from tidemill.integrations.accelerate import TidemillAccelerator

forked.preload("frameworks.accelerate_jobs")

STATEFUL = {"use_stateful_dataloader": True}
WORKERS = {"num_workers": 1, "persistent_workers": True}


@pytest.fixture(autouse=True)
def fresh_accelerate():
    jobs.forget_accelerators()
    gc.freeze()  # With DeepSpeed imported, each restore searches the heap.
    yield
    gc.unfreeze()
    for position in list(_accelerate_loaders._followed):  # The collector would wait seconds for each worker.
        position._base._iterator = None
    jobs.forget_accelerators()


@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp2"])
def test_two_ranks_resume_bit_for_bit_after_a_kill_in_mid_save(tmp_path, fsdp):
    forked_ranks.run_until_killed(2, 3, jobs.train_numbered, tmp_path, fsdp)
    assert set(os.listdir(tmp_path / "checkpoints")) >= {"checkpoint_0", "checkpoint_1", "checkpoint_2"}
    tensors, _ = forked_ranks.run(2, jobs.resume_after_kill, tmp_path, fsdp)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["checkpoint_2", "checkpoint_3"]
    stored = sum(each.stat().st_size for each in (tmp_path / "last").glob("*/rank-*"))
    assert stored < 1.9 * sum(each.nbytes for each in tensors)  # Once, beside each rank's random state.
    with pytest.warns(UserWarning, match="its batches will differ"):
        assert_same(Run(seed=1).resumed(tmp_path / "last").tensors(), tensors)
    if fsdp:
        assert_same(forked_ranks.run(3, jobs.reshard, tmp_path / "last"), [tensors] * 3)


def test_deepspeed_resumes_bit_for_bit(tmp_path):
    forked_ranks.run(2, jobs.resume_deepspeed, tmp_path, 2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"data": {"use_seedable_sampler": True}},
        {"data": {"dispatch_batches": True}},
        {"data": STATEFUL},
        {"data": {"use_seedable_sampler": True, **STATEFUL}},
        {"loader": WORKERS},
    ],
    ids=["plain", "seedable", "dispatched", "stateful", "stateful and seedable", "workers"],
)
@pytest.mark.filterwarnings("error:.*(batches|data loader)")
def test_a_resumed_epoch_gives_the_same_batches(tmp_path, options):
    jobs.check_resumes(tmp_path, (3, 6, 10), **options)


def test_a_stateful_loader_with_workers_resumes_and_so_does_a_resumed_run(tmp_path):
    options = {"data": STATEFUL, "loader": WORKERS}
    expected = Run(**options).train(saving(tmp_path, 3)).outcome()
    for step, later in [(3, 4), (4, 6), (6, 8), (8, None)]:
        run = Run(seed=step, **options).resumed(tmp_path / f"step_{step}")
        assert_same(run.train(saving(tmp_path, later)).outcome(), expected)


def test_a_save_after_the_loop_was_left_resumes_and_a_wrong_skip_is_reported(tmp_path):
    def with_generator(seed):
        return Run(seed=seed, loader={"generator": torch.Generator().manual_seed(seed)})

    run = with_generator(0).train(until=8)
    run.accelerator.save_state(tmp_path / "a")
    run = with_generator(1).resumed(tmp_path / "a")
    run.accelerator.save_state(tmp_path / "b")  # Before it has read a batch.
    run = with_generator(2).resumed(tmp_path / "b").train(until=9)
    run.accelerator.save_state(tmp_path / "c")
    assert_same(
        with_generator(3).resumed(tmp_path / "c").train().outcome(), with_generator(0).train().outcome()
    )
    with pytest.warns(UserWarning, match="skips 1 batches, but 3 of it had been read"):
        next(iter(accelerate.skip_first_batches(run.resumed(tmp_path / "c").loader, 1)))


def test_training_goes_on_while_a_save_is_held_and_the_old_state_stays_until_it_is_durable(tmp_path):
    names = lambda: [each.name for each in _accelerate_folders.finished(tmp_path / "checkpoints")]  # noqa: E731
    with slow_checkpoints() as disk:
        run = Run(**jobs.numbered(tmp_path, limit=1)).train(jobs.every_fourth, until=6)
        run.accelerator.wait_for_checkpoints()
        expected = run.tensors()
        with disk.held():
            folder = run.accelerator.save_state()
            run.train(until=12)
            assert run.newest_save.stats.lazy and names() == ["checkpoint_0"]
        run.accelerator.wait_for_checkpoints()
        assert os.listdir(folder.parent) == ["checkpoint_1"]
        disk.failing = True
        run.accelerator.save_state()
        with pytest.raises(tidemill.Error, match=r"checkpoint_2 was not saved.*No space"):
            run.accelerator.end_training()
    assert names() == ["checkpoint_1"]
    assert_same(Run(seed=1).resumed(folder).tensors(), expected)


@pytest.mark.filterwarnings("ignore:passing over the damaged checkpoint")
def test_a_run_that_accelerate_began_goes_on_and_a_damaged_state_is_passed_over(tmp_path):
    expected = Run(accelerate.Accelerator, **jobs.numbered(tmp_path)).train(jobs.every_fourth, 8).tensors()
    run = Run(seed=1, **jobs.numbered(tmp_path))
    with pytest.raises(ValueError, match="holds a state already"):
        Run(
            project_config=ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, iteration=1)
        ).accelerator.save_state()
    assert_same(run.resumed().tensors(), expected)
    folder = run.train(until=10).accelerator.save_state()
    assert [each.name for each in run.accelerator.finished_states(folder.parent)] == [
        "checkpoint_1",
        "checkpoint_2",
    ]
    flip_a_bit(next(folder.glob("*/rank-0.tide")))
    with pytest.warns(UserWarning, match="passing over the damaged state"):
        assert_same(run.resumed().tensors(), expected)
    run.train(until=10).accelerator.save_state(tmp_path / "ignored")
    with pytest.raises(tidemill.Error, match="holds no finished state"):
        Run(**jobs.numbered(tmp_path / "elsewhere")).resumed()


def test_a_folder_that_is_saved_to_again_never_mixes_two_states(tmp_path):
    Run(accelerate.Accelerator).train(until=2).accelerator.save_state(tmp_path)
    run = Run().train(until=4)
    run.accelerator.save_state(tmp_path)
    with pytest.warns(UserWarning, match="loading tidemill's, which is newer"):
        assert Run().resumed(tmp_path).step == 4
    run = Run().train(until=4)
    run.accelerator.register_save_state_pre_hook(lambda *_: None)
    with slow_checkpoints() as disk, pytest.raises(tidemill.Error, match="No space"):
        disk.failing = True
        run.accelerator.save_state(tmp_path)
    with pytest.raises(tidemill.Error, match="holds no finished state"):
        run.resumed(tmp_path)
    run.accelerator.save_state(tmp_path)
    with pytest.warns(UserWarning, match="newer"):
        assert run.resumed(tmp_path).step == 4


def test_two_models_the_scaler_and_gradients_that_the_loop_accumulates_itself(tmp_path):
    def start(seed):
        torch.manual_seed(seed)
        accelerator = TidemillAccelerator(cpu=True)
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=1)
        models = [torch.nn.Linear(4, 4) for _ in range(2)]
        prepared = accelerator.prepare(*models, *(torch.optim.Adam(each.parameters()) for each in models))
        return accelerator, torch.nn.Sequential(*prepared[:2]), prepared[2:]

    def state(accelerator, model, optimizers):
        gradients = [each.grad for each in model.parameters()]
        return model.state_dict(), gradients, optimizers[1].state_dict(), accelerator.scaler.state_dict()

    accelerator, model, optimizers = first = start(0)
    accelerator.backward(model(torch.ones(4)).sum())
    for optimizer in optimizers:
        optimizer.step()
    accelerator.save_state(tmp_path / "stepped")
    accelerator.backward(model(torch.ones(4)).sum())
    accelerator.save_state(tmp_path / "accumulating")
    second = start(1)
    second[0].load_state(tmp_path / "accumulating")
    assert_same(state(*second), state(*first))
    second[0].load_state(tmp_path / "stepped")
    assert state(*second)[1] == [None] * 4
    assert pickle.loads(pickle.dumps(TidemillAccelerator(cpu=True))).device == accelerator.device


def test_what_is_not_supported_is_refused_before_training(tmp_path):
    with pytest.raises(tidemill.Error, match="checkpoint_options has no 'keep'"):
        TidemillAccelerator(cpu=True, checkpoint_options={"keep": 1})
    with pytest.raises(tidemill.Error, match="save_on_each_node"):
        TidemillAccelerator(cpu=True, project_config=ProjectConfiguration(save_on_each_node=True))
    with pytest.raises(tidemill.Error, match="leave out main_process_only"):
        Run(fsdp=True, checkpoint_options={"main_process_only": True})
    jobs.forget_accelerators()
    with pytest.raises(tidemill.Error, match="does not support FSDP1"):
        jobs.as_fsdp(TidemillAccelerator, version=1)(cpu=True)
    run, pickled = Run(), jobs.Tally()
    pickled.losses = lambda: None
    with pytest.raises(tidemill.Error, match="Tally/losses: only pickle"):
        run.accelerator.register_for_checkpointing(pickled)
    with pytest.raises(tidemill.Error, match="is a URL"):
        run.accelerator.save_state("memory://states")
    run.accelerator.save_state(tmp_path)
    run.accelerator.register_for_checkpointing(jobs.Tally())
    with pytest.raises(tidemill.Error, match="custom_1 is here, but not in the state"):
        run.resumed(tmp_path)


def test_listing_warns_of_a_state_that_hooks_had_begun_to_replace(tmp_path):
    (tmp_path / "only").mkdir()
    (tmp_path / "only" / ".tidemill-rewriting").touch()
    with pytest.warns(UserWarning, match="passing over .*only: hooks"):
        assert TidemillAccelerator(cpu=True).finished_states(tmp_path) == []


def test_a_save_that_reports_an_earlier_failure_is_still_finished(tmp_path):
    run = Run().train(until=4)
    accelerator = run.accelerator
    accelerator.save_state(tmp_path / "state")
    accelerator.wait_for_checkpoints()
    with slow_checkpoints() as disk:
        disk.failing = True
        accelerator.save_state(tmp_path / "lost")
        accelerator._writing.saver.join()
    with (
        accelerator.register_save_state_pre_hook(lambda *_: None),
        pytest.raises(tidemill.Error, match="No space left"),
    ):
        run.train(until=8).accelerator.save_state(tmp_path / "state")
    assert Run(seed=1).resumed(tmp_path / "state").step == 8
