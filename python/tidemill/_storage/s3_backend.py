"""S3 and compatible stores, through botocore. docs/object-storage.md says why not obstore, s3fs or boto3.

The options have the names that s3fs uses, so that the `storage_options` which people already have work here.
"""

import itertools
import os
import re
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import fsspec.config

from tidemill._core import Error
from tidemill._storage.backend import Download, Entry, Retry

try:
    import botocore.config
    import botocore.exceptions
    import botocore.parsers
    import botocore.session
    import urllib3.exceptions
    from botocore.exceptions import ClientError
except ImportError:
    raise Error("S3 needs botocore: pip install 'tidemill[s3]'") from None

MOST_PARTS = 10_000
_SMALLEST_PART = 5 << 20
_LARGEST_PART = 5 << 30
_FIRST_PART = 16 << 20
_PARTS_PER_SIZE = 1000
_CONNECTIONS = 8
_MOST_BYTES_IN_FLIGHT = 128 << 20
# Opening an object fetches this much of its end, where the index is. Small objects take just that request.
_TAIL_BYTES = 64 << 10
# Another process may be writing the same single file, so its upload is left alone until this age.
_ORPHAN_AGE = timedelta(days=1)

_CLIENT_OPTIONS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "endpoint_url",
    "use_ssl": "use_ssl",
}
_OPTIONS = {
    *_CLIENT_OPTIONS,
    *("anon", "client_kwargs", "config_kwargs", "part_bytes", "profile", "requester_pays"),
    "s3_additional_kwargs",
}
_TRANSIENT_CODES = ("RequestTimeout", "SlowDown", "BadDigest", "IncompleteBody", "InternalError")
_TRANSIENT_ERRORS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    botocore.parsers.ResponseParserError,
    urllib3.exceptions.HTTPError,
)


def part_size(first: int, number: int) -> int:
    """A file's length is unknown until its end, so parts grow: 10,000 of them hold over 5 TiB."""
    return min(first << (number - 1) // _PARTS_PER_SIZE, _LARGEST_PART)


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code"))


class S3Backend:
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        if unknown := sorted(options.keys() - _OPTIONS):
            known = ", ".join(sorted({*_OPTIONS, "retry_seconds"}))
            raise Error(f"S3 has no storage option {unknown[0]!r}; it has {known}")
        self._options = {**fsspec.config.conf.get("s3", {}), **options}
        self._bucket = url.partition("://")[2].partition("/")[0]
        if not self._bucket or "@" in self._bucket:
            raise Error("expected s3://BUCKET/PATH; keys go in storage_options or the environment")
        self._first_part = self._options.get("part_bytes", _FIRST_PART)
        if not isinstance(self._first_part, int) or not _SMALLEST_PART <= self._first_part <= _LARGEST_PART:
            raise Error(f"part_bytes must be a whole number from 5 MiB to 5 GiB; found {self._first_part!r}")
        self._extra = dict(self._options.get("s3_additional_kwargs") or {})
        if self._options.get("requester_pays"):
            self._extra["RequestPayer"] = "requester"
        self.checksum_algorithm = self._extra.get("ChecksumAlgorithm")
        self._mutex = threading.Lock()
        self._clients: dict[int, Any] = {}  # By process: a forked child must not share the connections.

    def _client(self) -> Any:
        with self._mutex:
            if os.getpid() not in self._clients:
                self._clients[os.getpid()] = _connect(self._options)
            return self._clients[os.getpid()]

    def call(self, method: str, **arguments: Any) -> Any:
        """Makes one request. For a listing it makes one for each page, and joins the pages."""
        client = self._client()
        operation = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method])
        extra = {name: value for name, value in self._extra.items() if name in operation.input_shape.members}
        if client.can_paginate(method):
            pages = client.get_paginator(method).paginate(Bucket=self._bucket, **{**extra, **arguments})
            return pages.build_full_result()
        return getattr(client, method)(Bucket=self._bucket, **{**extra, **arguments})

    def is_transient(self, error: Exception) -> bool:
        if isinstance(error, ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            return status in (408, 429, 500, 502, 503, 504) or _code(error) in _TRANSIENT_CODES
        return isinstance(error, _TRANSIENT_ERRORS)

    def create(self, path: str, retry: Retry) -> "_Upload":
        return _Upload(self, _key(path), self._first_part, retry)

    def open(self, path: str) -> Download:
        # Not HEAD, whose answer has no body to tell a missing bucket from a missing object.
        try:
            response = self._get(path, Range=f"bytes=-{_TAIL_BYTES}")
        except ClientError as error:
            if _code(error) == "InvalidRange":
                return Download(0, lambda offset, size: b"")
            raise
        tail: bytes = response["Body"].read()
        total = int(response.get("ContentRange", f"/{len(tail)}").rpartition("/")[2])
        etag = response["ETag"]

        def read(offset: int, size: int) -> bytes:
            if (start := offset - (total - len(tail))) >= 0:
                return tail[start : start + size]
            body = self._get(path, Range=f"bytes={offset}-{offset + size - 1}", IfMatch=etag)["Body"]
            data: bytes = body.read()
            return data

        return Download(total, read)

    def _get(self, path: str, **arguments: str) -> Any:
        try:
            return self.call("get_object", Key=_key(path), **arguments)
        except ClientError as error:
            if _code(error) == "NoSuchKey":
                raise FileNotFoundError(path) from None
            if _code(error) == "PreconditionFailed":
                raise Error("it was replaced while it was being read") from None
            raise

    def list(self, folder: str) -> list[Entry]:
        prefix = f"{_key(folder)}/".removeprefix("/")
        found = self.call("list_objects_v2", Prefix=prefix, Delimiter="/")
        entries = [(each["Prefix"][len(prefix) : -1], True, 0) for each in found.get("CommonPrefixes", ())]
        entries += [(each["Key"][len(prefix) :], False, each["Size"]) for each in found.get("Contents", ())]
        # Consoles make an object with no name of its own to show an empty folder.
        return [entry for entry in entries if entry[0]]

    def make_folder(self, folder: str) -> None:
        pass

    def remove_file(self, path: str) -> None:
        self.call("delete_object", Key=_key(path))

    def remove_folder(self, folder: str) -> bool:
        prefix = f"{_key(folder)}/"
        if not self.abort_uploads(prefix, rf"{re.escape(prefix)}rank-\d+\.tide"):
            # MinIO lists uploads only by their whole key.
            for rank in itertools.count():
                key = f"{prefix}rank-{rank}.tide"
                if not self.abort_uploads(key, re.escape(key)):
                    break
        return not self.list(folder)

    def abort_uploads(self, prefix: str, pattern: str, age: timedelta | None = None) -> bool:
        """Frees the parts that a killed writer left, which are billed unseen. Tells if there were any."""
        found = False
        with suppress(ClientError):  # Many roles may write but not list uploads.
            for upload in self.call("list_multipart_uploads", Prefix=prefix).get("Uploads", ()):
                old = age is None or datetime.now(UTC) - upload["Initiated"] > age
                if old and re.fullmatch(pattern, upload["Key"]):
                    found = True
                    with suppress(ClientError):  # Its own writer may just have aborted it.
                        self.call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])
        return found


class _Upload:
    """One PUT for a small object, and otherwise parts on several connections, with few of them in memory."""

    def __init__(self, backend: S3Backend, key: str, first_part: int, retry: Retry) -> None:
        self._backend, self._key, self._first_part, self._retry = backend, key, first_part, retry
        self._id: str | None = None
        self._filling: list[memoryview] = []
        self._filled = 0
        self._flying: deque[Future[dict[str, Any]]] = deque()
        self._landed: list[dict[str, Any]] = []
        self._pool = ThreadPoolExecutor(_CONNECTIONS, thread_name_prefix="tidemill-upload")

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._retry(lambda: self._backend.call(method, Key=self._key, **arguments))

    def _next_number(self) -> int:
        return len(self._landed) + len(self._flying) + 1

    def append(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            if room := part_size(self._first_part, self._next_number()) - self._filled:
                self._filling.append(rest[:room])
                self._filled += len(self._filling[-1])
                rest = rest[room:]
            else:
                self._send()

    def _take(self) -> bytes:
        body = b"".join(self._filling)
        self._filling, self._filled = [], 0
        return body

    def _send(self) -> None:
        number = self._next_number()
        if number > MOST_PARTS:
            raise Error(f"it needs more than {MOST_PARTS} parts; raise the storage option part_bytes")
        if self._id is None:
            self._retry(lambda: self._backend.abort_uploads(self._key, re.escape(self._key), _ORPHAN_AGE))
            self._id = self._call("create_multipart_upload")["UploadId"]
        most = min(_CONNECTIONS, max(1, _MOST_BYTES_IN_FLIGHT // part_size(self._first_part, number)))
        self._land(leave=most - 1)
        body = self._take()
        try:
            self._flying.append(self._pool.submit(self._put_part, number, body))
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            self._land(leave=0)
            self._landed.append(self._put_part(number, body))

    def _put_part(self, number: int, body: bytes) -> dict[str, Any]:
        response = self._call("upload_part", UploadId=self._id, PartNumber=number, Body=body)
        part = {"PartNumber": number, "ETag": response["ETag"]}
        # An upload that names an algorithm must list each part's checksum when it completes.
        if algorithm := self._backend.checksum_algorithm:
            part[f"Checksum{algorithm}"] = response[f"Checksum{algorithm}"]
        return part

    def _land(self, leave: int) -> None:
        while len(self._flying) > leave:
            self._landed.append(self._flying.popleft().result())

    def finish(self) -> None:
        if self._id is None:
            self._call("put_object", Body=self._take())
            return
        self._send()
        self._land(leave=0)
        self._pool.shutdown()
        self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": self._landed})

    def abandon(self) -> None:
        self._filling.clear()
        self._pool.shutdown(cancel_futures=True)
        if self._id is not None:  # One try: if the store is down, the next save clears it.
            self._backend.call("abort_multipart_upload", Key=self._key, UploadId=self._id)


def _key(path: str) -> str:
    return path.partition("://")[2].partition("/")[2]


def _connect(options: dict[str, Any]) -> Any:
    arguments = {to: options[name] for name, to in _CLIENT_OPTIONS.items() if options.get(name) is not None}
    config = {
        "connect_timeout": 10,
        "max_pool_connections": 2 * _CONNECTIONS,
        # Ours are used instead, because they also cover a download that breaks half way.
        "retries": {"total_max_attempts": 1},
        **({"signature_version": botocore.UNSIGNED} if options.get("anon") else {}),
        **(options.get("config_kwargs") or {}),
    }
    return botocore.session.Session(profile=options.get("profile")).create_client(
        "s3", config=botocore.config.Config(**config), **{**arguments, **(options.get("client_kwargs") or {})}
    )
