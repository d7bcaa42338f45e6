"""Where each tensor that an optimizer steps lies in the model's global tensors."""

import math
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lightning_ckpt.adapters import wrappers
from lightning_ckpt.adapters.megatron import is_a
from lightning_ckpt.adapters.megatron.model import Model
from lightning_ckpt.adapters.megatron.sharding import (
    Part,
    is_first_model_replica,
    is_kind,
    leaves,
    part_of,
    whole,
    with_data,
)
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.shard import Box

DP_RESHARDABLE = ".dp_reshardable_"


class Slot(NamedTuple):
    position: int  # in the inner optimizer's state_dict
    stepped: torch.Tensor  # a master, a flat range of one, or the parameter itself
    parameter: torch.Tensor
    start: int  # of the range, in the flattened parameter
    parts: list[Part]
    writes: bool  # copies on other stages are cut into other ranges, which would overlap


def is_megatron_optimizer(value: object) -> bool:
    return is_a(value, "optimizer.optimizer", "MegatronOptimizer")


def find_optimizers(facade: object, depth: int = 3) -> list[Any]:
    """The Megatron optimizers in or behind an object, with chains taken apart."""
    if is_megatron_optimizer(facade):
        chained = getattr(facade, "chained_optimizers", None)
        return [facade] if chained is None else [link for member in chained for link in find_optimizers(member)]
    if isinstance(facade, list | tuple):
        inside = list(facade)
    else:
        inside = list(vars(facade).values()) if depth and isinstance(facade, torch.optim.Optimizer) else []
    found = {id(link): link for value in inside if value is not facade for link in find_optimizers(value, depth - 1)}
    return list(found.values())


def inner_of(optimizer: Any) -> Any:
    """The torch optimizer that does the stepping. None for the stub of a rank with nothing to train."""
    return optimizer.optimizer if is_megatron_optimizer(optimizer) else optimizer


class ParameterMap:
    """Knows each parameter's parts. `others` names the parameters outside Megatron's models, which are whole."""

    def __init__(
        self, models: Sequence[Model], others: Mapping[str, torch.Tensor], metadata: dict[str, Any] | None = None
    ) -> None:
        self._others = {id(parameter): name for name, parameter in others.items()}
        self._leaves = {
            id(leaf.data): (leaf, model.prefix)
            for model in models
            for _, leaf in leaves(model.sharded_state_dict(metadata))
            if is_kind(leaf, "ShardedTensor") or is_kind(leaf, "ShardedTensorFactory")
        }

    def frozen_keys(self) -> set[str]:
        frozen = [(leaf, prefix) for leaf, prefix in self._leaves.values() if not leaf.data.requires_grad]
        return {part.key for leaf, prefix in frozen for part in _parts(leaf, prefix)}

    def slots(self, optimizer: Any) -> Iterator[Slot]:
        parameters = _model_parameters(optimizer)
        stepped_tensors = [tensor for group in inner_of(optimizer).param_groups for tensor in group["params"]]
        for position, stepped in enumerate(stepped_tensors):
            parameter = parameters.get(id(stepped), stepped)
            start = range_map(optimizer, parameter)["param"].start if is_distributed(optimizer) else 0
            if id(parameter) in self._leaves:
                leaf, prefix = self._leaves[id(parameter)]
                yield Slot(position, stepped, parameter, start, _parts(leaf, prefix), is_first_model_replica(leaf))
            elif id(parameter) in self._others:
                yield Slot(position, stepped, parameter, start, [whole(self._others[id(parameter)], parameter)], True)
            else:
                raise CheckpointError(
                    f"The optimizer trains a parameter of shape {tuple(parameter.shape)} that no sharded_state_dict "
                    "lists. Keep each Megatron model in an attribute of the LightningModule, and make its "
                    "sharded_state_dict hold the parameters themselves (keep_vars=True)."
                )


def is_distributed(optimizer: object) -> bool:
    return is_a(optimizer, "optimizer.distrib_optimizer", "DistributedOptimizer")


def range_map(optimizer: Any, parameter: torch.Tensor) -> Any:
    return optimizer._get_model_param_range_map(parameter)


def _model_parameters(optimizer: Any) -> dict[int, torch.Tensor]:
    """By the id of what stands in for each. Megatron's own index map is wrong where a group mixes dtypes."""
    pairs = (
        ("shard_fp32_groups", "model_fp32_groups"),
        ("shard_float16_groups", "model_float16_groups"),
        ("shard_fp32_from_float16_groups", "model_float16_groups"),
        ("fp32_from_float16_groups", "float16_groups"),
    )
    return {
        id(stand_in): parameter
        for stand_ins, parameters in pairs
        if hasattr(optimizer, stand_ins)
        for groups in zip(getattr(optimizer, stand_ins), getattr(optimizer, parameters), strict=True)
        for stand_in, parameter in zip(*groups, strict=True)
    }


def _parts(leaf: Any, prefix: str) -> list[Part]:
    if is_kind(leaf, "ShardedTensor"):
        return [part_of(leaf, prefix)]
    if wrappers.adapter_of(leaf.data):
        leaf = with_data(leaf, torch.empty(leaf.data.shape, device="meta"))
    data, built = leaf.data, [piece for _, piece in leaves(leaf.build()) if is_kind(piece, "ShardedTensor")]
    parts = [part_of(piece, prefix, piece.data.storage_offset() - data.storage_offset()) for piece in built]
    if all(_is_run_of(piece.data, data) for piece in built) and _cover(parts, data.numel()):
        return parts
    warnings.warn(
        f"The factory of {prefix + leaf.key!r} copies or reorders its weight, so its optimizer state is saved "
        "dp_reshardable: it resumes with any data-parallel size, but only with this tensor- and expert-parallel split.",
        stacklevel=1,
    )
    split = zlib.crc32(repr([(part.key, part.shape, tuple(part.box)) for part in parts]).encode())
    return [Part(f"{prefix}{leaf.key}{DP_RESHARDABLE}{split:08x}", (data.numel(),), Box((0,), (data.numel(),)))]


def _is_run_of(piece: torch.Tensor, data: torch.Tensor) -> bool:
    shares_memory = piece.untyped_storage() is data.untyped_storage()
    return shares_memory and piece.dtype == data.dtype and piece.is_contiguous() and data.is_contiguous()


def _cover(parts: list[Part], size: int) -> bool:
    end = 0
    for part in sorted(parts, key=lambda part: part.start):
        if part.start != end:
            return False
        end += math.prod(part.box.shape)
    return end == size
