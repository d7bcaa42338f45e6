"""Saves and a fit on a disk that the kernel holds to 200 MB/s, in a cgroup that exists only while they run."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import fits, saves
from benchmarks.harness import attempt, on_ranks, print_table
from benchmarks.states import SIX_BLOCKS, TINY
from benchmarks.subjects import is_installed

RATE = 200_000_000
SAVERS = ["ours, file, thread", "ours, shards, spawn", "TorchCheckpointIO", *fits.PEERS]
FITS = ["ours, file, thread", "stock", "stock, synced", *fits.PEERS]
EVERY = 12  # The write of one checkpoint is then over before the steps that say what a step costs.


def disk_of(directory: Path) -> str:
    """Returns the numbers of the whole disk, since a partition cannot be throttled."""
    number = directory.stat().st_dev
    device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve(strict=True)
    return ((device.parent if (device / "partition").exists() else device) / "dev").read_text().strip()


def make_cgroup(directory: Path) -> Path:
    """Makes a throttled blkio cgroup below this process's own. It raises `OSError` where that is not possible."""
    memberships = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    parent = next((path for _, controllers, path in memberships if controllers == "blkio"), None)
    if parent is None:
        raise OSError("this machine has no blkio controller of cgroup v1")
    limit = f"{disk_of(directory)} {RATE}"
    (cgroup := Path(f"/sys/fs/cgroup/blkio{parent}", f"lightning-ckpt-benchmark-{os.getpid()}")).mkdir()
    try:
        (cgroup / "blkio.throttle.write_bps_device").write_text(limit)
    except OSError:
        cgroup.rmdir()
        raise
    return cgroup


@contextmanager
def removing(cgroup: Path) -> Iterator[None]:
    try:
        yield
    finally:
        deadline = time.monotonic() + 30
        while (cgroup / "cgroup.procs").read_text() and time.monotonic() < deadline:  # Killed writers take a moment.
            time.sleep(0.1)
        cgroup.rmdir()


def inside(cgroup: Path, function: Callable[..., object], *arguments: object) -> object:
    """Moves this process into the cgroup first. The processes that it starts inherit that."""
    (cgroup / "cgroup.procs").write_text(str(os.getpid()))
    return function(*arguments)


def print_saves(cgroup: Path, directory: Path) -> None:
    keys = list(filter(is_installed, SAVERS))
    seconds = on_ranks(1, inside, cgroup, saves.time_saves, "Six blocks of state A", directory, 1, keys)
    rate, rows = seconds["bytes"] / seconds["raw write"], saves.rows_of(seconds, keys)
    if rate > 1.2 * RATE and not TINY:
        raise RuntimeError(f"the throttle does not hold: a raw write ran at {rate / 1e6:.0f} MB/s")
    print_table(
        f"Saves of {seconds['bytes'] / 1e9:.2f} GB to a slow disk. The copy took {seconds['copy']:.3f} s, and the raw "
        f"write {seconds['raw write']:.2f} s, which is {rate / 1e6:.0f} MB/s.",
        saves.HEADER,
        ([key, *rows.get(key, ["failed"])] for key in keys),
    )


def print_fits(cgroup: Path, directory: Path) -> None:
    job, results = fits.Job(waits=True, saves=2, every=EVERY, shapes=tuple(SIX_BLOCKS)), {}
    for number, key in enumerate(filter(is_installed, FITS)):
        (place := directory / f"fit{number}").mkdir()
        results[key] = {"waiting": attempt(key, on_ranks, 1, inside, cgroup, fits.fit, key, job, place)}
    fits.print_fits(f"A fit with {job.saves} saves to that disk.", results)


def run(directory: Path) -> None:
    try:
        cgroup = make_cgroup(directory)
    except OSError as error:
        print(f"\nSkipping the slow disk, which needs root and a blkio cgroup on a block device: {error}")
        return
    with removing(cgroup):
        print_saves(cgroup, directory)
        print_fits(cgroup, directory)
