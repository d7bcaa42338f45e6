"""DTensor: FSDP2, tensor parallelism, and both."""

import itertools
import sys
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.shard import Shape, Shard

_MODULE = "torch.distributed.tensor"


class _Run(NamedTuple):
    """Neighbouring indices along one dimension that are neighbours in the local tensor too."""

    start: int
    local_start: int
    length: int


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get(_MODULE)
    return module is not None and isinstance(tensor, module.DTensor)


def local_tensor(tensor: Any) -> torch.Tensor:
    """The very object that holds the values. `to_local` would rebuild a wrapper around them."""
    local = tensor._local_tensor
    values: torch.Tensor = local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local
    return values


def shards_of(tensor: Any, local: torch.Tensor, key: str) -> list[Shard]:
    if any(placement.is_partial() for placement in tensor.placements):
        raise CheckpointError(
            f"{key!r} is a Partial DTensor, whose value no rank holds. Redistribute it to Shard or Replicate first."
        )
    if tensor.device_mesh.get_coordinate() is None:
        return []
    runs = _runs(tuple(tensor.shape), tensor.device_mesh, tensor.placements)
    expected = tuple(sum(run.length for run in dim_runs) for dim_runs in runs)
    if tuple(local.shape) != expected and (local.numel() or 0 not in expected):
        raise CheckpointError(
            f"{key!r} has the local shape {tuple(local.shape)}, but its placements {tensor.placements} imply "
            f"{expected}. Split it as torch.chunk would, for instance with distribute_tensor."
        )
    shards = []
    for box in itertools.product(*runs):
        values = local
        for dim, run in enumerate(box):
            if run.length != expected[dim]:
                values = values.narrow(dim, run.local_start, run.length)
        shards.append(Shard(tuple(run.start for run in box), values))
    return shards


def empty_like(template: Any, dtype: torch.dtype, shape: Shape) -> torch.Tensor:
    module, like = sys.modules[_MODULE], local_tensor(template)
    shared = [dim < template.ndim and size == template.shape[dim] for dim, size in enumerate(shape)]
    placements = [
        module.Replicate() if hasattr(p, "dim") and not (p.dim < len(shape) and shared[p.dim]) else p
        for p in template.placements
    ]
    in_mesh = template.device_mesh.get_coordinate() is not None
    local_shape = [like.shape[dim] if shared[dim] else size for dim, size in enumerate(shape)] if in_mesh else [0]
    local = torch.empty(local_shape, dtype=dtype, device=like.device)
    stride = torch.empty(shape, device="meta").stride()
    result: Any = module.DTensor.from_local(
        local, template.device_mesh, placements, shape=torch.Size(shape), stride=stride
    )
    # from_local moves the tensor to the mesh's device, but FSDP2's offloaded parameters live on the CPU.
    placed: torch.Tensor = result if result.device == like.device else result.to(like.device)
    return placed


@lru_cache(maxsize=4096)
def _runs(shape: Shape, mesh: Any, placements: tuple[Any, ...]) -> list[list[_Run]]:
    """The indices that this rank holds along each dimension, found by letting torch shard a ruler.

    A DTensor's own chunk list assumes one box a rank, which is silently wrong for strided shards.
    """
    module = sys.modules[_MODULE]
    runs = []
    for dim, size in enumerate(shape):
        along = [p if getattr(p, "dim", None) == dim else module.Replicate() for p in placements]
        if all(placement.is_replicate() for placement in along):
            runs.append([_Run(0, 0, size)] if size else [])
            continue
        ruler = torch.arange(size).view([size if other == dim else 1 for other in range(len(shape))])
        held = module.distribute_tensor(ruler, mesh, along, src_data_rank=None).to_local().flatten().tolist()
        firsts = [local for local, index in enumerate(held) if local == 0 or index != held[local - 1] + 1]
        runs.append([_Run(held[first], first, end - first) for first, end in itertools.pairwise([*firsts, len(held)])])
    return runs
