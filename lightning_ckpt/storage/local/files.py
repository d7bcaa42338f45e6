"""Durable writes and positioned reads on a mounted filesystem."""

import errno
import fcntl
import mmap
import os
import queue
import threading
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Self

from typing_extensions import override

from lightning_ckpt.storage import protocols

ALIGNMENT = max(4096, mmap.PAGESIZE)  # Direct I/O needs addresses, offsets and lengths that are multiples of this.
_WRITE_SIZE = 64 << 20
_SMALL_FILE = 4 << 20
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class DirectFile(protocols.BufferedFile):
    """Writes a file from page-aligned memory on threads of its own, past the page cache where that is allowed."""

    def __init__(self, path: Path, body: memoryview, threads: int) -> None:
        self._descriptor, self._body, self._queued = os.open(path, _NEW_FILE, 0o666), body, 0
        self._spans: queue.SimpleQueue[tuple[int, int] | None] = queue.SimpleQueue()
        self._errors: list[BaseException] = []
        self._threads: list[threading.Thread] = []
        self._thread_count = threads if len(body) > _SMALL_FILE else 0

    def __enter__(self) -> Self:
        if len(self._body) >= ALIGNMENT:
            self._set_direct(True)
        with suppress(RuntimeError):  # Some Pythons start no thread once the program has ended.
            for _ in range(self._thread_count):
                thread = threading.Thread(target=self._serve, name="lightning_ckpt-disk", daemon=True)
                thread.start()
                self._threads.append(thread)
        return self

    @override
    def write_up_to(self, end: int) -> None:
        while self._queued < (stop := min(end - end % ALIGNMENT, self._queued + _WRITE_SIZE)):
            self._spans.put((self._queued, stop))
            self._queued = stop

    @override
    def finish(self, tail: bytes) -> None:
        self._stop()
        self._spans.put(None)
        self._serve()  # If no thread has been started, this one does all the writing.
        if self._errors:
            raise self._errors[0]
        self._set_direct(False)
        _write_at(self._descriptor, self._queued, self._body[self._queued :])
        _write_at(self._descriptor, len(self._body), memoryview(tail))
        os.fsync(self._descriptor)

    def __exit__(self, error: object, *_: object) -> None:
        self._errors.append(InterruptedError())  # The threads then skip whatever is still queued.
        self._stop()
        os.close(self._descriptor)

    def _stop(self) -> None:
        for _ in self._threads:
            self._spans.put(None)
        while self._threads:
            self._threads.pop().join()

    def _serve(self) -> None:
        for start, stop in iter(self._spans.get, None):
            try:
                if not self._errors:
                    self._write(start, self._body[start:stop])
            except Exception as error:
                self._errors.append(error)

    def _write(self, offset: int, data: memoryview) -> None:
        try:
            _write_at(self._descriptor, offset, data)
        except OSError as error:
            # Filesystems decline with EINVAL. EFAULT is for memory that a driver has mapped.
            if error.errno not in (errno.EINVAL, errno.EFAULT, errno.EOPNOTSUPP):
                raise
            self._set_direct(False)
            _write_at(self._descriptor, offset, data)

    def _set_direct(self, direct: bool) -> None:
        with suppress(OSError) if direct else nullcontext():
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0) * direct)


def _write_at(descriptor: int, offset: int, data: memoryview) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        offset, data = offset + count, data[count:]


class StreamedFile(protocols.StreamedFile):
    """Writes a file in any order. It syncs as it goes, so that the page cache, which a cgroup counts, stays small."""

    is_sequential = False

    def __init__(self, path: Path) -> None:
        self._descriptor, self._unsynced = os.open(path, _NEW_FILE, 0o666), 0

    @override
    def write_at(self, offset: int, data: memoryview) -> None:
        self._unsynced += len(data)
        _write_at(self._descriptor, offset, data)
        if self._unsynced >= 2 * _WRITE_SIZE:
            self._sync()

    def _sync(self) -> None:
        os.fsync(self._descriptor)
        if self._unsynced > _SMALL_FILE and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        self._unsynced = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None:
                self._sync()
        finally:
            os.close(self._descriptor)


def sync_directory(path: Path) -> None:
    """Makes the names in a directory survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # Some network and FUSE mounts cannot do it.
            raise
    finally:
        os.close(descriptor)


def make_directories(path: Path) -> None:
    """Does what `mkdir -p` does, and makes the new names survive a power cut."""
    if not path.is_dir():
        make_directories(path.parent)
        path.mkdir(exist_ok=True)
        sync_directory(path.parent)


class Reader(protocols.Reader):
    """Reads a local file at given offsets, from several threads at once."""

    is_remote = False

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        self.size = os.fstat(self._descriptor).st_size

    @override
    def prefetch(self, offsets: Iterable[int]) -> None:
        pass  # A small read costs little here.

    @override
    def read(self, offset: int, size: int) -> bytes:
        data = bytearray(max(0, min(size, self.size - offset)))
        return bytes(memoryview(data)[: self.read_into(offset, memoryview(data))])

    @override
    def read_into(self, offset: int, view: memoryview) -> int:
        done = 0
        while done < len(view) and (count := os.preadv(self._descriptor, [view[done:]], offset + done)):
            done += count
        return done

    @override
    def close(self) -> None:
        os.close(self._descriptor)
