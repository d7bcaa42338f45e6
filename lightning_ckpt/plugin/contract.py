"""The private names of Lightning and torch that we lean on, checked at start-up in case one has moved.

A method that we shadow must also still be called, which the names in its caller's code show.
"""

import functools
import inspect
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import Strategy

from lightning_ckpt.errors import moved
from lightning_ckpt.plugin.compat import PACKAGES, own

# For each path from an object, the attributes that it has. For a path that ends in "()", the names that it uses.
Needs = Mapping[str, str]

_TRAINER: Needs = {
    "": "_run",
    "save_checkpoint()": "dump_checkpoint save_checkpoint",
    "_fit_impl()": "_select_ckpt_path _run",
    "_accelerator_connector": "cluster_environment",
    "_checkpoint_connector": "_loaded_checkpoint _hpc_resume_path _get_loops_state_dict",
    "_checkpoint_connector._select_ckpt_path()": "_parse_ckpt_path",
    "_checkpoint_connector._restore_modules_and_callbacks()": "resume_start",
    "_checkpoint_connector.resume_start()": "load_checkpoint",
    "_checkpoint_connector.restore_model()": "load_model_state_dict",
    "_checkpoint_connector.restore_optimizers()": "load_optimizer_state_dict",
    "_checkpoint_connector.restore_training_state()": "restore_loops",
    "_checkpoint_connector.dump_checkpoint()": "optimizer_state _get_lightning_module_state_dict",
    "_checkpoint_connector._get_lightning_module_state_dict()": "lightning_module_state_dict",
    "_signal_connector.register_signal_handlers()": "_slurm_sigusr_handler_fn",
}
_LOOPS: Needs = {
    "_logger_connector": "_callback_metrics on_batch_start",
    "fit_loop": "_combined_loader _combined_loader_states_to_load _last_train_dl_reload_epoch _restarting",
    "fit_loop.run()": "setup_data reset on_advance_start",
    "fit_loop.setup_data()": "_load_combined_loader_states _data_fetcher",
    "fit_loop.epoch_loop": "_results _num_ready_batches_reached _build_kwargs",
    "fit_loop.epoch_loop.run()": "reset on_run_start advance on_advance_end",
    "fit_loop.epoch_loop.on_advance_end()": "_should_check_val_fx update_lr_schedulers _batches_that_stepped",
    "fit_loop.epoch_loop.val_loop": "_combined_loader _last_val_dl_reload_epoch",
}
_MODEL_CHECKPOINT: Needs = {
    "": "_save_topk_checkpoint _save_monitor_checkpoint _should_remove_checkpoint",
    "_save_last_checkpoint()": "file_exists _link_checkpoint _save_checkpoint _remove_checkpoint",
    "_save_none_monitor_checkpoint()": "_save_checkpoint _remove_checkpoint",
    "_update_best_and_save()": "_save_checkpoint _remove_checkpoint",
    "_remove_checkpoint()": "remove_checkpoint",
}
_SAVING = {  # all that ModelCheckpoint._save_checkpoint does, since ours takes its place
    *("save_checkpoint", "save_weights_only", "global_step", "_last_global_step_saved", "_last_checkpoint_saved"),
    *("is_global_zero", "loggers", "after_save_checkpoint", "proxy"),
}
_TORCH: Needs = {
    "": "_weights_only_unpickler PyTorchFileReader",
    "_C": "_storage_Use_Count",
    "_utils": "_rebuild_tensor_v2",
    "serialization._load()": "overall_storage",
    "Tensor": "_use_count",
    "TypedStorage": "_pickle_storage_type",
    "distributed.distributed_c10d": "_get_default_store",
    "distributed.Store": "clone",
    "distributed.tensor.DTensor": "_local_tensor _spec",
    "distributed.tensor.placement_types": "_StridedShard",
    "utils.data.DataLoader.__iter__()": "_get_iterator _iterator",
}
_STRATEGIES: Needs = {  # by class, a Trainer's and a Fabric's alike
    "Strategy": "_checkpoint_io",
    "ModelParallelStrategy": "_save_distributed_checkpoint _device_mesh",
    "FSDPStrategy": "_state_dict_type",
}
_FSDP: Needs = {"": "_get_full_state_dict_context _get_sharded_state_dict_context"}


def check_trainer(trainer: Any) -> None:
    kind, package = own(trainer, Trainer), _package(own(trainer, Trainer))
    _check(trainer, _TRAINER, package, "Trainer")
    saver = import_module(kind.__module__.replace("trainer.trainer", "callbacks")).ModelCheckpoint
    _check(saver, _MODEL_CHECKPOINT, package, ModelCheckpoint.__name__)
    if (code := _stock_code(saver._save_checkpoint)) and (others := set(code.co_names) ^ _SAVING):
        raise moved(package, f"ModelCheckpoint._save_checkpoint differs in {min(others)}")
    _check_strategy(trainer.strategy, package)
    _check_shared()


def check_loops(trainer: Trainer) -> None:
    remedy = " SafeCheckpointCallback(exact_resume=False) does without it."
    _check(trainer, _LOOPS, _package(own(trainer, Trainer)), "Trainer", remedy)


def check_fabric(fabric: Any, kind: type) -> None:
    _check(fabric, {"save()": "save_checkpoint", "load()": "load_checkpoint"}, _package(kind), "Fabric")
    _check_strategy(fabric.strategy, _package(kind))
    _check_shared()


def default_weights_only(strategy: object, given: bool | None) -> bool | None:
    """Before 2.6, Lightning has no such option, and loads without restriction."""
    return False if given is None and not takes_weights_only(strategy) else given


def takes_weights_only(strategy: object) -> bool:
    base = next(kind for kind in type(strategy).__mro__[::-1] if kind.__name__ == Strategy.__name__)
    return "weights_only" in inspect.signature(vars(base)["load_checkpoint"]).parameters


def _check_strategy(strategy: object, package: str) -> None:
    for kind in (kind for kind in type(strategy).__mro__ if kind.__module__.startswith(PACKAGES)):
        _check(strategy, {"": _STRATEGIES.get(kind.__name__, "")}, package, kind.__name__)


@functools.cache
def _check_shared() -> None:
    import_module("torch.distributed.tensor")
    _check(import_module("torch"), _TORCH, "torch", "torch")
    _check(import_module("lightning.pytorch.strategies.fsdp"), _FSDP, "lightning", "strategies.fsdp")


def _check(root: object, needs: Needs, package: str, label: str, remedy: str = "") -> None:
    for path, names in needs.items():
        where, holder = f"{label}.{path}".removesuffix("()").rstrip("."), root
        for step in filter(None, path.removesuffix("()").split(".")):
            if not hasattr(holder, step):
                raise moved(package, f"{where} is gone", remedy)
            owner, holder = holder, getattr(holder, step)
        if not path.endswith("()"):
            gone = [name for name in names.split() if inspect.getattr_static(holder, name, _check) is _check]
            problem = gone and f"{where}.{gone[0]} is gone"
        else:
            code = _stock_code(holder if inspect.isfunction(holder) else getattr(type(owner), step, None))
            used = {*code.co_names, *code.co_varnames[: code.co_argcount]} if code else set(names.split())
            gone = [name for name in names.split() if name not in used]
            problem = gone and f"{where} no longer uses {gone[0]}"
        if problem:
            raise moved(package, problem, remedy)


def _stock_code(function: Any) -> Any:
    """None where a subclass or another library has put its own in its place."""
    function = inspect.unwrap(function) if callable(function) else None
    is_stock = inspect.isfunction(function) and function.__globals__["__name__"].startswith((*PACKAGES, "torch."))
    return function.__code__ if is_stock else None


def _package(kind: type) -> str:
    return "lightning" if kind.__module__.startswith("lightning.") else "pytorch-lightning"
