"""DTensor: FSDP2, tensor parallelism, and both."""

import importlib
import itertools
import json
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.shard import Region, Shape, shape_of

_MODULE = "torch.distributed.tensor"

Allocate = Callable[[Shape, torch.dtype], torch.Tensor]


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get(_MODULE)
    return module is not None and isinstance(tensor, module.DTensor)


def local_tensor(tensor: Any) -> torch.Tensor:
    """The very object that holds the values. `to_local` would rebuild a wrapper around them."""
    local = tensor._local_tensor
    values: torch.Tensor = local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local
    return values


def local_references(tensor: Any) -> int:
    return sys.getrefcount(tensor._local_tensor)


def spec_of(tensor: Any) -> object:
    """Equal for DTensors that are sharded alike."""
    return tensor.shape, tensor.device_mesh, tensor.placements


def region_of(tensor: Any, key: str) -> Region | None:
    """The indices that this rank holds. None for a rank outside the mesh."""
    if tensor.device_mesh.get_coordinate() is None:
        return None
    region, expected = _region(tuple(tensor.shape), tensor.device_mesh, tensor.placements)
    local = local_tensor(tensor)
    if local.shape != expected and (local.numel() or 0 not in expected):
        raise CheckpointError(
            f"{key!r} has the local shape {tuple(local.shape)}, but its placements {tensor.placements} imply "
            f"{expected}. Split it as torch.chunk would, for instance with distribute_tensor."
        )
    return region


def is_partial(tensor: Any) -> bool:
    return is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements)


def reduction_of(tensor: Any, key: str) -> str:
    """How the ranks' terms of a Partial DTensor make up its value."""
    partials = {placement for placement in tensor.placements if placement.is_partial()}
    if len(partials) > 1 or any(type(partial) is not sys.modules[_MODULE].Partial for partial in partials):
        raise CheckpointError(f"{key!r} has the placements {tensor.placements}. Redistribute it to Replicate first.")
    return str(partials.pop().reduce_op)


def term_of(tensor: Any) -> str:
    """Which of a Partial DTensor's terms this rank holds, and of how many."""
    mesh, dims = tensor.device_mesh, [dim for dim, p in enumerate(tensor.placements) if p.is_partial()]
    return "".join(f"@{mesh.get_coordinate()[dim]}of{mesh.size(dim)}" for dim in dims)


def wrap_like(local: torch.Tensor, template: Any, shape: Shape, placements: Any = None) -> torch.Tensor:
    """A DTensor like the template that holds this very object, wrapper or not."""
    mesh, stride = template.device_mesh, torch.empty(shape, device="meta").stride()
    stand_in = torch.empty((), dtype=local.dtype, device=mesh.device_type).expand(local.shape)
    result: Any = sys.modules[_MODULE].DTensor.from_local(
        stand_in, mesh, placements or template.placements, shape=torch.Size(shape), stride=stride
    )
    # from_local moves the tensor to the mesh's device, but FSDP2's offloaded parameters live on the CPU.
    return type(result)(local, result._spec, requires_grad=False)  # type: ignore[no-any-return]


def empty_like(template: Any, dtype: torch.dtype, shape: Shape, on_host: Allocate | None) -> torch.Tensor:
    module, like = sys.modules[_MODULE], local_tensor(template)
    shared = [dim < template.ndim and size == template.shape[dim] for dim, size in enumerate(shape)]
    placements = [
        p if hasattr(p, "dim") and p.dim < len(shape) and shared[p.dim] else module.Replicate()
        for p in template.placements
    ]
    in_mesh = template.device_mesh.get_coordinate() is not None
    local_shape = _region(shape, template.device_mesh, tuple(placements))[1] if in_mesh else (0,)
    local = (
        on_host(local_shape, dtype)
        if on_host and like.is_cpu
        else torch.empty(local_shape, dtype=dtype, device=like.device)
    )
    return wrap_like(local, template, shape, placements)


def sharding_of(tensor: Any) -> str:
    """Its mesh and placements as JSON, which `template_for` reads."""
    return _sharding(tensor.device_mesh, tensor.placements)


@lru_cache(maxsize=256)
def _sharding(mesh: Any, placements: tuple[Any, ...]) -> str:
    resources: Any = getattr(sys.modules["torch.distributed.device_mesh"], "_mesh_resources", None)
    root = mesh._get_root_mesh() if hasattr(mesh, "_get_root_mesh") else resources.get_root_mesh(mesh)  # before 2.10
    ranks = root.mesh.flatten().tolist()
    fields = {
        "mesh": list(root.shape),
        "ranks": None if ranks == list(range(torch.distributed.get_world_size())) else ranks,
        "names": root.mesh_dim_names,
        "along": None if root == mesh else mesh.mesh_dim_names,
        "placements": [
            getattr(p, "reduce_op", None) or ([p.dim, getattr(p, "split_factor", 1)] if hasattr(p, "dim") else None)
            for p in placements
        ],
    }
    return json.dumps({name: value for name, value in fields.items() if value is not None}, separators=(",", ":"))


def is_on(sharding: str, root: Any) -> bool:
    """Whether this is the mesh that it was saved on."""
    fields = json.loads(sharding)
    return root is not None and (fields.get("mesh"), fields.get("names")) == (list(root.shape), _names(root))


def template_for(sharding: str, shape: Shape, device_type: str, meshes: list[Any]) -> torch.Tensor | None:
    """A DTensor without memory, sharded as a saved one was, if today's ranks allow that. All ranks must call this.

    It takes one of `meshes` that has the same names, or else adds one.
    """
    fields, module = json.loads(sharding), importlib.import_module(_MODULE)
    if "mesh" not in fields:
        return None
    names, world = fields.get("names"), torch.distributed.get_world_size()
    ranks = torch.tensor(fields.get("ranks", range(world)))
    if len(fields["mesh"]) > 1 and len(ranks) == torch.Size(fields["mesh"]).numel():
        ranks = ranks.view(fields["mesh"])
    root = next((m for m in meshes if _names(m) == names and (names or m.mesh.tolist() == ranks.tolist())), None)
    if root is None:
        if ranks.ndim != len(fields["mesh"]) or ranks.max() >= world:
            return None
        meshes.append(root := module.DeviceMesh(device_type, ranks, mesh_dim_names=names and tuple(names)))
    try:
        mesh = root[tuple(fields["along"])] if "along" in fields else root
    except (KeyError, RuntimeError):  # a flattened dimension that this run has not made
        return None
    placements = tuple(map(_placement, fields["placements"]))
    local_shape = (0,) if mesh.get_coordinate() is None else _region(shape, mesh, placements)[1]
    local, stride = torch.empty((), device=device_type).expand(local_shape), torch.empty(shape, device="meta").stride()
    template: torch.Tensor = module.DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)
    return template


def _names(mesh: Any) -> list[str] | None:
    return list(mesh.mesh_dim_names) if mesh.mesh_dim_names else None


def _placement(saved: Any) -> Any:
    types = sys.modules[f"{_MODULE}.placement_types"]
    if not isinstance(saved, list):
        return types.Partial(saved) if saved else types.Replicate()
    return types.Shard(saved[0]) if saved[1] == 1 else types._StridedShard(saved[0], split_factor=saved[1])


@lru_cache(maxsize=4096)
def _region(shape: Shape, mesh: Any, placements: tuple[Any, ...]) -> tuple[Region, Shape]:
    """The indices that this rank holds and their shape, found by letting torch shard a ruler.

    A DTensor's own chunk list assumes one box a rank, which is silently wrong for strided shards.
    """
    module = sys.modules[_MODULE]
    runs = []
    for dim, size in enumerate(shape):
        along = [p if getattr(p, "dim", None) == dim else module.Replicate() for p in placements]
        if all(placement.is_replicate() for placement in along):
            runs.append([range(size)] if size else [])
            continue
        ruler = torch.arange(size).view([size if other == dim else 1 for other in range(len(shape))])
        held = module.distribute_tensor(ruler, mesh, along, src_data_rank=None).to_local().flatten().tolist()
        firsts = [local for local, index in enumerate(held) if local == 0 or index != held[local - 1] + 1]
        runs.append([range(held[first], held[end - 1] + 1) for first, end in itertools.pairwise([*firsts, len(held)])])
    return runs, shape_of(runs)
