"""`SafeCheckpointCallback`, the public callback, and `equip`, which turns the plugin on for a Trainer."""

import operator
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ckpt.engine.checks import check_savable
from lightning_ckpt.engine.split import find_tensors
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.options import refuse_unknown
from lightning_ckpt.plugin import (
    costs,
    exporting,
    fine_tuning,
    interruption,
    megatron,
    model_checkpoint,
    nemo,
    patches,
    restoring,
)
from lightning_ckpt.plugin import io as io_module
from lightning_ckpt.plugin.binding import FineTuningOptions, TrainerBinding, binding_of
from lightning_ckpt.plugin.compat import adopt, instances_of
from lightning_ckpt.plugin.io import SafeCheckpointIO, checked_io
from lightning_ckpt.plugin.loader_workers import WorkerShield
from lightning_ckpt.plugin.patches import Feature
from lightning_ckpt.plugin.patching import install
from lightning_ckpt.plugin.resume.checkpoint import restore_for_tuner, start_recorder
from lightning_ckpt.plugin.resume.record import end_recording
from lightning_ckpt.plugin.stopping import watch_signals
from lightning_ckpt.plugin.trainer import bind_trainer
from lightning_ckpt.state.model import DDPSettings
from lightning_ckpt.storage import StoragePath, locate

_TENSORS_PER_WEIGHT = 4  # The weight itself, and the three tensors that Adam will keep for it.


class SafeCheckpointCallback(Callback):
    """Routes a Trainer's checkpoints through its SafeCheckpointIO, and installs a default one if it has none.

    Lightning calls its hooks on all ranks, in the training thread.

    Args:
        exact_resume: Whether checkpoints also keep each rank's random state and its place in the data, so that a
            resumed run ends bit for bit like a run that was never interrupted.
        io: The IO to install, for programs that cannot put it into the Trainer's plugins.
        log_costs: Whether each save's stall, write time and size go to the Trainer's loggers.
        skip_frozen: Whether checkpoints leave out the frozen weights that have not changed since the run started. To
            load such a checkpoint, the model must have those same weights.
        initial_weights: A checkpoint or a pretrained model that `load_weights` reads into the module as a fit starts,
            unless the fit resumes from a checkpoint that has all weights.
        export_to: A directory that always holds the run's model, for `from_pretrained`. The model is exported from the
            best checkpoint, or from the latest checkpoint if no metric is monitored.
    """

    # These defaults serve a callback that was pickled before the options existed.
    _log_costs = True
    _skip_frozen = False
    _initial_weights: str | None = None
    _export_to: str | None = None

    def __init__(
        self,
        *,
        exact_resume: bool = True,
        io: SafeCheckpointIO | None = None,
        log_costs: bool = True,
        skip_frozen: bool = False,
        initial_weights: str | os.PathLike[str] | None = None,
        export_to: str | os.PathLike[str] | None = None,
        **unknown: NoReturn,
    ) -> None:
        register_with_lightning()
        refuse_unknown(SafeCheckpointCallback, unknown)
        for name, value in (("exact_resume", exact_resume), ("log_costs", log_costs), ("skip_frozen", skip_frozen)):
            if not isinstance(value, bool):
                raise ValueError(f"SafeCheckpointCallback({name}={value!r}) is not valid. Give True or False.")
        # Checkpoints may hold a pickle of this object, so these names must not change. All other state is on the
        # binding.
        self._exact_resume, self._io, self._log_costs = exact_resume, checked_io(io), log_costs
        self._skip_frozen = skip_frozen
        self._initial_weights = _checked_path("initial_weights", initial_weights)
        self._export_to = _checked_path("export_to", export_to)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Binds the Trainer in this process, and connects the ranks."""
        binding = equip(trainer, wanted=None)
        restoring.note_run(binding)
        binding.io.wait()
        interruption.rejoin(binding)
        binding.engine.disconnect()  # An exception may have left the ranks at different steps.
        binding.coordinator()
        watch_signals(binding)
        _shield_workers(binding)
        binding.logger_step = None
        if stage != "fit":
            return
        is_exact = (
            self._exact_resume
            and not nemo.serves(trainer.strategy)  # NeMo itself saves the place in the data.
            and binding.supports(Feature.EXACT_RESUME)
        )
        binding.recorder = start_recorder(trainer, is_wanted=is_exact)
        if binding.recorder is not None:
            install(patches.RESTORE_LOOPS, trainer._checkpoint_connector, restoring.restore_loops, binding)
            install(patches.TUNER_RESTORE, trainer._checkpoint_connector, restore_for_tuner, binding)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Logs the chosen mode and layout, and raises now any error that the first save would raise hours later."""
        binding = _checked_binding(trainer)
        binding.last_ddp = None
        coordinator, weights = binding.coordinator(), binding.backend().sample_weights()
        binding.layout = layout = binding.engine.choose_layout(find_tensors(weights), growth=_TENSORS_PER_WEIGHT)
        directories = _checkpoint_directories(trainer)
        for directory in directories:
            binding.engine.wait()  # Another callback's `setup` may have saved.
            channel = coordinator.open("start", directory)
            quantized = channel.all_ok("start", partial(check_savable, layout, weights))
            if quantized and layout == "file":
                rank_zero_warn(
                    f"{quantized[0]} weights are stored as float32, with their codes beside them. Only "
                    "lightning_ckpt.load_from_checkpoint and a Trainer with the plugin give them back bit for bit."
                )
            will_overwrite = _will_overwrite(trainer, directory)
            binding.engine.try_directory(
                directory, layout=layout, coordinator=coordinator, will_overwrite=will_overwrite
            )
        for logger in trainer.loggers:
            if layout == "shards" and getattr(logger, "_log_model", False):
                rank_zero_warn(
                    f"{type(logger).__name__}'s log_model skips directories, so it will upload no shard checkpoint. "
                    "Use layout='file', or upload them in its after_save_checkpoint."
                )
        megatron.check_optimizers(binding)
        fine_tuning.check_served(binding)
        exporting.check_exportable(binding)
        if directories:
            _import_ahead_of_the_first_save()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Sends routine saves to the background."""
        binding = _checked_binding(trainer)
        if nemo.serves(trainer.strategy):  # NeMo's ModelCheckpoint decides by itself which saves run in the background.
            nemo.share_snapshots(binding)
        else:
            model_checkpoint.guard_files(binding)
            model_checkpoint.move_to_background(binding)
        fine_tuning.on_train_start(binding)
        exporting.start(binding)
        binding.first_step = trainer.global_step
        if binding.recorder is not None:
            binding.recorder.settings.on_train_start()

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Notes the loggers' step, and lets the recorder detect what the other callbacks' hooks are about to set."""
        binding = _checked_binding(trainer)
        binding.logger_step = costs.logger_step(trainer)
        if binding.recorder is not None:
            binding.recorder.settings.before_epoch_hooks()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lets the recorder detect what the other callbacks' hooks are about to set for later epochs."""
        if (recorder := _checked_binding(trainer).recorder) is not None:
            recorder.settings.before_epoch_hooks()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        """Reports a background save that has ended.

        It also prepares the snapshot buffer after the first step, since only then do the optimizers have state.
        """
        binding = _checked_binding(trainer)
        binding.logger_step = costs.logger_step(trainer)
        exporting.follow(binding)
        binding.engine.poll()
        if binding.recorder is not None:
            binding.recorder.on_batch_fetched()
        if binding.first_step is not None and trainer.global_step > binding.first_step:
            binding.first_step = None
            _prepare_buffer(binding)

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        """Waits for the late copy of the optimizer state, which the step would otherwise have to copy on write."""
        if (binding := binding_of(trainer.strategy)) is not None:
            binding.finish_late_copy()

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Notes that the state dicts are collected, and that the other `on_save_checkpoint` hooks are about to run."""
        binding = binding_of(trainer.strategy)
        if binding is not None and binding.pending_save is not None:
            binding.pending_save.collectives.note_start_of_hooks(checkpoint)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Notes that validation is done, so that a resume from a later checkpoint need not repeat it."""
        binding = binding_of(trainer.strategy)
        if binding and binding.recorder is not None and binding.recorder.phase == "trained":
            binding.recorder.phase = "validated"

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Waits on all ranks for the last save, so that later callbacks find it finished."""
        binding = _checked_binding(trainer)
        binding.last_ddp = DDPSettings.of(trainer.strategy.model)
        if binding.recorder is not None:
            end_recording(binding.recorder)
        model_checkpoint.move_to_foreground(trainer)
        # Rank 0 also has old checkpoints to delete, and a barrier could time out on that.
        binding.coordinator().open("finish", trainer.default_root_dir).all_ok("finish", binding.io.wait)
        binding.backend().finish_training()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Finishes the save in flight. Lightning calls it only on the ranks that have raised."""
        if (binding := binding_of(trainer.strategy)) is not None:
            interruption.on_exception(binding, exception)
            nemo.keep_what_is_durable(trainer.strategy)
            exporting.cancel(binding)
        model_checkpoint.forget_unsaved(trainer)
        model_checkpoint.move_to_foreground(trainer)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Frees the snapshot buffer and finishes the export. ModelParallelStrategy never calls the IO's `teardown`."""
        model_checkpoint.move_to_foreground(trainer)
        model_checkpoint.unguard_files(trainer)
        _checked_binding(trainer).io.teardown()
        exporting.finish(_checked_binding(trainer))


_io_of, _wants_exact_resume, _wants_costs = map(operator.attrgetter, ("_io", "_exact_resume", "_log_costs"))
_fine_tuning_of = operator.attrgetter("_skip_frozen", "_initial_weights", "_export_to")


def _checked_path(option: str, path: object) -> str | None:
    if path is not None and not (isinstance(path, str | os.PathLike) and str(path).strip()):
        raise ValueError(f"SafeCheckpointCallback({option}={path!r}) is not valid. Give a path, or None.")
    return None if path is None else str(path)


def _fine_tuning_options(callbacks: Sequence[SafeCheckpointCallback]) -> FineTuningOptions:
    """Merges these callbacks' options. Any callback can turn `skip_frozen` on, and the last path given wins."""
    skips, weights, exports = zip((False, None, None), *map(_fine_tuning_of, callbacks), strict=True)
    initial_weights, export_to = (next(filter(None, reversed(paths)), None) for paths in (weights, exports))
    return FineTuningOptions(skip_frozen=any(skips), initial_weights=initial_weights, export_to=export_to)


def register_with_lightning() -> None:
    """Registers the callback and the IO with the parts of Lightning that the program has imported by now."""
    adopt(SafeCheckpointCallback, Callback)
    io_module.register_with_lightning()


def wanted_io(callbacks: Sequence[object]) -> SafeCheckpointIO | None:
    """Returns the IO that was given to one of our callbacks in this list. If several have an IO, the last wins."""
    ours = [callback for callback in callbacks if isinstance(callback, SafeCheckpointCallback)]
    return next(filter(None, map(_io_of, reversed(ours))), None)


def equip(trainer: Any, wanted: SafeCheckpointIO | None) -> TrainerBinding:
    """Binds a Trainer, and gives it our callback if it has none. Calling it again changes nothing.

    Our callback goes first, so that the other callbacks find the checkpoints finished when training ends. Every rank
    calls this in the training thread, but it waits for no other rank.
    """
    ours = [callback for callback in trainer.callbacks if isinstance(callback, SafeCheckpointCallback)]
    others = [callback for callback in trainer.callbacks if not isinstance(callback, SafeCheckpointCallback)]
    binding = bind_trainer(trainer, wanted or wanted_io(ours))
    # Stacked config files may each add our callback. One instance of each class is kept. If any instance turns
    # `exact_resume` or `log_costs` off, the option is off.
    by_class = {type(callback): callback for callback in sorted(ours, key=_wants_exact_resume, reverse=True)}
    binding.log_costs = all(map(_wants_costs, ours))
    binding.fine_tuning.options = options = _fine_tuning_options(ours)
    # The next call sees only the callbacks that were kept, so they must carry the merged options.
    for callback in by_class.values():
        vars(callback).update({f"_{name}": value for name, value in vars(options).items()})
        vars(callback).update(_io=_io_of(callback) and binding.io, _log_costs=binding.log_costs)
    # The old list may be the user's, so it must not be changed.
    trainer.callbacks = [*(by_class.values() or [SafeCheckpointCallback()]), *others]
    return binding


def _shield_workers(binding: TrainerBinding) -> None:
    if binding.worker_shield is not None:
        binding.worker_shield.lift()
    if binding.supports(Feature.WORKER_SHIELD):
        binding.worker_shield = shield = WorkerShield(binding.trainer.global_rank)
        install(patches.PROCESS_LOADER, binding.strategy, shield.process_dataloader)
        install(patches.STRATEGY_TEARDOWN, binding.strategy, shield.teardown)


def _checked_binding(trainer: Trainer) -> TrainerBinding:
    """Returns the Trainer's binding, or raises if another CheckpointIO has replaced ours."""
    binding: TrainerBinding | None = binding_of(trainer.strategy)
    present = trainer.strategy.checkpoint_io
    if binding is None or (present is not binding.io and not nemo.serves(trainer.strategy)):
        kind = type(present).__name__
        raise CheckpointError(f"{kind} replaced SafeCheckpointIO during the run. Keep only one of them.")
    return binding


def _checkpoint_directories(trainer: Trainer) -> list[StoragePath]:
    """Returns the directories that this fit's ModelCheckpoints will save into."""
    if getattr(trainer, "fast_dev_run", False):
        return []
    directories = [
        locate(callback.dirpath)
        for callback in instances_of(ModelCheckpoint, trainer.checkpoint_callbacks)
        if callback.dirpath
        and (callback.save_top_k or callback.save_last or getattr(callback, "save_on_exception", False))
    ]
    return list(dict.fromkeys(directories))


def _will_overwrite(trainer: Trainer, directory: StoragePath) -> bool:
    """Returns whether the fit is set up to save a last checkpoint in the directory more than once."""
    return trainer.max_epochs != 1 and any(
        callback.save_last and callback.dirpath and locate(callback.dirpath) == directory
        for callback in instances_of(ModelCheckpoint, trainer.checkpoint_callbacks)
    )


def _import_ahead_of_the_first_save() -> None:
    """Imports what Lightning would import during the first save. That import takes longer than a save's usual stall.

    A background thread must not do this, since a DataLoader worker that is forked meanwhile would inherit a held import
    lock.
    """
    with suppress(Exception):  # If omegaconf is installed but broken, Lightning reports that at its own import.
        import_module("omegaconf")


def _prepare_buffer(binding: TrainerBinding) -> None:
    """Allocates the snapshot buffer from an estimate of its size. A save that needs more gets a new buffer."""
    trainer = binding.trainer
    if directories := _checkpoint_directories(trainer):
        weights_only = all(getattr(callback, "save_weights_only", False) for callback in trainer.checkpoint_callbacks)
        binding.engine.prepare_buffer(
            binding.backend().estimate_snapshot(
                binding.layout, with_optimizers=not weights_only, left_out=fine_tuning.names_left_out(binding)
            ),
            layout=binding.layout,
            directory=directories[0],
            coordinator=binding.coordinator(),
        )
