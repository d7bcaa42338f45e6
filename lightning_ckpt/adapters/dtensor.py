"""Support for DTensors, which FSDP2 and tensor parallelism use.

Everything here runs in the caller's thread. All of it is rank-local except `template_for`, which may create a mesh.
"""

import importlib
import itertools
import json
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import torch

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.shard import Region, Shape, shape_of

_MODULE = "torch.distributed.tensor"

# Returns an uninitialized tensor of this shape and dtype.
Allocate = Callable[[Shape, torch.dtype], torch.Tensor]


def is_dtensor(tensor: object) -> bool:
    """Returns whether the value is a DTensor, without importing torch's DTensor package."""
    module = sys.modules.get(_MODULE)
    return module is not None and isinstance(tensor, module.DTensor)


def local_tensor(tensor: Any) -> torch.Tensor:
    """Returns the object that holds this rank's values, after waiting for any collective that is still producing them.

    `DTensor.to_local` is avoided, because it would build a new wrapper around the values.
    """
    local = tensor._local_tensor
    values: torch.Tensor = local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local
    return values


def spec_of(tensor: Any) -> object:
    """Returns a value that is equal for DTensors with the same global shape, mesh and placements."""
    return tensor.shape, tensor.device_mesh, tensor.placements


def region_of(tensor: Any, key: str) -> Region | None:
    """Returns the global indices that this rank holds, or None if the rank is outside the tensor's mesh.

    Raises:
        CheckpointError: The local tensor does not have the shape that the placements imply. The error names `key`.
    """
    if tensor.device_mesh.get_coordinate() is None:
        return None
    region, expected = _region_and_local_shape(tuple(tensor.shape), tensor.device_mesh, tensor.placements)
    local = local_tensor(tensor)
    # An empty shard holds no values that could be misplaced, so any empty shape will do for it.
    if local.shape != expected and (local.numel() or 0 not in expected):
        raise CheckpointError(
            f"{key!r} has the local shape {tuple(local.shape)}, but its placements {tensor.placements} imply "
            f"{expected}. Split it as torch.chunk would, for instance with distribute_tensor."
        )
    return region


def is_partial(tensor: Any) -> bool:
    """Returns whether the value is a DTensor with a `Partial` placement, so each rank holds a term of a reduction."""
    return is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements)


def reduction_of(tensor: Any, key: str) -> str:
    """Returns the name of the reduction, such as "sum", that makes a Partial DTensor's value from the ranks' terms.

    Raises:
        CheckpointError: The tensor mixes reductions, or uses a subclass of `Partial`, as the result of a norm does. The
            error names `key`.
    """
    partials = {placement for placement in tensor.placements if placement.is_partial()}
    if len(partials) > 1 or any(type(partial) is not sys.modules[_MODULE].Partial for partial in partials):
        raise CheckpointError(f"{key!r} has the placements {tensor.placements}. Redistribute it to Replicate first.")
    return str(partials.pop().reduce_op)


def term_of(tensor: Any) -> str:
    """Returns a label such as "@1of2" for the term that this rank holds. It is empty unless the DTensor is Partial."""
    mesh = tensor.device_mesh
    partial_dims = [mesh_dim for mesh_dim, placement in enumerate(tensor.placements) if placement.is_partial()]
    return "".join(f"@{mesh.get_coordinate()[mesh_dim]}of{mesh.size(mesh_dim)}" for mesh_dim in partial_dims)


def wrap_like(local: torch.Tensor, template: Any, shape: Shape, placements: Any = None) -> torch.Tensor:
    """Builds a DTensor on the template's mesh around `local`, which is neither copied nor moved.

    Args:
        local: This rank's part. It may be a wrapper tensor.
        template: The DTensor whose mesh is used.
        shape: The global shape.
        placements: The placements, by default the template's.
    """
    return _wrap(local, template.device_mesh, shape, placements or template.placements)


def _wrap(local: torch.Tensor, mesh: Any, shape: Shape, placements: Any) -> torch.Tensor:
    stride = torch.empty(shape, device="meta").stride()
    # `from_local` moves its argument to the mesh's device, but FSDP2's offloaded parameters live on the CPU. So it
    # gets a one-element stand-in, and only the spec of its result is used.
    stand_in = torch.empty((), dtype=local.dtype, device=mesh.device_type).expand(local.shape)
    with_spec: Any = sys.modules[_MODULE].DTensor.from_local(
        stand_in, mesh, placements, shape=torch.Size(shape), stride=stride
    )
    return type(with_spec)(local, with_spec._spec, requires_grad=False)  # type: ignore[no-any-return]


def empty_like(template: Any, dtype: torch.dtype, shape: Shape, on_host: Allocate | None) -> torch.Tensor:
    """Allocates an uninitialized DTensor that is sharded as `template` is, along the dimensions whose sizes agree.

    The new tensor is replicated along every other dimension. If `on_host` is given and the template's local tensor is
    on the CPU, `on_host` allocates the local memory.
    """
    module, template_local = sys.modules[_MODULE], local_tensor(template)
    has_same_size = [dim < template.ndim and size == template.shape[dim] for dim, size in enumerate(shape)]
    placements = []
    for placement in template.placements:
        # In newer releases of torch, `_StridedShard` is not a subclass of `Shard`, so both are known by their `dim`.
        stays_sharded = hasattr(placement, "dim") and placement.dim < len(shape) and has_same_size[placement.dim]
        placements.append(placement if stays_sharded else module.Replicate())
    local_shape = _local_shape(shape, template.device_mesh, tuple(placements))
    if on_host and template_local.is_cpu:
        local = on_host(local_shape, dtype)
    else:
        local = torch.empty(local_shape, dtype=dtype, device=template_local.device)
    return wrap_like(local, template, shape, placements)


def sharding_of(tensor: Any) -> str:
    """Returns a DTensor's mesh and placements as the JSON that `template_for` reads. docs/format.md has its fields."""
    return _encode_sharding(tensor.device_mesh, tensor.placements)


def root_of(mesh: Any) -> Any:
    """Returns the root mesh that `mesh` was sliced from, or `mesh` itself if it is a root."""
    # Before torch 2.10, a mesh's root is known only to a global registry.
    resources: Any = getattr(sys.modules["torch.distributed.device_mesh"], "_mesh_resources", None)
    return mesh._get_root_mesh() if hasattr(mesh, "_get_root_mesh") else resources.get_root_mesh(mesh)


@lru_cache(maxsize=256)
def _encode_sharding(mesh: Any, placements: tuple[Any, ...]) -> str:
    root = root_of(mesh)
    ranks = root.mesh.flatten().tolist()
    fields = {
        "mesh": list(root.shape),
        "ranks": None if ranks == list(range(torch.distributed.get_world_size())) else ranks,
        "names": root.mesh_dim_names,
        "along": None if root == mesh else mesh.mesh_dim_names,
        "placements": [_encode_placement(placement) for placement in placements],
    }
    return json.dumps({name: value for name, value in fields.items() if value is not None}, separators=(",", ":"))


def _encode_placement(placement: Any) -> Any:
    """Returns the reduction's name for a Partial, `[dim, split factor]` for a shard, and None for a replica."""
    if reduction := getattr(placement, "reduce_op", None):
        return reduction
    if hasattr(placement, "dim"):
        return [placement.dim, getattr(placement, "split_factor", 1)]
    return None


def _decode_placement(encoded: Any) -> Any:
    """Builds the placement that `_encode_placement` has described."""
    types = sys.modules[f"{_MODULE}.placement_types"]
    if not isinstance(encoded, list):
        return types.Partial(encoded) if encoded else types.Replicate()
    dim, split_factor = encoded[0], encoded[1]
    return types.Shard(dim) if split_factor == 1 else types._StridedShard(dim, split_factor=split_factor)


def describe_placement(tensor: Any) -> dict[str, Any]:
    """Returns the ranks of a DTensor's mesh and its placements, as plain values."""
    return {"ranks": tensor.device_mesh.mesh.tolist(), "placements": list(map(_encode_placement, tensor.placements))}


def place_as_described(local: torch.Tensor, shape: Shape, description: Any, meshes: Iterable[Any]) -> torch.Tensor:
    """Builds a DTensor around `local` as `describe_placement` has described it, on the mesh with those ranks."""
    mesh = next(mesh for mesh in meshes if mesh.mesh.tolist() == description["ranks"])
    return _wrap(local, mesh, shape, tuple(map(_decode_placement, description["placements"])))


def is_on(sharding: str, root: Any) -> bool:
    """Returns whether a saved sharding's root mesh has the shape and dimension names of `root`, which may be None."""
    fields = json.loads(sharding)
    return root is not None and (fields.get("mesh"), fields.get("names")) == (list(root.shape), _dim_names(root))


def template_for(sharding: str, shape: Shape, device_type: str, meshes: list[Any]) -> torch.Tensor | None:
    """Builds a DTensor without memory that is sharded as a saved one was, to serve as a load's template.

    All ranks must call this together, since it may create a mesh and its process groups.

    Args:
        sharding: The JSON that `sharding_of` gave for the saved tensor.
        shape: The global shape.
        device_type: The type of device for the template, and for a new mesh.
        meshes: The root meshes that exist already. A mesh is reused if it has the saved dimension names or, where there
            are no names, the saved ranks. Otherwise a new mesh is created and appended to this list.

    Returns:
        The template, or None if the saved tensor was not a DTensor or this run's ranks cannot form its mesh.
    """
    fields, module = json.loads(sharding), importlib.import_module(_MODULE)
    if "mesh" not in fields:
        return None
    names, world_size = fields.get("names"), torch.distributed.get_world_size()
    ranks = torch.tensor(fields.get("ranks", range(world_size)))
    if len(fields["mesh"]) > 1 and len(ranks) == torch.Size(fields["mesh"]).numel():
        ranks = ranks.view(fields["mesh"])
    root = _find_mesh(meshes, names, ranks)
    if root is None:
        if ranks.ndim != len(fields["mesh"]) or ranks.max() >= world_size:
            return None
        root = module.DeviceMesh(device_type, ranks, mesh_dim_names=names and tuple(names))
        meshes.append(root)
    try:
        mesh = root[tuple(fields["along"])] if "along" in fields else root
    except (KeyError, RuntimeError):  # The tensor was sharded along a flattened mesh dimension that this run lacks.
        return None
    placements = tuple(map(_decode_placement, fields["placements"]))
    local_shape = _local_shape(shape, mesh, placements)
    local = torch.empty((), device=device_type).expand(local_shape)
    stride = torch.empty(shape, device="meta").stride()
    template: torch.Tensor = module.DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)
    return template


def _find_mesh(meshes: list[Any], names: list[str] | None, ranks: torch.Tensor) -> Any:
    """Returns the first mesh with these dimension names, or None. A mesh without names must also have these ranks."""
    for mesh in meshes:
        if _dim_names(mesh) == names and (names or mesh.mesh.tolist() == ranks.tolist()):
            return mesh
    return None


def _dim_names(mesh: Any) -> list[str] | None:
    return list(mesh.mesh_dim_names) if mesh.mesh_dim_names else None


def _local_shape(shape: Shape, mesh: Any, placements: tuple[Any, ...]) -> Shape:
    """Returns the shape of this rank's part. A rank outside the mesh holds an empty tensor."""
    if mesh.get_coordinate() is None:
        return (0,)
    _, local_shape = _region_and_local_shape(shape, mesh, placements)
    return local_shape


@lru_cache(maxsize=4096)
def _region_and_local_shape(shape: Shape, mesh: Any, placements: tuple[Any, ...]) -> tuple[Region, Shape]:
    """Returns the global indices that this rank holds, and the shape of the local tensor that holds them.

    The chunk list that a DTensor reports assumes one box for each rank, which is silently wrong for strided shards. So
    this function lets torch shard an `arange` along each dimension, with no communication, and looks at which indices
    this rank gets.
    """
    module = sys.modules[_MODULE]
    region = []
    for dim, size in enumerate(shape):
        dim_placements = [
            placement if getattr(placement, "dim", None) == dim else module.Replicate() for placement in placements
        ]
        if all(placement.is_replicate() for placement in dim_placements):
            region.append([range(size)] if size else [])
            continue
        indices = torch.arange(size).view([size if other_dim == dim else 1 for other_dim in range(len(shape))])
        sharded_indices = module.distribute_tensor(indices, mesh, dim_placements, src_data_rank=None)
        region.append(_consecutive_runs(sharded_indices.to_local().flatten().tolist()))
    return region, shape_of(region)


def _consecutive_runs(indices: list[int]) -> list[range]:
    """Groups indices into ranges, so that [0, 1, 4, 5] becomes [range(0, 2), range(4, 6)]."""
    starts = [position for position, index in enumerate(indices) if position == 0 or index != indices[position - 1] + 1]
    return [range(indices[start], indices[end - 1] + 1) for start, end in itertools.pairwise([*starts, len(indices)])]
