"""Tells a dead rank from a slow one.

The kernel knows whether a process on this host exists, so a rank on this host is never taken for dead, however long it
is busy or stopped. A rank on another host counts as dead once its heartbeat in the store has stood still for a while.
"""

import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_ckpt.engine.shared_client import SharedClient
from lightning_ckpt.storage.local.claims import this_host

BEAT_SECONDS = 2.0
# A rank that holds the GIL cannot send heartbeats. So the limit is as long as it can be, given that a death must be
# reported within a minute.
SILENT_BEATS = 20


class Process(NamedTuple):
    """Identifies a process. Its start time tells it from a later one with the same id."""

    host: str
    pid: int
    start_time: str | None

    @staticmethod
    def of(pid: int) -> "Process":
        """Describes a process of this host. If it has ended, or the system has no /proc, it has no start time."""
        with suppress(OSError):
            state, *fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
            return Process(this_host(), pid, None if state in "ZX" else fields[18])
        return Process(this_host(), pid, None)

    @property
    def is_running_here(self) -> bool:
        """Whether it runs on this host, and this process can see it."""
        return self.start_time is not None and self.host == this_host() and self == Process.of(self.pid)


class Liveness:
    """Sends this rank's heartbeat, and tells the thread that is waiting for other ranks whether they have died.

    Args:
        processes: Each rank's process, as described while all ranks were still alive.
    """

    def __init__(self, *, rank: int, processes: Sequence[Process], store: SharedClient) -> None:
        self._rank, self._store = rank, store
        self._neighbours = {
            other: process for other, process in enumerate(processes) if other != rank and process.is_running_here
        }
        self._beats: dict[int, tuple[object, int]] = {}  # Each rank's last count, and how often it has been seen.
        self._last_look = 0.0

    def start_beating(self, size: int) -> None:
        """Starts a thread that sends heartbeats for as long as the store and its client exist.

        The job's `size` ranks send theirs at different moments. A heartbeat may need a temporary connection, and the
        store's host cannot have one open for every rank at once.
        """
        arguments = weakref.ref(self._store), _key(self._rank), BEAT_SECONDS * self._rank / size
        threading.Thread(target=_beat, args=arguments, name="lightning_ckpt-heartbeat", daemon=True).start()

    def ended_on_this_host(self) -> list[int]:
        """Returns the ranks of this host whose process has ended."""
        return [rank for rank, process in self._neighbours.items() if not process.is_running_here]

    def dead_among(self, ranks: Iterable[int]) -> list[int]:
        """Returns those of these ranks that have died. A rank calls it every so often while it waits for them."""
        is_time = self._is_time_to_look()

        def is_dead(rank: int) -> bool:
            if rank in self._neighbours:
                return not self._neighbours[rank].is_running_here
            return is_time and self._is_silent(rank, self._count_of_beats(rank))

        return list(filter(is_dead, ranks))

    def check_peers(self) -> None:
        """Raises if rank 0 has died, or a rank on this host. Other ranks call it while rank 0 keeps them waiting."""
        if self._rank == 0:
            return
        if ended := self.ended_on_this_host():
            raise dist.DistStoreError(f"the process of rank {ended[0]} has ended")
        if 0 not in self._neighbours and self.dead_among([0]):
            raise dist.DistStoreError(f"rank 0 has given no sign of life for {SILENT_BEATS * BEAT_SECONDS:.0f} seconds")

    def _is_time_to_look(self) -> bool:
        now, previous = time.monotonic(), self._last_look
        if now - previous < BEAT_SECONDS * 0.9:
            return False
        if now - previous > BEAT_SECONDS * 5:  # This is a new wait, or the whole job has been suspended.
            self._beats.clear()
        self._last_look = now
        return True

    def _is_silent(self, rank: int, count: int | None) -> bool:
        """Records a rank's count of heartbeats, and returns whether that has stood still for too long.

        The count is None if the store has not answered.
        """
        last_count, times_seen = self._beats.get(rank, (count, 0))
        self._beats[rank] = (last_count, times_seen + 1) if count in (None, last_count) else (count, 0)
        return self._beats[rank][1] > SILENT_BEATS

    def _count_of_beats(self, rank: int) -> int | None:
        if rank:
            return int(self._store.add(_key(rank), 0))
        # Rank 0 may host the store, which then freezes with it. So this call must not be waited for without a limit.
        look = self._store.try_submit("add", _key(0), 0)
        if look is None or not futures.wait([look], BEAT_SECONDS / 4).done or look.exception():
            return None
        return int(look.result())


def _key(rank: int) -> str:
    return f"heartbeat {rank}"


def _beat(reference: weakref.ref[SharedClient], key: str, delay: float) -> None:
    last: futures.Future[Any] | None = None
    time.sleep(delay)
    while True:
        time.sleep(BEAT_SECONDS)
        client = reference()
        if client is None or (last is not None and last.done() and last.exception()):
            return
        last = client.try_submit("add", key, 1)
        del client
