"""One rank's share of the state, and its export. tests/frameworks/test_engine_shards.py has more."""

import pytest
import torch

import forked_ranks
import quantised_models
from engine import shard_jobs
from engine.tiny import tiny_engine
from tidemill._engine.hf import source
from tidemill._engine.hf.conversion import Pretrained
from tidemill._engine.hf.skeleton import Skeleton
from tidemill._engine.hf.stored import unquantised
from tidemill._engine.published import Stack
from tidemill._engine.shards import Shards


@pytest.mark.parametrize("shape", [(), (1,), (4, 2), (7, 3, 2), (0, 2), (9,)])
def test_rows_are_divided_as_torch_chunk_divides_them(shape):
    whole = torch.rand(shape)
    chunks = torch.atleast_1d(whole).chunk(3)
    for rank in range(3):
        shards = Shards(rank, 3)
        mine = shards.take(whole)
        assert mine.flatten().tolist() == (chunks[rank].flatten().tolist() if rank < len(chunks) else [])
        assert torch.Size(shards.reserved(shape)).numel() == chunks[0].numel()
        assert len(shards.reserved(shape)) == len(shape)  # Weight decay goes by it.


@pytest.mark.parametrize("ranks", [3, 5])
def test_rows_and_bytes_of_a_quantised_weight_are_read_apart_as_they_are_whole(ranks, tmp_path):
    quantised_models.fp8(tmp_path, "deepseek_v3", block=(12, 8), num_hidden_layers=2)
    found = source.resolve(tmp_path)
    files = Pretrained(Skeleton(unquantised(found.config)).model, found.stored)
    weights, everyone = dict(files.lazily()), [Shards(rank, ranks) for rank in range(ranks)]
    assert sum(isinstance(each, Stack) for each in weights.values()) == 2
    for name, weight in weights.items():
        whole = files.read(name)
        rows = [weight.values_in(mine) for each in everyone if (mine := each.rows(whole.shape))]
        assert torch.equal(torch.cat(rows), whole.values()), name
        spans = [[each.rows([part.nbytes]) for part in whole.parts] for each in everyone]
        shares = [weight.bytes_in(mine) for mine in spans if any(mine)]
        for part, *pieces in zip(whole.parts, *shares, strict=True):
            assert torch.equal(torch.cat(pieces), part.flatten().view(torch.uint8)), name


def test_what_killed_ranks_left_on_disk_is_cleared_by_a_run_on_other_ranks(tmp_path):
    live = tiny_engine(offload_dir=tmp_path / "rank-1", _tiers=1)
    (tmp_path / "rank-7").mkdir()
    left, other = tmp_path / "rank-7" / f"tidemill-offload-{'0' * 16}.state", tmp_path / "rank-7" / "notes"
    left.touch()
    other.touch()
    tiny_engine(offload_dir=tmp_path, _tiers=1)
    assert other.exists() and not left.exists()
    assert len(list((tmp_path / "rank-1").iterdir())) == 1 and live.steps == 0


def test_a_full_disk_fails_an_export_on_all_ranks_and_a_slow_one_on_none(tmp_path):
    forked_ranks.run(2, shard_jobs.export_in_trouble, tmp_path)
    shard_jobs.make("tied").save_pretrained(tmp_path / "alone")
    alone, *shared = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("alone", "exported", "slow")
    )
    assert shared == [alone, alone]
