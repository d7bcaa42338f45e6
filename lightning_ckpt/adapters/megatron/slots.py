"""Works out where each tensor that an optimizer steps lies in the model's global tensors.

Megatron's optimizers seldom step a parameter itself. Under mixed precision they step its fp32 *master* copy, and the
distributed optimizer steps only this rank's range of the flattened parameter. Everything here is rank-local and runs
in the caller's thread.
"""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from lightning_ckpt.adapters import wrappers
from lightning_ckpt.adapters.megatron import is_a
from lightning_ckpt.adapters.megatron.model import Model
from lightning_ckpt.adapters.megatron.sharding import (
    Part,
    is_first_model_replica,
    is_kind,
    layout_digest,
    leaves,
    part_of,
    whole,
    with_data,
)
from lightning_ckpt.adapters.megatron.structure import Structure
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.shard import Box

# This follows a weight's key where its optimizer state is saved flat, so that only the data-parallel size may change.
DP_RESHARDABLE = ".dp_reshardable_"


class Slot(NamedTuple):
    """One tensor that an inner optimizer steps, and its place in the model.

    Attributes:
        position: Its index in the inner optimizer's `state_dict`.
        stepped: The tensor. It is the parameter itself, its master, or a flat range of either.
        parameter: The model's parameter that it belongs to.
        start: Where `stepped` begins in the flattened parameter.
        parts: Where the whole local parameter lies in global tensors.
        writes: Whether this rank saves its state. Only the first model-parallel replica of a parameter does, because
            copies on other pipeline stages are cut into other ranges, which would overlap.
    """

    position: int
    stepped: torch.Tensor
    parameter: torch.Tensor
    start: int
    parts: list[Part]
    writes: bool


def is_megatron_optimizer(value: object) -> bool:
    """Returns whether the value is one of Megatron's optimizers, or a chain of them."""
    return is_a(value, "optimizer.optimizer", "MegatronOptimizer")


def find_optimizers(facade: object, depth: int = 3) -> list[Any]:
    """Returns the Megatron optimizers that an object is or holds. A `ChainedOptimizer` is replaced by its members.

    Args:
        facade: A Megatron optimizer, a torch optimizer that keeps a Megatron optimizer in an attribute, or a list or
            tuple of those.
        depth: Limits the nesting. Below this many levels, the attributes of a torch optimizer are not searched.
    """
    if is_megatron_optimizer(facade):
        chained = getattr(facade, "chained_optimizers", None)
        if chained is None:
            return [facade]
        return [link for member in chained for link in find_optimizers(member)]
    if isinstance(facade, list | tuple):
        children = list(facade)
    elif depth > 0 and isinstance(facade, torch.optim.Optimizer):
        children = list(vars(facade).values())
    else:
        return []
    found = {id(link): link for child in children if child is not facade for link in find_optimizers(child, depth - 1)}
    return list(found.values())


def inner_of(optimizer: Any) -> Any:
    """Returns the torch optimizer inside a Megatron optimizer. A torch optimizer is returned as it is.

    The result is None for the stub that Megatron gives a rank with nothing to train.
    """
    return optimizer.optimizer if is_megatron_optimizer(optimizer) else optimizer


def stepped_tensors(optimizer: Any) -> list[torch.Tensor]:
    """Returns the tensors that an optimizer steps, in the order of its inner optimizer's `state_dict`."""
    return [tensor for group in inner_of(optimizer).param_groups for tensor in group["params"]]


class ParameterMap:
    """Maps this rank's parameters to their places in global tensors.

    Args:
        models: The Megatron models, whose sharded state dicts give those places.
        others: The parameters outside those models, by name. They are not sharded.
        metadata: The options to pass to `Model.sharded_state_dict`.
    """

    def __init__(
        self, models: Sequence[Model], others: Mapping[str, torch.Tensor], metadata: dict[str, Any] | None = None
    ) -> None:
        self._models, self._others, self._metadata = models, others, metadata
        self._other_names = {id(parameter): name for name, parameter in others.items()}

    def signature(self) -> object:
        """Returns a cheap value that stays equal while this map stays the same, or None if changes cannot be seen."""
        if (model_signature := Structure(self._models).signature) is None or self._metadata:
            return None
        return model_signature, [(name, id(parameter), parameter.shape) for name, parameter in self._others.items()]

    @cached_property
    def _leaves(self) -> dict[int, tuple[Any, str]]:
        """Each parameter's leaf and prefix, by the parameter's id. A save whose shards are cached never needs these."""
        return {
            id(leaf.data): (leaf, model.prefix)
            for model in self._models
            for _, leaf in leaves(model.sharded_state_dict(self._metadata))
            if is_kind(leaf, "ShardedTensor") or is_kind(leaf, "ShardedTensorFactory")
        }

    def frozen_keys(self) -> set[str]:
        """Returns the keys of the global tensors of which this rank holds a part that requires no gradients."""
        frozen = [(leaf, prefix) for leaf, prefix in self._leaves.values() if not leaf.data.requires_grad]
        return {part.key for leaf, prefix in frozen for part in _parts(leaf, prefix)}

    def slots(self, optimizer: Any) -> Iterator[Slot]:
        """Yields a slot for each tensor that the optimizer steps, in the order of its inner optimizer's `state_dict`.

        Raises:
            CheckpointError: The optimizer trains a parameter that this map does not know.
        """
        parameters = _model_parameters(optimizer)
        for position, stepped in enumerate(stepped_tensors(optimizer)):
            parameter = parameters.get(id(stepped), stepped)
            start = range_map(optimizer, parameter)["param"].start if is_distributed(optimizer) else 0
            if id(parameter) in self._leaves:
                leaf, prefix = self._leaves[id(parameter)]
                parts, writes = _parts(leaf, prefix), is_first_model_replica(leaf)
            elif id(parameter) in self._other_names:
                parts, writes = [whole(self._other_names[id(parameter)], parameter)], True
            else:
                raise self._unlisted_error(parameter)
            yield Slot(position=position, stepped=stepped, parameter=parameter, start=start, parts=parts, writes=writes)

    def _unlisted_error(self, parameter: torch.Tensor) -> CheckpointError:
        """Returns the error for a trained parameter that no sharded state dict holds."""
        for model in self._models:
            for path, module in model.module.named_modules(prefix=model.prefix.removesuffix(".")):
                for name in (name for name, held in module.named_parameters(recurse=False) if held is parameter):
                    if getattr(module, f"single_grouped_{name}", False):
                        return CheckpointError(
                            f"lightning_ckpt cannot yet shard the optimizer state of '{path}.{name}', which holds "
                            f"several experts in one parameter. Set moe_single_grouped_{name}=False, which leaves the "
                            "keys of the weights in checkpoints as they are."
                        )
                    return CheckpointError(
                        f"The optimizer trains '{path}.{name}', which the model's sharded_state_dict does not hold. "
                        "Make it hold the parameter itself (keep_vars=True), and not a copy or a view."
                    )
        return CheckpointError(
            f"The optimizer trains a parameter of shape {tuple(parameter.shape)} that the LightningModule does not "
            "hold. Keep each Megatron model in one of its attributes."
        )


def is_distributed(optimizer: object) -> bool:
    """Returns whether the optimizer is Megatron's `DistributedOptimizer`, which shards its state across replicas."""
    return is_a(optimizer, "optimizer.distrib_optimizer", "DistributedOptimizer")


def range_map(optimizer: Any, parameter: torch.Tensor) -> Any:
    """Returns Megatron's ranges for this rank's share of a parameter under the distributed optimizer.

    The range under "param" counts from the start of the flattened parameter. The range under "gbuf_world_in_bucket"
    counts from the start of the parameter's gradient bucket.
    """
    return optimizer._get_model_param_range_map(parameter)


def _model_parameters(optimizer: Any) -> dict[int, torch.Tensor]:
    """Maps the id of each master or range that an optimizer steps to the model's parameter that it belongs to.

    Megatron's index map cannot be used, because it is wrong where a parameter group mixes dtypes.
    """
    # Each pair names two parallel lists of groups: the stepped tensors, and their parameters.
    attribute_pairs = (
        ("shard_fp32_groups", "model_fp32_groups"),
        ("shard_float16_groups", "model_float16_groups"),
        ("shard_fp32_from_float16_groups", "model_float16_groups"),
        ("fp32_from_float16_groups", "float16_groups"),
    )
    parameters = {}
    for stepped_attribute, model_attribute in attribute_pairs:
        if not hasattr(optimizer, stepped_attribute):
            continue
        group_pairs = zip(getattr(optimizer, stepped_attribute), getattr(optimizer, model_attribute), strict=True)
        for stepped_group, model_group in group_pairs:
            for stepped, parameter in zip(stepped_group, model_group, strict=True):
                parameters[id(stepped)] = parameter
    return parameters


def _parts(leaf: Any, prefix: str) -> list[Part]:
    """Returns where the local tensor of a `ShardedTensor` or a `ShardedTensorFactory` lies in global tensors.

    A factory that only takes contiguous views, as SwiGLU's does, gives one part for each view. For any other factory we
    cannot tell where each value goes, so the local tensor is treated as a separate, flat global tensor.
    """
    if is_kind(leaf, "ShardedTensor"):
        return [part_of(leaf, prefix)]
    if wrappers.adapter_of(leaf.data):
        leaf = with_data(leaf, torch.empty(leaf.data.shape, device="meta"))
    data = leaf.data
    pieces = [piece for _, piece in leaves(leaf.build()) if is_kind(piece, "ShardedTensor")]
    parts = [part_of(piece, prefix, start=piece.data.storage_offset() - data.storage_offset()) for piece in pieces]
    if all(_is_contiguous_view(piece.data, data) for piece in pieces) and _covers_exactly(parts, data.numel()):
        return parts
    warnings.warn(
        f"The factory of {prefix + leaf.key!r} copies or reorders its weight, so its optimizer state is saved "
        "dp_reshardable: it resumes with any data-parallel size, but only with this tensor- and expert-parallel split.",
        stacklevel=1,
    )
    key, flat_shape = f"{prefix}{leaf.key}{DP_RESHARDABLE}{layout_digest(parts)}", (data.numel(),)
    return [Part(key=key, shape=flat_shape, box=Box(offset=(0,), shape=flat_shape))]


def _is_contiguous_view(piece: torch.Tensor, data: torch.Tensor) -> bool:
    shares_memory = piece.untyped_storage() is data.untyped_storage()
    return shares_memory and piece.dtype == data.dtype and piece.is_contiguous() and data.is_contiguous()


def _covers_exactly(parts: list[Part], size: int) -> bool:
    """Returns whether the parts cover a flattened local tensor of this size, with no gap and no overlap."""
    end = 0
    for part in sorted(parts, key=lambda part: part.start):
        if part.start != end:
            return False
        end += math.prod(part.box.shape)
    return end == size
