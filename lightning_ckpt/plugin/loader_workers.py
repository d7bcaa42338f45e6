"""Keeps a DataLoader's workers alive when a scheduler sends SIGTERM to every process of a job.

Torch lets the signal kill a worker, and then raises in the main process at once. That may be in the middle of a step,
or of the save that was to preserve the run. The main process needs its workers for a step or two more.
"""

import multiprocessing.util
import operator
import os
import signal
import threading
import weakref
from collections.abc import Callable
from typing import Any

from lightning.fabric.utilities import data as lightning_data
from torch.utils.data import DataLoader

from lightning_ckpt.plugin import patching
from lightning_ckpt.plugin.patches import Feature
from lightning_ckpt.plugin.patching import Original


class WorkerShield:
    """Protects the workers of one run's loaders, until `lift`. Only the training thread uses it."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._is_active: Any = None  # A flag in memory that the workers share.
        self._deactivate: Callable[[], object] = lambda: None
        self._loaders: list[weakref.ref[DataLoader[Any]]] = []

    def __reduce__(self) -> Any:
        return WorkerShield, (self._rank,)  # A copy of a running Trainer has no workers.

    def process_dataloader(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Replaces `strategy.process_dataloader`, through which every loader passes before its workers start."""
        loader = original(*args, **kwargs)
        if isinstance(loader, DataLoader) and loader.num_workers and not isinstance(loader.worker_init_fn, _WorkerInit):
            # Lightning does this next, but only for a loader that has no `worker_init_fn`.
            lightning_data._auto_add_worker_init_fn(loader, self._rank)
            if self._is_active is None:
                self._is_active = multiprocessing.RawValue("b", True)
                # Lightning skips its teardown if a save on an exception fails. At exit, Python then sends SIGTERM to
                # the workers and waits for them. Python runs this finalizer first, so that the workers obey that
                # signal.
                self._deactivate = multiprocessing.util.Finalize(
                    None, setattr, (self._is_active, "value", False), exitpriority=0
                )
            loader.worker_init_fn = _WorkerInit(loader.worker_init_fn, self._is_active)
            self._loaders.append(weakref.ref(loader))
        return loader

    def teardown(self, original: Original, *args: Any, **kwargs: Any) -> None:
        """Replaces `strategy.teardown`, which Lightning calls after any saves on an exception."""
        self.lift()
        patching.undo_feature(Feature.WORKER_SHIELD, original.owner)
        original(*args, **kwargs)

    def lift(self) -> None:
        """Lets SIGTERM end the workers again. Python relies on that to end the workers that are left at its exit."""
        self._deactivate()
        self._is_active = None
        while self._loaders:
            loader = self._loaders.pop()()
            if loader is not None and isinstance(loader.worker_init_fn, _WorkerInit):
                loader.worker_init_fn = loader.worker_init_fn.user_init_fn


class _WorkerInit:
    """A `worker_init_fn` that shields the worker from SIGTERM. It runs after torch has set its signal handlers."""

    def __init__(self, user_init_fn: Callable[[int], None] | None, is_active: Any) -> None:
        self.user_init_fn, self._is_active = user_init_fn, is_active

    def __call__(self, worker_id: int) -> None:
        # A Python handler runs only between bytecodes, and a worker may be stuck in C code. So a thread reads the
        # signals from this pipe, to which Python writes each signal's number at once.
        reading_end, writing_end = os.pipe()
        os.set_blocking(writing_end, False)
        signal.set_wakeup_fd(writing_end, warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, lambda number, frame: None)
        threading.Thread(target=self._exit_once_lifted, args=(reading_end,), daemon=True).start()
        if self.user_init_fn is not None:
            self.user_init_fn(worker_id)

    def __reduce__(self) -> Any:
        """Pickles as itself only for a spawned worker. A checkpoint or a copied loader gets the user's function."""
        if multiprocessing.context.get_spawning_popen() is None:
            return operator.getitem, ([self.user_init_fn], 0)
        return _WorkerInit, (self.user_init_fn, self._is_active)

    def _exit_once_lifted(self, signals: int) -> None:
        while numbers := os.read(signals, 64):
            if signal.SIGTERM in numbers and not self._is_active.value:
                os._exit(0)
