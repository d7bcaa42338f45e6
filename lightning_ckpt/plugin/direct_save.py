"""Saves that may come from only some ranks, because a user calls the strategy directly or through an override.

They behave as in stock Lightning: rank 0 writes, unless the state is sharded. Trainer and Fabric share these functions,
which run in the training thread.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_ckpt.engine.requests import SaveRequest
from lightning_ckpt.engine.split import find_tensors
from lightning_ckpt.plugin.binding import Binding
from lightning_ckpt.plugin.io import has_override, wants_background
from lightning_ckpt.shard import Address
from lightning_ckpt.storage import locate


def save_directly(
    binding: Binding,
    checkpoint: dict[str, Any],
    filepath: Any,
    storage_options: Any = None,
    *,
    weight_keys: Address = ("state_dict",),
) -> None:
    """Saves on rank 0, and does nothing elsewhere. If the state is sharded, all ranks must call it, and all write."""
    if not binding.strategy.is_global_zero and binding.engine.coordinator_for(find_tensors(checkpoint)).size == 1:
        return
    if has_override(binding.io, "save_checkpoint"):
        binding.io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)
        return
    background = wants_background(storage_options)
    binding.engine.save(
        SaveRequest(state=checkpoint, path=locate(filepath), background=background, weight_keys=weight_keys)
    )


def finish_together(binding: Binding, path: object, save: Callable[[], object]) -> None:
    """Runs an override's save and waits for it. If it fails on any rank, all raise. All ranks call this together."""
    coordinator = binding.coordinator()
    with ExitStack() as short_waits:

        def save_and_wait() -> None:
            try:
                binding.engine.wait()
                save()
                binding.engine.wait()
            except Exception:
                # The other ranks may be stuck in a collective of the override's, so wait only briefly for them.
                short_waits.enter_context(coordinator.hurried())
                raise

        coordinator.open("override", path).all_ok("save", save_and_wait)
