"""Writes new objects to a store, from front to back. An object appears whole, or not at all."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

from typing_extensions import override

from lightning_ckpt.errors import CheckpointError, StoreError
from lightning_ckpt.storage.names import new_id
from lightning_ckpt.storage.protocols import BufferedFile, StreamedFile
from lightning_ckpt.storage.remote.clients.base import Parts, Views, require_parts
from lightning_ckpt.storage.remote.parallel import REQUESTS
from lightning_ckpt.storage.remote.retries import failure
from lightning_ckpt.storage.remote.url import Url

PART_SIZE = 16 << 20
# S3 allows 10,000 parts. The margin is for a file's tail, whose size is not known when the upload starts.
_MAX_PARTS = 9000

_log = logging.getLogger("lightning_ckpt")


class HeldUrl(Url):
    """Names an object that does not appear when it has been written, but only on `upload.complete()`.

    Attributes:
        temporary: Where the bytes wait, in a store that cannot hold an upload back.
        upload: The upload that is waiting to be completed, once the object has been written.
    """

    def __init__(self, url: Url, temporary: Url) -> None:
        self.text, self.client, self.key = url.text, url.client, url.key
        self.temporary = temporary
        self.upload: Upload | None = None


class Upload(BufferedFile, StreamedFile, ABC):
    """An upload that serves as a `BufferedFile` or a `StreamedFile`.

    `body` must not change until the upload has ended, since it is sent without a copy.
    """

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
        """Makes sure that the store holds all that was sent, and makes the object appear under its name."""

    @abstractmethod
    def abort(self) -> None:
        """Deletes whatever has been sent and is not yet the object. It may be called again, and after `complete`."""


def start_upload(url: Url, size: int, threads: int = 1, body: memoryview | None = None) -> Upload:
    """Starts an object of about `size` bytes. If `body` is given, the object is written from that memory."""
    body = memoryview(b"") if body is None else body
    scratch = url.temporary if isinstance(url, HeldUrl) else url.parent / f".tmp-{new_id()}"
    failed = threading.Event()  # Once one part has failed for good, the others need not be retried.
    parts = url.client.parts(url.key, scratch.key, partial(url.attempt, "write", cancelled=failed))
    if parts is None:
        return _Stream(url, body)
    part_size = max(PART_SIZE, -(-size // _MAX_PARTS))
    return _Multipart(url, body, parts, part_size=part_size, threads=max(threads, REQUESTS), failed=failed)


class _Multipart(Upload):
    """Cuts an object into parts, and sends several at once. docs/benchmarks.md compares it with other clients."""

    def __init__(
        self, url: Url, body: memoryview, parts: Parts, *, part_size: int, threads: int, failed: threading.Event
    ) -> None:
        super().__init__(url, body)
        self._parts, self._part_size, self._failed = parts, part_size, failed
        self._pool, self._room = ThreadPoolExecutor(threads, "lightning_ckpt-store"), threading.Semaphore(threads)
        self._waiting: Views = []  # These make up the next part.
        self._waiting_size = 0
        self._sent_sizes: list[int] = []
        self._failures: list[BaseException] = []

    @override
    def _append(self, data: memoryview) -> None:
        while data:
            if self._waiting_size == self._part_size:
                self._send()
            self._waiting.append(piece := data[: self._part_size - self._waiting_size])
            self._waiting_size, data = self._waiting_size + len(piece), data[len(piece) :]

    def _send(self) -> None:
        if not self._sent_sizes:
            self._parts.begin()
        self._room.acquire()
        if self._failures:
            raise self._failures[0]
        count = len(self._sent_sizes)
        self._pool.submit(self._send_part, partial(self._parts.send, count + 1, count * self._part_size, self._waiting))
        self._sent_sizes.append(self._waiting_size)
        self._waiting, self._waiting_size = [], 0

    def _send_part(self, send: Callable[[], None]) -> None:
        try:
            send()
        except BaseException as error:
            self._failures.append(error)
            self._failed.set()
        finally:
            self._room.release()

    @override
    def _flush(self) -> None:
        if not self._sent_sizes:  # The object is small, so one request will do.
            self._waiting = [memoryview(b"".join(self._waiting))]
            return
        self._send()
        self._pool.shutdown()
        if self._failures:
            raise self._failures[0]

    @override
    def complete(self) -> None:
        if not self._sent_sizes:
            self._parts.put(self._waiting)
            return
        self._parts.join(self._sent_sizes)
        try:
            self._parts.discard()
        except StoreError as error:
            _log.warning("lightning_ckpt: the object is whole, but its parts are left beside it. %s", error)

    @override
    def abort(self) -> None:
        self._failed.set()
        self._pool.shutdown(cancel_futures=True)
        self._parts.discard()


class _Stream(Upload):
    """Writes through fsspec's own file. Some stores show that at once, so a held object gets another name at first."""

    def __init__(self, url: Url, body: memoryview) -> None:
        super().__init__(url, body)
        self._written_to = written_to = url.temporary if isinstance(url, HeldUrl) else url
        self._is_complete = False
        # The object's own directory is made now too. A failure in `complete` would leave open whether it has appeared.
        for directory in dict.fromkeys([written_to.parent.key, url.parent.key]):
            url.attempt("make room for", partial(url.client.make_directory, directory))
        self._file = written_to.attempt("write", self._open)

    def _open(self) -> Any:
        with self._url.client.turn() as fs:
            return fs.open(self._written_to.key, "wb")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A stream cannot be taken up again where it has failed, so only its own client retries it."""
        try:
            with self._url.client.turn():
                yield
        except Exception as error:
            raise failure(f"write {self._url}", error) from error

    @override
    def _append(self, data: memoryview) -> None:
        for start in range(0, len(data), PART_SIZE):
            with self._writing():
                self._file.write(data[start : start + PART_SIZE])

    @override
    def _flush(self) -> None:
        with self._writing():
            self._file.close()

    @override
    def complete(self) -> None:
        if (url := self._url) != (written_to := self._written_to):
            if url.is_dir():  # A move would put the file inside it.
                raise CheckpointError("this store cannot put a file in place of a directory. Use another name.")
            url.attempt("write", lambda: require_parts([written_to.info().get("size")], [self._size]))
            url.attempt("publish", partial(url.client.move, written_to.key, url.key))
        self._is_complete = True

    @override
    def abort(self) -> None:
        if not self._is_complete:
            with suppress(StoreError):
                self._flush()
            self._written_to.unlink()
