"""Turns a Trainer's save into a request. These replacements run in the training thread.

`trainer.save_checkpoint` leads through `dump_checkpoint`, which collects the state, to `strategy.save_checkpoint`.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from lightning.pytorch.core.optimizer import LightningOptimizer
from torch.optim import Optimizer

from lightning_ckpt.engine.coordinator import LOCAL
from lightning_ckpt.engine.rank_state import gather_rank_states
from lightning_ckpt.engine.requests import SaveRequest
from lightning_ckpt.engine.signals import handlers_deferred
from lightning_ckpt.engine.staging import LateCopy
from lightning_ckpt.formats.keys import RANKS
from lightning_ckpt.plugin import costs, fine_tuning, interruption
from lightning_ckpt.plugin.binding import PendingSave, TrainerBinding
from lightning_ckpt.plugin.collectives import RefuseCollectives, count_so_far
from lightning_ckpt.plugin.compat import is_a
from lightning_ckpt.plugin.direct_save import finish_together, save_directly
from lightning_ckpt.plugin.io import has_override, wants_background
from lightning_ckpt.plugin.model_checkpoint import RoutineSave
from lightning_ckpt.plugin.patches import Feature
from lightning_ckpt.plugin.patching import Original
from lightning_ckpt.plugin.resume.checkpoint import encode_record
from lightning_ckpt.state.late_copy import offering
from lightning_ckpt.state.live_tensors import LiveTensors
from lightning_ckpt.state.model_records import add_records
from lightning_ckpt.state.sharded import ShardedBackend
from lightning_ckpt.storage import locate


def save_on_all_ranks(original: Original, binding: TrainerBinding, filepath: Any, *args: Any, **kwargs: Any) -> None:
    """Replaces `trainer.save_checkpoint`, which all ranks call."""
    if binding.alone and not interruption.can_save_alone(binding):
        return
    start, earlier_save = time.monotonic(), binding.engine.latest_save

    def announce_and_call(path: object, save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Calls `save`, having announced that all ranks will call the strategy together, for `path` if given."""
        nonlocal start
        with binding.saving_on_all_ranks(pending := PendingSave(stage="announced", path=path)):
            binding.finish_late_copy()
            save(*args, **kwargs)
        _confirm_late_copy(binding)
        if (handle := pending.handle) is not None:
            handle.stall_seconds, start = time.monotonic() - start, time.monotonic()
            handle.on_done(partial(costs.report, binding, handle))

    binding.first_step = None  # This save allocates the buffer, so there is no need to prepare one.
    with handlers_deferred():
        binding.coordinator()  # Connecting is a collective, so it must not be left to a hook on one rank.
        with binding.backend().settled_weights():
            # An override may call `super()` several times, each time on all ranks. It may also skip `super()` and call
            # the strategy itself. So both the override and each `super()` call are announced.
            lightnings_save = partial(announce_and_call, None, original.stock)
            announce_and_call(filepath, partial(original.call_with_base, lightnings_save), filepath, *args, **kwargs)
    if binding.engine.latest_save is earlier_save:
        binding.warn_of_bypass()


def dump_checkpoint(original: Original, binding: TrainerBinding, *args: Any, **kwargs: Any) -> Any:
    """Replaces the connector's `dump_checkpoint`. Once the hooks have run, the strategy may take the pending save."""
    pending = binding.pending_save
    # This call is not part of the Trainer's save. It may come from a hook, for example.
    if pending is None or pending.stage not in ("announced", "ready"):
        return original(*args, **kwargs)
    pending.stage = "collecting"
    count_before = count_so_far()
    pending.collectives.start()
    with RefuseCollectives() if binding.alone else nullcontext():  # type: ignore[no-untyped-call]
        checkpoint = original(*args, **kwargs)
    pending.collectives.stop()
    binding.collects_together |= count_so_far() != count_before
    pending.stage, pending.is_resumable = "ready", not (args[0] if args else kwargs.get("weights_only"))
    return checkpoint


def collect_weights(original: Original, binding: TrainerBinding, *args: Any, **kwargs: Any) -> Any:
    """Replaces `strategy.lightning_module_state_dict`. All ranks must call it if the model is sharded."""
    backend = binding.backend()

    def collect(default: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return backend.collect_weights(default=partial(default, *args, **kwargs))

    return _collect(original, binding, backend, collect, args, kwargs)


def collect_optimizer(original: Original, binding: TrainerBinding, *args: Any, **kwargs: Any) -> Any:
    """Replaces `strategy.optimizer_state`. All ranks must call it if the model is sharded."""
    backend = binding.backend()
    coordinator = binding.coordinator() if binding.pending_save else LOCAL

    def collect(default: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        inner = optimizer.optimizer if is_a(optimizer, LightningOptimizer) else optimizer
        default = partial(default, optimizer, *args, **kwargs)
        return backend.collect_optimizer(inner, default=default, coordinator=coordinator)

    return _collect(original, binding, backend, collect, args, kwargs)


def _collect(
    original: Original, binding: TrainerBinding, backend: object, collect: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Calls `collect`, and passes it the method to use by default.

    For a sharded model, `collect` runs inside any overrides, in the place of Lightning's method. For any other model,
    the overrides are part of the default.
    """
    with binding.pending_save.collectives.not_counted() if binding.pending_save else nullcontext():
        if isinstance(backend, ShardedBackend):
            return binding.call_strategy(original, partial(collect, original.stock), *args, **kwargs)
        return collect(original, *args, **kwargs)


def save_checkpoint(original: Original, binding: TrainerBinding, checkpoint: Any, *args: Any, **kwargs: Any) -> None:
    """Replaces `strategy.save_checkpoint`. The Trainer calls it on all ranks, but users may call it on one rank."""
    ours, path = partial(save_directly, binding), args[0] if args else kwargs.get("filepath")
    save_via_overrides = partial(binding.call_strategy, original, ours, checkpoint, *args, **kwargs)
    pending = binding.take_pending_save(path)
    if pending is None:
        save_via_overrides()
        return
    needs_base = fine_tuning.will_leave_out(binding, path)
    add_records(checkpoint, {"state_dict": binding.trainer.lightning_module}, needs_base=needs_base)
    fine_tuning.leave_out_frozen(binding, checkpoint, path)
    if original.is_overridden or has_override(binding.io, "save_checkpoint"):
        _save_through_override(binding, pending, checkpoint, path, save_via_overrides)
    else:
        _save_together(binding, pending, checkpoint, *args, **kwargs)


def _save_together(
    binding: TrainerBinding, pending: PendingSave, checkpoint: Any, filepath: Any, storage_options: Any = None
) -> None:
    """Hands the engine a save that all ranks are making, and that no override takes part in."""
    coordinator, background = binding.coordinator(), wants_background(storage_options)
    if coordinator.size == 1 and not binding.strategy.is_global_zero:
        return  # The process group is gone, and rank 0 saves by itself.
    live = live_tensors_of(binding, pending)
    with _late_copy(binding) if background else nullcontext() as late_copy:
        request = SaveRequest(
            state=checkpoint,
            path=locate(filepath),
            coordinator=coordinator,
            background=background,
            replicated=binding.backend().replicated_addresses,
            live=live,
            late_copy=late_copy,
            rank_state=_record_encoder(binding, pending),
            varying_text=storage_options.varying_text if isinstance(storage_options, RoutineSave) else None,
        )
        pending.handle = binding.engine.save(request)


def live_tensors_of(binding: TrainerBinding, pending: PendingSave) -> LiveTensors:
    """Returns what the save must know to compare the ranks' states. All ranks call this together."""
    trainer, backend = binding.trainer, binding.backend()
    ungathered: dict[str, Any] = {}
    if (weights := backend.ungathered_weights()) is not None:
        ungathered["state_dict"] = weights
        if pending.is_resumable:
            states = [
                backend.ungathered_optimizer(optimizer, binding.coordinator()) for optimizer in trainer.optimizers
            ]
            ungathered["optimizer_states"] = states
    # Only rank 0's scores and paths describe the files that exist.
    from_rank_zero = {("callbacks", str(callback.state_key)) for callback in trainer.checkpoint_callbacks}
    collectives = pending.collectives
    if collectives.were_called:
        binding.say_once(
            "collectives",
            "a callback or a hook calls a collective while a checkpoint is collected. So the entries that such code "
            "adds are taken from rank 0 alone, as in Lightning.",
        )
    return LiveTensors(
        [backend.model],
        {"state_dict": backend.model.module},
        parallel_layout=backend.model.topology.parallel_layout,
        ungathered=ungathered,
        sections_before_hooks=collectives.sections_before_hooks,
        is_compared=lambda section: section not in from_rank_zero and not collectives.may_have_made(section[0]),
    )


@contextmanager
def _late_copy(binding: TrainerBinding) -> Iterator[LateCopy | None]:
    """Lets the save in the block copy the optimizers' state late, and protects that state until it is copied."""
    if not (binding.engine.allows_background and binding.supports(Feature.LATE_COPY)):
        yield None
        return
    with offering(binding.trainer.optimizers, binding.engine) as late:
        yield late.copy
    binding.late_optimizers = late


def _confirm_late_copy(binding: TrainerBinding) -> None:
    """Checks that the late copy is safe, and logs the reason if it is not.

    It must run after Lightning has dropped the checkpoint's dict, since that dict refers to the optimizers' state.
    """
    if (late := binding.late_optimizers) is not None:
        late.confirm()
        if late.obstacle:
            binding.say_once("late copy", f"optimizer state is copied before a save returns, since {late.obstacle}.")


def _save_through_override(
    binding: TrainerBinding, pending: PendingSave, checkpoint: Any, path: Any, save: Callable[[], object]
) -> None:
    """Saves through an override of the strategy's or the IO's `save_checkpoint`. All ranks call this together.

    The override may call `super()` on rank 0 alone, change the path, or use the file at once. So the other ranks'
    resume records and rank-local state are gathered into the checkpoint first, and an unsharded save blocks.
    """
    engine = binding.engine
    if encode := _record_encoder(binding, pending):

        def encode_once_idle() -> bytes | None:
            engine.wait()
            return encode()

        if records := gather_rank_states(binding.coordinator().open("records", path), encode_once_idle):
            checkpoint[RANKS] = records
    earlier_save = engine.latest_save
    backend = binding.backend()
    if backend.is_sharded and not (isinstance(backend, ShardedBackend) and backend.gathers):
        save()  # All ranks reach the engine, which raises any failure on all of them.
    else:
        live = live_tensors_of(binding, pending)
        request = SaveRequest(state=checkpoint, path=locate(path or ""), coordinator=binding.coordinator(), live=live)
        checkpoint.update(engine.gather_overlays(request))
        finish_together(binding, path, save)
    if engine.latest_save is not earlier_save:
        pending.handle = engine.latest_save


def _record_encoder(binding: TrainerBinding, pending: PendingSave) -> Callable[[], bytes | None] | None:
    """Returns a function that encodes this rank's record for an exact resume, or None if the save needs no record."""
    return partial(encode_record, binding.recorder) if binding.recorder and pending.is_resumable else None
