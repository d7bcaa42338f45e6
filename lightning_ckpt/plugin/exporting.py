"""`export_to`: keeps a directory up to date for `from_pretrained`. It runs in the training thread, on all ranks."""

from contextlib import suppress
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn
from torch.distributed.fsdp import FullyShardedDataParallel

from lightning_ckpt.adapters import transformers
from lightning_ckpt.engine.requests import SaveRequest
from lightning_ckpt.errors import CheckpointError, some_of
from lightning_ckpt.export import hf, lora
from lightning_ckpt.export.mirror import Mirror
from lightning_ckpt.export.output import check_target, top_names
from lightning_ckpt.formats import model_record as fields
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.formats.keys import WEIGHTS, plain_name
from lightning_ckpt.plugin.binding import Exporting, TrainerBinding
from lightning_ckpt.plugin.compat import instances_of
from lightning_ckpt.state.model_records import add_records, records_of
from lightning_ckpt.state.weights.unset import tensors_of
from lightning_ckpt.storage import StoragePath, is_published, locate, storage_for


def check_exportable(binding: TrainerBinding) -> None:
    """Raises now any error that an export would raise hours later. All ranks call this together."""
    target = binding.fine_tuning.options.export_to
    if target is not None and not binding.trainer.fast_dev_run:  # type: ignore[attr-defined]
        binding.engine.wait()
        binding.coordinator().open("export", target).broadcast("start", partial(_check, binding, locate(target)))


def _check(binding: TrainerBinding, target: StoragePath) -> None:
    module, callback = binding.trainer.lightning_module, _source_of_checkpoints(binding.trainer)
    models = [model for _, model in transformers.outermost_models(module)]
    if len(models) != 1:
        raise CheckpointError(
            f"export_to needs one transformers model in the module, which has {len(models)}. Leave it out, and use "
            "`lightning-ckpt export` with --strip-prefix."
        )
    if callback is None:
        raise CheckpointError("export_to exports ModelCheckpoint's checkpoints, and none saves any. Add one.")
    if not storage_for(target).is_mounted:
        raise CheckpointError(
            f"export_to={target} is in a store, which cannot replace a directory in one step. Give a path."
        )
    # FSDP1's weights are flattened.
    weights = {} if FullyShardedDataParallel.fsdp_modules(module) else tensors_of(module)
    (record, *_) = records_of(module, weights, needs_base=False).values()
    if fields.REFUSAL in record:
        raise CheckpointError(f"export_to cannot export the model: {record[fields.REFUSAL]}. Leave export_to out.")
    try:
        lora.mergeable_layers(record.get(fields.ADAPTERS, {}))
    except lora.UnmergeableError as error:
        raise CheckpointError(
            f"export_to cannot make one model of the module: {error}, and leave export_to out."
        ) from None
    # An export replaces the whole directory, so that must hold neither the pretrained weights nor the checkpoints.
    bases = [path for path in _pretrained_paths(binding) if storage_for(path).is_mounted and path.exists()]
    check_target(target, bases, overwrite=True, files=(*hf.FILES, *top_names(record.get(fields.TOKENIZER, ()))))
    if f"{locate(callback.dirpath or '')}/".startswith(f"{target}/"):
        raise CheckpointError(
            f"export_to={target} holds the run's checkpoints, and would be replaced. Name another place."
        )
    inside = set(map(id, models[0].parameters()))
    trained = (name for name, value in module.named_parameters() if value.requires_grad and id(value) not in inside)
    # An FSDP1 flat parameter may hold weights from inside the model.
    if outside := [name for name in trained if not name.endswith("_flat_param")]:
        message = f"export_to holds only the transformers model, and so will lack the trainable {some_of(outside)}."
        binding.say_once("outside the export", message, rank_zero_warn)


def _pretrained_paths(binding: TrainerBinding) -> list[StoragePath]:
    """Returns the paths that the module's initial weights are known to have come from."""
    models = transformers.outermost_models(binding.trainer.lightning_module)
    directories = (transformers.pretrained_directory(model) for _, model in models)
    return [locate(path) for path in (binding.fine_tuning.options.initial_weights, *directories) if path]


def start(binding: TrainerBinding) -> None:
    """Prepares the exports as training starts. All ranks call this together.

    If checkpoints leave out the frozen weights, it saves those weights once, for the exports to read.
    """
    target, callback = binding.fine_tuning.options.export_to, _source_of_checkpoints(binding.trainer)
    if target is None or callback is None or binding.trainer.fast_dev_run:  # type: ignore[attr-defined]
        return
    base = None
    if binding.fine_tuning.base is not None:
        base = locate(callback.dirpath or "") / f".frozen-weights-{crc32(target.encode(errors='replace')):08x}"
        _save_frozen_weights(binding, base)
    # The best checkpoint may be from before a resume, and leave out weights that have been trained since.
    bases = [] if base is None else [base, *_pretrained_paths(binding)]
    mirror = Mirror(locate(target), bases) if binding.trainer.is_global_zero else None
    binding.fine_tuning.exporting = Exporting(mirror=mirror, base=base)
    follow(binding)  # A resumed run has a checkpoint already.


def _save_frozen_weights(binding: TrainerBinding, path: StoragePath) -> None:
    """Saves the frozen weights. An export cannot read the live weights, which may be sharded and may change later."""
    assert binding.fine_tuning.base is not None
    trainer = binding.trainer
    state = {WEIGHTS: binding.backend().collect_weights(default=trainer.lightning_module.state_dict)}
    add_records(state, {WEIGHTS: trainer.lightning_module})
    names = binding.fine_tuning.base.weights  # A weight that is trainable now may be frozen before the first step.
    state[WEIGHTS] = {name: value for name, value in state[WEIGHTS].items() if plain_name(name) in names}
    binding.engine.save(SaveRequest(state=state, path=path, coordinator=binding.coordinator()))
    binding.engine.close()  # Free the buffer, since the run's checkpoints need a far smaller one.


def follow(binding: TrainerBinding) -> None:
    """Requests an export if there is a new best or latest checkpoint. It never waits.

    The export starts once that checkpoint is committed.
    """
    exporting = binding.fine_tuning.exporting
    if exporting is None or (mirror := exporting.mirror) is None:
        return
    callback = _source_of_checkpoints(binding.trainer)
    if callback is None or not (path := _path_to_export(callback)):
        return
    if exporting.requested != (save := (path, callback._last_global_step_saved)):
        exporting.requested = save
        if (in_flight := binding.engine.unreported_save) is None:
            mirror.request(locate(path))
        else:
            in_flight.on_done(lambda succeeded: mirror.request(locate(path)) if succeeded else None)


def finish(binding: TrainerBinding) -> None:
    """Waits until the directory is up to date. All ranks call this together, and all raise if the export fails."""
    exporting, binding.fine_tuning.exporting = binding.fine_tuning.exporting, None
    if exporting is None:
        return

    def export_last() -> None:
        callback = _source_of_checkpoints(binding.trainer)
        try:
            if exporting.mirror is not None and callback is not None and (path := _path_to_export(callback)):
                exporting.mirror.finish(locate(path))
            elif exporting.mirror is not None:
                binding.say_once("export", "the fit has saved no checkpoint, so export_to has no model of it.")
        finally:
            _delete_base(exporting)

    binding.engine.wait()
    binding.coordinator().open("export", binding.fine_tuning.options.export_to).all_ok("export", export_last)


def cancel(binding: TrainerBinding) -> None:
    """Cancels the export after an exception, so that a stopping job does not wait for it. One rank may call it."""
    exporting, binding.fine_tuning.exporting = binding.fine_tuning.exporting, None
    if exporting is not None and exporting.mirror is not None:
        exporting.mirror.cancel()
        _delete_base(exporting)


def _delete_base(exporting: Exporting) -> None:
    with suppress(CheckpointError, OSError):  # If the deletion fails, the next run overwrites the file.
        if exporting.mirror is not None and exporting.base is not None and is_published(exporting.base):
            storage_for(exporting.base).remove(exporting.base)


def _source_of_checkpoints(trainer: Trainer) -> ModelCheckpoint | None:
    """Returns the first ModelCheckpoint that monitors a metric, or else the ModelCheckpoint that saved last."""
    saving = [
        callback
        for callback in instances_of(ModelCheckpoint, trainer.checkpoint_callbacks)
        if callback.save_top_k or callback.save_last
    ]
    monitoring = [callback for callback in saving if callback.monitor and callback.save_top_k]
    return (
        monitoring[0]
        if monitoring
        else max(saving, key=lambda callback: callback._last_global_step_saved, default=None)
    )


def _path_to_export(callback: Any) -> str:
    if callback.monitor and callback.save_top_k:
        return str(callback.best_model_path or callback.last_model_path)
    # Without a monitor, `best_model_path` is the latest routine checkpoint.
    return str(callback.last_model_path or callback.best_model_path)
