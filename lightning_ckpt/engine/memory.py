"""Whether the snapshots of a host's ranks fit in its memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.staging import Stager
from lightning_ckpt.storage.local.claims import this_host

_SHARE_OF_FREE = 0.8  # the rest is for what training has yet to allocate
_CGROUP_FILES = (  # the controller, the limit, the usage, and the page cache in memory.stat
    ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def find_room(
    snapshot: Stager, coordinator: Coordinator, path: object, needed: Callable[[], int], shared: bool, limit: int | None
) -> str | None:
    """Reserve the buffer, or say why some rank cannot. All ranks call this together."""

    def reserve() -> dict[str, Any]:
        size, error = needed(), None
        try:
            if grows := not snapshot.holds(size, shared):
                snapshot.reserve(size, shared)
        except OSError as refusal:
            error = str(refusal)
        return {"host": this_host(), "size": size, "new": size * grows, "free": free_memory(), "error": error}

    reason: str | None = coordinator.exchange(
        "memory", path, reserve, lambda ranks: [_shortage(ranks, limit)] * len(ranks)
    )
    if reason:
        snapshot.release()
    return reason


def free_memory(root: Path = Path("/")) -> float:
    """What this process can take before the host, or any cgroup that it is in, runs out."""
    free = [math.inf]
    with suppress(OSError, KeyError):
        free.append(1024 * _numbers(root / "proc/meminfo")["MemAvailable:"])
    with suppress(OSError):
        free.extend(_free_in_cgroups(root))
    return max(0, min(free))


def _free_in_cgroups(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for controller, limit, usage, caches in _CGROUP_FILES:
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents) if controller in controllers.split(",") else ():
                directory = root / "sys/fs/cgroup" / controller / group
                with suppress(OSError, ValueError):  # a container does not see every level, and a limit may be "max"
                    room = int((directory / limit).read_text()) - int((directory / usage).read_text())
                    yield room + sum(_numbers(directory / "memory.stat").get(cache, 0) for cache in caches)


def _numbers(file: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, file.read_text().splitlines())}


def _shortage(reports: Sequence[dict[str, Any]], limit: int | None) -> str | None:
    """Why the buffers do not fit, if they do not."""
    hosts: dict[str, list[int]] = defaultdict(list)
    for rank, report in enumerate(reports):
        if report["error"]:
            return f"rank {rank} could not map a buffer of {_gigabytes(report['size'])} ({report['error']})"
        hosts[report["host"]].append(rank)
    for ranks in hosts.values():
        if limit is None:
            needed = sum(reports[rank]["new"] for rank in ranks)
            room, source = _SHARE_OF_FREE * min(reports[rank]["free"] for rank in ranks), "the host can spare"
        else:
            needed, room, source = sum(reports[rank]["size"] for rank in ranks), limit, "max_host_memory allows"
        if needed > room:
            return f"a snapshot needs {_gigabytes(needed)} on rank {ranks[0]}'s host, and {source} {_gigabytes(room)}"
    return None


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.3g} GB"
