"""Keep signal handlers, which may save a checkpoint themselves, out of the middle of a save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

_SIGNALS = [getattr(signal, f"SIG{name}") for name in ("TERM", "USR1", "USR2", "HUP", "INT", "QUIT", "XCPU")]


@contextmanager
def handlers_deferred() -> Iterator[None]:
    """Python's handlers run on leaving. Ctrl-C, and signals that simply end the process, still act at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in _SIGNALS}
    with ExitStack() as calls, ExitStack() as undo:

        def defer(number: int, frame: FrameType | None) -> None:
            calls.callback(handlers[number], number, frame)

        for number, handler in handlers.items():
            if callable(handler) and handler is not signal.default_int_handler:
                undo.callback(signal.signal, number, handler)
                signal.signal(number, defer)
        yield
