"""Puts SLURM's requeue save off to the end of a batch that all ranks agree on.

Lightning saves inside the signal handler. That may be halfway through an optimizer step, or on one rank while
another waits for it in a collective.
"""

import sys
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from lightning_ckpt.plugin import patches
from lightning_ckpt.plugin.binding import TrainerBinding
from lightning_ckpt.plugin.compat import adopt, is_a
from lightning_ckpt.plugin.patches import Feature
from lightning_ckpt.plugin.patching import Original, install


def defer_requeue(binding: TrainerBinding) -> None:
    """Takes over the signal's handler, if the job requeues itself. Every rank calls it as a run is set up."""
    trainer: Any = binding.trainer
    trainer.callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, _Requeue)]
    if not binding.supports(Feature.REQUEUE):
        return
    environment = trainer._accelerator_connector.cluster_environment
    if is_a(environment, SLURMEnvironment) and environment.auto_requeue:
        adopt(_Requeue, Callback)
        requeue = _Requeue(binding)
        trainer.callbacks.append(requeue)  # It comes last, so that the others have seen the batch.
        install(patches.REQUEUE_HANDLER, trainer._signal_connector, requeue.on_signal)


class _Requeue(Callback):
    """Notes the signal, and runs Lightning's handler at the first batch end that all ranks can stop at."""

    def __init__(self, binding: TrainerBinding) -> None:
        self._binding = binding
        self._signal: int | None = None  # It is set from the signal until it has been handled.
        self._is_training = self._is_waiting = self._validates_evenly = False
        self._batches = self._validation_batches = 0

    def on_signal(self, original: Original, number: int, frame: object) -> None:
        """Replaces Lightning's handler. Outside training there is no batch end to wait for."""
        self._signal = number
        if not self._is_training:
            self._requeue()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_training = True

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._batches, self._validation_batches = self._batches + 1, 0
        self._pass((self._batches, 0))

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        lengths = trainer.num_val_batches
        is_even = lengths == trainer.strategy.broadcast(lengths) and float("inf") not in lengths
        self._validates_evenly = trainer.world_size == 1 or trainer.strategy.reduce_boolean_decision(is_even)

    @override
    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._validation_batches += 1
        if self._is_training and self._validates_evenly:
            self._pass((self._batches, self._validation_batches))

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass((self._batches, sys.maxsize))

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._is_training = False
        if is_a(exception, SIGTERMException) and self._signal is not None:
            self._requeue()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.strategy.reduce_boolean_decision(self._signal is not None, all=False):
            self._requeue()
        self._is_training = False

    def _pass(self, point: Sequence[int]) -> None:
        if self._signal is not None:
            is_first_call, self._is_waiting = not self._is_waiting, True
            if self._binding.coordinator().meet(point, is_first_call):
                self._requeue()

    def _requeue(self) -> None:
        connector = self._binding.trainer._signal_connector
        number, self._signal, self._is_waiting = self._signal, None, False
        self._binding.io.wait()  # The loggers are about to be finalized, and must have heard of the save in flight.
        getattr(type(connector), patches.REQUEUE_HANDLER.name)(connector, number, None)
