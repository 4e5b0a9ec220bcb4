import multiprocessing
import os
import random
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import botocore.exceptions
import pytest
import torch

import tidemill
from integration_support import assert_same, run_example
from s3_server import SECRET
from tidemill._storage import backend, s3_backend, s3_upload
from tidemill._storage.object_store import ObjectStore

MIB = 1 << 20


def noise(mebibytes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.empty(mebibytes * MIB // 8, dtype=torch.int64).random_(-(2**63), None, generator=generator)


def checkpointer(s3, url, retry_seconds=30, **options):
    storage_options = {**s3.options, "part_bytes": 5 * MIB, "retry_seconds": retry_seconds}
    return tidemill.Checkpointer(url, storage_options=storage_options, **options)


@pytest.fixture
def before_request(monkeypatch):
    """Takes a function that sees each request before the server does."""
    real = s3_backend.S3Backend.call

    def install(hook):
        def call(self, method, **arguments):
            hook(method, arguments)
            return real(self, method, **arguments)

        monkeypatch.setattr(s3_backend.S3Backend, "call", call)

    return install


def once_at_part(number, action):
    first = threading.Lock()
    return lambda _, arguments: arguments.get("PartNumber") == number and first.acquire(False) and action()


def test_checkpoints_commit_restore_and_are_pruned(s3, url):
    s3.client.put_object(Bucket="bucket", Key=f"{url.rpartition('/')[2]}/notes.txt", Body=b"mine")
    with checkpointer(s3, url, keep=2) as ckpt:
        assert ckpt.restore({"x": noise(0)}) is None
        for step in (1, 2, 3):
            ckpt.save(step, {"x": noise(12, step), "step": step})
    names = [f"00000{step}-step-{step}/{name}.tide" for step in (2, 3) for name in ("manifest", "rank-0")]
    assert s3.keys(url) == [".lock", *names, "notes.txt"]
    state = {"x": noise(12), "step": 0}
    assert checkpointer(s3, url).restore(state) == 3
    assert_same(state, {"x": noise(12, 3), "step": 3})
    assert tidemill.load(url, only=["step"], storage_options=s3.options) == {"step": 3}


def test_a_reader_sees_what_was_committed_after_its_last_listing(s3, url):
    reader = checkpointer(s3, url)
    assert reader.steps() == []
    with checkpointer(s3, url) as writer:
        writer.save(5, {"x": 1})
    assert reader.steps() == [5]


def test_loading_one_tensor_reads_only_its_range(s3, url, before_request):
    path = f"{url}/a b+é[1]%20.tide"
    tidemill.save({"a": noise(8), "b": noise(1, 1), "c": noise(8, 2)}, path, storage_options=s3.options)
    ranges = []
    before_request(lambda method, arguments: method == "get_object" and ranges.append(arguments["Range"]))
    assert_same(tidemill.load(path, only=["b"], storage_options=s3.options), {"b": noise(1, 1)})
    bounds = [each.removeprefix("bytes=").split("-") for each in ranges]
    assert MIB < sum(int(last) - int(first or 0) for first, last in bounds) < 1.2 * MIB


def test_a_listing_follows_every_page(s3, url, before_request):
    store = ObjectStore(url, s3.options)
    prefix = url.rpartition("/")[2]
    with ThreadPoolExecutor(4) as pool:
        names = [f"{i:02}/inner" for i in range(12)] + [f"file-{i:02}" for i in range(12)]
        list(pool.map(lambda name: s3.client.put_object(Bucket="bucket", Key=f"{prefix}/{name}"), names))
    assert store.open(f"{url}/file-00").size == 0
    before_request(lambda _, arguments: arguments.update(MaxKeys=5))
    pages = []
    store._backend._client().meta.events.register("before-send.s3", lambda **_: pages.append(1))
    expected = [(f"{i:02}", True, 0) for i in range(12)] + [(f"file-{i:02}", False, 0) for i in range(12)]
    assert sorted(store.list(url)) == expected
    assert len(pages) >= 5


@pytest.mark.parametrize("size", [10**9, 117 * 10**9, 168 * 10**9, 10**12, 4 * 10**12, 5 << 40])
def test_any_file_fits_the_parts_of_one_upload_and_goes_in_parallel(size):
    part = max(16 * MIB, backend.least_part_bytes(size))
    flying = s3_upload.parts_in_flight(part)
    assert size <= 10_000 * part < max(10_000 * 17 * MIB, size + 10_000 * MIB)
    assert flying == (8 if size <= 4 * 10**12 else 6)
    assert (flying + 1) * part <= 4 << 30


def test_an_upload_sends_parts_together_and_holds_no_more(s3, url, monkeypatch, before_request):
    monkeypatch.setattr(s3_upload, "_MEMORY_BYTES", 24 * MIB)
    sizes, together = {}, threading.Barrier(3, timeout=60)

    def watch(method, given):
        if method == "upload_part":
            sizes[given["PartNumber"]] = len(given["Body"])
            together.wait()

    store = ObjectStore(url, {**s3.options, "part_bytes": 5 * MIB})
    store.list(url)
    before_request(watch)
    file = store.create(f"{url}/big")
    file.expect_at_most(60_000 * MIB)
    tracemalloc.start()
    for block in range(70):
        file.append(bytes([block]) * MIB)
    file.finish()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 36 * MIB  # Four parts, and one that is being freed.
    assert [sizes[number] // MIB for number in sorted(sizes)] == [6] * 11 + [4]
    stored = store.open(f"{url}/big")
    assert stored.size == 70 * MIB
    assert stored.read(60 * MIB - 1, 2) == bytes([59, 60])


def test_an_abandoned_upload_leaves_the_old_object_and_no_parts(s3, url):
    path = f"{url}/file"
    tidemill.save("old", path, storage_options=s3.options)
    file = ObjectStore(url, {**s3.options, "part_bytes": 5 * MIB}).create(path)
    file.append(bytes(11 * MIB))
    assert s3.uploads(path)
    file.abandon()
    del file
    assert not s3.uploads(path)
    assert tidemill.load(path, storage_options=s3.options) == "old"


def test_a_files_orphaned_upload_is_cleared_only_when_old(s3, url, monkeypatch):
    path, options = f"{url}/file", {**s3.options, "part_bytes": 5 * MIB}
    s3.client.create_multipart_upload(Bucket="bucket", Key=path.removeprefix("s3://bucket/"))
    (orphan,) = s3.uploads(path)
    monkeypatch.setattr(s3_backend, "datetime", clock := mock.Mock())
    for hours, left in ((23, 1), (25, 0)):
        clock.now.return_value = orphan["Initiated"] + timedelta(hours=hours)
        tidemill.save(noise(6), path, storage_options=options)
        assert len(s3.uploads(path)) == left


@pytest.mark.parametrize("mebibytes", [1, 6])
def test_extra_arguments_reach_the_requests_that_take_them(s3, url, mebibytes):
    extra = {"StorageClass": "REDUCED_REDUNDANCY", "ChecksumAlgorithm": "SHA256", "Metadata": {"run": "a"}}
    options = {**s3.options, "part_bytes": 5 * MIB, "s3_additional_kwargs": extra}
    tidemill.save(noise(mebibytes), url, storage_options=options)
    assert_same(tidemill.load(url, storage_options=options), noise(mebibytes))
    stored = s3.client.head_object(Bucket="bucket", Key=url.rpartition("/")[2], ChecksumMode="ENABLED")
    assert stored["StorageClass"] == "REDUCED_REDUNDANCY" and stored["ChecksumSHA256"]
    assert "a" in stored["Metadata"].values()


def test_a_forked_child_reads_on_connections_of_its_own(s3, url):
    s3.client.put_object(Bucket="bucket", Key=url.rpartition("/")[2], Body=b"abc")
    store = ObjectStore(url, s3.options)
    parents = store._backend._client()

    def read_in_child():
        assert store.open(url).read(0, 3) == b"abc" and store._backend._client() is not parents

    child = multiprocessing.get_context("fork").Process(target=read_in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert store.open(url).read(0, 3) == b"abc"


def test_a_save_outlasts_a_restart_of_the_server(s3, url, before_request):
    restart = threading.Timer(0.3, s3.start)
    before_request(once_at_part(3, lambda: (s3.stop(), restart.start())))
    random.seed(1)
    draws = random.getstate()
    with checkpointer(s3, url) as ckpt:
        ckpt.save(1, {"x": noise(22)})
    restart.join()
    assert random.getstate() == draws
    assert_same(ckpt.load(), {"x": noise(22)})


def test_a_server_that_stops_in_mid_save_loses_nothing(s3, url, before_request):
    ckpt = checkpointer(s3, url, retry_seconds=0.3, keep=1)
    ckpt.save(1, {"x": noise(1)}).wait()
    before_request(once_at_part(3, s3.stop))
    ckpt.save(2, {"x": noise(22)})
    with pytest.raises(
        tidemill.Error, match=f"step 2 was not saved: cannot write {url}/000002-step-2/rank-0"
    ):
        ckpt.wait()
    with pytest.raises(tidemill.Error, match=f"cannot list {url}: Could not connect"):
        ckpt.restore({"x": noise(1)})
    with pytest.warns(UserWarning, match="unfinished checkpoint stays"):
        ckpt.close()

    s3.start()
    orphan = f"{url}/000002-step-2/rank-0.tide"
    assert s3.uploads(orphan)
    with checkpointer(s3, url, keep=1) as ckpt:
        state = {"x": noise(1, 9)}
        assert ckpt.restore(state) == 1
        assert_same(state, {"x": noise(1)})
        ckpt.save(2, state)
    assert not s3.uploads(orphan)
    assert s3.keys(url) == [".lock", "000003-step-2/manifest.tide", "000003-step-2/rank-0.tide"]


def test_throttling_and_broken_downloads_are_retried(s3, url, before_request):
    throttled = {"Error": {"Code": "SlowDown"}, "ResponseMetadata": {"HTTPStatusCode": 503}}
    seen = set()

    def fail_each_kind_once(method, _):
        if method not in seen:
            seen.add(method)
            if method == "get_object":
                raise botocore.exceptions.IncompleteReadError(actual_bytes=1, expected_bytes=2)
            raise botocore.exceptions.ClientError(throttled, method)

    before_request(fail_each_kind_once)
    with checkpointer(s3, url) as ckpt:
        ckpt.save(1, {"x": noise(6)})
    assert_same(ckpt.load(), {"x": noise(6)})
    assert {"get_object", "upload_part", "complete_multipart_upload", "list_objects_v2"} <= seen


@pytest.mark.parametrize("mebibytes", [1, 12])
def test_the_newer_writer_wins_even_when_both_save_the_same_step(s3, url, before_request, mebibytes):
    older = checkpointer(s3, url, keep=1)
    older.save(1, {"x": "first"}).wait()
    reached, released = threading.Event(), threading.Event()

    def hold_the_older(method, arguments):
        finishing = method in ("put_object", "complete_multipart_upload") and "rank-0" in arguments["Key"]
        if finishing and not reached.is_set():
            reached.set()
            released.wait(60)

    before_request(hold_the_older)
    handle = older.save(2, {"x": noise(mebibytes)})
    assert reached.wait(60)
    # Another spelling, or this process would wait for its own save.
    with checkpointer(s3, url.replace("s3:", "s3a:"), keep=5) as newer:
        newer.save(2, {"x": "newer"})
    released.set()
    with pytest.raises(tidemill.Error, match=r"another writer has taken it over|NoSuchUpload"):
        handle.wait()
    with pytest.raises(tidemill.Error, match="another writer has taken it over"):
        older.save(3, {"x": 0}).wait()
    older.close()
    assert newer.steps() == [1, 2]
    assert newer.load() == {"x": "newer"}


def test_a_writer_that_is_replaced_as_it_commits_reports_and_prunes_nothing(s3, url, before_request):
    older = checkpointer(s3, url, keep=1)
    older.save(1, {"x": 1}).wait()
    rival = checkpointer(s3, url.replace("s3:", "s3a:"))
    before_request(
        lambda method, given: method == "put_object" and "manifest" in given["Key"] and rival.lock()
    )
    with pytest.raises(tidemill.Error, match="another writer"):
        older.save(2, {"x": 2}).wait()
    older.close()
    assert older.steps() == [1, 2]


def test_an_expired_token_is_written_again(s3, url):
    with checkpointer(s3, url) as ckpt:
        ckpt.lock()
        s3.client.delete_object(Bucket="bucket", Key=f"{url.rpartition('/')[2]}/.lock")
        ckpt.save(1, {"x": 1})
    assert ckpt.steps() == [1] and ".lock" in s3.keys(url)


def test_an_object_replaced_under_a_reader_is_an_error_and_not_damage(s3, url):
    tidemill.save(noise(1), f"{url}/file", storage_options=s3.options)
    file = ObjectStore(url, s3.options).open(f"{url}/file")
    tidemill.save(noise(1, 1), f"{url}/file", storage_options=s3.options)
    with pytest.raises(tidemill.Error, match="replaced while it was being read"):
        file.read(0, 16)


@pytest.mark.parametrize(
    ("bucket", "change", "cause"),
    [
        ("absent", {}, "NoSuchBucket"),
        ("bucket", {"secret": "a-wrong-secret"}, "SignatureDoesNotMatch"),
        ("bucket", {"key": "a-wrong-key"}, "InvalidAccessKeyId"),
        ("bucket", {"anon": True}, "AccessDenied"),
    ],
)
def test_a_missing_bucket_or_bad_keys_never_look_like_no_checkpoints(s3, bucket, change, cause):
    url, options = f"s3://{bucket}/run", {**s3.options, **change}
    ckpt, store = tidemill.Checkpointer(url, storage_options=options), ObjectStore(url, options)
    for attempt in (lambda: ckpt.restore({}), lambda: ckpt.save(1, {}), lambda: store.open(f"{url}/file")):
        with pytest.raises(tidemill.Error, match=f"{url}.*{cause}") as caught:
            attempt()
        assert options["secret"] not in str(caught.value)


def test_only_a_missing_object_is_not_found(s3, url):
    with pytest.raises(FileNotFoundError):
        ObjectStore(url, s3.options).open(f"{url}/absent")
    with pytest.raises(tidemill.Error, match=f"{url}/absent: there is no such object"):
        tidemill.load(f"{url}/absent", storage_options=s3.options)


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("s3://bucket/a", {"endpoint": "x"}, "no storage option 'endpoint'; it has .*endpoint_url"),
        ("s3://bucket/a", {"part_bytes": 100}, "5 MiB"),
        ("s3://bucket/a", {"retry_seconds": "long"}, "retry_seconds"),
        (f"s3://me:{SECRET}@bucket/a", {}, "^cannot use s3://me@bucket/a: expected s3://BUCKET/PATH"),
    ],
)
def test_bad_options_are_refused_at_once(s3, url, options, message):
    with pytest.raises(tidemill.Error, match=message):
        tidemill.Checkpointer(url, storage_options={**s3.options, **options})


def test_a_missing_extra_is_named(s3, monkeypatch):
    monkeypatch.delitem(sys.modules, s3_backend.__name__)
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    with pytest.raises(tidemill.Error, match=r"pip install 'tidemill\[s3\]'"):
        tidemill.Checkpointer("s3://bucket/a", storage_options=s3.options)


def test_a_save_that_is_pending_at_exit_is_finished(s3, url):
    script = f"""
import threading, torch, tidemill
from tidemill._storage.s3_backend import S3Backend
exiting, call = threading.Event(), S3Backend.call
def late(self, method, **arguments):
    if method == "create_multipart_upload":
        exiting.wait()
    return call(self, method, **arguments)
S3Backend.call = late
torch.manual_seed(0)
ckpt = tidemill.Checkpointer("{url}", storage_options={{"part_bytes": 5 << 20}})
assert not ckpt.save(7, {{"x": torch.rand(4 << 20)}}).done()
threading._register_atexit(exiting.set)
"""
    subprocess.run(
        [sys.executable, "-c", script], env={**os.environ, **s3.environment}, check=True, timeout=120
    )
    torch.manual_seed(0)
    assert_same(checkpointer(s3, url).load(7), {"x": torch.rand(4 << 20)})


def test_the_example_resumes(url, capsys):
    run_example("object_storage.py", url)
    run_example("object_storage.py", url)
    assert "began after step 30; the store holds steps [50, 60]" in capsys.readouterr().out
