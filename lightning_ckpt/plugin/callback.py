"""The Callback."""

from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_ckpt.engine.checks import check_savable
from lightning_ckpt.engine.commit import rehearse
from lightning_ckpt.engine.split import find_tensors
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.plugin import costs, interruption, megatron, model_checkpoint
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.requeue import defer_requeue
from lightning_ckpt.plugin.resume.checkpoint import start_journal
from lightning_ckpt.plugin.strategy import JOURNAL, journal_of, route_through_io, saved_parameters
from lightning_ckpt.storage.local import local_path


class SafeCheckpointCallback(Callback):
    """Routes a Trainer's checkpoints through its SafeCheckpointIO, and installs a default one if it has none.

    Args:
        exact_resume: Whether checkpoints also keep each rank's random state and its place in the data, so that a
            resumed run ends with the bits of one that was never interrupted.
    """

    def __init__(self, *, exact_resume: bool = True) -> None:
        if not isinstance(exact_resume, bool):
            raise ValueError(f"SafeCheckpointCallback(exact_resume={exact_resume!r}) is not valid. Give True or False.")
        self._exact_resume = exact_resume

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        io = route_through_io(trainer)
        io.wait()
        io._runtime.undo_alone.close()
        io._runtime.team = None  # an exception may have left the ranks at different steps
        io._team(trainer.world_size)
        put_callback_first(trainer)
        defer_requeue(trainer, io)
        if stage == "fit":
            vars(trainer)[JOURNAL] = start_journal(trainer, self._exact_resume)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Say what was chosen, and refuse now what the first save would refuse hours later."""
        io = _io(trainer)
        team = io._team(trainer.world_size)
        weights = saved_parameters(trainer, io)
        layout = io._choose_layout(find_tensors(weights), tensors_each=4)  # Adam will add three to each weight
        for directory in _directories(trainer):
            quantized = team.exchange("start", directory, partial(check_savable, layout, weights), list)
            if quantized and layout == "file":
                rank_zero_warn(
                    f"{quantized[0]} weights are stored as float32, with their codes beside them. Only "
                    "lightning_ckpt.load_from_checkpoint and a Trainer with the plugin give them back bit for bit."
                )
            rehearse(team, directory, all_write=layout == "shards")
        for logger in trainer.loggers:
            if layout == "shards" and getattr(logger, "_log_model", False):
                rank_zero_warn(
                    f"{type(logger).__name__}'s log_model skips directories, so it will upload no shard checkpoint. "
                    "Use layout='file', or upload them in its after_save_checkpoint."
                )
        megatron.check_optimizers(trainer, io)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model_checkpoint.move_to_background(trainer, _io(trainer))
        _io(trainer)._runtime.first_step = trainer.global_step

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        io = _io(trainer)
        io._saver.background.poll()
        if journal := journal_of(trainer):
            journal.set_turn(False)
        if io._runtime.first_step is not None and trainer.global_step > io._runtime.first_step:
            io._runtime.first_step = None
            weights_only = all(getattr(each, "save_weights_only", False) for each in trainer.checkpoint_callbacks)
            for directory in _directories(trainer)[:1]:
                costs.prepare_buffer(trainer, io, directory, weights_only)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (journal := journal_of(trainer)) and journal.phase == "trained":
            journal.phase = "validated"

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if journal := journal_of(trainer):
            journal.end()
        model_checkpoint.move_to_foreground(trainer)
        io = _io(trainer)
        # Rank 0 also has old checkpoints to delete, and a barrier could time out on that.
        io._team(trainer.world_size).exchange("finish", Path(trainer.default_root_dir), io.wait)
        with megatron.fresh_weights(trainer):
            pass  # now, since Lightning is about to move the weights off their buffers

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(io := trainer.strategy.checkpoint_io, SafeCheckpointIO):  # not so if set-up refused
            interruption.on_exception(trainer, io, exception)
        model_checkpoint.forget_unsaved(trainer)
        model_checkpoint.move_to_foreground(trainer)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        model_checkpoint.move_to_foreground(trainer)
        _io(trainer).teardown()  # ModelParallelStrategy does not


def put_callback_first(trainer: Any) -> None:
    """So that the other callbacks find the checkpoints finished when training ends. The old list may be the user's."""
    ours = [callback for callback in trainer.callbacks if isinstance(callback, SafeCheckpointCallback)]
    others = [callback for callback in trainer.callbacks if not isinstance(callback, SafeCheckpointCallback)]
    trainer.callbacks = (ours or [SafeCheckpointCallback()]) + others


def _directories(trainer: Trainer) -> list[Path]:
    callbacks = [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
    saving = [each for each in callbacks if each.save_top_k or each.save_last or each.save_on_exception]
    directories = [local_path(callback.dirpath) for callback in saving if callback.dirpath]
    return [] if getattr(trainer, "fast_dev_run", False) else list(dict.fromkeys(directories))


def _io(trainer: Trainer) -> SafeCheckpointIO:
    io = trainer.strategy.checkpoint_io
    if not isinstance(io, SafeCheckpointIO):
        raise CheckpointError(f"{type(io).__name__} replaced SafeCheckpointIO during the run. Keep only one of them.")
    return io
