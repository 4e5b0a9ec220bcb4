from contextlib import closing

import pytest
import torch

import tidemill
from integration_support import assert_same
from strict_s3 import StrictFront
from tidemill._storage import backend

MIB = 1 << 20


@pytest.fixture
def front(s3, tmp_path):
    with closing(StrictFront(s3, tmp_path)) as server:
        server.options |= {"part_bytes": 5 * MIB}
        yield server


def noise(mebibytes):
    return torch.randint(256, (mebibytes * MIB,), dtype=torch.uint8)


def part_sizes(front):
    (parts,) = (parts for parts in front.parts.values() if parts)
    return [parts[number] for number in sorted(parts)]


def test_checkpoints_work_under_the_rules_of_r2_and_gcs(front, url):
    state = {"x": noise(11)}
    with tidemill.Checkpointer(url, storage_options=front.options, keep=1) as ckpt:
        ckpt.save(1, {})
        ckpt.save(2, state)
    assert ckpt.steps() == [2]
    assert_same(ckpt.load(), state)
    assert part_sizes(front)[:-1] == [5 * MIB] * 2


def test_the_part_size_follows_from_the_size_of_the_state(front, url, monkeypatch):
    """20 MiB, a little for each chunk, and 1 GiB for the index come to just over 174 times 6 MiB."""
    monkeypatch.setattr(backend, "MOST_PARTS", 174)
    tidemill.save(noise(20), url, storage_options=front.options)
    assert part_sizes(front)[:-1] == [7 * MIB] * 2


def test_an_unknown_certificate_is_refused(front, url):
    with pytest.raises(tidemill.Error, match="CERTIFICATE_VERIFY_FAILED"):
        tidemill.save(1, url, storage_options=front.options | {"client_kwargs": {}, "retry_seconds": 0})


@pytest.mark.parametrize(("kind", "mebibytes"), [("PUT", 1), ("part", 6)])
def test_a_body_that_is_damaged_on_its_way_is_sent_again(front, url, kind, mebibytes):
    front.faults = [(kind, "damage")]
    tidemill.save(state := noise(mebibytes), url, storage_options=front.options)
    assert (kind, 400) in front.answers
    assert_same(tidemill.load(url, storage_options=front.options), state)


@pytest.mark.parametrize("place", ["options", "environment", "file"])
def test_the_users_own_checksum_setting_wins(front, url, place, monkeypatch, tmp_path):
    if place == "options":
        front.options["config_kwargs"] = {"request_checksum_calculation": "when_supported"}
    elif place == "environment":
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    else:
        (tmp_path / "config").write_text("[default]\nrequest_checksum_calculation = when_supported\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with pytest.raises(tidemill.Error, match="UnsupportedChecksum"):
        tidemill.save(1, url, storage_options=front.options)


@pytest.mark.parametrize(
    ("faults", "retry_seconds"),
    [
        ([("complete", "mute")], 0),
        ([("complete", "mute"), ("HEAD", "lose")], 30),
        ([("complete", "lose")], 30),
    ],
)
def test_a_lost_reply_to_the_last_request_loses_no_checkpoint(front, url, faults, retry_seconds):
    front.faults, state = list(faults), {"x": noise(6)}
    with tidemill.Checkpointer(url, storage_options=front.options | {"retry_seconds": retry_seconds}) as ckpt:
        ckpt.save(1, state)
    assert not front.faults
    assert_same(ckpt.load(1), state)


def test_an_older_object_is_not_taken_for_a_finished_upload(front, url):
    tidemill.save(old := noise(6), url, storage_options=front.options)
    front.faults = [("complete", "lose")]
    with pytest.raises(tidemill.Error, match=f"cannot write {url}"):
        tidemill.save(noise(6), url, storage_options=front.options | {"retry_seconds": 0})
    assert_same(tidemill.load(url, storage_options=front.options), old)
