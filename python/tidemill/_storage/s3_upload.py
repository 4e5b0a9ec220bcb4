"""One object on its way to S3: a single PUT if it is small, and otherwise parts on several connections."""

import io
import re
import threading
import uuid
from collections import deque
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from tidemill._core import Error
from tidemill._storage.backend import MOST_PARTS, Retry, least_part_bytes

if TYPE_CHECKING:
    from tidemill._storage.s3_backend import S3Backend

CONNECTIONS = 8
LARGEST_PART = 5 << 30
# For the parts that are being sent and the one that is being filled.
_MEMORY_BYTES = 4 << 30
# Another process may be writing the same single file, so its upload is left alone until this age.
_ORPHAN_AGE = timedelta(days=1)
# In an object's metadata: tells which upload made it.
_MARK = "tidemill-upload"


def parts_in_flight(part_bytes: int) -> int:
    return max(2, min(CONNECTIONS, _MEMORY_BYTES // part_bytes - 1))


class S3Upload:
    """All parts but the last have one size, as R2 demands."""

    def __init__(self, backend: "S3Backend", key: str, part_bytes: int, retry: Retry) -> None:
        self._backend, self._key, self._part_bytes, self._retry = backend, key, part_bytes, retry
        self._id: str | None = None
        self._mark = uuid.uuid4().hex
        self._filling = io.BytesIO()
        self._flying: deque[Future[dict[str, Any]]] = deque()
        self._landed: list[dict[str, Any]] = []

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._retry(lambda: self._backend.call(method, Key=self._key, **arguments))

    def expect_at_most(self, size: int) -> None:
        self._part_bytes = min(max(self._part_bytes, least_part_bytes(size)), LARGEST_PART)

    def append(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            if room := self._part_bytes - self._filling.tell():
                self._filling.write(rest[:room])
                rest = rest[room:]
            else:
                self._send()

    def _take(self) -> bytes:
        filled, self._filling = self._filling, io.BytesIO()
        return filled.getvalue()  # The buffer itself, not a copy.

    def _begin(self) -> str:
        self._retry(lambda: self._backend.abort_uploads(self._key, re.escape(self._key), _ORPHAN_AGE))
        metadata = {**self._backend.extra.get("Metadata", {}), _MARK: self._mark}
        return str(self._call("create_multipart_upload", Metadata=metadata)["UploadId"])

    def _send(self) -> None:
        number = len(self._landed) + len(self._flying) + 1
        if number > MOST_PARTS:
            raise Error(f"it needs more than {MOST_PARTS:,} parts; split the state among more files or ranks")
        self._id = self._id or self._begin()
        self._land(leave=parts_in_flight(self._part_bytes) - 1)
        body = self._take()
        try:
            self._flying.append(self._start_part(number, body))
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            self._land(leave=0)
            self._landed.append(self._put_part(number, body))

    def _start_part(self, number: int, body: bytes) -> Future[dict[str, Any]]:
        """Not in a pool, whose threads Python joins at exit even if the store hangs."""
        part: Future[dict[str, Any]] = Future()

        def put() -> None:
            try:
                part.set_result(self._put_part(number, body))
            except BaseException as error:
                part.set_exception(error)

        threading.Thread(target=put, name="tidemill-upload", daemon=True).start()
        return part

    def _put_part(self, number: int, body: bytes) -> dict[str, Any]:
        response = self._call("upload_part", UploadId=self._id, PartNumber=number, Body=body)
        part = {"PartNumber": number, "ETag": response["ETag"]}
        # An upload that names an algorithm must list each part's checksum when it completes.
        if algorithm := self._backend.extra.get("ChecksumAlgorithm"):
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
        self._retry(self._complete)

    def _complete(self) -> None:
        """If only the reply is lost, the object is there, and a second try is told "no such upload"."""
        upload = {"Key": self._key, "UploadId": self._id, "MultipartUpload": {"Parts": self._landed}}
        try:
            self._backend.call("complete_multipart_upload", **upload)
        except Exception:
            if not self._is_published():
                raise

    def _is_published(self) -> bool:
        try:
            metadata = self._backend.call("head_object", Key=self._key)["Metadata"]
        except Exception as error:
            if self._backend.is_transient(error):
                raise
            return False
        return self._mark in metadata.values()  # Stores change the case of the names.

    def abandon(self) -> None:
        self._take()
        wait(self._flying)
        if self._id is not None:  # One try: if the store is down, the next save clears it.
            self._backend.call("abort_multipart_upload", Key=self._key, UploadId=self._id)
