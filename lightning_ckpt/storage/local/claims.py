"""Marks work as in progress, so that a dead run's leftovers can be told from live work and from users' files.

A claim is a small file beside the work. There are two kinds.

A `Claim` is for a hidden name, `.tmp-<id>`. Its owner keeps the file locked.

A `NameClaim` is for a checkpoint that is written under its final name, because the mount cannot rename it. The file
contains that name. It is not locked, since a lock on a mounted bucket is not visible on any other mount.
"""

import errno
import fcntl
import functools
import os
import re
import socket
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lightning_ckpt.storage.local.files import discard, write_whole
from lightning_ckpt.storage.names import new_id

_SUFFIX = "lightning-ckpt-claim"
_CLAIM = re.compile(rf"\.tmp-(?P<id>[0-9a-f]{{16}})(\.(?P<domain>[0-9a-f]{{8}}))?\.{_SUFFIX}")
_UNLOCKED = "0" * 8  # The lock domain of a claim whose owner could not lock it.

# The names of the claims that this process holds. On NFS, a process's locks do not stop that same process.
_held_claims: set[str] = set()


def hidden_path(directory: Path, save_id: str) -> Path:
    """Returns a save's hidden working path. Lightning's searches for `last*.ckpt` and `ckpt_` do not match it."""
    return directory / f".tmp-{save_id}"


@functools.cache
def this_host() -> str:
    """Returns an id that is equal for all processes of one running kernel, whatever containers they are in."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{zlib.crc32(boot.read_bytes() if boot.exists() else socket.gethostname().encode()):08x}"


def lock_domain(directory: Path) -> str:
    """Returns an id that is equal only for processes that are sure to see each other's locks in this directory.

    The same host is not enough, since each FUSE mount of one directory has locks of its own.
    """
    return f"{zlib.crc32(f'{this_host()} {directory.stat().st_dev}'.encode()):08x}"


class Claim:
    """Reserves a fresh hidden name in a directory. As a context manager, it yields that path.

    Args:
        is_optional: Whether to go on if the claim cannot be made. A full disk must not stop a deletion.
    """

    def __init__(self, directory: Path, save_id: str | None = None, *, is_optional: bool = False) -> None:
        self.path = hidden_path(directory, save_id or new_id())
        self._descriptor: int | None = None
        self._file = self._file_for(lock_domain(directory))
        _held_claims.add(self._file.name)
        try:
            self._lock()
        except OSError:
            _held_claims.discard(self._file.name)
            if not is_optional:
                raise

    def _file_for(self, domain: str) -> Path:
        return self.path.with_name(f"{self.path.name}.{domain}.{_SUFFIX}")

    def _lock(self) -> None:
        while True:
            _create(self._file)
            try:
                # The lock is shared, since NFS gives an exclusive one only to a writer.
                self._descriptor = os.open(self._file, os.O_RDONLY)
                fcntl.flock(self._descriptor, fcntl.LOCK_SH)
            except FileNotFoundError:
                pass
            # This process cannot lock here. Another process may be able to, and must not conclude from the free lock
            # that we are dead. So the claim moves to a domain that no sweep shares.
            except OSError:
                self._release()
                self._file = self._file_for(_UNLOCKED)
                _create(self._file)
                return
            if self._descriptor is not None and self._file.exists():
                return
            self._release()  # A sweep deleted the claim in the moment before it was locked, so it is made again.
            _held_claims.add(self._file.name)

    def _release(self, *, keep_file: bool = False) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)
        if not keep_file:
            discard(self._file)
        _held_claims.discard(self._file.name)

    def close(self) -> None:
        """Deletes whatever is still at the path, and gives the name up."""
        discard(self.path)
        # NFS keeps files that a reader has open. The claim then stays, so that a later sweep deletes them.
        self._release(keep_file=os.path.lexists(self.path))

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


def _create(claim_file: Path) -> None:
    """Creates a claim file with one byte in it, and closes it.

    A mounted bucket shows a file to other hosts only once it is closed, and shows an empty file later still.
    """
    try:
        descriptor = os.open(claim_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # Some mounts cannot create a file exclusively.
            raise
        descriptor = os.open(claim_file, os.O_WRONLY | os.O_CREAT, 0o666)
    with open(descriptor, "wb", buffering=0) as file, suppress(OSError):  # A full disk may still take an empty file.
        file.write(b"\n")


class NameClaim:
    """Marks that the save with this id is writing, or deleting, directly under the checkpoint's final name."""

    def __init__(self, target: Path, save_id: str) -> None:
        self._file = target.with_name(f".tmp-{save_id}.{_SUFFIX}")
        write_whole(self._file, os.fsencode(target.name))

    def close(self) -> None:
        """Gives the claim up."""
        discard(self._file)


class FoundClaim(NamedTuple):
    """A claim that lies in a directory. Its owner may be alive or dead.

    Attributes:
        lock_domain: The id that `lock_domain` gave its owner. It is None for a `NameClaim`.
    """

    file: Path
    save_id: str
    lock_domain: str | None

    @property
    def is_held_here(self) -> bool:
        """Whether this very process has it locked."""
        return self.file.name in _held_claims

    def target(self) -> Path | None:
        """Returns the checkpoint that a `NameClaim` is for."""
        with suppress(OSError):
            name = os.fsdecode(self.file.read_bytes()) if self.lock_domain is None else ""
            if name not in ("", ".", "..") and "/" not in name and "\0" not in name:
                return self.file.with_name(name)
        return None


def claims_in(directory: Path) -> list[FoundClaim]:
    """Returns the claims of both kinds in a directory."""
    matches = filter(None, map(_CLAIM.fullmatch, os.listdir(directory)))
    return [FoundClaim(directory / match[0], match["id"], match["domain"]) for match in matches]


def claims_on(target: Path) -> list[FoundClaim]:
    """Returns the claims of the saves and deletions that work under this checkpoint's own name."""
    with suppress(OSError):
        return [claim for claim in claims_in(target.parent) if claim.target() == target]
    return []
