"""Lets background threads share torch's connection to the c10d Store.

A second connection for each rank would take the store's host past the usual limit of 1,024 open files at 512 ranks. A
connection serves one call at a time, so sharing it takes two rules.

First, we never use the store's blocking waits, which would hold up torch. We poll instead.

Second, torch does block in the store, as in `new_group`, and perhaps for a rank that is waiting for our background
save. For as long as that lasts, each of our calls takes a *detour*: it runs on a new connection, which is closed at
once.

A call cannot be cancelled. If torch begins such a wait just after we have found the connection free, and just before we
send a call that changes the store, that call stays queued behind torch's, and the save fails at its timeout.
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
    """A client with the same methods as the store. The training thread makes it, and any thread may use it.

    Args:
        seconds: As for `StoreClient`.
        check_peers: As for `StoreClient`.
        pause_before_detour: The seconds to wait before a detour, so that not all ranks open a connection at once.
    """

    def __init__(
        self, store: Any, *, seconds: float, check_peers: Callable[[], None], pause_before_detour: float
    ) -> None:
        self._shared = StoreClient(store, seconds=seconds, check_peers=check_peers)
        self._detour = StoreClient(_NewConnections(store), seconds=seconds, check_peers=check_peers)
        self._pause_before_detour = pause_before_detour
        self._training_thread = threading.current_thread()

    def call(self, name: str, *arguments: object) -> Any:
        """Calls the store's method of this name, on torch's connection or by a detour, and returns its result."""
        # The training thread is making this call, so it is not blocking the connection in torch.
        if threading.current_thread() is self._training_thread:
            return self._shared.call(name, *arguments)
        # A call that is held up still runs in the end, so it cannot be repeated on a detour if it changes the store.
        # Such a call is therefore sent only after a harmless one has shown that the connection is free.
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
        """Makes a call on torch's connection, and returns its finished future, or None if the connection is held up."""
        call = None
        while self._shared.seconds_in_call < HELD_UP_SECONDS:
            call = call or self._shared.submit(name, *arguments)
            if futures.wait([call], HELD_UP_SECONDS / 10).done:
                return call
        return None


class _NewConnections:
    """Has the same methods as the store, and makes each call on a new connection."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments: getattr(self._connect(), name)(*arguments)

    def _connect(self) -> Any:
        try:
            return self._store.clone()
        except dist.DistError:  # The host is frozen or has no room, so the call must wait its turn after all.
            return self._store
