"""Durable writes and positioned reads on a mounted filesystem."""

import errno
import fcntl
import os
import queue
import re
import shutil
import threading
from contextlib import nullcontext, suppress
from pathlib import Path, PosixPath
from typing import Self

from typing_extensions import override

from lightning_ckpt.storage import protocols
from lightning_ckpt.storage.local.page_cache import ALIGNMENT, DirectReads

_WRITE_SIZE = 64 << 20
_SMALL_FILE = 4 << 20
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)
# Only for a directory do these mean the same. For a file, they may say that a mounted bucket has refused the upload.
_CANNOT_SYNC_DIRECTORY = (errno.EACCES, errno.EPERM, errno.EBADF, errno.EISDIR)


class SequentialPath(PosixPath):
    """A path on a mount whose files must be written in order. The paths that derive from it have its class too.

    A transaction hands out such paths, so that every writer learns of the restriction, even the writer process.
    """


class DirectFile(protocols.BufferedFile):
    """Writes a file from page-aligned memory on its own threads, with direct I/O where the mount allows it."""

    is_sequential = False

    def __init__(self, path: Path, body: memoryview, threads: int) -> None:
        self._descriptor, self._body, self._queued = os.open(path, _NEW_FILE, 0o666), body, 0
        self._spans: queue.SimpleQueue[tuple[int, int] | None] = queue.SimpleQueue()
        self._errors: list[BaseException] = []
        self._threads: list[threading.Thread] = []
        self._thread_count = threads if len(body) > _SMALL_FILE else 0
        self._rewrites: list[tuple[int, bytes]] = []
        self._span_taken = threading.Condition()
        self._span_count = 0
        self._done: list[int] = []  # The start of each span that has been written, has failed or was skipped.

    def __enter__(self) -> Self:
        if len(self._body) >= ALIGNMENT:
            self._set_direct(True)
        with suppress(RuntimeError):  # Some Pythons start no thread once the program has ended.
            for _ in range(self._thread_count):
                thread = threading.Thread(target=self._serve, name="lightning_ckpt-disk", daemon=True)
                thread.start()
                self._threads.append(thread)
        return self

    @property
    @override
    def is_busy(self) -> bool:
        return bool(self._threads) and len(self._done) < self._span_count

    @override
    def write_up_to(self, end: int) -> None:
        while self._queued < (stop := min(end - end % ALIGNMENT, self._queued + _WRITE_SIZE)):
            self._spans.put((self._queued, stop))
            self._queued, self._span_count = stop, self._span_count + 1

    @override
    def wait_for_empty_queue(self) -> None:
        with self._span_taken:
            self._span_taken.wait_for(lambda: not self._threads or self._spans.empty())

    @override
    def rewrite(self, offset: int, data: bytes) -> None:
        self._rewrites.append((offset, data))

    @override
    def finish(self, tail: bytes) -> None:
        self._stop()
        self._spans.put(None)
        self._serve()  # If no thread has been started, this one does all the writing.
        if self._errors:
            raise self._errors[0]
        self._set_direct(False)
        _write_at(self._descriptor, self._queued, self._body[self._queued :])
        # These go through the page cache, so that the sync sends them to the disk side by side.
        for offset, pages in _patched_pages(self._body, self._rewrites):
            _write_at(self._descriptor, offset, memoryview(pages))
        _write_at(self._descriptor, len(self._body), memoryview(tail))
        sync(self._descriptor)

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
            with self._span_taken:
                self._span_taken.notify()
            try:
                if not self._errors:
                    self._write(start, self._body[start:stop])
            except Exception as error:
                self._errors.append(error)
            self._done.append(start)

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


def _patched_pages(body: memoryview, patches: list[tuple[int, bytes]]) -> list[tuple[int, bytearray]]:
    """Applies (offset, bytes) patches to a copy of the body's pages, and returns each run of pages with its offset.

    Whole pages are written, since the kernel would have to read a page before it could write only a part of it.
    """
    runs: list[tuple[int, bytearray]] = []
    for offset, data in sorted(patches):
        first_page, end = offset - offset % ALIGNMENT, offset + len(data)
        if not runs or first_page > runs[-1][0] + len(runs[-1][1]):
            runs.append((first_page, bytearray()))
        start, pages = runs[-1]
        pages += body[start + len(pages) : end + -end % ALIGNMENT]
        pages[offset - start : end - start] = data
    return runs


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
        sync(self._descriptor)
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


class SequentialFile(protocols.BufferedFile, protocols.StreamedFile):
    """Writes a file strictly in order, and syncs only at the end, since a sync ends a file in a mounted bucket.

    It overwrites any existing file of the same name.
    """

    is_sequential = True

    def __init__(self, path: Path, body: memoryview | None = None) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        self._body, self._end = body or memoryview(b""), 0

    @override
    def write_at(self, offset: int, data: memoryview) -> None:
        assert offset == self._end or not data
        for start in range(0, len(data), _WRITE_SIZE):
            _write_at(self._descriptor, offset + start, data[start : start + _WRITE_SIZE])
        self._end += len(data)

    @override
    def write_up_to(self, end: int) -> None:
        self.write_at(self._end, self._body[self._end : end])

    @override
    def finish(self, tail: bytes) -> None:
        self.write_up_to(len(self._body))
        self.write_at(self._end, memoryview(tail))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None:
                sync(self._descriptor)
        finally:
            os.close(self._descriptor)  # A mounted bucket may upload only now, and so fail only now.


def write_whole(path: Path, content: bytes) -> None:
    """Creates a durable file with this content, on any mount."""
    with SequentialFile(path) as file:
        file.write_at(0, memoryview(content))


def copy_durably(source: Path, copy: Path) -> None:
    """Copies a file, or a directory's entries, and syncs all of it, on any mount."""
    if source.is_dir():
        copy.mkdir(exist_ok=True)
        for entry in source.iterdir():
            copy_durably(entry, copy / entry.name)
        sync_directory(copy)
        return
    # The copy is synced while it is open, since a mounted bucket does not let a file be opened for writing twice.
    with open(source, "rb") as original, open(copy, "wb") as file:
        shutil.copyfileobj(original, file, _SMALL_FILE)
        file.flush()
        sync(file.fileno())


def sync(descriptor: int) -> bool:
    """Makes a file or a directory survive a power cut, and returns False if the mount has no way to."""
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves the data in the drive's cache.
        with suppress(OSError):  # Network mounts lack it, and fsync reports a real failure again.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return True
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
        return False
    return True


def sync_directory(path: Path) -> None:
    """Makes the names in a directory survive a power cut, unless the mount or the directory's mode forbids that."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC_DIRECTORY:
            raise


def look_afresh(path: Path) -> bool:
    """Returns whether the path exists, even if this host has looked for it before another host made it.

    An NFS client remembers a name as missing for up to a minute, unless it lists the directory that should hold it.
    """
    if os.path.lexists(path):
        return True
    if path.parent == path or not look_afresh(path.parent):
        return False
    with suppress(OSError), os.scandir(path.parent) as entries:
        next(entries, None)
    return os.path.lexists(path)


def is_real_directory(path: Path) -> bool:
    """Returns whether the path is a directory, and not a link to one."""
    return path.is_dir() and not path.is_symlink()


def is_mount_point(path: Path) -> bool:
    """Returns whether a volume or a single file is mounted at this very path.

    `os.path.ismount` would miss a bind mount, and take some plain files in a container's image for mounts.
    """
    try:
        return _mount_id(path) != _mount_id(path.parent)
    except (OSError, AttributeError, LookupError):  # Only Linux has mount ids.
        return path.is_dir() and os.path.ismount(path)


def _mount_id(path: Path) -> int:
    descriptor = os.open(path, os.O_PATH)
    try:
        return int(re.findall(r"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{descriptor}").read_text())[0])
    finally:
        os.close(descriptor)


def discard(path: Path) -> None:
    """Deletes a file or directory that no checkpoint refers to. It never raises."""
    try:
        path.unlink()
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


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
        self._direct_reads = DirectReads(self._descriptor)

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
    def is_cold(self, offset: int, size: int) -> bool:
        return self._direct_reads.is_cold(offset, size)

    @override
    def read_past_cache(self, offset: int, view: memoryview) -> bool:
        return self._direct_reads.read(offset, view)

    @override
    def close(self) -> None:
        self._direct_reads.close()
        os.close(self._descriptor)
