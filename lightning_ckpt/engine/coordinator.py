"""The ranks of a job, and how they find each other outside a process group's collectives."""

import json
import math
import secrets
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist
from typing_extensions import override

from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.store_channel import Patience, StoreChannel

_GRACE_SECONDS = 10.0


class Coordinator:
    """Opens a channel for each save or load, and finds out who is still there after an exception.

    Only the training thread calls its methods, except `hurried`. This class serves a single process, which has only
    itself to agree with. `StoreCoordinator` serves several ranks.
    """

    rank = 0
    size = 1

    def open(self, purpose: str, subject: object) -> Channel:
        """Returns a new channel. Every rank must open the channels of one `purpose` in the same order.

        Opening sends nothing. `subject` is what errors name, such as the checkpoint's path.

        All channels share one connection, which a waiting rank holds. So the training thread must wait for the
        background save before it sends on another channel. It may wait inside the function that it passes to
        that channel's first step.
        """
        return Channel()

    @contextmanager
    def hurried(self) -> Iterator[None]:
        """Within it, rank 0 waits only briefly for ranks that missed the last roll call. Any thread may enter it."""
        yield

    def roll_call(self, patience: float) -> bool:
        """Returns whether all ranks call this within so many seconds. All get the same answer, however late."""
        return True

    def dismiss(self) -> None:
        """Holds the other ranks until rank 0 calls this too, if it answered the roll call at all.

        A launcher ends the job once any rank exits, which would cut short a save that rank 0 makes alone.
        """

    def start_over(self) -> None:
        """Numbers the channels afresh, since an exception may have struck each rank at another step.

        All ranks call this after a roll call that all have answered.
        """

    def meet(self, point: Sequence[int], is_first_call: bool) -> bool:
        """Finds a point that all ranks pass, without holding any of them up, and returns True at that point.

        Once a rank wants to meet, it calls this at each point that it passes, in rising order.
        """
        return True


LOCAL = Coordinator()


class StoreCoordinator(Coordinator):
    """Serves the ranks that share a c10d Store.

    Attributes:
        group: The process group whose store it uses.
    """

    def __init__(self, store: Any, *, rank: int, size: int, timeout: float, group: object = None) -> None:
        self.rank, self.size, self.group = rank, size, group
        # On the training thread's connection, a background save's waits would hold up its own use of the store.
        self._channel_store = store.clone()
        self._store = store  # It serves the calls that never block in the store.
        self._patience = Patience(
            timeout=timeout,
            grace=min(_GRACE_SECONDS, timeout),
            hurried_since=math.inf,
            answered_roll_call=lambda other: self._channel_store.check([self._presence_key(other)]),
        )
        self._channels_opened: Counter[str] = Counter()
        self._roll_calls = self._meetings = 0
        self._era = 0  # It is the roll call after which the channels were last numbered afresh.

    @override
    def open(self, purpose: str, subject: object) -> Channel:
        self._channels_opened[purpose] += 1
        return StoreChannel(
            self._channel_store,
            name=f"{self._era}/{purpose} {self._channels_opened[purpose]}",
            subject=subject,
            rank=self.rank,
            size=self.size,
            patience=self._patience,
        )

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
                self._appears(verdict_key, min(patience, self._patience.grace))
            return self._settle(verdict_key, are_all_here)
        except dist.DistError:
            return False

    @override
    def dismiss(self) -> None:
        key = f"roll call {self._roll_calls}/dismissed"
        with suppress(dist.DistError):
            if self.rank == 0:
                self._store.set(key, "")
            elif self._appears(self._presence_key(0), self._patience.grace):
                self._appears(key, self._patience.timeout)

    @override
    def start_over(self) -> None:
        self._era = self._roll_calls
        self._channels_opened.clear()

    @override
    def meet(self, point: Sequence[int], is_first_call: bool) -> bool:
        self._meetings += is_first_call
        keys = [f"meeting {self._meetings}/rank {rank}" for rank in range(self.size)]
        if is_first_call:
            self._store.set(keys[self.rank], json.dumps(point))
        # A rank that has already passed this point has signed in at a later one.
        can_all_stop = self._store.check(keys) and max(map(json.loads, self._store.multi_get(keys))) <= list(point)
        return self._settle(f"meeting {self._meetings}/at {point}", can_all_stop)

    def _settle(self, key: str, proposal: bool) -> bool:
        """Returns the proposal of the first rank to get here, which so decides for all."""
        return bool(self._store.compare_set(key, "", "yes" if proposal else "no") == b"yes")

    def _presence_key(self, rank: int) -> str:
        return f"roll call {self._roll_calls}/rank {rank}"

    def _appears(self, key: str, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (is_there := bool(self._store.check([key]))) and time.monotonic() < deadline:
            time.sleep(0.02)
        return is_there


def connect(timeout: float, previous: Coordinator) -> Coordinator:
    """Returns the coordinator of the default process group, which is `previous` if that still serves.

    Making a new one is a collective, so all ranks call this together, in the training thread.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return LOCAL
    if isinstance(previous, StoreCoordinator) and previous.group is dist.group.WORLD:
        return previous
    name = [secrets.token_hex(8)]  # The store may outlive a run, and still hold its keys.
    dist.broadcast_object_list(name, src=0)
    store = dist.PrefixStore(f"lightning_ckpt/{name[0]}", dist.distributed_c10d._get_default_store())
    return StoreCoordinator(
        store, rank=dist.get_rank(), size=dist.get_world_size(), timeout=timeout, group=dist.group.WORLD
    )
