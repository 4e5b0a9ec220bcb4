import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tidemill._finetune.data.batches import IGNORED, micro_batches
from tidemill._finetune.data.encode import TARGET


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
