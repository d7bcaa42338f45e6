"""The ranks of a job, and how they communicate without a process group's collectives."""

import math
import os
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch.distributed as dist
from typing_extensions import override

from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.group_store import GroupStore
from lightning_ckpt.engine.liveness import Liveness, Process
from lightning_ckpt.engine.meeting import Meeting, StoreMeeting
from lightning_ckpt.engine.shared_client import SharedClient
from lightning_ckpt.engine.store_channel import Patience, StoreChannel
from lightning_ckpt.engine.store_client import StoreClient

_GRACE_SECONDS = 10.0
# A detour is a call on a temporary connection, as `shared_client.py` explains. With this pause, waiting ranks open at
# most 1,000 connections a second at any world size, and no two at the same moment.
_SECONDS_BEFORE_A_DETOUR_PER_RANK = 1e-3


class Coordinator:
    """Opens a channel for each save or load, and finds out which ranks are still alive after an exception.

    Only the training thread calls its methods, except `hurried`. This class serves a single process, and sends nothing.
    `StoreCoordinator` serves several ranks.
    """

    rank = 0
    size = 1

    def open(self, purpose: str, subject: object) -> Channel:
        """Returns a new channel. Every rank must open the channels of one `purpose` in the same order.

        Opening sends nothing. `subject` is what errors name, such as the checkpoint's path.

        Only one thread at a time may wait for the other ranks. So the training thread must wait for the background
        save before it sends on another channel. It may wait inside the function that it passes to that channel's
        first step.
        """
        return Channel()

    def keep_open(self) -> object:
        """Returns an object that keeps the channels usable while it exists, even if the process group is destroyed."""
        return None

    @contextmanager
    def hurried(self) -> Iterator[None]:
        """Within this context, rank 0 waits only briefly for ranks that missed the last roll call.

        Any thread may enter it.
        """
        yield

    def roll_call(self, patience: float) -> bool:
        """Returns whether all ranks call this within `patience` seconds. A rank that is late gets the same answer."""
        return True

    def dismiss(self) -> None:
        """Blocks the other ranks until rank 0 calls this too, unless rank 0 has missed the roll call.

        A launcher ends the job once any rank exits, which would cut short a save that rank 0 makes alone.
        """

    def start_over(self) -> None:
        """Numbers the channels afresh, since an exception may have struck each rank at another step.

        All ranks call this after a roll call that all have answered.
        """

    def meeting(self, reasons: Sequence[str]) -> Meeting:
        """Returns a new `Meeting`, with which any rank can ask all ranks to stop at the same point of their loop.

        All ranks must make their meetings in the same order.
        """
        return Meeting()


LOCAL = Coordinator()


class StoreCoordinator(Coordinator):
    """Serves the ranks that share a c10d Store.

    Args:
        processes: Each rank's process. They let this rank notice at once when another rank on its host dies.

    Attributes:
        group_store: The store, if it belongs to a process group.
    """

    def __init__(
        self,
        store: Any,
        *,
        rank: int,
        size: int,
        timeout: float,
        processes: Sequence[Process] = (),
    ) -> None:
        self.rank, self.size = rank, size
        self.group_store = store if isinstance(store, GroupStore) else None
        grace = min(_GRACE_SECONDS, timeout)
        self._channel_store = SharedClient(
            store,
            # If rank 0 hosts the store and is frozen, the others wait as long as they would for a slow rank 0.
            seconds=2 * timeout + grace,
            check_peers=lambda: liveness.check_peers(),  # It is a lambda because `liveness` is made below.
            pause_before_detour=(size + rank) * _SECONDS_BEFORE_A_DETOUR_PER_RANK if rank else 0,
        )
        # Roll calls and meetings use this client, since they must not hold up the training thread for long.
        self._store = StoreClient(store, seconds=grace)
        self._liveness = liveness = Liveness(rank=rank, processes=processes, store=self._channel_store)
        liveness.start_beating(size)
        self._patience = Patience(
            timeout=timeout,
            grace=grace,
            hurried_since=math.inf,
            answered_roll_call=self._has_answered_roll_call,
            dead_among=liveness.dead_among,
            check_peers=liveness.check_peers,
        )
        self._channels_opened: Counter[str] = Counter()
        self._roll_calls = self._meetings = 0
        self._generation = 0  # The number of the roll call after which the channels were last numbered afresh.

    @override
    def open(self, purpose: str, subject: object) -> Channel:
        self._channels_opened[purpose] += 1
        return StoreChannel(
            self._channel_store,
            name=f"{self._generation}/{purpose} {self._channels_opened[purpose]}",
            subject=subject,
            rank=self.rank,
            size=self.size,
            patience=self._patience,
        )

    @override
    def keep_open(self) -> object:
        return self.group_store and self.group_store.keep_open()

    @override
    @contextmanager
    def hurried(self) -> Iterator[None]:
        before = self._patience.hurried_since
        self._patience.hurried_since = min(before, time.monotonic())
        try:
            yield
        finally:
            self._patience.hurried_since = before

    @override
    def roll_call(self, patience: float) -> bool:
        self._roll_calls += 1
        verdict_key = f"roll call {self._roll_calls}"
        try:
            self._store.set(self._presence_key(self.rank), "")
            are_all_here = self._store.add(f"{verdict_key}/here", 1) == self.size
            if not are_all_here:
                self._wait_for_key(verdict_key, min(patience, self._patience.grace), self._liveness.ended_on_this_host)
            return self._first_proposal(verdict_key, are_all_here)
        except dist.DistError:
            return False

    @override
    def dismiss(self) -> None:
        key, is_dead = f"roll call {self._roll_calls}/dismissed", partial(self._liveness.dead_among, [0])
        with suppress(dist.DistError):
            if self.rank == 0:
                self._store.set(key, "")
            elif self._wait_for_key(self._presence_key(0), self._patience.grace, is_dead):
                self._wait_for_key(key, self._patience.timeout, is_dead)

    @override
    def start_over(self) -> None:
        self._generation = self._roll_calls
        self._channels_opened.clear()

    @override
    def meeting(self, reasons: Sequence[str]) -> Meeting:
        self._meetings += 1
        name = f"meeting {self._meetings}"
        return StoreMeeting(self._store, name=name, rank=self.rank, size=self.size, reasons=reasons)

    def _first_proposal(self, key: str, proposal: bool) -> bool:
        """Proposes an outcome, and returns the one that was proposed first. So the first rank here decides for all."""
        return bool(self._store.compare_set(key, "", "yes" if proposal else "no") == b"yes")

    def _has_answered_roll_call(self, rank: int) -> bool:
        """Returns whether that rank has come to the last roll call. The thread that is using a channel may call it."""
        return bool(self._channel_store.check([self._presence_key(rank)]))

    def _presence_key(self, rank: int) -> str:
        return f"roll call {self._roll_calls}/rank {rank}"

    def _wait_for_key(self, key: str, seconds: float, dead_ranks: Callable[[], list[int]]) -> bool:
        """Returns whether a key appears within `seconds`. It stops waiting once `dead_ranks` returns any rank."""
        deadline = time.monotonic() + seconds
        while not (is_there := bool(self._store.check([key]))) and time.monotonic() < deadline and not dead_ranks():
            time.sleep(0.02)
        return is_there


def connect(timeout: float, previous: Coordinator) -> Coordinator:
    """Returns the coordinator of the default process group, which is `previous` if the group has not changed.

    Making a new coordinator is a collective, so all ranks call this together, in the training thread.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return LOCAL
    if isinstance(previous, StoreCoordinator) and previous.group_store and previous.group_store.is_current:
        return previous
    # The store may outlive a run and still hold that run's keys, so all keys get a random prefix from rank 0.
    names_and_processes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(names_and_processes, (secrets.token_hex(8), Process.of(os.getpid())))
    return StoreCoordinator(
        GroupStore(prefix=f"lightning_ckpt/{names_and_processes[0][0]}"),
        rank=dist.get_rank(),
        size=dist.get_world_size(),
        timeout=timeout,
        processes=[process for _, process in names_and_processes],
    )
