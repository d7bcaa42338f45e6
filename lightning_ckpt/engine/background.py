"""Work that runs in order behind the training thread's back, and stops at the first failure."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

_log = logging.getLogger("lightning_ckpt")


class _Job(threading.Thread):
    """Not a daemon, so the interpreter finishes a save before it exits."""

    def __init__(self, work: Callable[[], None], before: "_Job | None") -> None:
        super().__init__(name="lightning_ckpt-write", daemon=False)
        self._work: Callable[[], None] | None = work
        self._before = before
        self.error: BaseException | None = None
        self.finished = threading.Event()  # a join that Ctrl-C interrupts marks a running thread as stopped

    def run(self) -> None:
        try:
            if self._before is not None:
                self._before.finished.wait()
                self.error = self._before.error
            if self.error is None and self._work is not None:
                self._work()
        except BaseException as error:
            self.error = error
            _log.error("lightning_ckpt: %s", error)  # now, since the program may never wait
        finally:
            self._work = self._before = None
            self.finished.set()


class Background:
    def __init__(self) -> None:
        self._last: _Job | None = None
        self._when_done: list[Callable[[], None]] = []
        self.will_exist: dict[Path, bool] = {}  # what the queued work creates and deletes

    def start(self, work: Callable[[], None], path: Path, exists: bool) -> None:
        job = _Job(work, self._last)
        job.start()
        self._last = job
        self.will_exist[path] = exists

    def then(self, work: Callable[[], None], path: Path, exists: bool) -> None:
        """Do this once the queued work has succeeded, which is now if there is none."""
        if self._last is None:
            work()
        else:
            self.start(work, path, exists)

    def when_done(self, notify: Callable[[], None]) -> None:
        """Like `then`, but in the thread that next waits or polls, for code that is not thread-safe."""
        if self._last is None:
            notify()
        else:
            self._when_done.append(notify)

    def poll(self) -> None:
        if self._last is not None and self._last.finished.is_set():
            self.wait()

    def wait(self) -> None:
        """Block until the queued work is done. A failure is raised once."""
        last = self._last
        if last is None:
            return
        last.finished.wait()
        notifications, self._when_done, self._last = self._when_done, [], None
        self.will_exist.clear()
        if last.error is not None:
            raise last.error
        for notify in notifications:
            notify()
