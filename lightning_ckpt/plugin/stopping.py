"""Acts on a scheduler's signals at a point in the loop that all ranks agree on, whichever ranks have received them.

Lightning acts inside the handler. For SIGTERM it runs a collective there, which blocks unless all ranks get the signal
at once. For SLURM's requeue it saves there, which may be halfway through an optimizer step.
"""

import logging
import signal
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from lightning.fabric.utilities.data import has_iterable_dataset, sized_len
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from lightning_ckpt.engine.meeting import Outlook
from lightning_ckpt.plugin import patches, patching
from lightning_ckpt.plugin.binding import TrainerBinding
from lightning_ckpt.plugin.compat import adopt, is_a, same_package_as
from lightning_ckpt.plugin.interruption import spawns_ranks
from lightning_ckpt.plugin.patches import Feature
from lightning_ckpt.plugin.patching import Original, install

_log = logging.getLogger("lightning_ckpt")
_TERMINATE, _REQUEUE = "terminate", "requeue"


def watch_signals(binding: TrainerBinding) -> None:
    """Takes over the SIGTERM and requeue handlers for the run that is starting, where that is needed.

    All ranks call it together, in the training thread.
    """
    trainer: Any = binding.trainer
    _forget_watcher(trainer)
    binding.is_stopping_together = False
    terminates = binding.coordinator().size > 1 and binding.supports(Feature.TERMINATE)
    requeues = False
    if binding.supports(Feature.REQUEUE):
        environment = trainer._accelerator_connector.cluster_environment
        requeues = is_a(environment, SLURMEnvironment) and environment.auto_requeue
    if not (terminates or requeues):
        return
    adopt(_SignalWatcher, Callback)
    watcher = _SignalWatcher(binding)
    # The watcher comes last, so that the other callbacks have seen the batch before the ranks stop.
    trainer.callbacks = [*trainer.callbacks, watcher]
    if requeues:
        install(patches.REQUEUE_HANDLER, trainer._signal_connector, watcher.on_requeue_signal)
    if terminates:
        install(patches.SIGTERM_HANDLER, trainer._signal_connector, watcher.on_sigterm)
        install(patches.REGISTER_HANDLERS, trainer._signal_connector, watcher.hand_over_to_lightning)
        watcher.cover_start_up()


def _forget_watcher(trainer: Any) -> None:
    trainer.callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, _SignalWatcher)]
    for feature in (Feature.TERMINATE, Feature.REQUEUE):
        patching.undo_feature(feature, getattr(trainer, "_signal_connector", trainer))


class _SignalWatcher(Callback):
    """Records signals, and makes all ranks act on them at the first point where all can stop. It serves one run.

    The points are the start of training, the end of each training batch and epoch, and the start of each validation,
    test or prediction batch.
    """

    def __init__(self, binding: TrainerBinding) -> None:
        self._binding = binding
        self._meeting = binding.coordinator().meeting(reasons=(_TERMINATE, _REQUEUE))
        self._batches = 0
        self._phases = 0  # It counts evaluations and epochs, to order the points that lie between two training batches.
        self._handler_before_start_up: Any = None
        self._has_requeued_before_signal = self._has_met_at_the_end = False

    def __reduce__(self) -> Any:
        return Callback, ()  # A copy of a running Trainer has no part in the run.

    def cover_start_up(self) -> None:
        """Handles SIGTERM during start-up. Lightning does so only once the model is built and the checkpoint loaded."""
        before = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is threading.main_thread() and before is not None:
            self._handler_before_start_up = before
            signal.signal(signal.SIGTERM, self._on_early_sigterm)

    def hand_over_to_lightning(self, original: Original) -> None:
        """Replaces `register_signal_handlers`, so that Lightning later restores the program's handler and not ours.

        Our early handler stays installed until Lightning's handler replaces it, and Lightning's handler then calls it.
        If we removed it first, SIGTERM would have its default action for a moment, and any thread could take the signal
        and end the process.
        """
        original()
        handlers_to_restore = original.owner._original_handlers
        if handlers_to_restore.get(signal.SIGTERM) == self._on_early_sigterm:
            handlers_to_restore[signal.SIGTERM] = self._handler_before_start_up

    def on_sigterm(self, original: Original | None, number: int, frame: object) -> None:
        """Replaces Lightning's SIGTERM handler. It only asks the ranks to stop at the next point."""
        if _TERMINATE not in self._meeting.calls and not self._binding.is_stopping_together:
            self._meeting.call(_TERMINATE)

    def on_requeue_signal(self, original: Original, number: int, frame: object) -> None:
        """Replaces Lightning's requeue handler. It only asks the ranks to requeue at the next point.

        The signal may reach this rank after all ranks have acted on another rank's signal. It is then ignored.
        """
        if not self._has_requeued_before_signal:
            self._meeting.call(_REQUEUE)
        self._has_requeued_before_signal = False

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._meet_between_batches():
            self._exit()

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._batches += 1
        self._meet([self._batches, 0], ends_step=True)  # Lightning raises once it has finished the batch.

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._meet_between_batches()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._binding.is_stopping_together:  # Lightning would stop after a batch, which some rank may not have.
            self._exit()
        self._phases += 1

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        lengths = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._meet_in_evaluation(trainer.val_dataloaders, lengths, dataloader_idx, batch_idx)

    @override
    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._meet_in_evaluation(trainer.test_dataloaders, trainer.num_test_batches, dataloader_idx, batch_idx)

    @override
    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._meet_in_evaluation(trainer.predict_dataloaders, trainer.num_predict_batches, dataloader_idx, batch_idx)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_met_at_the_end = True
        self._meet_now()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end_start_up()
        if is_a(exception, SIGTERMException) and _REQUEUE in self._meeting.calls and trainer.world_size == 1:
            self._requeue()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end_start_up()
        _forget_watcher(trainer)
        # `on_train_end` does not run in an evaluation, nor in a fit that had nothing left to train.
        if not self._has_met_at_the_end:
            self._meet_now()

    def _on_early_sigterm(self, number: int, frame: object) -> None:
        self.on_sigterm(None, number, frame)
        if callable(self._handler_before_start_up):
            self._handler_before_start_up(number, frame)

    def _end_start_up(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._on_early_sigterm:
            signal.signal(signal.SIGTERM, self._handler_before_start_up)

    def _meet_between_batches(self) -> bool:
        self._phases += 1
        return self._meet([self._batches, self._phases])

    def _meet_in_evaluation(self, loaders: object, lengths: Sequence[float], loader: int, batch: int) -> None:
        """Stops before this batch if the ranks have agreed to.

        The ranks' loaders may differ in length, so the ranks meet only at a batch that all of them are known to have.
        """
        evaluation = [self._batches, self._phases]
        if self._meet([*evaluation, loader, batch], partial(_certain_batches, evaluation, loaders, lengths)):
            self._exit()

    def _meet(self, point: list[int], outlook: Outlook | None = None, *, ends_step: bool = False) -> bool:
        """Acts on any signals if the ranks have agreed on this point, and returns whether the run is to end."""
        if not self._binding.is_stopping_together:
            was_asked = _REQUEUE in self._meeting.calls
            self._act(self._meeting.pass_point(point, outlook, ends_step=ends_step), was_asked)
        return self._binding.is_stopping_together

    def _meet_now(self) -> None:
        """Asks every rank for its signals and acts on them, since this run has no later point.

        A program that has received SIGTERM must not go on to its next run.
        """

        def calls_once_idle() -> list[str]:
            self._binding.engine.wait()
            return sorted(self._meeting.calls)

        channel = self._binding.coordinator().open("signals", "the end of the run")
        reasons = channel.agree("signals", calls_once_idle, lambda calls: list(set().union(*calls)), usual=[])
        was_asked, self._meeting.calls = _REQUEUE in self._meeting.calls, set()
        self._act(set(reasons), was_asked)
        if self._binding.is_stopping_together:
            self._exit()

    def _act(self, reasons: set[str], was_asked_to_requeue: bool) -> None:
        trainer: Any = self._binding.trainer
        if _REQUEUE in reasons:
            self._has_requeued_before_signal = not was_asked_to_requeue
            self._requeue()
        if _TERMINATE in reasons:
            self._binding.is_stopping_together = trainer._signal_connector.received_sigterm = True
            if trainer.is_global_zero:
                _log.warning(
                    "lightning_ckpt: a rank has received SIGTERM, so all stop at step %d.", trainer.global_step
                )
            if spawns_ranks(trainer):
                self._exit_spawned_rank()

    def _requeue(self) -> None:
        trainer: Any = self._binding.trainer
        connector, number = trainer._signal_connector, trainer._accelerator_connector.cluster_environment.requeue_signal
        self._binding.io.wait()  # The loggers are about to be finalized, and must have heard of the save in flight.
        getattr(type(connector), patches.REQUEUE_HANDLER.name)(connector, number, None)

    def _exit(self) -> None:
        raise same_package_as(self._binding.trainer, SIGTERMException)

    def _exit_spawned_rank(self) -> None:
        """Finishes the save in flight, and ends a rank of ddp_spawn or ddp_fork.

        Lightning calls no `on_exception` in such a rank. Its main process waits forever unless some rank fails, so rank
        0 exits with an error code.
        """
        trainer = self._binding.trainer
        self._binding.io.wait()
        stop = same_package_as(trainer, SIGTERMException)
        raise stop(128 + signal.SIGTERM if trainer.is_global_zero else 0)


def _certain_batches(
    evaluation: list[int], loaders: object, lengths: Sequence[float]
) -> list[tuple[list[int], list[int]]]:
    """Returns the points of the first and the last batch of each loader that is sure to reach its length.

    A streaming dataset may end sooner, since its length in Lightning is just `limit_val_batches` or the dataset's
    guess.
    """
    return [
        ([*evaluation, index, 0], [*evaluation, index, int(length) - 1])
        for index, (loader, length) in enumerate(zip(CombinedLoader(loaders).flattened, lengths, strict=False))
        if length != float("inf") and sized_len(loader) is not None and not has_iterable_dataset(loader)
    ]
