"""NeMo's MegatronStrategy. It stays in charge of a save, and we take the place of the IO at the end of its chain.

This package holds all our uses of NeMo's names, and looks them up only if it is imported already.
"""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_ckpt.adapters import wrappers
from lightning_ckpt.adapters.megatron import hooks
from lightning_ckpt.errors import CheckpointError, moved
from lightning_ckpt.plugin import megatron
from lightning_ckpt.plugin.exact_state import forget_derived
from lightning_ckpt.plugin.install import choose_io
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.nemo.finalizers import Finalizers
from lightning_ckpt.plugin.nemo.io import OPTIMIZER, NemoIO, SavedOptimizers, WantedOptimizer, directory_of
from lightning_ckpt.plugin.shadows import shadowed, wrap
from lightning_ckpt.storage import locate, storage_for
from lightning_ckpt.storage.local.claims import sweep

_STRATEGY = ("nemo.lightning.pytorch.strategies.megatron_strategy", "MegatronStrategy")
_HAS_SNAPSHOT = "_lightning_ckpt_has_snapshot"
_STOCK_IO = ("nemo.lightning.io.pl", "MegatronCheckpointIO")
_ASYNC_IO = ("nemo.utils.callbacks.dist_ckpt_io", "AsyncCompatibleCheckpointIO")


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def serves(strategy: object) -> bool:
    return isinstance(strategy, _loaded(*_STRATEGY) or ())


def route_through_io(trainer: Trainer, wanted: SafeCheckpointIO | None) -> SafeCheckpointIO:
    strategy: Any = trainer.strategy
    plugin = strategy._checkpoint_io if isinstance(strategy._checkpoint_io, SafeCheckpointIO) else None
    io = choose_io(strategy, plugin, wanted)
    if plugin is not None:
        strategy._checkpoint_io = None  # so that NeMo makes its own chain
    for name, wrapper in _WRAPPERS.items():
        if not hasattr(strategy, name):
            raise moved("nemo-toolkit", f"MegatronStrategy.{name} is gone")
        wrap(strategy, name, wrapper, trainer, io)
    return io


def share_snapshots(trainer: Trainer, io: SafeCheckpointIO) -> None:
    """NeMo's recipes save a last checkpoint right after each top-k one. It is not to wait for that one's write."""
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "async_save", False) and getattr(callback, "save_last", None) is True:
            wrap(callback, "_save_topk_checkpoint", _save_top_k, callback, io)
            wrap(callback, "_save_last_checkpoint", _save_last, callback)


def _save_top_k(method: Callable[..., None], callback: Any, io: SafeCheckpointIO, *args: Any, **kw: Any) -> None:
    before = io._saver.receipt
    with shadowed(io._runtime, "saves_last_too", callback.state_key):
        method(*args, **kw)
    vars(callback)[_HAS_SNAPSHOT] = io._saver.receipt is not before


def _save_last(method: Callable[..., None], callback: Any, trainer: Any, *args: Any, **kw: Any) -> None:
    with shadowed(trainer.strategy.unwrapped_checkpoint_io, "saves_again", vars(callback).pop(_HAS_SNAPSHOT, False)):
        method(trainer, *args, **kw)


def keep_what_is_durable(strategy: Any) -> None:
    """After an exception, when NeMo will finalize nothing."""
    if serves(strategy) and isinstance(
        queue := getattr(strategy._checkpoint_io, "async_calls_queue", None), Finalizers
    ):
        queue.unmark_durable()


def _spliced(method: Callable[..., Any], trainer: Trainer, io: SafeCheckpointIO, *args: Any, **kw: Any) -> Any:
    """As late as this, since PEFT makes a chain of its own when it is set up."""
    strategy: Any = trainer.strategy
    if strategy.save_ckpt_format == "fsdp_dtensor":
        raise CheckpointError("lightning_ckpt cannot serve save_ckpt_format='fsdp_dtensor'. Use DDP, or remove it.")
    chain = [strategy, strategy.checkpoint_io]
    while not isinstance(chain[-1], NemoIO) and hasattr(chain[-1], "_checkpoint_io"):
        chain.append(chain[-1]._checkpoint_io)
    *holders, last = chain
    if not isinstance(last, NemoIO):
        if not isinstance(last, _loaded(*_STOCK_IO) or ()):
            raise CheckpointError(f"lightning_ckpt cannot work beside {type(last).__name__}. Keep only one of them.")
        _loaded(*_ASYNC_IO).register(NemoIO)
        queued = [holder for holder in holders[1:] if hasattr(holder, "async_calls_queue")]
        if strategy.async_save and not queued and type(strategy.checkpoint_io) is not type(last):
            raise moved("nemo-toolkit", "AsyncFinalizableCheckpointIO.async_calls_queue is gone")
        holders[-1]._checkpoint_io = last = NemoIO(
            last, is_queued=bool(queued), is_shared=len(holders) > 1 + len(queued)
        )
        for holder in queued:
            holder.async_calls_queue = Finalizers(last)
    last.strategy, last.io = strategy, io
    _leave_out_of_context(trainer)
    return method(*args, **kw)


def _leave_out_of_context(trainer: Trainer) -> None:
    """NeMo pickles the Trainer's arguments beside each checkpoint, and then refuses to load any class but its own."""

    def is_ours(value: object) -> bool:
        kind = getattr(value, "__fn_or_cls__", type(value))  # a config, or else an instance
        return any(base.__module__.startswith("lightning_ckpt.") for base in getattr(kind, "__mro__", ()))

    recorded = getattr(vars(trainer).get("__io__"), "__arguments__", {})
    for name in recorded.keys() & {"callbacks", "plugins"}:
        if isinstance(recorded[name], list):
            recorded[name] = [value for value in recorded[name] if not is_ours(value)]
        elif is_ours(recorded[name]):
            recorded[name] = None


def _no_state(method: Callable[..., Any], trainer: Trainer, io: SafeCheckpointIO, optimizer: object) -> dict[str, Any]:
    """The strategy drops it anyway, and Megatron's raises before the first step."""
    return {}


def _sharded_optimizer(
    method: Callable[..., Any], trainer: Trainer, io: SafeCheckpointIO, is_loading: bool = False, metadata: Any = None
) -> object:
    """Ours needs no gather and loads on any layout. Only the IO will see whose format there is to load."""
    if is_loading:
        return WantedOptimizer(partial(method, is_loading=True, metadata=metadata))
    return megatron.optimizer_state(trainer, io, trainer.optimizers[0])


def _load_weights(method: Callable[..., Any], trainer: Trainer, io: SafeCheckpointIO, *args: Any, **kw: Any) -> None:
    hooks.finish_gathers(megatron.ddp_chunks(trainer))
    with wrappers.ExactCopies():
        method(*args, **kw)
    for model in megatron.models_of(trainer):
        forget_derived(model.module)


def _load_optimizers(
    method: Callable[..., Any],
    trainer: Trainer,
    io: SafeCheckpointIO,
    checkpoint: Mapping[str, Any],
    *args: Any,
    **kw: Any,
) -> None:
    if isinstance(saved := checkpoint.get(OPTIMIZER), SavedOptimizers):
        deferred = megatron.Deferred(optimizer_states=list(saved), lr_schedulers=trainer.lr_scheduler_configs)
        deferred.path, deferred.weights_only = saved.path, False
        megatron.load_optimizers(trainer, io, deferred)
    elif saved is not None:
        method(checkpoint, *args, **kw)


def _remove(method: Callable[..., Any], trainer: Trainer, io: SafeCheckpointIO, filepath: Any) -> None:
    """NeMo's deletes file by file, so a kill leaves AutoResume a broken checkpoint that looks the newest."""
    if trainer.is_global_zero:
        storage_for(directory := directory_of(locate(filepath))).remove(directory)
        sweep(directory.parent)


_WRAPPERS: dict[str, Callable[..., Any]] = {
    "setup": _spliced,
    "save_checkpoint": _spliced,
    "load_checkpoint": _spliced,
    "optimizer_state": _no_state,
    "optimizer_sharded_state_dict": _sharded_optimizer,
    "load_model_state_dict": _load_weights,
    "load_optimizer_state_dict": _load_optimizers,
    "remove_checkpoint": _remove,
}
