"""Leaves weights that a run has not changed out of its checkpoints, and checks on a load that the model has them.

Those weights are called the *base*, and two kinds of checksums describe them. At every save, a rank takes a fast
*fingerprint* of its part of a weight, to see whether that part has changed. The checkpoint records a *hash* of the
whole weight, which is slower, is computed once, and is the same on any number of ranks.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_ckpt import adapters
from lightning_ckpt.adapters import dtensor, peft, transformers, wrappers
from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.rank_local.fingerprints import fingerprints, plain_parts
from lightning_ckpt.errors import CheckpointError, some_of
from lightning_ckpt.formats.content_hash import hash_of_shard, joined_hash
from lightning_ckpt.formats.keys import plain_name
from lightning_ckpt.shard import Box, Shard, cut, tiles_exactly

Weights = Mapping[str, Any]
LeftOut = dict[str, list[Any]]  # The name of the dtype, the shape and the hash of each weight, by its plain name.


class Fingerprints:
    """Records the fingerprints of this rank's part of some weights. It keeps no reference to the tensors."""

    def __init__(self, weights: Weights) -> None:
        parts = _parts_by_name(weights)
        # Lightning moves the model to the CPU when a fit ends, and a fingerprint depends on the device.
        self._on_gpu = {name for name, tensors in parts.items() if not all(part.is_cpu for part in tensors)}
        self._numbers = self._take(parts)

    def changed_among(self, weights: Weights) -> set[str]:
        """Returns the plain names of the given weights that have changed since they were recorded, or are new."""
        now = self._take(_parts_by_name(weights))
        return {name for name in map(plain_name, weights) if now.get(name) != self._numbers.get(name, ())}

    def _take(self, parts: dict[str, list[torch.Tensor]]) -> dict[str, list[int]]:
        def take(names: list[str], *, as_on_gpu: bool) -> dict[str, list[int]]:
            tensors = [part for name in names for part in parts[name]]
            numbers = iter(fingerprints(tensors, [False] * len(tensors), as_on_gpu=as_on_gpu))
            return {name: [next(numbers) for _ in parts[name]] for name in names}

        on_cpu = [
            name for name, tensors in parts.items() if name not in self._on_gpu and all(part.is_cpu for part in tensors)
        ]
        numbers = take(list(parts.keys() - set(on_cpu)), as_on_gpu=True)
        # Fingerprinting replaces a copy of these weights, so it uses as many threads as torch would for the copy.
        with ThreadPoolExecutor(torch.get_num_threads(), "lightning_ckpt-fingerprint") as pool:
            for share in pool.map(partial(take, as_on_gpu=False), _in_batches(on_cpu, parts)):
                numbers |= share
        return numbers


def _in_batches(names: list[str], parts: dict[str, list[torch.Tensor]], least: int = 16 << 20) -> list[list[str]]:
    """Groups the names into batches of at least `least` bytes, so that a batch is worth handing to a thread."""
    batches: list[list[str]] = []
    size = least
    for name in names:
        if size >= least:
            batches.append([])
            size = 0
        batches[-1].append(name)
        size += sum(part.nbytes for part in parts[name])
    return batches


def _parts_by_name(weights: Weights) -> dict[str, list[torch.Tensor]]:
    def parts_of(name: str, tensor: torch.Tensor) -> list[torch.Tensor]:
        if dtensor.is_dtensor(tensor):
            return plain_parts(dtensor.local_tensor(tensor))
        return (
            [shard.values for shard in adapters.shards_of(tensor, name)]
            if adapters.is_distributed(tensor)
            else plain_parts(tensor)
        )

    return {
        plain_name(name): parts_of(name, value) for name, value in weights.items() if isinstance(value, torch.Tensor)
    }


class Base:
    """Tracks the weights that the run has not changed. All ranks construct it together, and call it together.

    Args:
        live: The model's weights, of which each rank has its part.
        collected: The same weights in the form that a save will see, which may be gathered.
        excluded: The plain names of the weights that are not part of the base, such as those that a resume has changed.

    Attributes:
        weights: The description of the base's weights. Once a weight has changed or been trained on any rank, it is
            dropped from the base permanently.
    """

    def __init__(self, live: Weights, collected: Weights, excluded: Set[str], channel: Channel) -> None:
        self.weights = describe(
            {name: value for name, value in live.items() if plain_name(name) not in excluded}, channel
        )
        self._found, self._world_size = Fingerprints(self._among(collected)), channel.size

    def leave_out(
        self, weights: Weights, trained: Set[str], channel: Channel, wait_until_idle: Callable[[], None]
    ) -> tuple[Weights, LeftOut]:
        """Returns the weights to save, and the description of the weights that are left out.

        Args:
            trained: The plain names of the weights that are saved even if they are unchanged, because they are
                initialized at random.
            wait_until_idle: Waits for the save in flight, whose channel shares the connection.
        """

        def find_changes() -> list[str]:
            untrained = {name: value for name, value in self._among(weights).items() if plain_name(name) not in trained}
            changed = self._found.changed_among(untrained) | (self.weights.keys() & trained)
            wait_until_idle()
            return sorted(changed)

        changed = set(channel.agree("frozen", find_changes, lambda reports: sorted(set().union(*reports)), usual=[]))
        unchanged = {name: entry for name, entry in self.weights.items() if name not in changed}
        if channel.size == self._world_size:  # After an exception, one rank may be saving alone.
            self.weights = unchanged
        kept, left_out = copy.copy(weights), {}  # The copy keeps `_metadata`, which holds the modules' versions.
        for name in weights:
            if (plain := plain_name(str(name))) in unchanged:
                left_out[plain] = unchanged[plain]
                del kept[name]  # type: ignore[attr-defined]
        return kept, left_out

    def _among(self, weights: Weights) -> dict[str, Any]:
        return {name: value for name, value in weights.items() if plain_name(str(name)) in self.weights}


def trained_names(module: nn.Module, optimizers: Sequence[Optimizer]) -> set[str]:
    """Returns the plain names of the parameters that take gradients, and that an optimizer updates."""
    updated = {
        id(parameter) for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]
    }
    named = module.named_parameters(remove_duplicate=False)
    return {plain_name(name) for name, parameter in named if parameter.requires_grad and id(parameter) in updated}


def names_not_pretrained(module: nn.Module, live: Weights) -> set[str]:
    """Returns the plain names of the weights that are known to be in no pretrained file, though they may be frozen."""
    named = {plain_name(name): value for name, value in live.items()}
    added = (*peft.adapter_prefixes(module), *peft.replaced_heads(module))
    names = {name for name in named if name.startswith(added)}
    for path, model in transformers.outermost_models(module):
        model_weights = {name: value for name, value in named.items() if name.startswith(plain_name(path))}
        names.update(transformers.resized_weights(model, model_weights))
    return names


def describe(weights: Weights, channel: Channel) -> LeftOut:
    """Describes the weights that all ranks have, and whose copies are equal. All ranks call this together."""

    def hash_local_parts() -> dict[str, Any]:
        found = {}
        for name, tensor in weights.items():
            if isinstance(tensor, torch.Tensor) and (shards := _shards_of_values(name, tensor)) is not None:
                dtype = torch.float32 if wrappers.is_quantized(wrappers.local_of(tensor)) else tensor.dtype
                shape = tuple(tensor.shape)
                boxes = [[*shard.box, hash_of_shard(shard, shape)] for shard in shards]
                found[plain_name(name)] = [str(dtype).removeprefix("torch."), list(shape), boxes]
        return found

    described: LeftOut = channel.agree("hashes", hash_local_parts, _join)
    return described


def _join(reports: list[dict[str, Any]]) -> LeftOut:
    described = {}
    for name, (dtype, shape, _) in reports[0].items():
        if any(name not in report or report[name][:2] != [dtype, shape] for report in reports):
            continue
        hashes: dict[Box, set[int]] = defaultdict(set)
        for offset, sizes, number in (box for report in reports for box in report[name][2]):
            hashes[Box(tuple(offset), tuple(sizes))].add(number)
        if all(len(numbers) == 1 for numbers in hashes.values()) and tiles_exactly(tuple(shape), list(hashes)):
            described[name] = [dtype, shape, joined_hash(numbers.pop() for numbers in hashes.values())]
    return described


def _shards_of_values(name: str, tensor: torch.Tensor) -> list[Shard] | None:
    """Returns the values that this rank holds, or None if they are not available, as for a meta tensor."""
    local = wrappers.local_of(tensor)
    if dtensor.is_partial(tensor):
        return None
    if wrappers.is_quantized(local) and wrappers.parts_of(local):
        region = dtensor.region_of(tensor, name) if local is not tensor else [[range(size)] for size in tensor.shape]
        return [] if region is None else cut(region, wrappers.values_of(local))
    return adapters.shards_of(tensor, name) if adapters.is_plain(local) or adapters.is_distributed(local) else None


def supply(saved: dict[str, Any], left_out: LeftOut, live: Weights) -> None:
    """Fills the left-out entries of loaded weights from the live model. `check_base` verifies that this is correct."""
    saved.update({name: value for name, value in live.items() if plain_name(name) in left_out})
    # A strict load must refuse a weight that has no place in the model, as it would if the checkpoint held it.
    placed = set(map(plain_name, live))
    saved.update({name: torch.empty(0) for name in left_out if name not in placed})


def check_base(path: object, left_out: LeftOut, live: Weights, channel: Channel) -> None:
    """Raises unless the model has the weights that a checkpoint has left out. All ranks call this together."""
    wanted = {name: value for name, value in live.items() if plain_name(name) in left_out}
    found = describe(wanted, channel)

    def compare() -> None:
        if different := [name for name in map(plain_name, wanted) if found.get(name) != list(left_out[name])]:
            dtype, shape, _ = found.get(different[0], left_out[different[0]])
            saved_dtype, saved_shape, _ = left_out[different[0]]
            is_alike = (dtype, shape) == (saved_dtype, saved_shape)
            how = "" if is_alike else f" The first is {dtype} {shape} here, and was {saved_dtype} {saved_shape}."
            raise CheckpointError(
                f"{path} was saved on another base. It leaves out the frozen weights, and this model's differ: "
                f"{some_of(different)}.{how} Build the model anew from the pretrained weights that the run started "
                "from, in the same precision, or name them as initial_weights."
            )

    channel.all_ok("base", compare)
