"""Durable writes and positioned reads on a mounted filesystem."""

import errno
import fcntl
import mmap
import os
import re
from pathlib import Path
from typing import Self

from lightning_ckpt.errors import CheckpointError

ALIGNMENT = max(4096, mmap.PAGESIZE)  # of addresses, offsets and lengths under direct I/O
_WRITE_SIZE = 64 << 20
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def local_path(path: str | os.PathLike[str]) -> Path:
    """The absolute path, fixed now so that a later chdir cannot redirect a background save. Links stay links."""
    text = os.fspath(path).removeprefix("file://")
    if re.match(r"[A-Za-z][\w+.-]+(://|::)", text):
        raise CheckpointError(
            f"{text} is a URL, and lightning_ckpt reads and writes only mounted filesystems. Use a local or mounted "
            "path, and copy checkpoints to or from the store."
        )
    return Path(text).expanduser().absolute()


def write_file(path: Path, *, aligned: memoryview | bytes = b"", tail: bytes = b"") -> None:
    """Write a new file and fsync it. `aligned` must start on a page, which lets it bypass the page cache."""
    body = memoryview(aligned)
    descriptor = os.open(path, _NEW_FILE, 0o666)
    try:
        written = _write_direct(descriptor, body[: len(body) - len(body) % ALIGNMENT])
        for rest in (body[written:], memoryview(tail)):
            while rest:
                rest = rest[os.write(descriptor, rest[:_WRITE_SIZE]) :]
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_direct(descriptor: int, data: memoryview) -> int:
    """Write as much as the filesystem takes through direct I/O, and return how much that was."""
    written = 0
    if not data or not hasattr(os, "O_DIRECT"):
        return written
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        while written < len(data):
            written += os.write(descriptor, data[written : written + _WRITE_SIZE])
    except OSError as error:
        # Filesystems decline with EINVAL. EFAULT is for memory that a driver has mapped.
        if error.errno not in (errno.EINVAL, errno.EFAULT, errno.EOPNOTSUPP):
            raise
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    return written


class StreamedFile:
    """A new file, written in any order and synced on leaving. The page cache, which a cgroup counts, stays small."""

    def __init__(self, path: Path) -> None:
        self._descriptor, self._unsynced = os.open(path, _NEW_FILE, 0o666), 0

    def write_at(self, offset: int, data: memoryview) -> None:
        self._unsynced += len(data)
        while data:
            count = os.pwrite(self._descriptor, data, offset)
            offset, data = offset + count, data[count:]
        if self._unsynced >= 2 * _WRITE_SIZE:
            self._sync()

    def _sync(self) -> None:
        os.fsync(self._descriptor)
        self._unsynced = 0
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None:
                self._sync()
        finally:
            os.close(self._descriptor)


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # some network and FUSE mounts cannot
            raise
    finally:
        os.close(descriptor)


def make_directories(path: Path) -> None:
    """Like `mkdir -p`, but the new names survive a power cut."""
    if not path.is_dir():
        make_directories(path.parent)
        path.mkdir(exist_ok=True)
        sync_directory(path.parent)


class Reader:
    """An open file that several threads may read at once."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        self.size = os.fstat(self._descriptor).st_size

    def read(self, offset: int, size: int) -> bytes:
        data = bytearray(max(0, min(size, self.size - offset)))
        return bytes(memoryview(data)[: self.read_into(offset, memoryview(data))])

    def read_into(self, offset: int, view: memoryview) -> int:
        """Fill the view, unless the file ends first. Returns the number of bytes read."""
        done = 0
        while done < len(view) and (count := os.preadv(self._descriptor, [view[done:]], offset + done)):
            done += count
        return done

    def close(self) -> None:
        os.close(self._descriptor)
