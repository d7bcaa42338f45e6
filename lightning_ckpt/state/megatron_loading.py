"""Reads a checkpoint's sharded tensors into Megatron's models and optimizers, on any parallel layout.

The tensors stay on disk until then, because Lightning loads a checkpoint before the optimizers exist.
"""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_ckpt.adapters.megatron import hooks, offloading, rng
from lightning_ckpt.adapters.megatron.optimizer import SHARDED
from lightning_ckpt.adapters.megatron.optimizer_loading import OptimizerLoad
from lightning_ckpt.adapters.megatron.sharded_reading import ShardedStateReader
from lightning_ckpt.adapters.megatron.sharding import is_weight, leaves
from lightning_ckpt.adapters.megatron.slots import find_optimizers, inner_of
from lightning_ckpt.adapters.megatron.torch_dist import TorchDist, check_masters
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.verification import reading
from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError, StoreError, misfit
from lightning_ckpt.shard import StoredTensor
from lightning_ckpt.state.exact_state import loading_weights
from lightning_ckpt.state.megatron import RNG_TRACKER, MegatronBackend
from lightning_ckpt.storage import StoragePath


class LazyCheckpoint(dict[str, Any]):
    """A checkpoint whose sharded tensors are still on disk.

    Attributes:
        weights_only: As for `torch.load`. It applies to the pickled objects that are stored among those tensors.
        torch_dist: The source, if Megatron wrote the checkpoint in its own format.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        *,
        path: StoragePath,
        weights_only: bool | None,
        torch_dist: TorchDist | None = None,
    ) -> None:
        super().__init__(state)
        self.path, self.weights_only, self.torch_dist = path, weights_only, torch_dist

    @property
    def metadata(self) -> dict[str, Any] | None:
        """What Megatron's `sharded_state_dict` must be given to describe this checkpoint's layout."""
        return self.torch_dist.metadata if self.torch_dist else None

    @contextmanager
    def being_read(self, into: str) -> Iterator[None]:
        """Closes the files after the block, and reports its errors as a mismatch with `into`, such as "the model"."""
        try:
            with fitting(self.path, into):
                yield
        finally:
            for source in {value.source for _, value in leaves(self) if isinstance(value, StoredTensor)}:
                source.close()


@contextmanager
def fitting(path: StoragePath, into: str) -> Iterator[None]:
    """Reports the block's errors as a mismatch between the checkpoint and `into`, except damage and store errors."""
    try:
        yield
    except (CorruptCheckpointError, StoreError):
        raise
    except CheckpointError as error:
        raise misfit(path, into, error) from error


def refuse_unused(path: StoragePath, unused_by_rank: list[list[str]]) -> None:
    """Raises if a stored weight was used by no rank. A pipeline stage uses only the weights of its layers."""
    if unused := set.intersection(*map(set, unused_by_rank)):
        raise misfit(path, "the model", f"no rank's model has {sorted(unused)[:8]}")


def load_weights(
    backend: MegatronBackend, checkpoint: LazyCheckpoint, *, strict: bool, coordinator: Coordinator
) -> None:
    """Reads this rank's weights, and copies them in once all ranks have read theirs. All ranks call this together."""
    with hooks.replacing_weights(backend.ddp_chunks()):
        _load_weights(backend, checkpoint, strict, coordinator)


def _load_weights(backend: MegatronBackend, checkpoint: LazyCheckpoint, strict: bool, coordinator: Coordinator) -> None:
    module, saved = backend.model.module, checkpoint["state_dict"]
    live_outside = backend.outside_models(module.state_dict())
    outside = OrderedDict(
        (key, value) for key, value in saved.items() if key in live_outside and not isinstance(value, StoredTensor)
    )
    vars(outside).update(getattr(saved, "__dict__", {}))  # `_metadata` holds the modules' versions.
    stored = {
        key: StoredTensor.of(value)
        for key, value in saved.items()
        if key not in outside and isinstance(value, StoredTensor | torch.Tensor)
    }
    reader = ShardedStateReader(stored, checkpoint.weights_only)
    model_states: list[dict[str, Any]] = []

    def read_and_list_unused() -> list[str]:
        with checkpoint.being_read(into="the model"):
            backend.refuse_freed_weights()
            for model in backend.models:
                model_states.append(reader.rebuild(model.sharded_state_dict(checkpoint.metadata), model.prefix))
            outside.update(reader.rebuild({key: live for key, live in live_outside.items() if key not in outside}, ""))
            if strict and reader.missing:
                raise CheckpointError(f"it lacks {sorted(reader.missing)[:8]}")
        return [key for key in saved.keys() - outside.keys() - reader.used if strict and is_weight(key)]

    with reading(checkpoint.path, coordinator) as channel:
        channel.agree("load", read_and_list_unused, partial(refuse_unused, checkpoint.path))
    with loading_weights(module):
        if outside:
            module.load_state_dict(outside, strict=False)
        for model, state in zip(backend.models, model_states, strict=True):
            model.module.load_state_dict(state, strict=strict)


def warn_of_old_masters(backend: MegatronBackend, path: StoragePath) -> None:
    """Warns if weights were loaded without their optimizer, whose master weights still have the old values."""
    if any(hasattr(weight, "main_param") for model in backend.models for weight in model.module.parameters()):
        warnings.warn(
            f"lightning_ckpt: the weights from {path} have been loaded without their optimizer, whose next step would "
            "bring the old ones back. Call its reload_model_params() before you train.",
            stacklevel=1,
        )


def load_optimizers(
    backend: MegatronBackend, checkpoint: LazyCheckpoint, *, strict: bool, coordinator: Coordinator
) -> None:
    """Reads this rank's optimizer state, and applies it once all ranks have read. All ranks call this together."""
    optimizers, states = backend.model.optimizers, checkpoint["optimizer_states"]

    def read() -> list[Callable[[], None]]:
        with checkpoint.being_read(into="the optimizers"):
            pairs = zip(optimizers, states, strict=False)
            return [step for pair in pairs for step in _read_optimizer(backend, checkpoint, *pair, strict=strict)]

    # Float32 parameters serve as their master weights, so this load writes to them.
    with offloading.resident(backend.ddp_chunks(), "write"):
        with reading(checkpoint.path, coordinator) as channel:
            steps = channel.all_ok("load", read)
        for step in steps:
            step()
        for link in find_optimizers(optimizers[len(states) :]):
            # This optimizer has no saved state, and its master weights predate the load.
            if inner_of(link) is not None:
                link.reload_model_params()


def _read_optimizer(
    backend: MegatronBackend, checkpoint: LazyCheckpoint, optimizer: Optimizer, saved: dict[str, Any], *, strict: bool
) -> list[Callable[[], None]]:
    """Reads one optimizer's state, and returns the steps that put it in place."""
    if SHARDED not in saved:
        return [partial(optimizer.load_state_dict, saved)]
    links, torch_dist = backend.sharded_optimizers_in(optimizer), checkpoint.torch_dist
    parameter_map = backend.parameter_map(checkpoint.metadata)
    load = OptimizerLoad(links, parameter_map, saved, strict, torch_dist.locator(links) if torch_dist else None)
    if torch_dist:
        check_masters(load)
    if streams := rng.read_rng(saved.get(RNG_TRACKER, {})):
        return [load.apply, partial(rng.restore_rng, streams)]
    if saved.get(RNG_TRACKER):
        backend.engine.announce("lightning_ckpt: the parallel layout is new, so Megatron's RNG tracker starts anew.")
    return [load.apply]
