"""Lets the ranks of one host download each range of an object once, as the page cache does for a mounted file.

The first rank that needs a range downloads it into a temporary file, and the last rank to read that file deletes it.
The ranks read in the same order, so only a few such files exist at a time. If anything goes wrong with a file, the rank
downloads the range itself.
"""

import fcntl
import hashlib
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lightning_ckpt.storage.protocols import Reader

# After this long, a rank stops waiting for another rank's download, since that rank may be frozen.
_PATIENCE_SECONDS = 60.0
_POLL_SECONDS = 0.002
_SPARE_DISK = 1 << 30  # A range is not kept if it would leave less than this free for others.


class SharedDownloads:
    """One rank's handle on the host's directory of downloaded ranges. Several threads may read through it at once."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def read_into(self, file: Reader, offset: int, into: memoryview) -> int:
        """Does what `file.read_into` does. No rank may call it before all have entered `shared_downloads`."""
        name = hashlib.sha256(repr((file.identity, offset, len(into))).encode()).hexdigest()
        with self._locked(self._directory / name) as kept:
            if kept is None:
                return file.read_into(offset, into)
            if self._take(kept, into):
                return len(into)
            count = file.read_into(offset, into)
            with suppress(OSError):
                if count == len(into) and shutil.disk_usage(self._directory).free > _SPARE_DISK:
                    kept.seek(0)
                    kept.write(into)
                    self._count_a_reader(kept, len(into))
            return count

    @contextmanager
    def _locked(self, path: Path) -> Iterator[BinaryIO | None]:
        """Yields a range's file once no other rank is using it, or None if the file cannot be opened or locked."""
        try:
            kept = open(path, "r+b", buffering=0, opener=_creating) if self._rank_count() > 1 else None  # noqa: SIM115
        except OSError:
            kept = None
        if kept is None:
            yield None
            return
        with kept:
            yield kept if _lock(kept) else None

    def _take(self, kept: BinaryIO, into: memoryview) -> bool:
        with suppress(OSError):
            if os.preadv(kept.fileno(), [into], 0) == len(into):
                self._count_a_reader(kept, len(into))
                return True
        return False

    def _count_a_reader(self, kept: BinaryIO, size: int) -> None:
        """Counts this rank as a reader of the range, and deletes the file if all ranks have now read it.

        The count is the number of bytes by which the file is longer than the range.
        """
        if (readers := os.fstat(kept.fileno()).st_size - size + 1) >= self._rank_count():
            os.unlink(kept.name)
        elif readers > 0:  # Otherwise the write has fallen short.
            kept.truncate(size + readers)

    def _rank_count(self) -> int:
        return len(os.listdir(self._directory / "ranks"))


@contextmanager
def shared_downloads(token: str, rank: int) -> Iterator[SharedDownloads]:
    """Joins the ranks that pass the same random token, and see the same temporary directory on the same host."""
    directory = Path(f"lightning_ckpt-{token}-{socket.gethostname()}")
    try:
        with suppress(OSError):
            directory = tempfile.gettempdir() / directory
            directory.mkdir(mode=0o700, exist_ok=True)
            (directory / "ranks" / str(rank)).mkdir(parents=True)
        yield SharedDownloads(directory)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _lock(kept: BinaryIO) -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.flock(kept, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            time.sleep(_POLL_SECONDS)
        except OSError:
            break
    return False
