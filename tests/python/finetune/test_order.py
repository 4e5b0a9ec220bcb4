import numpy as np
import pytest

from tidemill._finetune.data.order import Order, Part, hold_out, mix


def order(count, batch_size, seed=1, start=None):
    return Order([Part(np.arange(count), count)], batch_size=batch_size, seed=seed, start=start)


def taken(order, first, last):
    return np.concatenate([order.batch(step) for step in range(first, last + 1)]).tolist()


def test_each_epoch_takes_every_example_once_in_an_order_of_its_own():
    epochs = [taken(order(10, 4), first, first + 2) for first in (1, 4)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(10))] * 2
    assert epochs[0] != epochs[1]


def test_the_order_never_changes_since_saved_runs_resume_by_it():
    assert order(8, 8, seed=3).batch(2).tolist() == [3, 7, 4, 0, 1, 6, 2, 5]
    assert hold_out(np.ones(10, bool), 0.2)[1].tolist() == [3, 7]


@pytest.mark.parametrize("step", range(1, 8))
def test_a_position_is_all_that_the_later_steps_need(step):
    resumed = order(10, 4, start=order(10, 4).after(step))
    assert taken(resumed, step + 1, 9) == taken(order(10, 4), step + 1, 9)
    assert (resumed.last_step(3), resumed.after(9)) == (9, (9, 3, 10, 10))


def test_another_batch_size_skips_and_repeats_nothing():
    changed = order(10, 3, start=order(10, 4).after(4))
    assert changed.last_step(3) == 10
    assert taken(changed, 5, 10) == taken(order(10, 4), 5, 9)


def test_other_data_goes_on_from_the_same_share_of_the_epoch():
    changed = order(20, 4, start=order(10, 4).after(1))
    assert (changed.last_step(1), len(set(taken(changed, 2, 4)))) == (4, 12)


@pytest.mark.parametrize(("fraction", "rows"), [(0.001, 1), (0.5, 10)])
def test_a_row_is_wholly_held_out_or_wholly_trained_on(fraction, rows):
    row_of = np.repeat(np.arange(20), np.arange(20) % 3 + 1)
    training, held = hold_out(np.diff(row_of, prepend=-1) > 0, fraction)
    assert sorted([*training, *held]) == list(range(len(row_of)))
    assert len(set(row_of[held])) == rows and not set(row_of[held]) & set(row_of[training])


def test_weights_are_shares_and_every_example_takes_its_turn():
    mixed = Order(mix([np.arange(4), np.arange(4, 40)], [3, 1]), batch_size=8, seed=0)
    first = np.bincount(taken(mixed, 1, 5), minlength=40)
    assert (first[:4].sum(), first[4:].sum(), first[4:].max()) == (30, 10, 1)
    counts = np.bincount(taken(mixed, 1, mixed.last_step(18)))
    assert counts.tolist() == [135] * 4 + [5] * 36
