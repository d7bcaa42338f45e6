"""Megatron-Core. This package holds all our uses of its names, and looks them up only if it is imported already."""

import functools
import importlib
import sys
from typing import Any

from lightning_ckpt.errors import moved

_NAMES = {
    "dist_checkpointing.mapping": "ShardedBase ShardedTensor ShardedTensorFactory ShardedObject "
    "LocalNonpersistentObject",
    "distributed.data_parallel_base": "_BaseDataParallel",
    "distributed.distributed_data_parallel": "DistributedDataParallel.disable_forward_pre_hook",
    "optimizer.optimizer": "MegatronOptimizer",
    "optimizer.distrib_optimizer": "DistributedOptimizer._get_model_param_range_map "
    "DistributedOptimizer._copy_main_params_to_param_buffer",
    "optimizer.cpu_offloading.hybrid_optimizer": "HybridDeviceOptimizer._update_fp32_params_by_new_state",
    "tensor_parallel.random": "_CUDA_RNG_STATE_TRACKER get_cuda_rng_tracker",
    "transformer.module": "Float16Module",
    "transformer.utils": "sharded_state_dict_default",
}


@functools.cache
def check_names() -> None:
    """Once a Megatron model has turned up. A class that had moved would go unrecognized, and be saved wrongly."""
    for module, names in _NAMES.items():
        for name in names.split():
            try:
                functools.reduce(getattr, name.split("."), importlib.import_module(f"megatron.core.{module}"))
            except (ImportError, AttributeError) as error:
                raise moved("megatron-core", f"{module}.{name} is gone") from error


def loaded(module: str) -> Any:
    """A module of megatron.core, or None."""
    return sys.modules.get(f"megatron.core.{module}")


def is_a(value: object, module: str, name: str) -> bool:
    kind = getattr(loaded(module), name, None)
    return kind is not None and isinstance(value, kind)
