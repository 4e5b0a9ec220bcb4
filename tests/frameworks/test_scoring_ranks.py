"""Ranks divide a frozen model's pass over the data, and any number of them makes the same cache."""

import contextlib
import io
import os
import signal

import pytest
from frameworks.train_ranks import assert_alike, make_model, usual_flags

import forked_ranks
from cli_support import as_flags
from tidemill._cli.main import main
from tidemill._finetune.scores.cache import Scores
from tidemill._finetune.scores.plan import ScoringPlan
from train_support import put_all_on_disk, signal_after

STOPPED = 128 + signal.SIGTERM


def train(flags, own=None, signalled=None):
    """In a rank. Returns the exit code, the messages and the pieces that this process wrote."""
    rank, written, write, printed = int(os.environ["RANK"]), [], Scores.write, io.StringIO()

    def noted(scores, piece, records):
        written.append(piece)
        write(scores, piece, records)

    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(printed):
        patch.setattr("tidemill._finetune.scores.cache._PIECE_TOKENS", 55)
        patch.setattr(Scores, "write", noted)
        patch.setenv("TORCHELASTIC_RUN_ID", "test")
        # A row at a time, so that the pieces take unequal numbers of passes.
        patch.setattr(ScoringPlan, "_shapes", lambda _: [(1, 64)])
        if "offload_dir" in flags:
            put_all_on_disk(patch)
        if rank == signalled:
            signal_after(patch, Scores, "write", 1)
        code = main(["train", *as_flags(flags | (own or {}).get(rank, {}))])
    return code, printed.getvalue(), written


def pieces(out):
    return {path.relative_to(out): path.read_bytes() for path in out.glob("cache/*.scores/*")}


@pytest.fixture
def flags(tmp_path):
    teacher = make_model(tmp_path / "teacher", seed=1, hidden_size=48, initializer_range=0.2)
    return usual_flags(tmp_path) | {"objective": "distill", "teacher": teacher, "out": tmp_path / "run"}


def test_three_ranks_begin_two_finish_and_the_cache_is_that_of_one_process(flags, tmp_path):
    # With one thread, as the ranks have, since the count of threads changes a product's last bit.
    ((code, _, everything),) = forked_ranks.run(1, train, flags | {"out": tmp_path / "alone"})
    assert code == 0 and everything == list(range(5))

    codes, _, written = zip(*forked_ranks.run(3, train, flags, None, 1), strict=True)
    assert codes == (STOPPED,) * 3 and written == ([0], [1], [2])
    (damaged,) = flags["out"].glob("cache/*.scores/000001.piece")
    damaged.write_bytes(b"\xff" + damaged.read_bytes()[1:])
    flags |= {"offload_dir": tmp_path / "state"}
    codes, printed, written = zip(*forked_ranks.run(2, train, flags), strict=True)
    assert codes == (0, 0) and written == ([1, 4], [3]) and "1 piece of the teacher's" in printed[0]
    assert pieces(flags["out"]) == pieces(tmp_path / "alone")
    assert_alike(flags["out"], tmp_path / "alone")


def test_a_cache_that_the_ranks_do_not_share_is_refused(flags, tmp_path):
    (code, printed, written), other = forked_ranks.run(2, train, flags, {1: {"cache_dir": tmp_path / "own"}})
    assert (code, written, other[0]) == (
        1,
        [],
        1,
    ) and "own is not the folder that rank 0 writes to" in printed
