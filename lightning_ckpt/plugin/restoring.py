"""Turns a Trainer's load into a request, and applies the result. These replacements run in the training thread.

`resume_start` reads the checkpoint through `strategy.load_checkpoint`. After `on_load_checkpoint`, Lightning hands it
to `load_model_state_dict`, and later to `load_optimizer_state_dict` and `restore_loops`.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch.nn.parallel import DistributedDataParallel

from lightning_ckpt.adapters.wrappers import ExactCopies
from lightning_ckpt.engine.requests import LoadRequest
from lightning_ckpt.engine.verification import verify_stock_directory_together
from lightning_ckpt.formats.keys import OPTIMIZERS, OWN_TENSORS, WEIGHTS, plain_name
from lightning_ckpt.plugin import cli, fine_tuning, last, megatron
from lightning_ckpt.plugin.binding import Run, TrainerBinding
from lightning_ckpt.plugin.compat import takes_weights_only, weights_only_or_default
from lightning_ckpt.plugin.contract import Move
from lightning_ckpt.plugin.filling import is_hidden_from_hooks, weights_to_fill
from lightning_ckpt.plugin.io import has_override, load_through_override
from lightning_ckpt.plugin.patches import Feature
from lightning_ckpt.plugin.patching import Original, is_overridden
from lightning_ckpt.plugin.resume.checkpoint import prepare_checkpoint, resume_from
from lightning_ckpt.state.exact_state import forget_derived
from lightning_ckpt.state.fsdp1 import FSDP1Backend
from lightning_ckpt.state.live_tensors import weight_names_of
from lightning_ckpt.state.megatron import MegatronBackend
from lightning_ckpt.state.megatron_loading import LazyCheckpoint
from lightning_ckpt.state.model import Source
from lightning_ckpt.state.named_optimizers import name_parameters
from lightning_ckpt.state.names import rename_to_live_names
from lightning_ckpt.state.sharded import ShardedBackend
from lightning_ckpt.state.stages import keep_own_stage
from lightning_ckpt.storage import locate


class _RestoredInPlace(dict[str, Any]):
    """The rest of a checkpoint whose weights and optimizer state have been loaded into the model already."""


def note_run(binding: TrainerBinding) -> None:
    """Records the `ckpt_path` and `weights_only` of the run that is starting. Only a callback's `setup` may call it.

    Lightning passes them to no hook, and our callback may be added after the run has begun. So they are read from the
    Trainer's frame on the call stack.
    """
    frame = inspect.currentframe()
    while frame is not None and not (frame.f_locals.get("self") is binding.trainer and "ckpt_path" in frame.f_locals):
        frame = frame.f_back
    if frame is None:
        binding.run = Run()
        binding.note_moves({Feature.EXACT_RESUME: Move("lightning", "no call of the Trainer has a ckpt_path")})
        return
    weights_only = weights_only_or_default(binding.strategy, frame.f_locals.get("weights_only"))
    binding.run = Run(ckpt_path=frame.f_locals["ckpt_path"], weights_only=weights_only)


def resume_start(
    original: Original, binding: TrainerBinding, checkpoint_path: Any = None, *args: Any, **kwargs: Any
) -> None:
    """Replaces the connector's `resume_start`, which all ranks call."""
    trainer, run = binding.trainer, binding.run
    run.is_restoring_ckpt_path = checkpoint_path == run.ckpt_path
    # Lightning drops `weights_only` under the strategies that restore after their `setup`.
    if (
        run.is_restoring_ckpt_path
        and run.weights_only is not None
        and not args
        and takes_weights_only(binding.strategy)
    ):
        kwargs["weights_only"] = run.weights_only

    def start(path: Any) -> None:
        with binding.loading_on_all_ranks():
            original(path, *args, **kwargs)

    binding.coordinator()  # Connecting is a collective, so it must not be left to an override on one rank.
    with fine_tuning.around_resume(binding):
        last.resume(binding, checkpoint_path, start)
    checkpoint = trainer._checkpoint_connector._loaded_checkpoint
    if trainer.lightning_module is None:
        return
    for key in (WEIGHTS, "current_model_state"):  # WeightAveraging adds the second key, and loads both by itself.
        if isinstance(checkpoint.get(key), dict):
            rename_to_live_names(trainer.lightning_module, checkpoint[key])
    if run.is_restoring_ckpt_path:
        prepare_checkpoint(binding.recorder, trainer, checkpoint)
        cli.warn_of_other_hyperparameters(trainer.lightning_module, checkpoint, trainer.ckpt_path)


def restore_loops(original: Original, binding: TrainerBinding) -> None:
    """Replaces the connector's `restore_loops`, which all ranks call."""
    original()
    if binding.recorder is not None and binding.run.is_restoring_ckpt_path:
        checkpoint = binding.trainer._checkpoint_connector._loaded_checkpoint
        resume_from(binding.recorder, checkpoint, binding.coordinator(), binding.run.weights_only)


def load_checkpoint(original: Original, binding: TrainerBinding, *args: Any, **kwargs: Any) -> Any:
    """Replaces `strategy.load_checkpoint`, which the Trainer calls on all ranks.

    Users may call it on one rank alone, unless the strategy is ModelParallel or FSDP.
    """
    is_restore, backend = binding.take_pending_load(None), binding.backend()
    if isinstance(backend, ShardedBackend):
        # An override, like a direct caller, expects the state to be in the model once `super()` has returned.
        load = _read_sharded_through_io if is_restore and not original.is_overridden else _load_sharded_in_place
        return binding.call_strategy(original, partial(load, original.stock, binding, backend), *args, **kwargs)
    torch.cuda.empty_cache()
    if is_restore and isinstance(backend, MegatronBackend) and backend.is_sharded:
        return binding.call_strategy(original, partial(megatron.read_checkpoint, binding, backend), *args, **kwargs)
    # An override may call `super()` on only some ranks, so each rank then reads by itself.
    read = _read_together if is_restore and not original.is_overridden else _read_alone

    def read_and_complete(checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = read(binding, checkpoint_path, *args, **kwargs)
        fine_tuning.supply_base(binding, checkpoint, checkpoint_path, is_on_all_ranks=read is _read_together)
        return checkpoint

    return binding.call_strategy(original, read_and_complete, *args, **kwargs)


def load_weights(
    original: Original, binding: TrainerBinding, checkpoint: Mapping[str, Any], strict: bool = True, **kwargs: Any
) -> None:
    """Replaces `strategy.load_model_state_dict`. All ranks must call it if the model is sharded."""
    backend, load_as_stock = binding.backend(), partial(original, checkpoint, strict=strict, **kwargs)
    if isinstance(backend, ShardedBackend):
        _apply_sharded(binding, backend, checkpoint, strict)
        load_as_stock()  # Lightning's method does nothing under these strategies, but an override may do more.
    elif isinstance(checkpoint, LazyCheckpoint):
        megatron.restore_weights(binding, checkpoint, strict)
    else:
        backend.load_weights(checkpoint.get(WEIGHTS, {}), _source(binding, strict), default=load_as_stock)


def set_up_strategy(original: Original, binding: TrainerBinding, *args: Any, **kwargs: Any) -> None:
    """Replaces `strategy.setup`, which all ranks call."""
    with fine_tuning.around_setup(binding), _keeping_rank_local_weights(binding):
        original(*args, **kwargs)


@contextmanager
def _keeping_rank_local_weights(binding: TrainerBinding) -> Iterator[None]:
    """Surrounds `strategy.setup`, and puts back the loaded weights that differ by rank. All ranks enter it together.

    During `setup`, DDP overwrites every rank's weights with those of rank 0.
    """
    module, checkpoint = binding.trainer.lightning_module, binding.trainer._checkpoint_connector._loaded_checkpoint
    local_names = {plain_name(str(at[-1])) for at in checkpoint.get(OWN_TENSORS, ()) if at[:-1] == (WEIGHTS,)}
    # A hook has renamed the keys, so any weight may be rank-local.
    if local_names and not local_names <= weight_names_of(module):
        local_names = weight_names_of(module)

    def local_weights() -> dict[str, torch.Tensor]:
        named = (*module.named_parameters(), *module.named_buffers()) if local_names else ()
        return {name: value for name, value in named if plain_name(name) in local_names}

    kept = {name: value.detach().clone() for name, value in local_weights().items()}
    with megatron.sparing_loaded_shards(binding):
        yield
    ddp, buffers = binding.strategy.model, dict(module.named_buffers())
    has_local_buffer = False
    with torch.no_grad(), ExactCopies():
        for name, value in local_weights().items():
            if name in buffers and isinstance(ddp, DistributedDataParallel) and name not in ddp.parameters_to_ignore:
                has_local_buffer |= not torch.equal(value, kept[name].to(value))
            value.copy_(kept[name])
    if OWN_TENSORS in checkpoint and isinstance(ddp, DistributedDataParallel):
        # A new DDP wrapper broadcasts rank 0's buffers before its first forward pass. If a buffer differs by rank, the
        # saved run was not about to broadcast it, so the resumed run must not either.
        binding.engine.wait()
        channel = binding.coordinator().open("buffers", binding.trainer.ckpt_path)
        ddp.require_forward_param_sync = not channel.agree("buffers", lambda: has_local_buffer, any, usual=False)


def load_optimizers(
    original: Original, binding: TrainerBinding, checkpoint: Mapping[str, Any], *args: Any, **kwargs: Any
) -> None:
    """Replaces `strategy.load_optimizer_state_dict`. All ranks must call it if the model is Megatron's."""
    if isinstance(checkpoint, LazyCheckpoint):
        megatron.restore_optimizers(binding, checkpoint)
        return
    binding.backend().load_optimizers(
        checkpoint.get(OPTIMIZERS, []),
        checkpoint.get(WEIGHTS, {}),
        _source(binding, strict=True),
        default=partial(original, checkpoint, *args, **kwargs),
    )


def _read_alone(binding: TrainerBinding, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
    """Reads an unsharded model's checkpoint on this rank, without waiting for the other ranks."""
    weights_only = weights_only_or_default(binding.strategy, weights_only)
    if has_override(binding.io, "load_checkpoint"):
        return binding.io.load_checkpoint(checkpoint_path, weights_only=weights_only)
    role = binding.backend().role(resumes_training=_is_fitting(binding))
    return binding.engine.load(LoadRequest(path=locate(checkpoint_path), role=role, weights_only=weights_only)).state


def _read_together(binding: TrainerBinding, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
    """Reads an unsharded model's checkpoint. All ranks call this together, and all raise if any fails."""
    if has_override(binding.io, "load_checkpoint"):
        binding.engine.wait()
        channel = binding.coordinator().open("override", checkpoint_path)
        return channel.all_ok("load", partial(_read_alone, binding, checkpoint_path, weights_only))
    request = LoadRequest(
        path=locate(checkpoint_path),
        coordinator=binding.coordinator(),
        role=binding.backend().role(resumes_training=_is_fitting(binding)),
        weights_only=weights_only_or_default(binding.strategy, weights_only),
        target=binding.backend().load_target(with_optimizers=_is_fitting(binding)),
        live_weights=weights_to_fill(binding) if _is_hidden_from_user_code(binding) else [],
        defers_optimizers=not _is_fitting(binding),
    )
    return binding.engine.load(request).state


def _read_sharded_through_io(
    stock_load: Callable[..., Any],
    binding: TrainerBinding,
    backend: ShardedBackend,
    checkpoint_path: Any,
    weights_only: bool | None = None,
) -> dict[str, Any]:
    """Calls `_read_sharded` through any override of the IO, and adds the frozen weights that were left out."""
    read = partial(_read_sharded, stock_load, binding, backend)
    checkpoint = load_through_override(binding.io, read, checkpoint_path, weights_only)
    fine_tuning.supply_base(binding, checkpoint, checkpoint_path, is_on_all_ranks=True)
    return checkpoint


def _read_sharded(
    stock_load: Callable[..., Any],
    binding: TrainerBinding,
    backend: ShardedBackend,
    checkpoint_path: Any,
    weights_only: bool | None = None,
) -> dict[str, Any]:
    """Reads this rank's part of a checkpoint for a ModelParallel or FSDP model. All ranks call this together."""
    strategy = binding.strategy
    weights_only = weights_only_or_default(strategy, weights_only)
    binding.engine.wait()
    path, coordinator = locate(strategy.broadcast(checkpoint_path)), binding.coordinator()
    # A directory that this kind of strategy wrote without the plugin is verified here and then loaded by Lightning,
    # since only Lightning can restore its tensor subclasses bit for bit.
    if verify_stock_directory_together(path, coordinator, ["model" if isinstance(backend, FSDP1Backend) else WEIGHTS]):
        return _RestoredInPlace(stock_load(path, weights_only) if takes_weights_only(strategy) else stock_load(path))
    is_unseen = _is_hidden_from_user_code(binding)
    request = LoadRequest(
        path=path,
        coordinator=coordinator,
        role=backend.role(resumes_training=_is_fitting(binding)),
        weights_only=weights_only,
        target=backend.load_target(with_optimizers=_is_fitting(binding), is_unseen=is_unseen),
        memory_map=True,
        cuts_file=is_unseen,
        name_parameters=partial(_name_gathered_parameters, backend),
        live_weights=weights_to_fill(binding) if is_unseen else [],
        reads_own_shards=True,
    )
    result = binding.engine.load(request)
    if result.has_stages and WEIGHTS in result.state:
        optimizers, channel = result.state.get(OPTIMIZERS, []), coordinator.open("stages", path)
        keep_own_stage([result.state[WEIGHTS]], optimizers, weight_names_of(backend.model.module), channel)
    if not result.is_single_file:
        return result.state
    _name_gathered_parameters(backend, result.state, result.written_by_us)
    # Top-k will delete the file, so no tensor that training keeps may stay mapped to it. The backend copies the weights
    # and the optimizers' states, and all else is copied here.
    return {key: value if key in (WEIGHTS, OPTIMIZERS) else copy.deepcopy(value) for key, value in result.state.items()}


def _name_gathered_parameters(backend: ShardedBackend, checkpoint: Mapping[str, Any], written_by_us: bool) -> None:
    """Replaces parameter numbers with names in the optimizer states of a file that stock Lightning has gathered.

    When Lightning gathers, it numbers the parameters in the module's order, and not in the optimizer's order.
    """
    # ModelParallelStrategy's gather drops `_metadata`. FSDPStrategy assumes that every single file was gathered.
    was_gathered = isinstance(backend, FSDP1Backend) or not hasattr(checkpoint.get(WEIGHTS), "_metadata")
    if was_gathered and not written_by_us:
        for state in checkpoint.get(OPTIMIZERS, []):
            name_parameters(state, [plain_name(name) for name, _ in backend.model.module.named_parameters()])


def _load_sharded_in_place(
    stock_load: Callable[..., Any], binding: TrainerBinding, backend: ShardedBackend, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """Reads a checkpoint and loads it into the sharded model, as Lightning's `load_checkpoint` does."""
    checkpoint = _read_sharded_through_io(stock_load, binding, backend, *args, **kwargs)
    _apply_sharded(binding, backend, checkpoint, binding.trainer.lightning_module.strict_loading)
    return _RestoredInPlace((key, value) for key, value in checkpoint.items() if key not in (WEIGHTS, OPTIMIZERS))


def _apply_sharded(
    binding: TrainerBinding, backend: ShardedBackend, checkpoint: Mapping[str, Any], strict: bool
) -> None:
    """Loads the weights and the optimizers' states, since Lightning expects a sharding strategy to load both."""
    # An override may have copied a `_RestoredInPlace` into a plain dict, which then has no weights.
    if isinstance(checkpoint, _RestoredInPlace) or (WEIGHTS not in checkpoint and _has_load_override(binding)):
        forget_derived(backend.model.module)
        return
    source = _source(binding, strict)
    backend.load_weights(checkpoint[WEIGHTS], source)
    # Lightning raises its own error for a checkpoint that has only weights.
    if _is_fitting(binding) and OPTIMIZERS in checkpoint:
        backend.load_optimizers(checkpoint[OPTIMIZERS], checkpoint[WEIGHTS], source)


def _has_load_override(binding: TrainerBinding) -> bool:
    return is_overridden(binding.strategy, "load_checkpoint") or has_override(binding.io, "load_checkpoint")


def _is_hidden_from_user_code(binding: TrainerBinding) -> bool:
    """Returns whether no override or hook of the user's will be given the loaded checkpoint."""
    return not _has_load_override(binding) and is_hidden_from_hooks(binding)


def _source(binding: TrainerBinding, strict: bool) -> Source:
    return Source(path=binding.trainer.ckpt_path, weights_only=binding.run.weights_only, strict=strict)


def _is_fitting(binding: TrainerBinding) -> bool:
    return binding.trainer.state.fn == TrainerFn.FITTING
