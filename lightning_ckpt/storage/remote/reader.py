"""Ranged reads of one object in a store."""

import bisect
import errno
import threading
from collections.abc import Iterable
from contextlib import suppress

from typing_extensions import override

from lightning_ckpt.errors import CheckpointError, ReplacedError, StoreError, replaced
from lightning_ckpt.storage import protocols
from lightning_ckpt.storage.remote.clients.base import version_of
from lightning_ckpt.storage.remote.parallel import in_parallel
from lightning_ckpt.storage.remote.url import Url

_NEARBY = 4096  # Fetching a gap of this many bytes costs less than another request.


class Reader(protocols.Reader):
    """Reads an object from several threads at once, with one request for each range.

    All reads are of the version that was opened. If the store no longer has that version, they raise `ReplacedError`.
    """

    is_remote = True

    def __init__(self, url: Url) -> None:
        if not (info := url.info()):
            raise FileNotFoundError(errno.ENOENT, "No such object", str(url))
        self._url, self._version = url, version_of(info)
        self.identity = repr((str(url), self._version))
        self._snapshot = url.attempt("open", lambda: url.client.open(url.key, info))
        self._failure: CheckpointError | None = None
        self._is_over = threading.Event()  # Ends the retries of reads that nobody waits for any more.
        self._fetched: list[tuple[int, bytes]] = []  # These are offsets and their bytes, in rising order.
        if self._snapshot.size is None:  # A web server need not tell the size.
            self._fetched = [(0, url.read_bytes())]
        self.size = len(self._fetched[0][1]) if self._snapshot.size is None else self._snapshot.size

    @override
    def prefetch(self, offsets: Iterable[int]) -> None:
        if self._fetched:
            return
        spans: list[list[int]] = []
        for offset in offsets:
            if not 0 <= offset < self.size:
                continue
            if not spans or offset > spans[-1][1] + _NEARBY:
                spans.append([offset, offset])
            spans[-1][1] = min(self.size, offset + 1024)
        fetched = in_parallel(lambda span: (span[0], self._fetch(*span)), spans)
        self._fetched = self._fetched or fetched

    @override
    def read(self, offset: int, size: int) -> bytes:
        end, fetched = min(offset + size, self.size), self._fetched
        if following := bisect.bisect_right(fetched, offset, key=lambda span: span[0]):
            start, data = fetched[following - 1]
            if end <= start + len(data):
                return data[offset - start : end - start]
        return self._fetch(offset, end) if offset < end else b""

    @override
    def read_into(self, offset: int, view: memoryview) -> int:
        data = self.read(offset, len(view))
        view[: len(data)] = data
        return len(data)

    def _fetch(self, start: int, end: int) -> bytes:
        def request() -> bytes:
            data = self._snapshot.read(start, end)
            if len(data) == self.size != end - start:  # The server knows no ranges, and has sent it all.
                self._fetched, data = [(0, data)], data[start:end]
            if len(data) != end - start:
                raise OSError(f"it sent {len(data)} bytes of {end - start}")
            return data

        if self._failure is None:
            try:
                return self._url.attempt("read", request, self._is_over)
            except (FileNotFoundError, ReplacedError, StoreError) as error:
                explained = self._explain(error)
                self._failure = self._failure or explained
                self._is_over.set()
        raise self._failure

    def _explain(self, error: Exception) -> CheckpointError:
        """Returns the error to raise for a failed read.

        Stores refuse a read of a replaced version in many ways, so this looks up whether the version has changed.
        """
        if isinstance(error, StoreError):
            is_replaced = False
            with suppress(StoreError):
                is_replaced = self._failure is None and self._url.version() != self._version
            if not is_replaced:
                return error
        return replaced(self._url)

    @override
    def close(self) -> None:
        self._is_over.set()
        self._snapshot.close()
        # Zip parsers report a failed read as damage, which would make a resume fall back to an older checkpoint.
        # Raising the read's failure again here replaces that wrong report.
        if self._failure is not None:
            raise self._failure
