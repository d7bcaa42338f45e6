"""Saves and restores optimizer state under DTensors by parameter name, which works for any mesh and group order."""

import copy
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn
from torch.optim import Optimizer

from lightning_ckpt import adapters
from lightning_ckpt.adapters import dtensor, torchao, wrappers
from lightning_ckpt.adapters.objects import decode_object, encode_object
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.engine import Engine
from lightning_ckpt.engine.split import find_tensors
from lightning_ckpt.errors import CheckpointError, misfit
from lightning_ckpt.formats.keys import BY_RANK, OTHER_STATE, RANK_LOCAL, plain_name
from lightning_ckpt.shard import StoredTensor
from lightning_ckpt.state.model import LiveModel, Source, Topology

Name = str | int  # A parameter's name, or its position in the optimizer if the module does not hold it.
Fields = dict[str, Any]  # What an optimizer keeps for one parameter, such as "exp_avg".


def parameters_of(module: nn.Module, optimizer: Optimizer) -> dict[Name, torch.Tensor]:
    """Returns an optimizer's parameters in its order."""
    names = {id(value): plain_name(name) for name, value in module.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return {names.get(id(parameter), position): parameter for position, parameter in enumerate(parameters)}


def name_parameters(state: dict[str, Any], in_order: Sequence[Name]) -> None:
    """Replaces the positions in an optimizer's state dict by these names, in place."""
    names = dict(enumerate(in_order))
    state["state"] = {names.get(key, key): value for key, value in state["state"].items()}
    for group in state["param_groups"]:
        group["params"] = [names.get(key, key) for key in group["params"]]


def collect(
    model: LiveModel, optimizer: Optimizer, *, gather: bool, engine: Engine, coordinator: Coordinator
) -> dict[str, Any]:
    """Returns an optimizer's state dict by name, with every sharded tensor as a DTensor, or else gathered on rank 0.

    All ranks of the coordinator call this together, in the training thread. With `gather`, all ranks must.
    """
    parameters = parameters_of(model.module, optimizer)
    names, state = list(parameters), optimizer.state_dict()
    by_name = {names[key]: fields for key, fields in state["state"].items() if isinstance(key, int)}
    if other_state := {key: value for key, value in state["state"].items() if not isinstance(key, int)}:
        state[OTHER_STATE] = other_state
    sharded = {name: fields for name, fields in by_name.items() if dtensor.is_dtensor(parameters[name])}

    per_rank: dict[Name, Fields] = {}
    # The optimizers of torch and torchao keep their state as DTensors.
    if not type(optimizer).__module__.startswith(("torch.optim.", "torchao.")):
        for name, field in _per_rank_fields(sharded, parameters, engine, coordinator):
            if field in sharded.get(name, ()):
                per_rank.setdefault(name, {})[field] = sharded[name][field]
    piecewise = torchao.is_low_bit_optimizer(optimizer) and not gather
    for name, fields in sharded.items():
        # A field that is kept by rank leaves a None behind, which holds its place in the order.
        by_name[name] = _as_dtensors(fields | dict.fromkeys(per_rank.get(name, ())), parameters[name], piecewise)

    state["state"] = by_name
    if gather:
        state = apply_to_collection(state, torch.Tensor, _gathered, keep=model.topology.rank == 0)
    if per_rank:
        state[BY_RANK] = _by_rank(per_rank, model.topology, gather)
    groups = [{**group, "params": [names[at] for at in group["params"]]} for group in state["param_groups"]]
    return {**state, "param_groups": groups}


def _per_rank_fields(
    state: Mapping[Name, Fields], parameters: Mapping[Name, torch.Tensor], engine: Engine, coordinator: Coordinator
) -> list[Any]:
    """Returns (name, field) for the plain tensors whose shape differs from the parameter's shard on some rank.

    Every rank saves these fields separately.
    """

    def is_per_rank(value: object, parameter: torch.Tensor) -> bool:
        if isinstance(value, torch.Tensor) and not dtensor.is_dtensor(value):
            return value.ndim > 0 and value.shape != dtensor.local_tensor(parameter).shape
        return any(tensor.ndim and not adapters.is_distributed(tensor) for _, tensor in find_tensors(value).values())

    def find() -> list[Any]:
        engine.wait()  # No channel may be used while a save is in flight.
        return [
            [name, field]
            for name, fields in state.items()
            for field, value in fields.items()
            if is_per_rank(value, parameters[name])
        ]

    def unite(findings: list[Any]) -> list[Any]:
        return list({tuple(pair) for pairs in findings for pair in pairs})

    return list(coordinator.open("collect", "the optimizer's state").agree("collect", find, unite, usual=[]))


def _by_rank(per_rank: dict[Name, Fields], topology: Topology, gather: bool) -> dict[str, Any]:
    encoded = encode_object(per_rank)
    if not gather:
        return {topology.rank_key: encoded}
    everyone: list[Any] = [None] * topology.world_size
    torch.distributed.all_gather_object(everyone, (topology.rank_key, encoded.shards[0].values))
    return dict(everyone)


def _as_dtensors(fields: Fields, parameter: torch.Tensor, piecewise: bool) -> Fields:
    """Wraps plain shards as DTensors. Otherwise only rank 0's shard would be saved, and all ranks would load it."""
    result = dict(fields)
    for field, value in fields.items():
        if dtensor.is_dtensor(value):
            result[field] = adapters.piecewise(value) if piecewise else value
        elif isinstance(value, torch.Tensor) and value.ndim and value.shape == dtensor.local_tensor(parameter).shape:
            result[field] = dtensor.wrap_like(value, parameter, tuple(parameter.shape))
            result.setdefault(RANK_LOCAL, []).append(field)
    return result


def _gathered(tensor: Any, keep: bool) -> torch.Tensor | None:
    if dtensor.is_dtensor(tensor):  # Some ranks' shards may be low-bit and others' plain, so all send plain values.
        local = wrappers.values_of(dtensor.local_tensor(tensor))
        local = local.to(tensor.device_mesh.device_type, tensor.dtype)  # NCCL refuses a shard that is offloaded.
        gatherable: Any = dtensor.wrap_like(local, tensor, tuple(tensor.shape))
        tensor = gatherable.full_tensor()
    whole: torch.Tensor = tensor
    return whole.cpu() if keep else None


def restore(model: LiveModel, optimizer: Optimizer, saved: dict[str, Any], source: Source) -> None:
    """Loads a state dict that any strategy has saved, by name or by position. Every rank calls it."""
    parameters = parameters_of(model.module, optimizer)
    names = list(parameters)
    saved_key = _match_parameters(names, saved, source)
    per_rank = _restore_per_rank_fields(saved.get(BY_RANK, {}), model.topology.rank_key, source)
    state = {
        position: _distributed_fields(saved["state"][key], parameters[name], str(name)) | per_rank.get(name, {})
        for position, name, key in _with_saved_state(names, saved, saved_key)
    }
    groups = _saved_groups(optimizer, names, saved, saved_key, source)
    other_state = copy.deepcopy(saved.get(OTHER_STATE, {}))
    optimizer.load_state_dict({**saved, "state": state | other_state, "param_groups": groups})


def number_parameters(module: nn.Module, optimizer: Optimizer, saved: dict[str, Any], source: Source) -> None:
    """Replaces the names in a sharded run's state dict by an unsharded optimizer's positions, in place.

    Torch's `load_state_dict` matches parameters by position. If the optimizer listed them in another order than the
    saved one did, they would get each other's state. A state dict without names stays as it is.
    """
    keys = [key for group in saved.get("param_groups", ()) for key in group.get("params", ())]
    if not any(isinstance(key, str) for key in keys):
        return
    names = list(parameters_of(module, optimizer))
    positions = {name: position for position, name in enumerate(names)}
    has_moved = any(key in positions and positions[key] != position for position, key in enumerate(keys))
    # A strict load has found a place for every weight, so a name that differs belongs to a renamed parameter.
    if source.strict and len(keys) == len(names) and not has_moved:
        saved_key = _match_by_position(names, keys, source)
    else:
        saved_key = _match_parameters(names, saved, source)
    per_rank = _restore_per_rank_fields(saved.pop(BY_RANK, {}), None, source)
    state = {}
    for position, _, key in _with_saved_state(names, saved, saved_key):
        state[position] = {**saved["state"][key], **per_rank.get(key, {})}
        state[position].pop(RANK_LOCAL, None)
    groups = _saved_groups(optimizer, names, saved, saved_key, source)
    saved.update(state=state | saved.pop(OTHER_STATE, {}), param_groups=groups)


def _with_saved_state(
    names: list[Name], saved: dict[str, Any], saved_key: dict[Name, Name]
) -> Iterator[tuple[int, Name, Name]]:
    """Yields the position, the live name and the saved key of each parameter for which there is saved state."""
    for position, name in enumerate(names):
        if name in saved_key and saved_key[name] in saved["state"]:
            yield position, name, saved_key[name]


def _saved_groups(
    optimizer: Optimizer, names: list[Name], saved: dict[str, Any], saved_key: dict[Name, Name], source: Source
) -> list[dict[str, Any]]:
    """Returns the optimizer's parameter groups, as a state dict has them, with the settings that were saved."""
    saved_group = {key: index for index, group in enumerate(saved["param_groups"]) for key in group["params"]}
    positions = iter(range(len(names)))
    groups = [{**group, "params": [next(positions) for _ in group["params"]]} for group in optimizer.param_groups]
    # Groups are matched by their members, since their order may have changed.
    members_by_group = [[names[position] for position in group["params"]] for group in groups]
    matches_by_group = [
        {saved_group[saved_key[name]] for name in members if name in saved_key} for members in members_by_group
    ]
    uses = Counter(index for matches in matches_by_group for index in matches)
    for group, members, matches in zip(groups, members_by_group, matches_by_group, strict=True):
        if source.strict and len(matches) > 1:
            raise misfit(source.path, "the optimizers", f"it splits the group of {members[0]!r} in {len(matches)}")
        # The program has split a saved group in order to give the parts different settings, which must then stay.
        is_split = bool(matches) and uses[min(matches)] > 1
        if source.strict and is_split:
            raise misfit(source.path, "the optimizers", f"it joins the group of {members[0]!r} with another group")
        settings = saved["param_groups"][min(matches)] if matches and not is_split else {}
        group.update({key: value for key, value in settings.items() if key not in ("params", "param_names")})
    return groups


def _match_parameters(names: list[Name], saved: dict[str, Any], source: Source) -> dict[Name, Name]:
    """Returns the keys of the saved parameters in the state dict, by the parameters' live names."""
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    if any(isinstance(key, str) for key in keys) and any(isinstance(name, str) for name in names):
        saved_key = {plain_name(key) if isinstance(key, str) else key: key for key in keys}
    elif len(keys) == len(names):  # Other strategies save positions, and not names.
        saved_key = _match_by_position(names, keys, source)
    else:
        raise misfit(source.path, "the optimizers", f"it holds {len(keys)} unnamed parameters, not {len(names)}")
    if source.strict and (unmatched := saved_key.keys() ^ set(names)):
        raise misfit(source.path, "the optimizers", f"only one side has {sorted(unmatched, key=str)[:8]}")
    if saved["state"] and names and saved_key.keys().isdisjoint(names):
        warnings.warn(
            f"lightning_ckpt: an optimizer starts afresh, because {source.path} has state for none of its parameters. "
            f"The checkpoint has names such as {keys[0]!r}, and the optimizer has names such as {names[0]!r}.",
            stacklevel=1,
        )
    return saved_key


def _match_by_position(names: list[Name], keys: list[Name], source: Source) -> dict[Name, Name]:
    """Pairs the live parameters with the saved ones in order, and warns if the saved names cannot confirm that."""
    saved_names = [key for key in keys if isinstance(key, str)]
    if saved_names and set(saved_names).isdisjoint(names):
        warnings.warn(
            f"lightning_ckpt: optimizer state from {source.path} is matched by position, because no parameter has one "
            f"of its names, such as {saved_names[0]!r}. Load an optimizer together with the model that it trains.",
            stacklevel=1,
        )
    return dict(zip(names, keys, strict=True))


def _restore_per_rank_fields(by_rank: Mapping[str, Any], rank_key: str | None, source: Source) -> dict[Name, Fields]:
    """Returns this rank's saved fields. On another mesh, or without a mesh, all ranks must have saved equal fields."""
    keys = [rank_key] if rank_key is not None and rank_key in by_rank else list(by_rank)
    first, *others = [decode_object(StoredTensor.of(by_rank[key]), source.weights_only) for key in keys] or [{}]
    for other in others:
        try:
            torch.testing.assert_close(other, first, rtol=0, atol=0, equal_nan=True)
        except (AssertionError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{source.path} holds optimizer state of {next(iter(first))!r} that differs by rank and is no "
                "DTensor. Resume on the mesh that saved it, or drop it in on_load_checkpoint."
            ) from error
    return dict(first)


def _distributed_fields(fields: Mapping[str, Any], parameter: torch.Tensor, name: str) -> Fields:
    """Returns one parameter's saved fields, sharded as the optimizer keeps them."""
    restored = {}
    for field, value in fields.items():
        if isinstance(value, torch.Tensor) and field != "step" and _broadcasts_to(value, parameter):
            value = adapters.distribute_like(value, parameter, f"{name}.{field}")
        restored[field] = apply_to_collection(value, torch.Tensor, _copy_if_plain)
    for field in restored.pop(RANK_LOCAL, ()):
        restored[field] = dtensor.local_tensor(restored[field]) if dtensor.is_dtensor(parameter) else restored[field]
    return restored


def _copy_if_plain(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a plain tensor, because it may be memory-mapped from the checkpoint's file."""
    return tensor if adapters.is_distributed(tensor) else copy.deepcopy(tensor)


def _broadcasts_to(value: torch.Tensor, parameter: torch.Tensor) -> bool:
    return value.ndim == parameter.ndim and all(
        size in (1, full_size) for size, full_size in zip(value.shape, parameter.shape, strict=True)
    )
