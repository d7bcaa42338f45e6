"""Deletes what dead runs have left in a directory. It touches only what a claim names."""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from lightning_ckpt.storage.local.claims import Claim, FoundClaim, claims_in, claims_on, hidden_path, lock_domain
from lightning_ckpt.storage.local.files import discard, is_real_directory
from lightning_ckpt.storage.local.spares import committed_id, is_whole, spare_path
from lightning_ckpt.storage.names import MANIFEST, SURELY_DEAD


def sweep(directory: Path) -> None:
    """Sweeps one directory. A failure costs only space, so this never raises."""
    with suppress(OSError):
        for claim in claims_in(directory):
            with suppress(OSError):
                if claim.lock_domain is None:
                    _sweep_name_claim(claim)
                elif not claim.is_held_here:
                    _sweep_hidden_work(claim)


def _is_old(claim: FoundClaim) -> bool:
    return time.time() - claim.file.stat().st_mtime > SURELY_DEAD


def _sweep_hidden_work(claim: FoundClaim) -> None:
    directory = claim.file.parent
    is_lock_visible = claim.lock_domain == lock_domain(directory)
    if not (is_lock_visible or _is_old(claim)):
        return
    try:
        descriptor = os.open(claim.file, os.O_RDWR | os.O_NOFOLLOW)  # NFS gives an exclusive lock only to a writer.
    except OSError:  # A mounted bucket opens no file for writing twice.
        descriptor = os.open(claim.file, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:  # Without locks, only the claim's age can tell.
            if not _is_old(claim):
                return
        work = hidden_path(directory, claim.save_id)
        # The work is renamed before it is deleted. If its owner is alive after all, the owner's save then fails,
        # instead of publishing a partly deleted checkpoint.
        with suppress(OSError), Claim(directory, is_optional=True) as trash:
            os.rename(work, trash)
        discard(work)
        if not os.path.lexists(work):
            claim.file.unlink()
    finally:
        os.close(descriptor)


def _sweep_name_claim(claim: FoundClaim) -> None:
    if not _is_old(claim):
        return
    if (target := claim.target()) is not None:
        if not all(map(_is_old, claims_on(target))):  # A later job is at work under that name.
            return
        if not is_real_directory(target) and not is_whole(target):
            target.unlink(missing_ok=True)
        discard_unpublished(target, claim.save_id)
    claim.file.unlink()


def discard_unpublished(target: Path, save_id: str) -> None:
    """Deletes what a save has written in and beside the target, except anything that a reader would be given."""
    discard(hidden_path(target.parent, save_id))
    if is_real_directory(target):
        committed = committed_id(target)
        if committed != save_id:
            discard(target / save_id)
        with suppress(OSError):
            if committed is None and os.listdir(target) == [MANIFEST]:  # It is cut short, and names nothing.
                discard(target / MANIFEST)
            target.rmdir()
    spare = spare_path(target, save_id)
    if is_whole(target) or not is_whole(spare):
        discard(spare.parent)
