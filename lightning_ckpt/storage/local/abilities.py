"""Finds out what a directory can do by trying it, since a FUSE mount's type says nothing about that."""

import errno
import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path

from lightning_ckpt.storage.local import files
from lightning_ckpt.storage.local.claims import Claim
from lightning_ckpt.storage.local.sweeping import sweep
from lightning_ckpt.storage.protocols import Abilities

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # These say nothing about what the mount can do.
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
_warned_of: set[tuple[int, Abilities]] = set()  # By the device's number.


def abilities_at(target: Path) -> Abilities:
    """Returns what a save to this path can do.

    Usually these are the abilities of the path's parent directory. But sometimes the path itself cannot be replaced,
    because a container's volume is mounted at it, or because its parent is read-only. The save then writes in place.
    """
    is_directory = files.is_real_directory(target)
    if target.is_symlink() or not (target.exists() and files.is_mount_point(target)):
        try:
            return abilities_of(target.parent)
        except OSError as error:
            if not (is_directory and error.errno in _READ_ONLY):
                raise
    abilities = abilities_of(target) if is_directory else abilities_of(target.parent)._replace(renames_files=False)
    _warn_of_fixed_name(target)
    return abilities._replace(renames_directories=False, replaces_target=False)


@functools.cache
def _warn_of_fixed_name(target: Path) -> None:
    logging.getLogger("lightning_ckpt").warning(
        "lightning_ckpt: %s is a mount point, or lies in a read-only directory, so it is written in place. Other tools "
        "may see it unfinished, and two jobs must not save there at once.",
        target,
    )


def abilities_of(directory: Path) -> Abilities:
    """Returns what a directory can do, after making it if needed. It warns once per mount of weaker guarantees."""
    files.make_directories(directory)
    device = directory.stat().st_dev
    abilities = _cached_probe(Path(directory), device)
    # In a bucket, a directory disappears with its last file, which may have been the probe's file.
    files.make_directories(directory)
    if (device, abilities) not in _warned_of and (weaknesses := _weaknesses(abilities)):
        _warned_of.add((device, abilities))
        logging.getLogger("lightning_ckpt").warning(
            "lightning_ckpt: saves go on, but are weaker on the mount of %s. %s", directory, " ".join(weaknesses)
        )
    return abilities


@functools.lru_cache(maxsize=256)
def _cached_probe(directory: Path, device: int) -> Abilities:
    """Probes a directory once. `device` is in the cache key, since something else may be mounted there later."""
    try:
        return _probe(directory)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
    sweep(directory)
    return _probe(directory)


def _probe(directory: Path) -> Abilities:
    with Claim(directory) as hidden:
        hidden.mkdir()
        first, second, inner = hidden / "first", hidden / "second", hidden / "inner"
        with open(first, "wb", buffering=0) as file:
            file.write(b"\n")
            syncs = files.sync(file.fileno())
        # The probe stops here, since the files of the other trials could never be deleted.
        if not _works(first.unlink):
            return Abilities(False, False, random_writes=False, syncs=syncs, deletes=False)
        inner.mkdir(parents=True)  # In a bucket, the hidden directory has gone with its file.
        for path in (inner / "moved", inner / "kept", second):
            path.write_bytes(b"\n")
        # Some mounted buckets pass a small trial and fail a real save. They refuse a large write out of order, or
        # rename a directory by copying one object after another, or, like rclone, cannot read a renamed directory's
        # files for a while. None of them has hard links. So only a mount with hard links is trusted with writes out of
        # order and with renaming directories.
        has_links = _works(lambda: os.link(second, hidden / "link"))
        return Abilities(
            random_writes=has_links and _works(lambda: _write_out_of_order(hidden / "scattered")),
            renames_files=_works(lambda: os.replace(inner / "moved", second)),  # A save's renames cross directories.
            renames_directories=has_links and _works(lambda: os.rename(inner, hidden / "renamed")),
            syncs=syncs,
        )


def _write_out_of_order(path: Path) -> None:
    with open(path, "xb", buffering=0) as file:
        os.pwrite(file.fileno(), b"\n", 1)
        files.sync(file.fileno())
        os.pwrite(file.fileno(), b"\n", 0)


def _works(trial: Callable[[], object]) -> bool:
    """Returns whether a trial succeeds within two attempts. A full disk is raised.

    Mounts refuse with all kinds of errors: gcsfuse answers the rename of a directory with "Too many open files". The
    error therefore cannot tell a refusal from a brief network failure, and only a second failure counts.
    """
    for _ in range(2):
        try:
            trial()
        except OSError as error:
            if error.errno in _NO_ROOM:
                raise
        else:
            return True
    return False


def _weaknesses(abilities: Abilities) -> list[str]:
    weaknesses = []
    if not abilities.deletes:
        weaknesses.append(
            "It cannot delete, so old checkpoints and a few tiny hidden files stay, and an overwrite that is killed "
            "loses what it overwrites."
        )
    elif not abilities.renames_files:
        weaknesses.append(
            "It cannot rename, so an overwrite is written twice, and two jobs must not save under one name at once."
        )
    if not (abilities.renames_files and abilities.renames_directories):
        what = "A shard directory" if abilities.renames_files else "A checkpoint"
        weaknesses.append(
            f"{what} shows its name before it is whole there. lightning_ckpt passes over one that is unfinished, but "
            "other tools may not."
        )
    if not abilities.syncs:
        weaknesses.append("It has no fsync, so a power cut may lose or damage the newest checkpoints.")
    return weaknesses
