import gc
import uuid

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import known_implementations
from fsspec.spec import AbstractBufferedFile

import tidemill
from integration_support import assert_same
from tidemill._storage.object_store import ObjectStore


@pytest.fixture(params=["memory", "chained"])
def url(request, tmp_path):
    if request.param == "memory":
        return f"memory://{uuid.uuid4().hex}/run[1]"
    return f"dir://run::file://{tmp_path}"


def files(url):
    fs, root = fsspec.url_to_fs(url)
    return sorted(path.removeprefix(root).lstrip("/") for path in fs.find(root))


def test_checkpoints_commit_restore_and_are_pruned(url):
    values = {step: torch.randn(1 << 19) for step in (1, 2, 3)}
    with tidemill.Checkpointer(url, keep=2) as ckpt:
        assert ckpt.restore({}) is None
        for step, value in values.items():
            ckpt.save(step, {"x": value})
    state = {"x": torch.zeros(1 << 19)}
    assert tidemill.Checkpointer(url).restore(state) == 3
    assert_same(state, {"x": values[3]})
    assert files(url) == [".lock"] + [
        f"00000{s}-step-{s}/{n}.tide" for s in (2, 3) for n in ("manifest", "rank-0")
    ]


def test_an_unfinished_or_abandoned_write_never_becomes_the_file():
    url = f"memory://{uuid.uuid4().hex}"
    tidemill.save("old", f"{url}/file")
    file = ObjectStore(url, {}).create(f"{url}/file")
    file.append(b"half")
    assert tidemill.load(f"{url}/file") == "old"
    file.abandon()
    del file
    gc.collect()
    assert tidemill.load(f"{url}/file") == "old"
    assert files(url) == ["file"]


def test_what_a_killed_writer_left_is_cleared_by_the_next_save(url):
    store = ObjectStore(url, {})
    store.create(f"{store.url}/000001-step-1/.begun").finish()
    store.create(f"{store.url}/000001-step-1/rank-0.tide").append(b"half")
    with tidemill.Checkpointer(url) as ckpt:
        assert ckpt.restore({}) is None
        ckpt.save(1, {})
    assert files(url) == [".lock", "000002-step-1/manifest.tide", "000002-step-1/rank-0.tide"]


def test_a_missing_bucket_is_an_error(monkeypatch):
    """A mock: gcsfs, too, raises FileNotFoundError for both a bucket and a prefix."""
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url: (MemoryFileSystem(), url.partition("://")[2]))
    bucket = uuid.uuid4().hex
    with pytest.raises(tidemill.Error, match=f"the bucket {bucket} does not exist"):
        tidemill.Checkpointer(f"gs://{bucket}/run").restore({})
    MemoryFileSystem().mkdir(bucket)
    assert tidemill.Checkpointer(f"gs://{bucket}/run").restore({}) is None


class BucketFile(AbstractBufferedFile):
    """A mock of the files of gcsfs and adlfs: closing one publishes it, and so does collecting it."""

    def _initiate_upload(self):
        self.blocks = []

    def _upload_chunk(self, final=False):
        self.blocks.append(self.buffer.getvalue())
        if final:
            MemoryFileSystem().pipe_file(self.path, b"".join(self.blocks))


class Bucket(MemoryFileSystem):
    def _open(self, path, mode="rb", **options):
        if mode != "wb":
            return super()._open(path, mode, **options)
        self.latest = BucketFile(self, path, mode)
        return self.latest

    def cp_file(self, *arguments, **options):
        """Returns with the copy still pending, as Azure's may."""


@pytest.fixture
def bucket(monkeypatch):
    fs, name = Bucket(), uuid.uuid4().hex
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url: (fs, "/" + url.partition("://")[2]))
    fs.mkdir(name)
    return fs, name


@pytest.mark.parametrize("protocol", ["gs", "az", "abfs", "oci"])
def test_a_bucket_store_is_written_without_a_copy(bucket, protocol):
    state = {"x": torch.randn(1000)}
    with tidemill.Checkpointer(f"{protocol}://{bucket[1]}/run", keep=1) as ckpt:
        ckpt.save(1, {})
        ckpt.save(2, state)
    assert ckpt.steps() == [2]
    assert_same(ckpt.load(), state)


@pytest.mark.parametrize("abandoned", [True, False])
def test_half_a_file_never_replaces_an_object_in_a_bucket(bucket, abandoned):
    fs, url = bucket[0], f"gs://{bucket[1]}/file"
    tidemill.save("old", url)
    file = ObjectStore(url, {}).create(url)
    file.expect_at_most(10**12)
    assert fs.latest.blocksize == 96 << 20
    file.append(b"half")
    if abandoned:
        file.abandon()
    del file, fs.latest
    gc.collect()
    assert tidemill.load(url) == "old"


def test_secrets_stay_out_of_messages(monkeypatch):
    def refuse(url, **options):
        raise PermissionError(f"{url} refused {options}")

    monkeypatch.setattr(fsspec, "url_to_fs", refuse)
    with pytest.raises(tidemill.Error, match=r"cannot use memory://me@host/run: .* refused") as caught:
        tidemill.Checkpointer("memory://me:hunter2@host/run", storage_options={"token": {"a": "opensesame"}})
    assert "hunter2" not in str(caught.value) and "opensesame" not in str(caught.value)


def test_urls_that_cannot_work_say_why():
    with pytest.raises(tidemill.Error, match="Protocol not known: nonesuch"):
        tidemill.Checkpointer("nonesuch://a")
    with pytest.raises(tidemill.Error, match="caching file system"):
        tidemill.Checkpointer("simplecache::memory://a")


def test_a_missing_package_is_named(monkeypatch):
    entry = {"class": "tidemill_absent_package.FileSystem", "err": "Install absentfs to use it"}
    monkeypatch.setitem(known_implementations, "absent", entry)
    with pytest.raises(tidemill.Error, match="a package is missing: Install absentfs"):
        tidemill.Checkpointer("absent://a")
