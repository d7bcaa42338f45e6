"""Hidden places to work in, and the sweeping of those that dead runs left behind.

Each has a claim beside it: an empty file that its owner keeps locked. Only what has an unlocked claim is swept.
"""

import fcntl
import functools
import os
import re
import secrets
import shutil
import socket
import time
import zlib
from contextlib import suppress
from pathlib import Path

MANIFEST = "manifest.json"  # the file whose arrival commits a directory
SAVE_ID = re.compile(r"[0-9a-f]{16}")
SURELY_DEAD = 24 * 3600  # seconds. Stores have no locks, and some network filesystems keep each machine's to itself
_CLAIM = re.compile(r"(\.tmp-[0-9a-f]{16})\.([0-9a-f]{8})\.lightning-ckpt-claim")

_own_claims: set[str] = set()  # on NFS, a process's locks do not stop that process


def new_id() -> str:
    return secrets.token_hex(8)  # not from `random`, which users seed and which saving must not advance


def staging_path(directory: Path, save_id: str) -> Path:
    """Lightning's searches for `last*.ckpt` and `ckpt_` match neither this name nor its claim's."""
    return directory / f".tmp-{save_id}"


@functools.cache
def this_host() -> str:
    """Equal for the processes of one running kernel, whatever containers they are in."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{zlib.crc32(boot.read_bytes() if boot.exists() else socket.gethostname().encode()):08x}"


class Staging:
    """Claims a fresh name in a directory. Closing it deletes whatever is still there."""

    def __init__(self, directory: Path, save_id: str | None = None) -> None:
        self.path = staging_path(directory, save_id or new_id())
        self._claim = directory / f"{self.path.name}.{this_host()}.lightning-ckpt-claim"
        self._descriptor: int | None = None
        _own_claims.add(self._claim.name)
        with suppress(OSError):  # a full disk must not stop a deletion, and not every filesystem has locks
            self._descriptor = os.open(self._claim, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def close(self) -> None:
        discard(self.path)
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
        if not os.path.lexists(self.path):  # NFS keeps files that some reader still has open
            discard(self._claim)
        _own_claims.discard(self._claim.name)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


def is_claimed(directory: Path, save_id: str) -> bool:
    return any(directory.glob(f".tmp-{save_id}.*.lightning-ckpt-claim"))


def sweep(directory: Path) -> None:
    """Delete what dead runs left. That costs only space if it fails, so it never raises."""
    with suppress(OSError):
        for name in os.listdir(directory):
            if (claim := _CLAIM.fullmatch(name)) and name not in _own_claims:
                with suppress(OSError):
                    _sweep_if_dead(directory / name, directory / claim[1], is_local=claim[2] == this_host())


def _sweep_if_dead(claim: Path, work: Path, is_local: bool) -> None:
    descriptor = os.open(claim, os.O_RDWR | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:
            is_local = False  # without locks, only its age can tell
        if is_local or time.time() - os.fstat(descriptor).st_mtime > SURELY_DEAD:
            discard(work)
            if not os.path.lexists(work):
                claim.unlink()
    finally:
        os.close(descriptor)


def discard(path: Path) -> None:
    """Delete what no checkpoint refers to, and never raise."""
    try:
        path.unlink()
    except OSError:
        shutil.rmtree(path, ignore_errors=True)
