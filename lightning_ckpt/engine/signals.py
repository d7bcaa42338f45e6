"""Defers signal handlers while a save runs, because a handler may itself save a checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

# The signals with which schedulers and terminals stop a job, or warn it that it will be stopped.
_SIGNALS = [getattr(signal, f"SIG{name}") for name in ("TERM", "USR1", "USR2", "HUP", "INT", "QUIT", "XCPU")]


@contextmanager
def handlers_deferred() -> Iterator[None]:
    """Defers the program's Python signal handlers until the block ends, then runs them in order of arrival.

    The default Ctrl-C, and signals that simply end the process, still act at once. Off the main thread this does
    nothing, since Python runs handlers only on the main thread.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in _SIGNALS}
    arrived: list[tuple[int, FrameType | None]] = []
    try:
        with ExitStack() as restore_handlers:
            for number, handler in handlers.items():
                if callable(handler) and handler is not signal.default_int_handler:
                    restore_handlers.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, frame: arrived.append((number, frame)))
            yield
    finally:
        # An ExitStack runs its callbacks in reverse order, and runs them all even if a callback raises.
        with ExitStack() as calls:
            for number, frame in reversed(arrived):
                calls.callback(handlers[number], number, frame)
