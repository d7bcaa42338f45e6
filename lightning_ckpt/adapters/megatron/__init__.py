"""Support for Megatron-Core.

This package holds all our uses of Megatron's names, and looks them up only if the program has imported Megatron.

- `model` finds the Megatron models in a module.
- `sharding` converts their sharded state dicts to boxes of global tensors, and `sharded_reading` converts them back.
- `slots` works out where the tensors that an optimizer steps lie in those global tensors.
- `optimizer` saves an optimizer's state in those terms, and `optimizer_loading` loads it.
- `shard_cache` keeps the shards that `sharding` and `optimizer` have worked out, for the next save.
- `structure` tells whether the models have changed since then.
- `hooks` brings the weights up to date before a save.
- `offloading` brings back parameter buffers that the program has freed.
- `rng` saves and restores the RNG tracker.
- `torch_dist` reads Megatron's own checkpoints.

The functions in this module are rank-local and run in the caller's thread.
"""

import functools
import importlib
import sys
from typing import Any

from lightning_ckpt.errors import moved

# `check_names` looks for these names, which are listed by their module under `megatron.core`.
_REQUIRED_NAMES = {
    "dist_checkpointing.mapping": (
        "ShardedBase",
        "ShardedTensor",
        "ShardedTensorFactory",
        "ShardedObject",
        "LocalNonpersistentObject",
    ),
    "distributed.data_parallel_base": ("_BaseDataParallel",),
    "distributed.distributed_data_parallel": ("DistributedDataParallel",),
    "optimizer.optimizer": ("MegatronOptimizer",),
    "optimizer.distrib_optimizer": (
        "DistributedOptimizer._get_model_param_range_map",
        "DistributedOptimizer._copy_main_params_to_param_buffer",
    ),
    "optimizer.cpu_offloading.hybrid_optimizer": ("HybridDeviceOptimizer._update_fp32_params_by_new_state",),
    "tensor_parallel.random": ("_CUDA_RNG_STATE_TRACKER", "get_cuda_rng_tracker"),
    "transformer.module": ("Float16Module",),
    "transformer.utils": ("sharded_state_dict_default",),
}


@functools.cache
def check_names() -> None:
    """Raises a `CheckpointError` if the installed Megatron lacks a name that we rely on.

    A class that had moved would otherwise go unrecognized, and be saved wrongly. This imports Megatron's modules, so
    call it only once a Megatron model has been found.
    """
    for module, names in _REQUIRED_NAMES.items():
        for name in names:
            try:
                functools.reduce(getattr, name.split("."), importlib.import_module(f"megatron.core.{module}"))
            except (ImportError, AttributeError) as error:
                raise moved("megatron-core", f"{module}.{name} is gone") from error


def loaded(module: str) -> Any:
    """Returns `megatron.core.<module>` if it has been imported, and otherwise None."""
    return sys.modules.get(f"megatron.core.{module}")


def is_a(value: object, module: str, name: str) -> bool:
    """Returns whether a value is an instance of `megatron.core.<module>.<name>`, without importing that module."""
    cls = getattr(loaded(module), name, None)
    return cls is not None and isinstance(value, cls)
