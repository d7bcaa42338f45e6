"""Keeps signal handlers, which may save a checkpoint themselves, out of the middle of a save."""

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
    """Holds back the program's Python signal handlers, and runs them on leaving for the signals that have arrived.

    The default Ctrl-C, and signals that simply end the process, still act at once. Off the main thread this does
    nothing, since Python runs handlers only on the main thread.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in _SIGNALS}
    # The inner stack unwinds first, so the handlers are back in place by the time that the deferred calls run.
    with ExitStack() as deferred_calls, ExitStack() as restore_handlers:

        def defer(number: int, frame: FrameType | None) -> None:
            deferred_calls.callback(handlers[number], number, frame)

        for number, handler in handlers.items():
            if callable(handler) and handler is not signal.default_int_handler:
                restore_handlers.callback(signal.signal, number, handler)
                signal.signal(number, defer)
        yield
