"""Support for torch's ShardedTensor, in which FSDP1 hands out its sharded state.

Megatron's class of the same name is unrelated. Everything here is rank-local and runs in the caller's thread.
"""

import dataclasses
import sys
from typing import Any

import torch

from lightning_ckpt.shard import Shape

_MODULE = "torch.distributed._shard.sharded_tensor"


def is_sharded_tensor(tensor: object) -> bool:
    """Returns whether the value is a ShardedTensor, without importing the package that defines that class."""
    module = sys.modules.get(_MODULE)
    return module is not None and isinstance(tensor, module.ShardedTensor)


def local_parts(tensor: Any) -> list[tuple[Shape, torch.Tensor]]:
    """Returns the global offset and the values of each shard that this rank holds."""
    return [(tuple(shard.metadata.shard_offsets), shard.tensor) for shard in tensor.local_shards()]


def empty_like(template: Any, dtype: torch.dtype) -> torch.Tensor:
    """Allocates an uninitialized ShardedTensor with the template's shape and shards, and this dtype."""
    module, metadata = sys.modules[_MODULE], template.metadata()
    shards = [
        module.Shard(torch.empty_like(shard.tensor, dtype=dtype), shard.metadata) for shard in template.local_shards()
    ]
    properties = dataclasses.replace(metadata.tensor_properties, dtype=dtype, requires_grad=False)
    result: torch.Tensor = module.ShardedTensor._init_from_local_shards_and_global_metadata(
        shards, dataclasses.replace(metadata, tensor_properties=properties), template._process_group
    )
    return result
