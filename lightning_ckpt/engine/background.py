"""Work that runs in order behind the training thread's back, and stops at the first failure."""

import atexit
import concurrent.futures.thread  # noqa: F401  # so that its exit hook runs after ours
import logging
import math
import multiprocessing
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.signals import handlers_deferred
from lightning_ckpt.errors import CheckpointError, OutOfTouchError
from lightning_ckpt.storage import StoragePath

Result = TypeVar("Result")
_log = logging.getLogger("lightning_ckpt")
_unraised: set["Background"] = set()  # those with a failure that nobody has waited for
_started: weakref.WeakSet["Background"] = weakref.WeakSet()
os.register_at_fork(after_in_child=_unraised.clear)
os.register_at_fork(after_in_child=_started.clear)


@atexit.register
def _fail_the_program() -> None:
    """Runs once the threads have ended. An exception here would not change the exit code."""
    if _unraised:
        sys.stdout.flush()
        print("lightning_ckpt: a background save failed, and nothing waited for it.", file=sys.stderr, flush=True)
        os._exit(1)


def _let_saves_finish() -> None:
    """Python shuts its thread pools, which a store's client needs, before it waits for threads."""
    for background in list(_started):
        if (last := background._last) is not None:
            last.finished.wait()
    if multiprocessing.parent_process() is not None:  # a forked rank runs no other exit hook
        _fail_the_program()


with suppress(AttributeError, RuntimeError):
    threading._register_atexit(_let_saves_finish)  # type: ignore[attr-defined]


class Task(Generic[Result]):
    """Starts at once, in a thread. The interpreter waits for it before it exits, unless it `may_hang`."""

    _value: Result

    def __init__(self, work: Callable[[], Result], may_hang: bool = False) -> None:
        self.error: BaseException | None = None
        self.finished = threading.Event()  # a join that Ctrl-C interrupts marks a running thread as stopped
        threading.Thread(target=self._run, args=([work],), name="lightning_ckpt-write", daemon=may_hang).start()

    def _run(self, work: list[Callable[[], Result]]) -> None:
        try:
            self._value = work.pop()()  # lets go of the work, and so of the buffer, before anyone is told
        except BaseException as error:
            self.error = error
        finally:
            self.finished.set()

    def result(self) -> Result:
        self.finished.wait()
        if self.error is not None:
            raise self.error
        return self._value


class Background:
    """One save, and the links and deletions that are queued behind it."""

    def __init__(self) -> None:
        self._save: Task[None] | None = None
        self._last: Task[None] | None = None
        self._when_over: list[tuple[Task[None], Callable[[bool], None]]] = []
        self._steps, self._quiet_steps, self._failing = 0, 0.0, False
        self.will_exist: dict[StoragePath, bool] = {}  # what the queued work creates and deletes

    def start(self, save: Callable[[], None], path: StoragePath, coordinator: Coordinator) -> None:
        _started.add(self)
        # A failed deletion is rank 0's alone, so among ranks it waits for a step that they take together.
        self._steps, self._quiet_steps, self._failing = 0, math.inf if coordinator.size > 1 else 0, False
        self._save = self._last = Task(partial(self._as_team, save, path, coordinator))
        self.will_exist[path] = True

    def follow(self, save: Callable[[], None], path: StoragePath, coordinator: Coordinator) -> None:
        """Queue a save that rank 0 makes alone, and of whose failure all hear. All ranks call this."""
        first, before = self._save, self._last

        def own_part() -> None:
            if before is not None:
                before.result()
            if coordinator.rank == 0:
                save()

        def work() -> None:
            assert first is not None
            first.result()
            self._as_team(partial(coordinator.exchange, "commit", path, own_part), path, coordinator)

        if first is None:
            coordinator.exchange("commit", path, own_part)
        else:
            self._save = self._last = Task(work)
            self.will_exist[path] = True

    def _as_team(self, save: Callable[[], None], path: StoragePath, coordinator: Coordinator) -> None:
        try:
            _logging_failure(save)
        except BaseException as error:
            _unraised.add(self)
            # A rank that raised alone would leave the others in a collective. So all agree on the step to raise at.
            self._failing, self._quiet_steps = True, 0
            if not isinstance(error, OutOfTouchError):
                with suppress(CheckpointError):
                    self._quiet_steps = coordinator.latest(path, self._steps)
            raise

    def then(self, change: Callable[[], None], path: StoragePath, exists: bool) -> None:
        """Do this once the queued work has succeeded, which is now if there is none."""
        before = self._last
        if before is None:
            change()
            return

        def work() -> None:
            before.result()
            _logging_failure(change)

        self._last = Task(work)
        self.will_exist[path] = exists

    def when_over(self, notify: Callable[[bool], None]) -> None:
        """Say whether the save succeeded, in the thread that next waits or polls, to code that is not thread-safe."""
        if self._save is None:
            notify(True)
        else:
            self._when_over.append((self._save, notify))

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.finished.is_set()

    def poll(self) -> None:
        """Call this before every training step."""
        self._steps += 1  # before `_failing` is read, so that the count covers every step that has been let through
        last = self._last
        if last is not None and (self._failing or last.finished.is_set()):
            last.finished.wait()
            if last.error is None or self._steps > self._quiet_steps:
                self.wait()

    def wait(self) -> None:
        """Block until the queued work is done. A failure is raised once."""
        if self._last is None:
            return
        with handlers_deferred():
            last, notifications = self._last, self._when_over
            if last is None:  # a signal handler has just done the waiting
                return
            last.finished.wait()
            self._save, self._last, self._when_over = None, None, []
            self.will_exist.clear()
            _unraised.discard(self)
            for save, notify in notifications:
                notify(save.error is None)
            last.result()


def _logging_failure(work: Callable[[], None]) -> None:
    try:
        work()
    except BaseException as error:
        _log.error("lightning_ckpt: %s", error)  # now, since the program may never wait
        raise
