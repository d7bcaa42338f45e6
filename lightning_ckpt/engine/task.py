"""Runs a single function call in a dedicated thread."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from lightning_ckpt.errors import stalled

Result = TypeVar("Result")


def within(seconds: float, what: str, work: Callable[[], Result]) -> Result:
    """Returns the result of `work`, or raises after `seconds` and leaves `work` running in its thread."""
    task = Task(work, may_hang=True)
    if not task.finished.wait(seconds):
        raise stalled(what, seconds)
    return task.result()


class Task(Generic[Result]):
    """Starts `work` in a new thread at once. The interpreter waits for it at exit, unless `may_hang` is set.

    Attributes:
        finished: An event that is set when the work has ended. Waiting for it is safer than `Thread.join`, which marks
            a running thread as stopped if Ctrl-C interrupts the join.
        error: The exception that the work raised, if any.
    """

    _value: Result

    def __init__(self, work: Callable[[], Result], may_hang: bool = False) -> None:
        self.error: BaseException | None = None
        self.finished = threading.Event()
        threading.Thread(target=self._run, args=([work],), name="lightning_ckpt-write", daemon=may_hang).start()

    def _run(self, work: list[Callable[[], Result]]) -> None:
        try:
            # Popping drops the reference to the work, and so to the buffer, before `finished` is set.
            self._value = work.pop()()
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
