"""Checks that the snapshots of a host's ranks fit in the host's memory, and in the limits of their cgroups."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.staging import Stager
from lightning_ckpt.storage.local.claims import this_host

_HOST = "host"
_SHARE_OF_FREE = 0.8  # The rest is for what training has yet to allocate.
_CGROUP_FILES = (  # Each row has a controller, its limit, its usage, and the page cache's fields in memory.stat.
    ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def find_room(
    stager: Stager, channel: Channel, needed: Callable[[], int], *, shared: bool, limit: int | None
) -> str | None:
    """Reserves a buffer of the `needed` size on every rank, or returns why some rank cannot have one.

    All ranks call this together, in the training thread. `limit` is what the ranks of one host may take together.
    """

    def reserve() -> dict[str, Any]:
        size, error = needed(), None
        try:
            if grows := not stager.holds(size, shared):
                stager.reserve(size, shared)
        except OSError as refusal:
            error = str(refusal)
        return {"host": this_host(), "size": size, "new": size * grows, "free": free_memory(), "error": error}

    shortage: str | None = channel.agree("memory", reserve, lambda reports: _shortage(reports, limit))
    if shortage:
        stager.release()
    return shortage


def free_memory(root: Path = Path("/")) -> dict[str, int]:
    """Returns how many bytes are left in each pool that this process draws on: the host, and each cgroup that it is in.

    A pool has the same name for all processes of the host that draw on it, whatever containers they are in.
    """
    free = {}
    with suppress(OSError, KeyError):
        free[_HOST] = 1024 * _numbers(root / "proc/meminfo")["MemAvailable:"]
    with suppress(OSError):
        free.update(_free_in_cgroups(root))
    return {pool: max(0, size) for pool, size in free.items()}


def _free_in_cgroups(root: Path) -> Iterator[tuple[str, int]]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for controller, limit, usage, caches in _CGROUP_FILES:
            innermost = Path(path.lstrip("/"))
            for group in (innermost, *innermost.parents) if controller in controllers.split(",") else ():
                directory = root / "sys/fs/cgroup" / controller / group
                # A container does not see every level, and a limit may be "max".
                with suppress(OSError, ValueError):
                    room = int((directory / limit).read_text()) - int((directory / usage).read_text())
                    room += sum(_numbers(directory / "memory.stat").get(cache, 0) for cache in caches)
                    # The inode identifies a cgroup. Its path does not, since every container sees its cgroup as "/".
                    status = directory.stat()
                    yield f"cgroup {status.st_dev} {status.st_ino}", room


def _numbers(file: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, file.read_text().splitlines())}


def _shortage(reports: Sequence[dict[str, Any]], limit: int | None) -> str | None:
    """Returns why the buffers do not fit, if they do not."""
    ranks_by_pool: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, report in enumerate(reports):
        if report["error"]:
            return f"rank {rank} could not map a buffer of {_gigabytes(report['size'])} ({report['error']})"
        for pool in report["free"] if limit is None else [_HOST]:
            ranks_by_pool[report["host"], pool].append(rank)
    for (_, pool), ranks in ranks_by_pool.items():
        if limit is None:
            needed = sum(reports[rank]["new"] for rank in ranks)
            room = _SHARE_OF_FREE * min(reports[rank]["free"][pool] for rank in ranks)
            source = "the host can spare" if pool == _HOST else "its cgroup can spare"
        else:
            needed, room, source = sum(reports[rank]["size"] for rank in ranks), limit, "max_host_memory allows"
        if needed > room:
            return f"a snapshot needs {_gigabytes(needed)} on rank {ranks[0]}'s host, and {source} {_gigabytes(room)}"
    return None


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.3g} GB"
