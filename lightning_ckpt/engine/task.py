"""One function call in a thread of its own."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from lightning_ckpt.errors import stalled

Result = TypeVar("Result")


def within(seconds: float, what: str, work: Callable[[], Result]) -> Result:
    """Returns what `work` returns, or raises if that takes too long, and then leaves it running in its thread."""
    task = Task(work, may_hang=True)
    if not task.finished.wait(seconds):
        raise stalled(what, seconds)
    return task.result()


class Task(Generic[Result]):
    """Starts `work` at once. The interpreter waits for it before it exits, unless it `may_hang`.

    Attributes:
        finished: Is set when the work has ended. Waiting for it is safer than a join, which marks a running thread as
            stopped if Ctrl-C interrupts it.
        error: What the work raised.
    """

    _value: Result

    def __init__(self, work: Callable[[], Result], may_hang: bool = False) -> None:
        self.error: BaseException | None = None
        self.finished = threading.Event()
        threading.Thread(target=self._run, args=([work],), name="lightning_ckpt-write", daemon=may_hang).start()

    def _run(self, work: list[Callable[[], Result]]) -> None:
        try:
            self._value = work.pop()()  # This lets go of the work, and so of the buffer, before anyone is told.
        except BaseException as error:
            self.error = error
        finally:
            self.finished.set()

    def result(self) -> Result:
        """Waits for the work, and returns its result or raises its error."""
        self.finished.wait()
        if self.error is not None:
            raise self.error
        return self._value
