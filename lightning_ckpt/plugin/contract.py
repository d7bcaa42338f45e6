"""Checks at start-up that the methods we replace, and the private names we use, are still where they were.

It looks at names and signatures only. tests/test_contracts.py checks that Lightning still calls each method.
Any rank may call these functions alone.
"""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from lightning.fabric import strategies as fabric_strategies
from lightning.fabric.utilities import data
from lightning.pytorch import LightningModule, strategies
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning, StochasticWeightAveraging
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from lightning_ckpt.plugin import patches
from lightning_ckpt.plugin.compat import defining_class, instances_of, is_a, is_lightnings
from lightning_ckpt.plugin.patches import Feature, Owner, Patch

# The private names that we read or call, and do not replace. Each string is a space-separated list of dotted paths that
# start at the owner. A private name that is not listed here is not checked at start-up.
PRIVATE_NAMES: Mapping[Feature, Mapping[Owner, str]] = {
    Feature.CHECKPOINTS: {
        Owner.CHECKPOINT_CONNECTOR: "_loaded_checkpoint",
        Owner.STRATEGY: "_checkpoint_io",
        Owner.FABRIC_STRATEGY: "_checkpoint_io",
        Owner.MODEL_PARALLEL_STRATEGY: "_save_distributed_checkpoint _device_mesh",
        Owner.FSDP_STRATEGY: "_state_dict_type",
        Owner.FSDP_MODULE: "_get_full_state_dict_context _get_sharded_state_dict_context",
        Owner.TORCH: "_weights_only_unpickler PyTorchFileReader _utils._rebuild_tensor_v2 serialization._load "
        "TypedStorage._pickle_storage_type distributed.distributed_c10d._get_default_store distributed.Store.clone "
        "distributed.tensor.DTensor._local_tensor distributed.tensor.DTensor._spec "
        "distributed.tensor.placement_types._StridedShard",
    },
    Feature.BACKGROUND: {
        Owner.MODEL_CHECKPOINT: "_save_topk_checkpoint _save_monitor_checkpoint _save_none_monitor_checkpoint "
        "_update_best_and_save _save_last_checkpoint _remove_checkpoint _last_checkpoint_saved _last_global_step_saved",
    },
    Feature.LATE_COPY: {Owner.TORCH: "_C._storage_Use_Count Tensor._use_count _lazy_clone"},
    Feature.FILL_IN_PLACE: {
        Owner.MODULE: "_load_state_dict_pre_hooks _load_from_state_dict _parameters _buffers _modules "
        "_non_persistent_buffers_set"
    },
    Feature.LAST: {Owner.CHECKPOINT_CONNECTOR: "_hpc_resume_path"},
    Feature.TERMINATE: {Owner.SIGNAL_CONNECTOR: "received_sigterm _original_handlers"},
    Feature.WORKER_SHIELD: {Owner.DATA_MODULE: "_auto_add_worker_init_fn"},
    Feature.REQUEUE: {Owner.TRAINER: "_accelerator_connector.cluster_environment"},
    Feature.EXACT_RESUME: {
        Owner.TRAINER: "_logger_connector._callback_metrics _logger_connector.on_batch_start "
        "_logger_connector._first_loop_iter _logger_connector.epoch_end_reached _logger_connector.on_epoch_end "
        "_logger_connector.reset_results",
        Owner.CHECKPOINT_CONNECTOR: "_ckpt_path",
        Owner.FIT_LOOP: "_combined_loader _combined_loader_states_to_load _data_fetcher _last_train_dl_reload_epoch "
        "_restarting _skip_backward",
        Owner.EPOCH_LOOP: "_results _num_ready_batches_reached _build_kwargs _batches_that_stepped "
        "update_lr_schedulers val_loop._combined_loader val_loop._last_val_dl_reload_epoch val_loop._module_mode.mode "
        "val_loop._results "
        "val_loop._on_evaluation_model_eval val_loop._on_evaluation_model_train",
        Owner.RESULTS_MODULE: "_Metadata _Sync _ResultMetric MisconfigurationException",
        Owner.MODULE: "_current_fx_name _param_requires_grad_state",
        Owner.METRIC: "_computed _forward_cache _update_count",
        Owner.MODEL_CHECKPOINT: "_last_global_step_saved",
        Owner.SWA: "_scheduler_state _initialized _latest_update_epoch _model_contains_batch_norm",
        Owner.MODEL_PRUNING: "_original_layers _parameters_to_prune",
    },
}
_CALLBACK_OWNERS: Mapping[Owner, type[Any]] = {
    Owner.MODEL_CHECKPOINT: ModelCheckpoint,
    Owner.SWA: StochasticWeightAveraging,
    Owner.MODEL_PRUNING: ModelPruning,
}
_OTHER_LIBRARIES = {Owner.TORCH: "torch", Owner.DATA_LOADER: "torch", Owner.METRIC: "torchmetrics"}
_MISSING = object()


@dataclass(frozen=True)
class Move:
    """A name or a signature that is not as we expect it.

    Attributes:
        library: The distribution that has moved it.
        detail: What has changed, as a clause for a message.
    """

    library: str
    detail: str


def moves_in_trainer(trainer: Any) -> dict[Feature, Move]:
    """Returns the features that cannot work with this Trainer's libraries, each with the first reason found."""
    owners: dict[Owner, object] = {Owner.TRAINER: trainer, Owner.DATA_LOADER: DataLoader, Owner.DATA_MODULE: data}
    owners |= _owners_for(trainer.strategy)
    for owner in Owner:
        if owner.value.startswith("Trainer."):
            owners[owner] = _follow(trainer, owner.value.removeprefix("Trainer."))
    for owner, kind in _CALLBACK_OWNERS.items():
        for callback in instances_of(kind, trainer.callbacks):
            owners.setdefault(owner, callback)
    owners |= {Owner.MODULE: LightningModule(), Owner.METRIC: SumMetric()}
    owners[Owner.RESULTS_MODULE] = inspect.getmodule(type(owners[Owner.RESULTS]))
    return moves_in(owners, _distribution_of(trainer))


def moves_in_fabric(fabric: Any) -> dict[Feature, Move]:
    """Returns the features that cannot work with this Fabric's libraries, each with the first reason found."""
    owners = {Owner.FABRIC: fabric, Owner.FABRIC_STRATEGY: fabric.strategy, **_owners_for(fabric.strategy)}
    return moves_in(owners, _distribution_of(fabric))


def moves_in(owners: Mapping[Owner, object], library: str) -> dict[Feature, Move]:
    """Checks the patches and the private names of these owners, which are instances, classes or modules."""
    moves: dict[Feature, Move] = {}
    for feature, owner, detail in _problems(owners):
        moves.setdefault(feature, Move(_OTHER_LIBRARIES.get(owner, library), detail))
    return moves


def _owners_for(strategy: object) -> dict[Owner, object]:
    import_module("torch.distributed.tensor")
    owners: dict[Owner, object] = {Owner.TORCH: torch}
    for package in (strategies, fabric_strategies):
        if is_a(strategy, package.ModelParallelStrategy):
            owners[Owner.MODEL_PARALLEL_STRATEGY] = strategy
        if is_a(strategy, package.FSDPStrategy):
            owners |= {Owner.FSDP_STRATEGY: strategy, Owner.FSDP_MODULE: strategies.fsdp}
    return owners


def _problems(owners: Mapping[Owner, object]) -> Iterator[tuple[Feature, Owner, str]]:
    for patch in patches.TABLE:
        if patch.owner in owners and (problem := _problem_with(patch, owners[patch.owner])):
            yield patch.feature, patch.owner, f"{patch.owner.value}.{patch.name} {problem}"
    for feature, names_by_owner in PRIVATE_NAMES.items():
        for owner in filter(owners.__contains__, names_by_owner):
            for path in names_by_owner[owner].split():
                if not _has(owners[owner], path):
                    yield feature, owner, f"{owner.value}.{path} is gone"


def _problem_with(patch: Patch, owner: object) -> str | None:
    """Returns how the library's method differs from the patch's signature, or None. Overrides are ignored."""
    kind = owner if isinstance(owner, type) else type(owner)
    if patch.owner not in (Owner.NEMO_STRATEGY, Owner.NEMO_MODEL_CHECKPOINT):
        kind = defining_class(kind, patch.name)
    method = getattr(kind, patch.name, None)
    if not callable(method):
        return "is gone"
    signature = inspect.signature(method)
    parameters = list(signature.parameters.values())
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return None  # Another library has wrapped the method, and hides its signature.
    if not isinstance(inspect.getattr_static(kind, patch.name), staticmethod):
        del parameters[0]
    expected = [name for name in patch.parameters if name != "..."]
    begins_alike = [parameter.name for parameter in parameters[: len(expected)]] == expected
    demands_more = any(
        parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        for parameter in parameters[len(expected) :]
    )
    if begins_alike and ("..." in patch.parameters or not demands_more):
        return None
    return f"now takes ({', '.join(parameter.name for parameter in parameters)})"


def _has(root: object, path: str) -> bool:
    """Returns whether the attribute at a dotted path exists. If the last name is a property, it is not run."""
    parents, _, name = path.rpartition(".")
    return inspect.getattr_static(_follow(root, parents), name, _MISSING) is not _MISSING


def _follow(root: object, path: str) -> object:
    for name in filter(None, path.split(".")):
        root = getattr(root, name, _MISSING)
    return root


def _distribution_of(trainer_or_fabric: object) -> str:
    kind = next(filter(is_lightnings, type(trainer_or_fabric).__mro__))
    return "lightning" if kind.__module__.startswith("lightning.") else "pytorch-lightning"
