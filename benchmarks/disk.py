"""The disk's own speed, and control of the page cache. It imports no torch, since a peer's writer process uses it."""

import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

READ_SIZE, READS_IN_FLIGHT = 8 << 20, 8


def files_of(path: Path) -> list[Path]:
    return list(filter(Path.is_file, (path, *path.rglob("*"))))


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_of(path))


def sync(path: Path) -> None:
    """Makes a file or a directory's files durable, for a subject that does not. Several are synced at a time."""

    def sync_file(file: Path) -> None:
        with file.open("rb") as stream:
            os.fsync(stream.fileno())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(sync_file, files_of(path)))


def sync_before_commit(arguments: object) -> None:
    """torch_checkpointing calls this in its writer process, when the rank's files are written."""
    sync(Path(arguments.path))


def evict(path: Path) -> None:
    """Drops a checkpoint from the page cache."""
    sync(path)  # Dirty pages would stay.
    for file in files_of(path):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cache(path: Path) -> None:
    """Reads a checkpoint into the page cache."""
    block = bytearray(1 << 20)
    for file in files_of(path):
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(block):
                pass


def read_once(path: Path) -> None:
    """A virtual disk is slow at a file's first read, so this gets that over with. It leaves the page cache cold."""
    evict(path)
    cache(path)
    evict(path)


def bytes_from_disk() -> int:
    """Returns what this process has had the disk read so far, through mapped files too."""
    lines = Path("/proc/self/io").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("read_bytes"))


def raw_buffer(size: int) -> memoryview:
    """Returns aligned memory that is faulted in, and full of random bytes."""
    memory = mmap.mmap(-1, size - size % -4096, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # Not every kernel has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    block = random.randbytes(READ_SIZE + 1)
    while room := len(memory) - memory.tell():
        memory.write(block[:room])
    return memoryview(memory)


def write_raw(path: Path, data: memoryview, flags: int = 0) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o644), "wb", buffering=0) as file:
        while data:
            data = data[file.write(data[: 64 << 20]) :]
        os.fsync(file.fileno())


def allows_direct_io(probe: Path) -> bool:
    """Tries it out on a file of that name."""
    try:
        write_raw(probe, raw_buffer(4096), os.O_DIRECT)
    except OSError:
        return False
    finally:
        probe.unlink(missing_ok=True)
    return True


def read_raw(file: Path, memory: memoryview, flags: int, in_flight: int = READS_IN_FLIGHT) -> None:
    """Fills the memory from the start of the file, with several reads in flight."""
    descriptor = os.open(file, os.O_RDONLY | flags)

    def read(start: int) -> int:
        return os.preadv(descriptor, [memory[start : start + READ_SIZE]], start)

    with ThreadPoolExecutor(in_flight) as pool:
        count = sum(pool.map(read, range(0, len(memory), READ_SIZE)))
    os.close(descriptor)
    if count != len(memory):
        raise OSError(f"the raw read of {file} gave {count} of {len(memory)} bytes")
