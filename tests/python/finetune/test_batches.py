import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tidemill._finetune.data.batches import IGNORED, Order, hold_out, micro_batches
from tidemill._finetune.data.encode import TARGET


def test_each_epoch_takes_every_example_once_in_an_order_of_its_own():
    order = Order(np.arange(10, 20), batch_size=4, seed=1)
    epochs = [np.concatenate([order.batch(step) for step in range(first, first + 3)]) for first in (1, 4)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(10, 20))] * 2
    assert epochs[0].tolist() != epochs[1].tolist()


def test_a_step_in_a_later_epoch_is_the_same_without_the_steps_before_it():
    running = Order(np.arange(10), batch_size=4, seed=1)
    for step in range(1, 10):
        assert np.array_equal(running.batch(step), Order(np.arange(10), batch_size=4, seed=1).batch(step))


def test_the_order_never_changes_since_saved_runs_resume_by_it():
    assert Order(np.arange(8), batch_size=8, seed=3).batch(2).tolist() == [3, 7, 4, 0, 1, 6, 2, 5]
    assert hold_out(10, 0.2)[1].tolist() == [3, 7]


def test_held_out_examples_are_not_trained_on():
    training, held = hold_out(50, 0.001)
    assert len(held) == 1
    assert sorted([*training, *held]) == list(range(50))


@settings(deadline=None, max_examples=60)
@given(st.lists(st.integers(2, 16), min_size=1, max_size=20), st.integers(1, 4), st.booleans())
def test_any_layout_holds_each_example_once_and_apart(lengths, rows, pack):
    sequences = [np.full(length, id, np.uint32) for id, length in enumerate(lengths, 1)]
    for sequence in sequences:
        sequence[1:] |= TARGET
    found = {}
    for batch in micro_batches(sequences, rows=rows, width=16, pack=pack):
        ids = batch["input_ids"]
        assert ids.shape[0] <= rows and ids.shape[1] <= 16
        assert (batch["labels"][ids == 0] == IGNORED).all()
        if "position_ids" in batch:
            assert pack and "attention_mask" not in batch
        elif (ids == 0).any():
            assert (batch["attention_mask"] == (ids != 0)).all()
        for id in set(ids.flatten().tolist()) - {0}:
            assert id not in found
            found[id] = batch["labels"][ids == id].tolist()
            positions = (
                batch["position_ids"][ids == id] if "position_ids" in batch else (ids == id).nonzero()[:, 1]
            )
            assert positions.tolist() == list(range(lengths[id - 1]))
    assert found == {id: [IGNORED] + [id] * (length - 1) for id, length in enumerate(lengths, 1)}


def test_packing_fills_rows_evenly():
    sequences = [np.ones(length, np.uint32) for length in (9, 7, 5, 4, 3, 2)]
    [batch] = micro_batches(sequences, rows=4, width=20, pack=True)
    assert batch["input_ids"].shape == (2, 15)
