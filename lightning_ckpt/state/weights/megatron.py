"""Implements `load_weights` for a Megatron model that this package has saved, on any parallel layout."""

import torch.distributed as dist
from torch import nn

from lightning_ckpt.adapters.megatron.model import find_models
from lightning_ckpt.adapters.megatron.sharding import model_prefix
from lightning_ckpt.engine.contents import open_contents
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.keys import WEIGHTS
from lightning_ckpt.shard import StoredTensor
from lightning_ckpt.state import megatron_loading
from lightning_ckpt.state.megatron import MegatronBackend
from lightning_ckpt.state.model import LiveModel, Topology
from lightning_ckpt.storage import StoragePath


def load_megatron_weights(
    holder: nn.Module, path: StoragePath, coordinator: Coordinator, *, strip_prefix: str, strict: bool
) -> None:
    """Fills the Megatron models in a module. All ranks call this together.

    If the checkpoint and the module both have a single model, the attribute that holds it may have been renamed.
    """
    models = find_models(holder)

    def stored_weights() -> dict[str, StoredTensor]:
        with open_contents(path) as contents:  # The stored tensors reopen their files when they are read.
            roots = {key.partition(".")[0] for key in contents.scattered}
            if not roots:
                raise CheckpointError(
                    f"{path} holds no Megatron model that lightning_ckpt has saved. Load it as it was saved."
                )
            root = f"{contents.weights_key() if len(roots) > 1 else min(roots)}."
            named = {
                key.removeprefix(root): item.tensor for key, item in contents.items().items() if key.startswith(root)
            }
            saved_prefix = model_prefix([key.removeprefix(root) for key in contents.scattered if key.startswith(root)])
        prefixes = {model.prefix for model in models}
        old, new = (saved_prefix, min(prefixes)) if len(prefixes) == 1 and not strip_prefix else (strip_prefix, "")
        if old == new:
            return named
        return {new + name.removeprefix(old): tensor for name, tensor in named.items() if name.startswith(old)}

    weights = coordinator.open("weights", path).all_ok("open", stored_weights)
    topology = Topology(rank=dist.get_rank(), world_size=dist.get_world_size(), device_type="cpu", mesh=None)
    model = LiveModel(module=holder, wrapped=holder, optimizers=[], topology=topology)
    backend = MegatronBackend(model, None, models=models, frozen_keys=frozenset())  # type: ignore[arg-type]  # Only saves use an engine.
    checkpoint = megatron_loading.LazyCheckpoint({WEIGHTS: weights}, path=path, weights_only=None)
    megatron_loading.load_weights(backend, checkpoint, strict=strict, coordinator=coordinator)
    megatron_loading.warn_of_old_masters(backend, path)
