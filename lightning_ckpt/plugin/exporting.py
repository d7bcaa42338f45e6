"""`export_to`: keeps a directory that `from_pretrained` opens. It all runs in the training thread, on all ranks."""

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
    """Raises now what an export would raise hours later."""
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
    weights = {} if FullyShardedDataParallel.fsdp_modules(module) else tensors_of(module)  # FSDP1's are flattened.
    (record, *_) = records_of(module, weights, needs_base=False).values()
    if fields.REFUSAL in record:
        raise CheckpointError(f"export_to cannot export the model: {record[fields.REFUSAL]}. Leave export_to out.")
    try:
        lora.mergeable_layers(record.get(fields.ADAPTERS, {}))
    except lora.UnmergeableError as error:
        raise CheckpointError(
            f"export_to cannot make one model of the module: {error}, and leave export_to out."
        ) from None
    # The run's base must outlast it, and its checkpoints must not be replaced along with the directory.
    bases = [path for path in _pretrained_paths(binding) if storage_for(path).is_mounted and path.exists()]
    check_target(target, bases, overwrite=True, files=(*hf.FILES, *top_names(record.get(fields.TOKENIZER, ()))))
    if f"{locate(callback.dirpath or '')}/".startswith(f"{target}/"):
        raise CheckpointError(
            f"export_to={target} holds the run's checkpoints, and would be replaced. Name another place."
        )
    inside = set(map(id, models[0].parameters()))
    trained = (name for name, value in module.named_parameters() if value.requires_grad and id(value) not in inside)
    if outside := [name for name in trained if not name.endswith("_flat_param")]:  # FSDP1's may hold any weights.
        message = f"export_to holds only the transformers model, and so will lack the trainable {some_of(outside)}."
        binding.say_once("outside the export", message, rank_zero_warn)


def _pretrained_paths(binding: TrainerBinding) -> list[StoragePath]:
    """Returns the places that the module's first weights are known to have come from."""
    models = transformers.outermost_models(binding.trainer.lightning_module)
    directories = (transformers.pretrained_directory(model) for _, model in models)
    return [locate(path) for path in (binding.fine_tuning.options.initial_weights, *directories) if path]


def start(binding: TrainerBinding) -> None:
    """Gets ready as training starts. Where checkpoints leave out weights, it saves those once, for the exports."""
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
    """The live ones will not do, since they may be sharded, and may yet change."""
    assert binding.fine_tuning.base is not None
    trainer = binding.trainer
    state = {WEIGHTS: binding.backend().collect_weights(default=trainer.lightning_module.state_dict)}
    add_records(state, {WEIGHTS: trainer.lightning_module})
    names = binding.fine_tuning.base.weights  # One that is trainable now may be frozen before the first step.
    state[WEIGHTS] = {name: value for name, value in state[WEIGHTS].items() if plain_name(name) in names}
    binding.engine.save(SaveRequest(state=state, path=path, coordinator=binding.coordinator()))
    binding.engine.close()  # The run's own saves need a far smaller buffer.


def follow(binding: TrainerBinding) -> None:
    """Has the best or latest checkpoint exported once it is committed, if that is a new one. It never waits."""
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
    """Waits until the directory is up to date, and raises on all ranks if it cannot be."""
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
    """Gives up after an exception, so that a job that is being stopped waits for no export. One rank may call it."""
    exporting, binding.fine_tuning.exporting = binding.fine_tuning.exporting, None
    if exporting is not None and exporting.mirror is not None:
        exporting.mirror.cancel()
        _delete_base(exporting)


def _delete_base(exporting: Exporting) -> None:
    with suppress(CheckpointError, OSError):  # The next run takes its place.
        if exporting.mirror is not None and exporting.base is not None and is_published(exporting.base):
            storage_for(exporting.base).remove(exporting.base)


def _source_of_checkpoints(trainer: Trainer) -> ModelCheckpoint | None:
    """Returns the first ModelCheckpoint that keeps the best checkpoints, or else the one that has saved last."""
    saving = [
        each
        for each in instances_of(ModelCheckpoint, trainer.checkpoint_callbacks)
        if each.save_top_k or each.save_last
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
    return str(
        callback.last_model_path or callback.best_model_path
    )  # Without a monitor, "best" is the latest routine one.
