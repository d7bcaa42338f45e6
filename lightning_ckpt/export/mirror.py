"""Keeps one directory an export of whichever checkpoint is named last, from a thread of its own."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from lightning_ckpt.engine.task import Task
from lightning_ckpt.errors import CheckpointError, MissingCheckpointError, ReplacedError
from lightning_ckpt.export import export
from lightning_ckpt.export.base import OtherBaseError
from lightning_ckpt.storage import StoragePath, version_of

_SECONDS_TO_CANCEL = 2.0

_log = logging.getLogger("lightning_ckpt")


class _Cancelled(Exception):
    """Ends an export at its next read."""


class Mirror:
    """Exports committed checkpoints as Hugging Face directories. Only the training thread calls its methods.

    It touches neither the model nor the snapshot's buffer. If checkpoints come faster than it exports, it skips some.

    Args:
        bases: Where to look for the weights that a checkpoint leaves out, in order.
    """

    def __init__(self, target: StoragePath, bases: Sequence[StoragePath]) -> None:
        self._target, self._bases = target, bases
        self._lock = threading.Lock()
        self._wanted: StoragePath | None = None
        self._task: Task[None] | None = None
        self._is_running = self._is_cancelled = self._has_warned = False
        self._exported: object = None  # Stands for the very save that the directory shows.

    def request(self, checkpoint: StoragePath) -> None:
        """Has a checkpoint exported once any export under way has ended. It returns at once."""
        with self._lock:
            self._wanted = checkpoint
            if not self._is_running:
                self._is_running, self._task = True, Task(self._serve, may_hang=True)

    def finish(self, checkpoint: StoragePath) -> None:
        """Blocks until the directory shows this checkpoint, and raises if it cannot."""
        with self._lock:
            self._wanted = None
        if self._task is not None:
            self._task.finished.wait()
        try:
            self._export(checkpoint)
        except (CheckpointError, OSError) as error:
            raise CheckpointError(
                f"The fit has ended and its checkpoints are intact, but {self._target} is not up to date. {error}"
            ) from error

    def cancel(self) -> None:
        """Gives up any export under way, which leaves the directory as it was."""
        self._is_cancelled = True
        if self._task is not None:
            self._task.finished.wait(_SECONDS_TO_CANCEL)

    def _serve(self) -> None:
        while checkpoint := self._take_wanted():
            try:
                self._export(checkpoint)
            except (_Cancelled, MissingCheckpointError, ReplacedError):
                pass  # The run has ended, or has replaced the checkpoint by one that will be requested too.
            except Exception as error:
                if not self._has_warned:
                    _log.warning("lightning_ckpt: %s is out of date until an export succeeds. %s", self._target, error)
                self._has_warned = True

    def _take_wanted(self) -> StoragePath | None:
        with self._lock:
            wanted, self._wanted = None if self._is_cancelled else self._wanted, None
            self._is_running = wanted is not None
            return wanted

    def _export(self, checkpoint: StoragePath) -> None:
        if (save := (checkpoint, version_of(checkpoint))) == self._exported:
            return
        export_it = partial(export, checkpoint, self._target, "hf", overwrite=True, progress=self._check_not_cancelled)
        for base in self._bases[:-1]:
            with suppress(OtherBaseError):
                export_it(base=base)
                break
        else:
            export_it(base=self._bases[-1] if self._bases else None)
        self._exported = save

    def _check_not_cancelled(self, _size: int) -> None:
        if self._is_cancelled:
            raise _Cancelled
