"""S3 and compatible stores, through botocore. docs/object-storage.md says why not obstore, s3fs or boto3.

The options have the names that s3fs uses, so that the `storage_options` which people already have work here.
"""

import base64
import hashlib
import itertools
import os
import re
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, cast

import fsspec.config

from tidemill._core import Error
from tidemill._storage.backend import Download, Entry, Retry
from tidemill._storage.s3_upload import CONNECTIONS, LARGEST_PART, S3Upload

try:
    import botocore.config
    import botocore.exceptions
    import botocore.parsers
    import botocore.session
    import urllib3.exceptions
    from botocore.exceptions import ClientError
except ImportError:
    raise Error("S3 needs botocore: pip install 'tidemill[s3]'") from None

_SMALLEST_PART = 5 << 20
_USUAL_PART = 16 << 20
# Opening an object fetches this much of its end, where the index is. Small objects take just that request.
_TAIL_BYTES = 64 << 10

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
_TRANSIENT_CODES = {
    *("BadDigest", "IncompleteBody", "InternalError", "OperationAborted", "RequestTimeout", "SlowDown"),
    "XAmzContentSHA256Mismatch",
}
_TRANSIENT_ERRORS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    botocore.parsers.ResponseParserError,
    urllib3.exceptions.HTTPError,
)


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
        self._part_bytes = self._options.get("part_bytes", _USUAL_PART)
        if not isinstance(self._part_bytes, int) or not _SMALLEST_PART <= self._part_bytes <= LARGEST_PART:
            raise Error(f"part_bytes must be a whole number from 5 MiB to 5 GiB; found {self._part_bytes!r}")
        self.extra = dict(self._options.get("s3_additional_kwargs") or {})
        if self._options.get("requester_pays"):
            self.extra["RequestPayer"] = "requester"
        self._mutex = threading.Lock()
        self._clients: dict[int, Any] = {}  # By process: a forked child must not share the connections.

    def _client(self) -> Any:
        with self._mutex:
            if os.getpid() not in self._clients:
                self._clients[os.getpid()] = _connect(self._bucket, self._options)
            return self._clients[os.getpid()]

    def call(self, method: str, **arguments: Any) -> Any:
        """Makes one request. For a listing it makes one for each page, and joins the pages."""
        client = self._client()
        operation = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method])
        extra = {name: value for name, value in self.extra.items() if name in operation.input_shape.members}
        if client.can_paginate(method):
            pages = client.get_paginator(method).paginate(Bucket=self._bucket, **{**extra, **arguments})
            return pages.build_full_result()
        if "Body" in arguments and not self._botocore_adds_checksums(client):
            digest = hashlib.md5(arguments["Body"], usedforsecurity=False).digest()
            extra["ContentMD5"] = base64.b64encode(digest).decode()
        return getattr(client, method)(Bucket=self._bucket, **{**extra, **arguments})

    def _botocore_adds_checksums(self, client: Any) -> bool:
        always: bool = client.meta.config.request_checksum_calculation == "when_supported"
        return always or "ChecksumAlgorithm" in self.extra

    def is_transient(self, error: Exception) -> bool:
        if isinstance(error, ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            return status in (408, 429, 500, 502, 503, 504) or _code(error) in _TRANSIENT_CODES
        return isinstance(error, _TRANSIENT_ERRORS)

    def create(self, path: str, retry: Retry) -> S3Upload:
        return S3Upload(self, _key(path), self._part_bytes, retry)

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

    def modified(self, path: str) -> datetime | None:
        return cast(datetime, self.call("head_object", Key=_key(path))["LastModified"])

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
        if not self.abort_uploads(prefix, rf"{re.escape(prefix)}rank-\d+(\.[0-9a-f]{{16}})?\.tide"):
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


def _key(path: str) -> str:
    return path.partition("://")[2].partition("/")[2]


def _session(bucket: str, profile: str | None) -> Any:
    """GCS and others reject botocore's default checksums, so `call` sends Content-MD5 in their place.

    Only the defaults change: a setting in the options, the environment or the AWS config file still wins.
    """
    known = botocore.session.Session.SESSION_VARIABLES
    names = ("request_checksum_calculation", "response_checksum_validation")
    defaults = {name: (*known[name][:2], "when_required", None) for name in names}
    is_directory_bucket = bucket.endswith("--x-s3")  # S3 Express, which takes no MD5.
    return botocore.session.Session(None if is_directory_bucket else defaults, profile=profile)


def _connect(bucket: str, options: dict[str, Any]) -> Any:
    arguments = {to: options[name] for name, to in _CLIENT_OPTIONS.items() if options.get(name) is not None}
    config = {
        "connect_timeout": 10,
        "max_pool_connections": 2 * CONNECTIONS,
        # Ours are used instead, because they also cover a download that breaks half way.
        "retries": {"total_max_attempts": 1},
        **({"signature_version": botocore.UNSIGNED} if options.get("anon") else {}),
        **(options.get("config_kwargs") or {}),
    }
    return _session(bucket, options.get("profile")).create_client(
        "s3", config=botocore.config.Config(**config), **{**arguments, **(options.get("client_kwargs") or {})}
    )
