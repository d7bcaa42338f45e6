"""Writes new objects to a store, from front to back. An object appears whole, or not at all."""

import io
import threading
from abc import ABC, abstractmethod
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Self

from typing_extensions import override

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.storage.names import new_id
from lightning_ckpt.storage.protocols import BufferedFile, StreamedFile
from lightning_ckpt.storage.remote.url import REQUESTS, Url

PART_SIZE = 16 << 20
_MAX_PARTS = 9000  # S3 takes 10,000, and a file's size is known only without its tail.
_PATIENCE = 300.0  # One request gets this many seconds. A peer that stops reading trips no other timeout.


class HeldUrl(Url):
    """Names an object that does not appear when it has been written, but only on `upload.complete()`.

    Attributes:
        temporary: Where the bytes wait, in a store that cannot hold an upload back.
        upload: The upload that is waiting to be completed, once the object has been written.
    """

    def __init__(self, text: str, temporary: Url) -> None:
        super().__init__(text)
        self.temporary = temporary
        self.upload: Upload | None = None


class Upload(BufferedFile, StreamedFile, ABC):
    """Stands in for either kind of local file. `body` stays as it is until the end, and is never copied."""

    is_sequential = True

    def __init__(self, url: Url, body: memoryview) -> None:
        self._url, self._body, self._size = url, body, 0

    @override
    def write_up_to(self, end: int) -> None:
        self._append(self._body[self._size : end])
        self._size = end

    @override
    def finish(self, tail: bytes) -> None:
        self.write_up_to(len(self._body))
        self.write_at(self._size, memoryview(tail))

    @override
    def write_at(self, offset: int, data: memoryview) -> None:
        assert offset == self._size
        for start in range(0, len(data), PART_SIZE):
            self._append(memoryview(bytes(data[start : start + PART_SIZE])))  # The caller may reuse its memory.
        self._size += len(data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        is_done = False
        try:
            if error is None:
                self._flush()
                if isinstance(self._url, HeldUrl):
                    self._url.upload = self
                else:
                    self.complete()
                is_done = True
        finally:
            self._body = memoryview(b"")
            if not is_done:
                with suppress(Exception):
                    self.abort()

    @abstractmethod
    def _append(self, data: memoryview) -> None:
        """Adds bytes to the object. They stay unchanged until `_flush` returns, so they need not be copied."""

    @abstractmethod
    def _flush(self) -> None:
        """Sends all that can be sent without making the object appear."""

    @abstractmethod
    def complete(self) -> None:
        """Makes the object appear under its name."""

    @abstractmethod
    def abort(self) -> None:
        """Deletes whatever has been sent."""


def start_upload(url: Url, size: int, threads: int = 1, body: memoryview | None = None) -> Upload:
    """Starts an object of about `size` bytes. If `body` is given, the object is written from that memory."""
    body = memoryview(b"") if body is None else body
    return _Multipart(url, body, size, max(threads, REQUESTS)) if url.is_s3 else _Stream(url, body)


def abort_uploads_under(url: Url, before: float) -> None:
    """Aborts the multipart uploads under a name that were started before the given time.

    S3 keeps the parts of an upload that was neither completed nor aborted, and shows them in no ordinary listing.
    """
    if url.is_s3:
        bucket, key, _ = url.fs.split_path(url.key)
        call = partial(url.fs.call_s3, Bucket=bucket)
        for upload in url.attempt("list", partial(call, "list_multipart_uploads", Prefix=key)).get("Uploads", ()):
            if f"{upload['Key']}/".startswith(f"{key}/") and upload["Initiated"].timestamp() < before:
                abort = partial(call, "abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])
                url.attempt("delete", abort)


class _Stream(Upload):
    """Writes through fsspec's own file. Some stores show that at once, so a held object gets another name at first."""

    def __init__(self, url: Url, body: memoryview) -> None:
        super().__init__(url, body)
        self._written_to = written_to = url.temporary if isinstance(url, HeldUrl) else url
        written_to.attempt("make room for", lambda: written_to.fs.makedirs(written_to.parent.key, exist_ok=True))
        self._file = written_to.attempt("write", lambda: written_to.fs.open(written_to.key, "wb"))

    @override
    def _append(self, data: memoryview) -> None:
        for start in range(0, len(data), PART_SIZE):
            self._file.write(data[start : start + PART_SIZE])

    @override
    def _flush(self) -> None:
        self._file.close()

    @override
    def complete(self) -> None:
        if (url := self._url) != self._written_to:
            if url.is_dir():  # A move would put the file inside it.
                raise CheckpointError("this store cannot put a file in place of a directory. Use another name.")
            url.attempt("publish", lambda: url.fs.mv(self._written_to.key, url.key))

    @override
    def abort(self) -> None:
        self._file.close()
        self._written_to.unlink()


class _Multipart(Upload):
    """Uploads to S3 in parallel parts. s3fs's own upload copies each part, and cannot put off its last step."""

    def __init__(self, url: Url, body: memoryview, size: int, threads: int) -> None:
        super().__init__(url, body)
        self._part_size, self._token = max(PART_SIZE, -(-size // _MAX_PARTS)), new_id()
        self._pool, self._room = ThreadPoolExecutor(threads, "lightning_ckpt-store"), threading.Semaphore(threads)
        self._id: str | None = None
        self._waiting: list[memoryview] = []  # These make up the next part.
        self._waiting_size = 0
        self._parts: list[Future[dict[str, Any]]] = []
        self._failure: BaseException | None = None

    @override
    def _append(self, data: memoryview) -> None:
        while data:
            if self._waiting_size == self._part_size:
                self._send()
            self._waiting.append(piece := data[: self._part_size - self._waiting_size])
            self._waiting_size, data = self._waiting_size + len(piece), data[len(piece) :]

    def _send(self) -> None:
        self._id = self._id or self._call("create_multipart_upload", Metadata={"upload": self._token})["UploadId"]
        self._room.acquire()
        if self._failure is not None:
            raise self._failure
        views, self._waiting, self._waiting_size = self._waiting, [], 0
        self._parts.append(self._pool.submit(self._send_part, len(self._parts) + 1, views))

    def _send_part(self, number: int, views: list[memoryview]) -> dict[str, Any]:
        try:
            answer = self._call("upload_part", views, UploadId=self._id, PartNumber=number)
            return {"PartNumber": number, "ETag": answer["ETag"]}
        except BaseException as error:
            self._failure = error
            raise
        finally:
            self._room.release()

    @override
    def _flush(self) -> None:
        if self._id is None:  # The object is small, so one request will do.
            self._waiting = [memoryview(b"".join(self._waiting))]
            return
        self._send()
        self._pool.shutdown()
        if self._failure is not None:
            raise self._failure

    @override
    def complete(self) -> None:
        if self._id is None:
            self._call("put_object", self._waiting)
            return
        parts = [part.result() for part in self._parts]
        try:
            self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts})
        except OSError:  # An attempt whose answer was lost may have completed it.
            if self._call("head_object")["Metadata"].get("upload") != self._token:
                raise
        self._id = None

    @override
    def abort(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self._id is not None:
            bucket, key, _ = self._url.fs.split_path(self._url.key)
            self._url.fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=self._id)

    def _call(self, method: str, views: list[memoryview] | None = None, **options: Any) -> Any:
        bucket, key, _ = self._url.fs.split_path(self._url.key)

        def request() -> Any:
            body = {} if views is None else {"Body": _Body(views), "ContentLength": sum(map(len, views))}
            return self._url.fs.call_s3(method, Bucket=bucket, Key=key, timeout=_PATIENCE, **options, **body)

        return self._url.attempt("write", request)


class _Body(io.RawIOBase):
    """Presents several views as one file, which is what the S3 client reads a request's body from."""

    def __init__(self, views: list[memoryview]) -> None:
        self._views, self._size = views, sum(map(len, views))
        self._position = 0
        self.seek(0)

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = skip = offset + (self._position if whence == io.SEEK_CUR else self._size * (whence // 2))
        self._rest = deque(self._views)
        while self._rest and skip >= len(self._rest[0]):
            skip -= len(self._rest.popleft())
        if self._rest:
            self._rest[0] = self._rest[0][skip:]
        return self._position

    @override
    def read(self, size: int | None = -1) -> bytes:
        pieces, wanted = [], self._size if size is None or size < 0 else size
        while self._rest and wanted:
            view = self._rest.popleft()
            if len(view) > wanted:
                self._rest.appendleft(view[wanted:])
            pieces.append(piece := view[:wanted])
            wanted, self._position = wanted - len(piece), self._position + len(piece)
        return b"".join(pieces)

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True
