"""The Callback."""

from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from typing_extensions import override

from lightning_ckpt.engine.save import check_savable
from lightning_ckpt.engine.split import find_tensors
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.plugin import megatron, model_checkpoint
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.strategy import route_through_io, saved_parameters
from lightning_ckpt.storage.local import local_path


class SafeCheckpointCallback(Callback):
    """Routes a Trainer's checkpoints through its SafeCheckpointIO, and installs a default one if it has none."""

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        io = route_through_io(trainer)
        io.wait()
        io._runtime.team = None  # an exception may have left the ranks at different steps
        put_callback_first(trainer)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Say what was chosen, and refuse now what the first save would refuse hours later."""
        found = find_tensors(saved_parameters(trainer, _io(trainer)))
        layout = _io(trainer)._choose_layout(found)
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.dirpath:
                local_path(callback.dirpath)
                check_savable(layout, found)
        megatron.check_optimizers(trainer, _io(trainer))

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model_checkpoint.move_to_background(trainer, _io(trainer))

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        _io(trainer)._saver.background.poll()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model_checkpoint.move_to_foreground(trainer)
        _io(trainer).wait()
        with megatron.fresh_weights(trainer):  # now, since Lightning is about to move the weights off their buffers
            trainer.strategy.barrier()  # rank 0 also had old checkpoints to delete

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        model_checkpoint.move_to_foreground(trainer)
        if isinstance(io := trainer.strategy.checkpoint_io, SafeCheckpointIO):  # not so if set-up refused
            with suppress(CheckpointError):  # it has been logged, and must not hide the exception in hand
                io.wait()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        model_checkpoint.move_to_foreground(trainer)
        _io(trainer).teardown()  # ModelParallelStrategy does not


def put_callback_first(trainer: Any) -> None:
    """So that the other callbacks find the checkpoints finished when training ends. The old list may be the user's."""
    ours = [callback for callback in trainer.callbacks if isinstance(callback, SafeCheckpointCallback)]
    others = [callback for callback in trainer.callbacks if not isinstance(callback, SafeCheckpointCallback)]
    trainer.callbacks = (ours or [SafeCheckpointCallback()]) + others


def _io(trainer: Trainer) -> SafeCheckpointIO:
    io = trainer.strategy.checkpoint_io
    if not isinstance(io, SafeCheckpointIO):
        raise CheckpointError(f"{type(io).__name__} replaced SafeCheckpointIO during the run. Keep only one of them.")
    return io
