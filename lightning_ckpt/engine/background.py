"""Runs a save in the background, and then the work that is queued behind it. The first failure stops the queue."""

import atexit
import concurrent.futures.thread  # noqa: F401  # Importing it first makes its exit hook run after ours.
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

from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.handle import SaveHandle
from lightning_ckpt.engine.signals import handlers_deferred
from lightning_ckpt.engine.task import Task
from lightning_ckpt.errors import CheckpointError, OutOfTouchError
from lightning_ckpt.storage import StoragePath

_log = logging.getLogger("lightning_ckpt")
_with_unraised_failure: set["Background"] = set()
_ever_started: weakref.WeakSet["Background"] = weakref.WeakSet()
os.register_at_fork(after_in_child=_with_unraised_failure.clear)
os.register_at_fork(after_in_child=_ever_started.clear)


@atexit.register
def _exit_if_a_save_failed() -> None:
    """Exits with code 1 if a background save has failed and its error was never raised.

    An exception in an exit hook would not change the exit code. This hook runs once the threads have ended.
    """
    if _with_unraised_failure:
        sys.stdout.flush()
        print("lightning_ckpt: a background save failed, and nothing waited for it.", file=sys.stderr, flush=True)
        os._exit(1)


def _let_saves_finish() -> None:
    """Waits at exit for the saves in flight, while the thread pools that an object store's client needs still work.

    Python shuts those pools down before it waits for ordinary threads, so its own wait would come too late.
    """
    for background in list(_ever_started):
        background.join()
    if multiprocessing.parent_process() is not None:  # A forked rank runs no other exit hook.
        _exit_if_a_save_failed()


with suppress(AttributeError, RuntimeError):
    threading._register_atexit(_let_saves_finish)  # type: ignore[attr-defined]


class Background:
    """One background save, and the `save_also` saves, links and deletions that are queued behind it.

    Only the training thread calls its methods. The functions that they take run in other threads.

    Attributes:
        will_exist: For each path that the queued work creates or deletes, whether it will exist afterwards.
    """

    def __init__(self) -> None:
        self.will_exist: dict[StoragePath, bool] = {}
        self._saves: list[tuple[Task[None], SaveHandle]] = []
        self._last_task: Task[None] | None = None
        # A rank that raised a failure alone would leave the others in a collective. So the ranks count their training
        # steps from the start of the save, and agree on how many of them pass before all raise.
        self._steps = 0
        self._steps_before_raising = 0.0
        self._is_failing = False

    @property
    def is_busy(self) -> bool:
        """Whether any work is still running."""
        return self._last_task is not None and not self._last_task.finished.is_set()

    @property
    def unreported_save(self) -> SaveHandle | None:
        """The last save whose outcome has not been reported yet."""
        return self._saves[-1][1] if self._saves else None

    def start(self, save: Callable[[], None], handle: SaveHandle, coordinator: Coordinator, channel: Channel) -> None:
        """Starts a save while nothing is queued. All ranks call this, and `save` must fail on all or on none."""
        _ever_started.add(self)
        self._steps, self._is_failing = 0, False
        # Only rank 0 sees a deletion fail. With several ranks `poll` therefore never raises that error, and it waits
        # for the next channel step, where all ranks raise it together.
        self._steps_before_raising = math.inf if coordinator.size > 1 else 0
        self._add_save(partial(self._run_save, save, coordinator, channel), handle, coordinator)

    def follow(self, save: Callable[[], None], handle: SaveHandle, coordinator: Coordinator) -> None:
        """Queues a save that rank 0 writes alone, and whose failure all ranks raise. All ranks call this together.

        If no save is in flight, it saves at once and blocks.
        """
        channel, earlier_work = coordinator.open("repeat", handle.path), self._last_task

        def save_on_rank_zero() -> None:
            if earlier_work is not None:
                earlier_work.result()
            if coordinator.rank == 0:
                save()

        if not self._saves:
            channel.all_ok("commit", save_on_rank_zero)
            handle.settle(True)
            return
        earlier_save, _ = self._saves[-1]

        def work() -> None:
            earlier_save.result()
            self._run_save(partial(channel.all_ok, "commit", save_on_rank_zero), coordinator, channel)

        self._add_save(work, handle, coordinator)

    def then(self, change: Callable[[], None], path: StoragePath, exists_afterwards: bool) -> None:
        """Runs `change`, which creates or deletes `path`, once the queued work has succeeded.

        If nothing is queued, it runs at once in the caller's thread.
        """
        earlier_work = self._last_task
        if earlier_work is None:
            change()
            return

        def work() -> None:
            earlier_work.result()
            _log_failure_of(change)

        self._last_task = Task(work)
        self.will_exist[path] = exists_afterwards

    def poll(self) -> None:
        """Reports work that has ended, without waiting for any. Every rank calls it before every training step."""
        self._steps += 1  # It is counted before `_is_failing` is read, so that every step let through is counted.
        last = self._last_task
        if last is not None and (self._is_failing or last.finished.is_set()):
            last.finished.wait()
            if last.error is None or self._steps > self._steps_before_raising:
                self.wait()

    def wait(self) -> None:
        """Blocks until the queued work is done, and gives each save's handle its outcome. A failure is raised once."""
        if self._last_task is None:
            return
        with handlers_deferred():
            while (last := self._last_task) is not None:  # A handle's listener may start another save.
                last.finished.wait()
                saves, self._saves, self._last_task = self._saves, [], None
                self.will_exist.clear()
                _with_unraised_failure.discard(self)
                for task, handle in saves:
                    handle.settle(task.error is None)
                last.result()

    def join(self) -> None:
        """Blocks until the queued work has ended, but reports nothing."""
        if (last := self._last_task) is not None:
            last.finished.wait()

    def _add_save(self, work: Callable[[], None], handle: SaveHandle, coordinator: Coordinator) -> None:
        # The program may destroy its process group meanwhile. The task holds on to the store until it has ended.
        task = Task(partial(lambda _store: work(), coordinator.keep_open()))
        self._saves.append((task, handle))
        self._last_task = task
        self.will_exist[handle.path] = True

    def _run_save(self, save: Callable[[], None], coordinator: Coordinator, channel: Channel) -> None:
        """Runs in the background thread. After a failure, the ranks agree on the training step at which to raise it."""
        try:
            _log_failure_of(save)
        except BaseException as error:
            _with_unraised_failure.add(self)
            self._is_failing, self._steps_before_raising = True, 0
            steps = self._steps
            if not isinstance(error, OutOfTouchError):
                with suppress(CheckpointError), coordinator.hurried():
                    self._steps_before_raising = channel.agree("stop", lambda: steps, max)
            raise


def _log_failure_of(work: Callable[[], None]) -> None:
    try:
        work()
    except BaseException as error:
        _log.error("lightning_ckpt: %s", error)  # It is logged now, since the program may never wait.
        raise
