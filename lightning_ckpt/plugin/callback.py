"""The Callback."""

from functools import partial
from typing import Any, NoReturn

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_ckpt.engine.checks import check_savable
from lightning_ckpt.engine.commit import preflight_check
from lightning_ckpt.engine.split import find_tensors
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.options import refuse_unknown
from lightning_ckpt.plugin import contract, costs, interruption, megatron, model_checkpoint, nemo
from lightning_ckpt.plugin.compat import adopt, is_a
from lightning_ckpt.plugin.install import io_of
from lightning_ckpt.plugin.io import SafeCheckpointIO, checked_io
from lightning_ckpt.plugin.requeue import defer_requeue
from lightning_ckpt.plugin.resume.checkpoint import start_recorder
from lightning_ckpt.plugin.strategy import RECORDER, recorder_of, route_through_io, saved_parameters
from lightning_ckpt.storage import StoragePath, locate


class SafeCheckpointCallback(Callback):
    """Routes a Trainer's checkpoints through its SafeCheckpointIO, and installs a default one if it has none.

    Args:
        exact_resume: Whether checkpoints also keep each rank's random state and its place in the data, so that a
            resumed run ends with the bits of one that was never interrupted.
        io: The IO to install, where it cannot go into the Trainer's plugins.
    """

    def __init__(self, *, exact_resume: bool = True, io: SafeCheckpointIO | None = None, **unknown: NoReturn) -> None:
        self._meet_lightning()
        refuse_unknown(SafeCheckpointCallback, unknown)
        if not isinstance(exact_resume, bool):
            raise ValueError(f"SafeCheckpointCallback(exact_resume={exact_resume!r}) is not valid. Give True or False.")
        self._exact_resume, self._io = exact_resume, checked_io(io)

    @staticmethod
    def _meet_lightning() -> None:
        adopt(SafeCheckpointCallback, Callback)
        SafeCheckpointIO._meet_lightning()

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        io = equip(trainer, None)
        io.wait()
        io._runtime.undo_alone.close()
        io._runtime.coordinator = None  # an exception may have left the ranks at different steps
        io._team(trainer.world_size)
        defer_requeue(trainer, io)
        if stage == "fit":
            is_exact = self._exact_resume and not nemo.serves(trainer.strategy)  # NeMo keeps its own place in the data
            if is_exact:
                contract.check_loops(trainer)
            vars(trainer)[RECORDER] = start_recorder(trainer, is_exact)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Say what was chosen, and refuse now what the first save would refuse hours later."""
        io = _io(trainer)
        coordinator = io._team(trainer.world_size)
        weights = saved_parameters(trainer, io)
        layout = io._choose_layout(find_tensors(weights), tensors_each=4)  # Adam will add three to each weight
        for directory in _directories(trainer):
            quantized = coordinator.exchange("start", directory, partial(check_savable, layout, weights), list)
            if quantized and layout == "file":
                rank_zero_warn(
                    f"{quantized[0]} weights are stored as float32, with their codes beside them. Only "
                    "lightning_ckpt.load_from_checkpoint and a Trainer with the plugin give them back bit for bit."
                )
            preflight_check(coordinator, directory, all_write=layout == "shards")
        for logger in trainer.loggers:
            if layout == "shards" and getattr(logger, "_log_model", False):
                rank_zero_warn(
                    f"{type(logger).__name__}'s log_model skips directories, so it will upload no shard checkpoint. "
                    "Use layout='file', or upload them in its after_save_checkpoint."
                )
        megatron.check_optimizers(trainer, io)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if nemo.serves(trainer.strategy):  # whose ModelCheckpoint has a background of its own
            nemo.share_snapshots(trainer, _io(trainer))
        else:
            model_checkpoint.guard_stores(trainer, is_on=True)
            model_checkpoint.move_to_background(trainer, _io(trainer))
        _io(trainer)._runtime.first_step = trainer.global_step

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        io = _io(trainer)
        io._saver.background.poll()
        if recorder := recorder_of(trainer):
            recorder.set_turn(False)
        if io._runtime.first_step is not None and trainer.global_step > io._runtime.first_step:
            io._runtime.first_step = None
            weights_only = all(getattr(each, "save_weights_only", False) for each in trainer.checkpoint_callbacks)
            for directory in _directories(trainer)[:1]:
                costs.prepare_buffer(trainer, io, directory, weights_only)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (recorder := recorder_of(trainer)) and recorder.phase == "trained":
            recorder.phase = "validated"

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if recorder := recorder_of(trainer):
            recorder.end()
        model_checkpoint.move_to_foreground(trainer)
        io = _io(trainer)
        # Rank 0 also has old checkpoints to delete, and a barrier could time out on that.
        io._team(trainer.world_size).exchange("finish", trainer.default_root_dir, io.wait)
        with megatron.fresh_weights(trainer):
            pass  # now, since Lightning is about to move the weights off their buffers

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if (io := io_of(trainer.strategy)) is not None:
            interruption.on_exception(trainer, io, exception)
            nemo.keep_what_is_durable(trainer.strategy)
        model_checkpoint.forget_unsaved(trainer)
        model_checkpoint.move_to_foreground(trainer)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        model_checkpoint.move_to_foreground(trainer)
        model_checkpoint.guard_stores(trainer, is_on=False)
        _io(trainer).teardown()  # ModelParallelStrategy does not


def equip(trainer: Any, wanted: SafeCheckpointIO | None) -> SafeCheckpointIO:
    """Our callback goes first, so that the others find the checkpoints finished when training ends."""
    ours = [callback for callback in trainer.callbacks if isinstance(callback, SafeCheckpointCallback)]
    others = [callback for callback in trainer.callbacks if not isinstance(callback, SafeCheckpointCallback)]
    io = route_through_io(trainer, wanted or next((each._io for each in reversed(ours) if each._io), None))
    # Stacked config files may each name one. The old list may be the user's, so it is left as it is.
    by_class = {type(each): each for each in sorted(ours, key=lambda each: not each._exact_resume)}
    for kept in (each for each in by_class.values() if each._io is not None):
        kept._io = io
    trainer.callbacks = [*(by_class.values() or [SafeCheckpointCallback()]), *others]
    return io


def _directories(trainer: Trainer) -> list[StoragePath]:
    callbacks = [callback for callback in trainer.checkpoint_callbacks if is_a(callback, ModelCheckpoint)]
    saving = [each for each in callbacks if each.save_top_k or each.save_last or getattr(each, "save_on_exception", 0)]
    directories = [locate(callback.dirpath) for callback in saving if callback.dirpath]
    return [] if getattr(trainer, "fast_dev_run", False) else list(dict.fromkeys(directories))


def _io(trainer: Trainer) -> SafeCheckpointIO:
    io, present = io_of(trainer.strategy), trainer.strategy.checkpoint_io
    if io is None or (present is not io and not nemo.serves(trainer.strategy)):
        kind = type(present).__name__
        raise CheckpointError(f"{kind} replaced SafeCheckpointIO during the run. Keep only one of them.")
    return io
