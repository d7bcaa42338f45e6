"""A connection to the c10d Store on which no call can block its caller for ever.

The store's timeouts do not fire while the process that hosts it is frozen. The calls therefore run in a dedicated
thread, and the caller enforces the deadline.
"""

import atexit
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent import futures
from typing import Any

import torch.distributed as dist

_TICK_SECONDS = 1.0
_clients: weakref.WeakSet["StoreClient"] = weakref.WeakSet()


class StoreClient:
    """Runs the calls on one connection in order. Any thread may use it.

    The client offers the store's methods, such as `set` and `add`. They raise a `DistStoreError` if no answer comes.

    Args:
        seconds: How long a call may take. The time is counted in one-second ticks, so that it does not include time in
            which this process was suspended.
        check_peers: A function that is called once a second during a call. It raises a `DistError` if waiting any
            longer is pointless.
    """

    def __init__(self, store: Any, *, seconds: float, check_peers: Callable[[], None] = lambda: None) -> None:
        self._store, self._seconds, self._check_peers = store, seconds, check_peers
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._latest: futures.Future[Any] | None = None
        self._given_up: futures.Future[Any] | None = None
        self._call_began: list[float] = []  # Holds the start time of the running call, and is empty between calls.
        arguments = self._calls, self._call_began
        threading.Thread(target=_serve, args=arguments, name="lightning_ckpt-store", daemon=True).start()
        weakref.finalize(self, self._calls.put, None)
        _clients.add(self)

    def submit(self, name: str, *arguments: object) -> futures.Future[Any]:
        """Starts a call of the store's method, and does not wait. It takes no lock, so a signal handler may use it."""
        self._latest = call = futures.Future[Any]()
        self._calls.put((call, getattr(self._store, name), arguments))
        return call

    @property
    def is_idle(self) -> bool:
        """Whether every call so far has returned."""
        return self._latest is None or self._latest.done()

    @property
    def seconds_in_call(self) -> float:
        """How long the call that is running has taken so far, or 0 if none is."""
        return time.monotonic() - min(self._call_began, default=time.monotonic())

    def call(self, name: str, *arguments: object) -> Any:
        """Calls the store's method with this name, waits for the answer, and returns it."""
        if self._given_up is not None and not self._given_up.done():
            raise dist.DistStoreError("the store has still not answered an earlier request")
        call, waited = self.submit(name, *arguments), 0.0
        try:
            while not futures.wait([call], _TICK_SECONDS).done:
                waited += _TICK_SECONDS
                if waited > self._seconds:
                    raise dist.DistStoreError(f"the store has not answered for {waited:.0f} seconds")
                self._check_peers()
        except dist.DistError:
            # A peer may have exited because it already had its whole answer, so give this call a last moment to return.
            if not futures.wait([call], _TICK_SECONDS / 4).done:
                self._given_up = call
                raise
        return call.result()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments: self.call(name, *arguments)

    def drain(self) -> None:
        """Ends the thread at exit, and gives its last call a moment to return. No later call is served."""
        self._calls.put(None)
        if self._latest is not None and self.seconds_in_call < _TICK_SECONDS:
            futures.wait([self._latest], _TICK_SECONDS)


def is_true_within(call: futures.Future[Any] | None, seconds: float) -> bool:
    """Returns whether a submitted call returns a true value within `seconds`."""
    return bool(call and futures.wait([call], seconds).done and not call.exception() and call.result())


def _serve(calls: queue.SimpleQueue[Any], call_began: list[float]) -> None:
    while (item := calls.get()) is not None:
        call, method, arguments = item
        call_began.append(time.monotonic())
        try:
            call.set_result(method(*arguments))
        except Exception as error:
            call.set_exception(error)
        call_began.clear()
        del item, call, method, arguments  # An idle thread must not keep a message, or the store, alive.


@atexit.register
def _let_calls_return() -> None:
    """Lets running store calls return before the interpreter exits.

    A thread that returns from torch's C++ code while Python shuts down would abort the process.
    """
    for client in list(_clients):
        client.drain()
