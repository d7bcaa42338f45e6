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
_warned_of: set[tuple[int, Abilities]] = set()  # By the device's number.


def abilities_of(directory: Path) -> Abilities:
    """Makes the directory if need be, and returns what it can do. It warns once for each mount of what is weaker."""
    files.make_directories(directory)
    device = directory.stat().st_dev
    abilities = _cached_probe(Path(directory), device)
    files.make_directories(directory)  # In a bucket, a directory goes with its last file, which may be the probe's.
    if (device, abilities) not in _warned_of and (weaknesses := _weaknesses(abilities)):
        _warned_of.add((device, abilities))
        logging.getLogger("lightning_ckpt").warning(
            "lightning_ckpt: saves go on, but are weaker on the mount of %s. %s", directory, " ".join(weaknesses)
        )
    return abilities


@functools.lru_cache(maxsize=256)
def _cached_probe(directory: Path, device: int) -> Abilities:
    """The device is part of the key, since something else may be mounted there later."""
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
        first, second, third, inner = (hidden / str(number) for number in range(4))
        with open(first, "xb", buffering=0) as file:
            file.write(b"\n")
            syncs = files.sync(file.fileno())
        if not _works(first.unlink):  # All that the other trials wrote would stay for good.
            return Abilities(False, False, random_writes=False, syncs=syncs, deletes=False)
        inner.mkdir(parents=True)  # In a bucket, the hidden directory has gone with its file.
        for path in (first, second, inner / "0"):
            path.write_bytes(b"\n")
        # Some mounted buckets take a small write out of order, and refuse a large one. None of them has hard links.
        random_writes = _works(lambda: os.link(first, third)) and _works(lambda: _write_out_of_order(inner / "1"))
        return Abilities(
            renames_files=_works(lambda: os.replace(first, second)),
            renames_directories=_works(lambda: os.rename(inner, hidden / "4")),
            random_writes=random_writes,
            syncs=syncs,
        )


def _write_out_of_order(path: Path) -> None:
    with open(path, "xb", buffering=0) as file:
        os.pwrite(file.fileno(), b"\n", 1)
        files.sync(file.fileno())
        os.pwrite(file.fileno(), b"\n", 0)


def _works(trial: Callable[[], object]) -> bool:
    """Mounts refuse with all kinds of errors: gcsfuse answers a directory's rename with "Too many open files"."""
    try:
        trial()
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise
        return False
    return True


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
