"""Lets background threads share torch's own connection to the c10d Store.

A second connection for each rank would take the store's host past the usual limit of 1,024 open files at 512 ranks. A
connection serves one call at a time, so sharing it takes two rules:

1. We never wait inside the store, which would hold up torch. We poll.
2. Torch does wait there, as in `new_group`, and perhaps for a rank that is waiting for our background save. For as long
   as that lasts, each of our calls takes a detour over a new connection, which is closed at once.

A call cannot be taken back. If torch begins such a wait in the instant between our look at the connection and a call
that changes something, that call stays behind it, and the save fails at its timeout.
"""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Any

import torch.distributed as dist

from lightning_ckpt.engine.store_client import StoreClient

HELD_UP_SECONDS = 5.0  # A call that has taken this long is taken to be stuck behind one of torch's.


class SharedClient:
    """Has the store's own methods, as a `StoreClient` does. The training thread makes it, and any thread may use it.

    Args:
        seconds: As for `StoreClient`.
        check_peers: As for `StoreClient`.
        pause_before_detour: These seconds keep many ranks from having their detours open at once.
    """

    def __init__(
        self, store: Any, *, seconds: float, check_peers: Callable[[], None], pause_before_detour: float
    ) -> None:
        self._shared = StoreClient(store, seconds=seconds, check_peers=check_peers)
        self._detour = StoreClient(_NewConnections(store), seconds=seconds, check_peers=check_peers)
        self._pause_before_detour = pause_before_detour
        self._training_thread = threading.current_thread()

    def call(self, name: str, *arguments: object) -> Any:
        """Returns what the store's method returns."""
        if threading.current_thread() is self._training_thread:  # It is here, so it is not waiting in torch.
            return self._shared.call(name, *arguments)
        # A call that is held up still runs in the end. So one that changes anything is sent only after a harmless one.
        if name == "check" or (name == "add" and arguments[1] == 0):
            if answer := self._unless_held_up(name, *arguments):
                return answer.result()
        elif self._unless_held_up("check", ["any key"]):
            return self._shared.call(name, *arguments)
        time.sleep(self._pause_before_detour)
        return self._detour.call(name, *arguments)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self.call, name)

    def try_submit(self, name: str, *arguments: object) -> futures.Future[Any] | None:
        """Starts a call that may run late without harm. It returns None if not even a detour gets an answer."""
        for client in (self._shared, self._detour):
            if client.seconds_in_call < HELD_UP_SECONDS:
                return client.submit(name, *arguments)
        return None

    def _unless_held_up(self, name: str, *arguments: object) -> futures.Future[Any] | None:
        """Returns the finished call on torch's connection, or None if that is held up."""
        call = None
        while self._shared.seconds_in_call < HELD_UP_SECONDS:
            call = call or self._shared.submit(name, *arguments)
            if futures.wait([call], HELD_UP_SECONDS / 10).done:
                return call
        return None


class _NewConnections:
    """Has the store's own methods, and makes each call on a connection of its own."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments: getattr(self._connect(), name)(*arguments)

    def _connect(self) -> Any:
        try:
            return self._store.clone()
        except dist.DistError:  # The host is frozen or has no room, so the call must wait its turn after all.
            return self._store
