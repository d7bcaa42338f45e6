"""Keeps a directory up to date with an export of the most recently requested checkpoint, in a background thread."""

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
    """Exports committed checkpoints as a Hugging Face directory. Only the training thread of one rank calls it.

    The background thread touches neither the model nor the snapshot's buffer. If checkpoints are requested faster than
    they can be exported, some are skipped.

    Args:
        target: The directory to keep up to date.
        bases: Where to look for the weights that a checkpoint leaves out, in order.
    """

    def __init__(self, target: StoragePath, bases: Sequence[StoragePath]) -> None:
        self._target, self._bases = target, bases
        self._lock = threading.Lock()
        self._wanted: StoragePath | None = None
        self._task: Task[None] | None = None
        self._is_running = self._is_cancelled = self._has_warned = False
        self._exported: object = None  # The path and the version of the checkpoint that the directory now holds.

    def request(self, checkpoint: StoragePath) -> None:
        """Asks for a checkpoint to be exported once any export under way has ended. It returns at once."""
        with self._lock:
            self._wanted = checkpoint
            if not self._is_running:
                self._is_running, self._task = True, Task(self._serve, may_hang=True)

    def finish(self, checkpoint: StoragePath) -> None:
        """Blocks until the directory holds an export of this checkpoint, and raises if that export fails."""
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
        """Runs in the background thread, and exports until no request is left."""
        while checkpoint := self._take_wanted():
            try:
                self._export(checkpoint)
            except (_Cancelled, MissingCheckpointError, ReplacedError):
                pass  # The run has ended, or has replaced the checkpoint with a newer one that will be requested too.
            except Exception as error:
                if not self._has_warned:
                    _log.warning("lightning_ckpt: %s is out of date until an export succeeds. %s", self._target, error)
                self._has_warned = True

    def _take_wanted(self) -> StoragePath | None:
        with self._lock:
            wanted = None if self._is_cancelled else self._wanted
            self._wanted, self._is_running = None, wanted is not None
            return wanted

    def _export(self, checkpoint: StoragePath) -> None:
        """Exports a checkpoint with the first base that fits it, unless the directory holds that export already."""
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
