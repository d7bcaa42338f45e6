"""Saves and restores the metrics of an unfinished epoch, which schedulers and callbacks will act on.

Lightning sums whatever is logged with `on_epoch=True`, and torchmetrics keeps sums of its own. A checkpoint holds
neither. Everything here is rank-local and runs in the training thread.
"""

import sys
from typing import Any

import torch
from torchmetrics import Metric

from lightning_ckpt.plugin import patches, patching
from lightning_ckpt.plugin.resume import budget
from lightning_ckpt.plugin.resume.report import Report, listed

# These arguments of `log` are kept under the same names in the metadata of what was logged.
_LOG_FLAGS = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")
_SUMS = ("value", "cumulated_batch_size", "_computed")
# torchmetrics' Running and MinMaxMetric keep these beside their states.
_KEPT_BY_WRAPPERS = ("_num_vals_seen", "min_val", "max_val")


def latest_values(trainer: Any) -> dict[str, torch.Tensor]:
    """Returns the scalar metrics that schedulers and callbacks may look at before the next batch logs any."""
    # `trainer.callback_metrics` would compute the epoch's values, which may be a collective.
    values = dict(trainer._logger_connector._callback_metrics)
    for result in trainer.fit_loop.epoch_loop._results.values():
        if result.meta.on_step and not result.has_reset and torch.is_tensor(result._forward_cache):
            values[result.meta.name] = values[result.meta.forked_name(True)] = result._forward_cache
    return {_plain(name): budget.copy_of(value) for name, value in values.items() if _is_scalar(value)}


def _is_scalar(value: object) -> bool:
    return type(value) is torch.Tensor and value.numel() == 1


def any_is_updated(trainer: Any) -> bool:
    """Returns whether any of the module's torchmetrics has been updated since its last reset."""
    return any(map(_is_updated, _torchmetrics(trainer).values()))


def _is_updated(metric: Any) -> bool:
    return bool(metric.update_called or vars(metric).get("_num_vals_seen"))  # Running counts its updates by itself.


def capture(trainer: Any) -> dict[str, Any]:
    """Returns the epoch's sums for a record. If the torchmetrics states are too large for a record, each is None."""
    loop, metrics = trainer.fit_loop.epoch_loop, _torchmetrics(trainer)
    # Lightning resets what a validation has logged just after the hook from which ModelCheckpoint saves.
    validated = {id(result.value) for result in loop.val_loop._results.values() if hasattr(result, "value")}
    to_reset = [name for name, metric in metrics.items() if trainer.validating and id(metric) in validated]
    updated = {name: metric for name, metric in metrics.items() if _is_updated(metric) and name not in to_reset}
    tensors = [item for metric in updated.values() for state in _states(metric).values() for item in _as_list(state)]
    fits = all(map(torch.is_tensor, tensors)) and budget.fits(tensors, trainer.world_size)
    states = {name: (metric.update_count, _copy_states(metric)) if fits else None for name, metric in updated.items()}
    logged = {
        _plain(key): _describe(result)
        for key, result in loop._results.items()
        if result.meta.on_epoch and not result.has_reset
    }
    return {
        "logged": logged,
        "torchmetrics": states,
        "to_reset": to_reset,
        "wrappers": {
            name: kept
            for name, metric in metrics.items()
            if name not in to_reset and (kept := _wrapper_attributes(metric))
        },
        "kinds": {name: _kind_of(metric) for name, metric in updated.items()},
    }


def _wrapper_attributes(metric: Any) -> dict[str, Any]:
    """Returns the values that a torchmetrics wrapper keeps outside its registered states."""
    values = {
        name: vars(metric)[name]
        for name in _KEPT_BY_WRAPPERS
        if name in vars(metric) and name not in metric.metric_state
    }
    counts = {name: value for name, value in values.items() if type(value) is int}
    return counts | {name: budget.copy_of(value) for name, value in values.items() if _is_scalar(value)}


def _kind_of(metric: Any) -> tuple[str, list[tuple[int, ...]]]:
    """Returns a metric's class name and the shapes of its empty states.

    The shapes change with settings such as the number of classes or thresholds.
    """
    defaults = vars(metric).get("_defaults", {})
    return type(metric).__name__, [tuple(getattr(default, "shape", ())) for default in defaults.values()]


def _describe(result: Any) -> dict[str, Any]:
    meta = result.meta
    return {
        "hook": meta.fx,
        "name": _plain(meta.name),
        "flags": {name: bool(getattr(meta, name)) for name in _LOG_FLAGS},
        "reduction": meta.reduce_fx.__name__,
        "metric": meta.metric_attribute,
        "sync": (bool(meta.sync.should), bool(meta.sync.rank_zero_only)),
        "sums": _sums_of(result) if result.is_tensor else None,
    }


def _plain(name: object) -> str:
    """Returns a name as a plain string. An enum of strings would not load under `weights_only`."""
    return str.__str__(name) if isinstance(name, str) else str(name)


def _sums_of(result: Any) -> dict[str, torch.Tensor]:
    sums: dict[str, Any] = {name: getattr(result, name, None) for name in _SUMS}
    return {name: budget.copy_of(value) for name, value in sums.items() if _is_scalar(value)}


def _torchmetrics(trainer: Any) -> dict[str, Any]:
    return {name: module for name, module in trainer.lightning_module.named_modules() if isinstance(module, Metric)}


def _states(metric: Any) -> dict[str, Any]:
    return dict(metric.metric_state)


def _as_list(state: Any) -> list[Any]:
    return state if isinstance(state, list) else [state]


def _copy_states(metric: Any) -> dict[str, Any]:
    return {
        name: list(map(budget.copy_of, state)) if isinstance(state, list) else budget.copy_of(state)
        for name, state in _states(metric).items()
    }


def restore(trainer: Any, saved: dict[str, Any], report: Report) -> None:
    """Restores what `capture` returned. That replaces anything logged by the batches that ran again."""
    metrics, results = _torchmetrics(trainer), trainer.fit_loop.epoch_loop._results
    changed = [
        name for name, kind in saved.get("kinds", {}).items() if name in metrics and kind != _kind_of(metrics[name])
    ]
    missed = [
        name
        for name, state in saved["torchmetrics"].items()
        if name in changed or not _restore_metric(metrics.get(name), state)
    ]
    for name, kept in saved.get("wrappers", {}).items():
        if name in metrics and name not in missed and kept.keys() == _wrapper_attributes(metrics[name]).keys():
            vars(metrics[name]).update(kept)
    results.clear()
    for name in filter(metrics.__contains__, saved["to_reset"]):
        metrics[name].reset()  # A persistent metric's state has been loaded along with the weights.
    for key, entry in saved["logged"].items():
        if not _log_again(trainer, key, entry, metrics):
            missed.append(entry["name"])
    if results:
        # Lightning would take the next batch for the epoch's first, and reset the sums.
        trainer._logger_connector._first_loop_iter = False
        patching.install(patches.REPLAY_LOG, results, _log_with_other_options, set(results), report)
    if missed:
        report.add(f"these metrics lack the earlier batches: {listed(missed)}")


def _restore_metric(metric: Any, saved: tuple[int, dict[str, Any]] | None) -> bool:
    if metric is None:
        return True  # The program no longer has this metric, so nothing is missing.
    if saved is None:
        return False
    count, states = saved
    live = _states(metric)
    if states.keys() != live.keys():
        return False
    for name, state in states.items():
        is_list = isinstance(state, list)
        setattr(metric, name, [item.to(metric.device) for item in state] if is_list else state.to(metric.device))
    metric._update_count, metric._computed = count, None
    return True


def _log_again(trainer: Any, key: str, entry: dict[str, Any], metrics: dict[str, Any]) -> bool:
    """Registers a logged name as `self.log` would, without a collective, and gives it its sums."""
    results, sums, metric = trainer.fit_loop.epoch_loop._results, entry["sums"], metrics.get(entry["metric"])
    has_value = metric is not None if sums is None else "value" in sums
    if not has_value:
        return False
    module, (syncs, rank_zero_only) = _module_of(results), entry["sync"]
    metadata = module._Metadata(
        fx=entry["hook"],
        name=entry["name"],
        reduce_fx=entry["reduction"],
        metric_attribute=entry["metric"],
        **entry["flags"],
    )
    metadata.sync = module._Sync(fn=trainer.strategy.reduce, _should=syncs, rank_zero_only=rank_zero_only)
    result = results[key] = module._ResultMetric(metadata, sums is not None)
    if sums is None:
        result.value = metric
    for name, value in (sums or {}).items():
        setattr(result, name, value.to(trainer.strategy.root_device))
    result._update_count = 1
    return True


def _module_of(results: object) -> Any:
    """Returns the Python module that defines these results, since `pytorch_lightning` has separate classes."""
    return sys.modules[type(results).__module__]


def _log_with_other_options(
    original: patching.Original, restored: set[str], report: Report, fx: str, name: str, *args: Any, **kwargs: Any
) -> None:
    """Lets the program log a restored name with other options than the saved run did, which Lightning would refuse."""
    key = f"{fx}.{name}"
    try:
        original(fx, name, *args, **kwargs)
    except _module_of(original.owner).MisconfigurationException:
        if key not in restored:
            raise
        earlier = original.owner.pop(key)
        original(fx, name, *args, **kwargs)
        if not earlier.has_reset:
            report.add(f"{name} is now logged with other options, so it lacks this epoch's earlier batches")
    restored.discard(key)
    if not restored:
        patching.undo(original.patch, original.owner)
