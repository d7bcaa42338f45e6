"""Makes sure that every rank's files are there, with their sizes, before rank 0 publishes a shard directory.

A rank's report of success is not enough: another job may have deleted its files, or it may write to a disk that rank 0
cannot see. Each rank adds a digest of its files' names and sizes to one sum, and rank 0 compares that sum with the
digest of one directory listing. Only if they differ do the ranks send their files' names.

These functions run in whichever thread writes or commits the save, and send no messages themselves.
"""

import time
from collections.abc import Callable, Mapping, Sequence

from lightning_ckpt.errors import CheckpointError, unshared
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.storage import StoragePath, storage_for

Sizes = Mapping[str, int]  # The size of each file, by its name.

CACHE_SECONDS = 70.0  # A network filesystem may show one host the files of another this much later.
_LONGEST_PAUSE = 5.0


def digest_of(sizes: Sizes) -> int:
    """Returns a digest of the files' names and sizes. The digests of disjoint sets add up to that of their union."""
    return sum(crc32(f"{name} {size}".encode()) for name, size in sizes.items())


def sizes_in(data: StoragePath) -> dict[str, int]:
    """Returns the sizes of the files that this host sees in a directory, except hidden ones, which a mount may add."""
    return {name: size for name, size in storage_for(data).sizes_in(data).items() if not name.startswith(".")}


def check_own_files(data: StoragePath, written: Sizes) -> None:
    """Raises unless this rank finds every file that it has written, with the size that it wrote."""
    if problem := _first_problem(written, sizes_in(data)):
        raise _lost(f"{data / problem[0]} {problem[1]}")


def check_own_file(file: StoragePath, size: int) -> None:
    """Raises unless a single-file checkpoint that was just written to a mounted filesystem is there, with its size."""
    found = {file.name: storage_for(file).size_of(file)} if file.exists() else {}
    if problem := _first_problem({file.name: size}, found):
        raise _lost(f"{file} {problem[1]}")


def wait_for_files(data: StoragePath, by_rank: Sequence[Sizes], seconds: float, refresh: Callable[[], None]) -> None:
    """Waits on rank 0 until it sees every file that the ranks have written, or raises after `seconds`.

    Each rank has already checked that it sees its files. `refresh` makes the mount drop its cached listing.
    """
    start, refresh_after = time.monotonic(), 0.0
    while True:
        if time.monotonic() - start >= refresh_after:  # A refresh may be costly, so the pauses between them grow.
            refresh()
            refresh_after = 2 * (time.monotonic() - start) + 1
        found, waited = sizes_in(data), time.monotonic() - start
        problems = ((rank, _first_problem(written, found)) for rank, written in enumerate(by_rank))
        rank, problem = next((pair for pair in problems if pair[1]), (0, None))
        if problem is None:
            return
        if waited >= seconds:
            raise unshared(f"rank {rank} has written {data / problem[0]}, but for rank 0 it {problem[1]}")
        time.sleep(min(0.05 + waited / 4, _LONGEST_PAUSE, seconds - waited))


def _first_problem(written: Sizes, found: Sizes) -> tuple[str, str] | None:
    """Returns the name of the first file that is missing or has another size, and a clause that says which."""
    for name, size in written.items():
        if name not in found:
            return name, "is missing"
        if found[name] != size:
            return name, f"has {found[name]} bytes, and not {size}"
    return None


def _lost(problem: str) -> CheckpointError:
    return CheckpointError(
        f"{problem}, although it has just been written. Earlier checkpoints are intact. Keep other programs from "
        "cleaning up that directory, and check its mount."
    )
