"""Support for NeMo's MegatronStrategy.

NeMo wraps its CheckpointIOs in one another, which forms a chain. The strategy stays in charge of a save, and `NemoIO`
replaces the innermost IO of that chain.

This package holds all our uses of NeMo's names, and looks them up only if NeMo is imported already. Everything in it
runs in the training thread, on all ranks.
"""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_ckpt.adapters import wrappers
from lightning_ckpt.adapters.megatron import hooks
from lightning_ckpt.engine.coordinator import LOCAL
from lightning_ckpt.errors import CheckpointError, moved
from lightning_ckpt.plugin import contract, megatron, patches
from lightning_ckpt.plugin.binding import SharedSnapshot, TrainerBinding
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.plugin.nemo.finalizers import Finalizers
from lightning_ckpt.plugin.nemo.io import OPTIMIZER, NemoIO, SavedOptimizers, WantedOptimizer, directory_of
from lightning_ckpt.plugin.patches import Feature, Owner
from lightning_ckpt.plugin.patching import Original, install
from lightning_ckpt.state.exact_state import forget_derived
from lightning_ckpt.state.megatron_loading import LazyCheckpoint
from lightning_ckpt.storage import locate, storage_for
from lightning_ckpt.storage.local.sweeping import sweep

_DISTRIBUTION = "nemo-toolkit"
_STRATEGY = ("nemo.lightning.pytorch.strategies.megatron_strategy", "MegatronStrategy")
_STOCK_IO = ("nemo.lightning.io.pl", "MegatronCheckpointIO")
_ASYNC_IO = ("nemo.utils.callbacks.dist_ckpt_io", "AsyncCompatibleCheckpointIO")


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def serves(strategy: object) -> bool:
    """Returns whether the strategy is NeMo's MegatronStrategy."""
    return isinstance(strategy, _loaded(*_STRATEGY) or ())


def bind_strategy(binding: TrainerBinding, wanted: SafeCheckpointIO | None) -> None:
    """Checks NeMo's strategy, chooses its IO and installs its patches."""
    strategy = binding.strategy
    binding.note_moves(contract.moves_in({Owner.NEMO_STRATEGY: strategy}, _DISTRIBUTION))
    plugin = strategy._checkpoint_io if isinstance(strategy._checkpoint_io, SafeCheckpointIO) else None
    binding.bind(present=plugin, wanted=wanted)
    if plugin is not None:
        strategy._checkpoint_io = None  # NeMo then builds its usual chain of IOs.
    for patch in patches.NEMO_CHAIN_USERS:
        install(patch, strategy, _join_chain_first, binding)
    install(patches.NEMO_OPTIMIZER_STATE, strategy, _no_optimizer_state)
    install(patches.NEMO_SHARDED_OPTIMIZER, strategy, _sharded_optimizer, binding)
    install(patches.NEMO_LOAD_WEIGHTS, strategy, _load_weights, binding)
    install(patches.NEMO_LOAD_OPTIMIZERS, strategy, _load_optimizers, binding)
    install(patches.NEMO_REMOVE, strategy, _remove_checkpoint)


def share_snapshots(binding: TrainerBinding) -> None:
    """Lets the last checkpoint reuse the top-k checkpoint's snapshot. NeMo's recipes save one right after the other."""
    for callback in binding.trainer.checkpoint_callbacks:
        if getattr(callback, "async_save", False) and getattr(callback, "save_last", None) is True:
            binding.note_moves(contract.moves_in({Owner.NEMO_MODEL_CHECKPOINT: callback}, _DISTRIBUTION))
            if binding.supports(Feature.NEMO_LAST):
                shared = SharedSnapshot(state_key=callback.state_key)
                install(patches.NEMO_SAVE_TOP_K, callback, _save_top_k, binding, shared)
                install(patches.NEMO_SAVE_LAST, callback, _save_last, binding, shared)


def keep_what_is_durable(strategy: Any) -> None:
    """Removes the `-unfinished` marker of each durable checkpoint, which NeMo does not do after an exception."""
    queue = getattr(strategy._checkpoint_io, "async_calls_queue", None) if serves(strategy) else None
    if isinstance(queue, Finalizers):
        queue.unmark_durable()


def _save_top_k(original: Original, binding: TrainerBinding, shared: SharedSnapshot, *args: Any, **kwargs: Any) -> None:
    shared.is_taken = shared.is_for_last = False
    binding.shared_snapshot = shared
    try:
        original(*args, **kwargs)
    finally:
        binding.shared_snapshot = None


def _save_last(original: Original, binding: TrainerBinding, shared: SharedSnapshot, *args: Any, **kwargs: Any) -> None:
    shared.is_for_last = True
    binding.shared_snapshot = shared
    try:
        original(*args, **kwargs)
    finally:
        shared.is_taken, binding.shared_snapshot = False, None


def _join_chain_first(original: Original, binding: TrainerBinding, *args: Any, **kwargs: Any) -> Any:
    """Puts our IO at the end of the chain, and then calls the strategy's method.

    That cannot be done earlier, since PEFT builds a new chain when it is set up.
    """
    strategy = binding.strategy
    if strategy.save_ckpt_format == "fsdp_dtensor":
        raise CheckpointError("lightning_ckpt cannot serve save_ckpt_format='fsdp_dtensor'. Use DDP, or remove it.")
    chain = [strategy, strategy.checkpoint_io]
    while not isinstance(chain[-1], NemoIO) and hasattr(chain[-1], "_checkpoint_io"):
        chain.append(chain[-1]._checkpoint_io)
    if isinstance(chain[-1], NemoIO):
        chain[-1].binding = binding  # The strategy may have been handed to a new Trainer.
    else:
        _replace_last_io(binding, outer_ios=chain[1:-1], stock=chain[-1])
    _leave_out_of_context(binding.trainer)
    return original(*args, **kwargs)


def _replace_last_io(binding: TrainerBinding, *, outer_ios: list[Any], stock: object) -> None:
    strategy = binding.strategy
    if not isinstance(stock, _loaded(*_STOCK_IO) or ()):
        raise CheckpointError(f"lightning_ckpt cannot work beside {type(stock).__name__}. Keep only one of them.")
    _loaded(*_ASYNC_IO).register(NemoIO)
    queues = [io for io in outer_ios if hasattr(io, "async_calls_queue")]
    if strategy.async_save and not queues and type(strategy.checkpoint_io) is not type(stock):
        raise moved(_DISTRIBUTION, "AsyncFinalizableCheckpointIO.async_calls_queue is gone")
    ours = NemoIO(binding, stock, is_queued=bool(queues), shares_directory=len(outer_ios) > len(queues))
    (outer_ios[-1] if outer_ios else strategy)._checkpoint_io = ours
    for io in queues:
        io.async_calls_queue = Finalizers(ours)


def _leave_out_of_context(trainer: Trainer) -> None:
    """Drops the plugin from the Trainer's recorded arguments.

    NeMo saves those arguments in a checkpoint's `context/`, and refuses to load them if they name a foreign class.
    """

    def is_ours(value: object) -> bool:
        kind = getattr(value, "__fn_or_cls__", type(value))  # The value is a fiddle config or an instance.
        return any(base.__module__.startswith("lightning_ckpt.") for base in getattr(kind, "__mro__", ()))

    recorded = getattr(vars(trainer).get("__io__"), "__arguments__", {})
    for name in recorded.keys() & {"callbacks", "plugins"}:
        if isinstance(recorded[name], list):
            recorded[name] = [value for value in recorded[name] if not is_ours(value)]
        elif is_ours(recorded[name]):
            recorded[name] = None


def _no_optimizer_state(original: Original, optimizer: object) -> dict[str, Any]:
    """Returns an empty state. The strategy drops it anyway, and Megatron's method raises before the first step."""
    return {}


def _sharded_optimizer(
    original: Original, binding: TrainerBinding, is_loading: bool = False, metadata: Any = None
) -> object:
    """Returns the optimizer's state in our format, which needs no gather and loads on any parallel layout.

    For a load it returns a placeholder, since only the IO can see whether the checkpoint is in our format or in
    Megatron's.
    """
    if is_loading:
        return WantedOptimizer(partial(original, is_loading=True, metadata=metadata))
    optimizer = binding.trainer.optimizers[0]
    return binding.backend().collect_optimizer(optimizer, default=optimizer.state_dict, coordinator=LOCAL)


def _load_weights(original: Original, binding: TrainerBinding, *args: Any, **kwargs: Any) -> None:
    backend = megatron.backend_of(binding)
    with hooks.replacing_weights(backend.ddp_chunks()), wrappers.ExactCopies():
        original(*args, **kwargs)
    for model in backend.models:
        forget_derived(model.module)


def _load_optimizers(
    original: Original, binding: TrainerBinding, checkpoint: Mapping[str, Any], *args: Any, **kwargs: Any
) -> None:
    saved = checkpoint.get(OPTIMIZER)
    if isinstance(saved, SavedOptimizers):
        state = {"optimizer_states": list(saved), "lr_schedulers": binding.trainer.lr_scheduler_configs}
        megatron.restore_optimizers(binding, LazyCheckpoint(state, path=saved.path, weights_only=False))
    elif saved is not None:
        original(checkpoint, *args, **kwargs)


def _remove_checkpoint(original: Original, filepath: Any) -> None:
    """Deletes a checkpoint atomically.

    NeMo deletes file by file, so a kill would leave a broken checkpoint that looks like the newest.
    """
    if original.owner.is_global_zero:
        directory = directory_of(locate(filepath))
        storage_for(directory).remove(directory)
        sweep(directory.parent)
