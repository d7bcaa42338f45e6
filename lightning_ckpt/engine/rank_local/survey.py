"""Describes one section of a rank's state, for the comparison with rank 0's. Nothing here talks to other ranks."""

from array import array
from collections.abc import Iterable, Set
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters import dtensor
from lightning_ckpt.engine.rank_local.fingerprints import fingerprints, plain_parts
from lightning_ckpt.engine.rank_local.sections import leaves_of
from lightning_ckpt.engine.requests import LiveState
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.shard import Address, ScatteredTensor


class MeshFacts(NamedTuple):
    """Where this rank and rank 0 stand in a DTensor's mesh.

    Attributes:
        shape: The mesh's shape, as text.
        has_this_rank: Whether this rank is in it.
        has_rank_zero: Whether rank 0 is in it.
        is_first_of_submesh: Whether the mesh leaves out some ranks, and begins with this one. Other meshes may then
            have a tensor under the same key, and their first ranks hold the same part of it.
    """

    shape: str
    has_this_rank: bool
    has_rank_zero: bool
    is_first_of_submesh: bool


@dataclass(slots=True)
class Leaf:
    """A tensor of a section, or another object that holds tensors.

    Attributes:
        value: The tensor or the object.
        parts: The plain tensors that are compared for it.
        mesh: It is None for anything but a DTensor.
        fingerprint: Stands for the values of the parts. It is None if there are none.
    """

    value: Any
    parts: list[torch.Tensor]
    mesh: MeshFacts | None = None
    fingerprint: int | None = None


class Survey:
    """The leaves of one section, with their fingerprints.

    Args:
        is_thorough: Whether even the tensors that DDP keeps equal are read in full. Otherwise a sample will do.

    Attributes:
        leaves: By address. Megatron's tensors are left out, since their keys are meant to differ between the ranks.
    """

    def __init__(self, address: Address, section: Any, live: LiveState, *, is_thorough: bool) -> None:
        self.leaves: dict[Address, Leaf] = {}
        facts_by_mesh: dict[int, MeshFacts] = {}
        for leaf_address, value in leaves_of(section, address).items():
            if type(value) is not torch.Tensor and dtensor.is_dtensor(value):
                mesh = value.device_mesh
                facts = facts_by_mesh[id(mesh)] = facts_by_mesh.get(id(mesh)) or _facts_of(mesh)
                parts = plain_parts(dtensor.local_tensor(value)) if facts.is_first_of_submesh else []
                self.leaves[leaf_address] = Leaf(value, parts, facts)
            elif type(value) is not torch.Tensor and adapters.is_distributed(value):
                if not isinstance(value, ScatteredTensor):
                    self.leaves[leaf_address] = Leaf(value, [])
            elif parts := plain_parts(value):
                if live.broadcast:
                    parts = [part for part in parts if part.data_ptr() not in live.broadcast]
                self.leaves[leaf_address] = Leaf(value, parts)
        take_fingerprints(self.leaves.values(), sampled=frozenset() if is_thorough else live.reduced)

    @cached_property
    def summary(self) -> dict[str, int]:
        """One number for the keys and the plain tensors, and one for the DTensors on each shape of submesh."""
        numbers: dict[str, list[int]] = {"": [_fingerprint_of_keys(tuple(self.leaves))]}
        for leaf in self.leaves.values():
            if leaf.fingerprint is not None:
                numbers.setdefault(leaf.mesh.shape if leaf.mesh else "", []).append(leaf.fingerprint)
        return {group: _combined(group_numbers) for group, group_numbers in numbers.items()}


def take_fingerprints(leaves: Iterable[Leaf], sampled: Set[int]) -> None:
    """Sets each leaf's fingerprint. A DTensor's shard is only sampled, and so is memory at a `sampled` address."""
    leaves = [leaf for leaf in leaves if leaf.parts]
    parts = [part for leaf in leaves for part in leaf.parts]
    is_sampled = [leaf.mesh is not None or part.data_ptr() in sampled for leaf in leaves for part in leaf.parts]
    numbers = iter(fingerprints(parts, is_sampled))
    for leaf in leaves:
        leaf.fingerprint = next(numbers) if len(leaf.parts) == 1 else _combined([next(numbers) for _ in leaf.parts])


def _facts_of(mesh: Any) -> MeshFacts:
    ranks, rank = mesh.mesh.flatten().tolist(), torch.distributed.get_rank()
    return MeshFacts(
        shape=str(list(mesh.shape)),
        has_this_rank=rank in ranks,
        has_rank_zero=0 in ranks,
        is_first_of_submesh=rank == ranks[0] and len(ranks) < torch.distributed.get_world_size(),
    )


def _combined(numbers: list[int]) -> int:
    return crc32(array("Q", numbers).tobytes())


@lru_cache(maxsize=16)  # The keys seldom change, and there may be tens of thousands.
def _fingerprint_of_keys(addresses: tuple[Address, ...]) -> int:
    return crc32(ascii(addresses).encode())
