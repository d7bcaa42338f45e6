"""Hidden places to work in, and the sweeping of those that dead runs have left behind.

Beside each such place lies its claim: an empty file that its owner keeps locked. Only a place whose claim is unlocked
is ever swept.
"""

import fcntl
import functools
import os
import re
import shutil
import socket
import time
import zlib
from contextlib import suppress
from pathlib import Path

from lightning_ckpt.storage.names import SURELY_DEAD, new_id

_CLAIM = re.compile(r"(?P<work>\.tmp-[0-9a-f]{16})\.(?P<host>[0-9a-f]{8})\.lightning-ckpt-claim")

# The names of the claims that this process holds. On NFS, a process's locks do not stop that same process.
_held_claims: set[str] = set()


def hidden_path(directory: Path, save_id: str) -> Path:
    """Returns where a save works. Lightning's searches for `last*.ckpt` and `ckpt_` match neither it nor its claim."""
    return directory / f".tmp-{save_id}"


@functools.cache
def this_host() -> str:
    """Returns an id that is equal for all processes of one running kernel, whatever containers they are in."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{zlib.crc32(boot.read_bytes() if boot.exists() else socket.gethostname().encode()):08x}"


class Claim:
    """Reserves a fresh hidden name in a directory. As a context manager, it yields that path."""

    def __init__(self, directory: Path, save_id: str | None = None) -> None:
        self.path = hidden_path(directory, save_id or new_id())
        self._lock_file = directory / f"{self.path.name}.{this_host()}.lightning-ckpt-claim"
        self._descriptor: int | None = None
        _held_claims.add(self._lock_file.name)
        with suppress(OSError):  # A full disk must not stop a deletion, and not every filesystem has locks.
            self._descriptor = os.open(self._lock_file, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def close(self) -> None:
        """Deletes whatever is still at the path, and gives the name up."""
        discard(self.path)
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
        if not os.path.lexists(self.path):  # NFS keeps files that some reader still has open. A sweep gets those.
            discard(self._lock_file)
        _held_claims.discard(self._lock_file.name)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


def is_claimed(directory: Path, save_id: str) -> bool:
    """Returns whether any job, alive or dead, has a claim for this save in the directory."""
    return any(directory.glob(f".tmp-{save_id}.*.lightning-ckpt-claim"))


def sweep(directory: Path) -> None:
    """Deletes what dead runs have left in the directory. A failure costs only space, so this never raises."""
    with suppress(OSError):
        for name in os.listdir(directory):
            claim = _CLAIM.fullmatch(name)
            if claim and name not in _held_claims:
                with suppress(OSError):
                    _sweep_if_dead(directory / name, directory / claim["work"], is_local=claim["host"] == this_host())


def _sweep_if_dead(lock_file: Path, work: Path, is_local: bool) -> None:
    descriptor = os.open(lock_file, os.O_RDWR | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:
            is_local = False  # Without locks, only the claim's age can tell.
        if is_local or time.time() - os.fstat(descriptor).st_mtime > SURELY_DEAD:
            discard(work)
            if not os.path.lexists(work):
                lock_file.unlink()
    finally:
        os.close(descriptor)


def discard(path: Path) -> None:
    """Deletes a file or directory that no checkpoint refers to. It never raises."""
    try:
        path.unlink()
    except OSError:
        shutil.rmtree(path, ignore_errors=True)
