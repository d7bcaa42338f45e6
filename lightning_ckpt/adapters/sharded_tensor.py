"""torch's ShardedTensor, in which FSDP1 hands out its state."""

import dataclasses
import sys
from typing import Any

import torch

from lightning_ckpt.shard import Shape

_MODULE = "torch.distributed._shard.sharded_tensor"


def is_sharded_tensor(tensor: object) -> bool:
    module = sys.modules.get(_MODULE)
    return module is not None and isinstance(tensor, module.ShardedTensor)


def local_parts(tensor: Any) -> list[tuple[Shape, torch.Tensor]]:
    return [(tuple(shard.metadata.shard_offsets), shard.tensor) for shard in tensor.local_shards()]


def empty_like(template: Any, dtype: torch.dtype) -> torch.Tensor:
    module, metadata = sys.modules[_MODULE], template.metadata()
    shards = [module.Shard(torch.empty_like(s.tensor, dtype=dtype), s.metadata) for s in template.local_shards()]
    properties = dataclasses.replace(metadata.tensor_properties, dtype=dtype, requires_grad=False)
    result: torch.Tensor = module.ShardedTensor._init_from_local_shards_and_global_metadata(
        shards, dataclasses.replace(metadata, tensor_properties=properties), template._process_group
    )
    return result
