"""Optimizer state by parameter name, which holds on any mesh and in any order of groups."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning_utilities.core.apply_func import apply_to_collection
from torch.optim import Optimizer

from lightning_ckpt import adapters
from lightning_ckpt.adapters import dtensor, torchao, wrappers
from lightning_ckpt.adapters.objects import decode_object, encode_object
from lightning_ckpt.engine.coordinator import LOCAL
from lightning_ckpt.engine.split import find_tensors
from lightning_ckpt.errors import CheckpointError, misfit
from lightning_ckpt.formats.keys import BY_RANK, OTHER_STATE, RANK_LOCAL, plain_name
from lightning_ckpt.plugin.compat import is_a
from lightning_ckpt.plugin.trainee import Trainee, rank_key
from lightning_ckpt.shard import StoredTensor


def unwrapped(optimizer: Optimizer) -> Optimizer:
    return optimizer.optimizer if is_a(optimizer, LightningOptimizer) else optimizer


def collect(trainee: Trainee, optimizer: Optimizer, gather: bool) -> dict[str, Any]:
    optimizer = unwrapped(optimizer)
    parameters = parameters_of(trainee, optimizer)
    names, state = list(parameters), optimizer.state_dict()
    piecewise = torchao.is_low_bit_optimizer(optimizer) and not gather
    numbered = {key: value for key, value in state["state"].items() if isinstance(key, int)}
    if other := {key: value for key, value in state["state"].items() if key not in numbered}:
        state[OTHER_STATE] = other
    sharded = {
        names[index]: fields for index, fields in numbered.items() if dtensor.is_dtensor(parameters[names[index]])
    }
    own: dict[str | int, dict[str, Any]] = {}
    for name, field in _odd_fields(trainee, optimizer, sharded, parameters):
        if field in sharded.get(name, ()):
            own.setdefault(name, {})[field] = sharded[name][field]
    for name, fields in sharded.items():
        sharded[name] = _as_dtensors(fields | dict.fromkeys(own.get(name, ())), parameters[name], piecewise)
    state["state"] = {index: sharded.get(names[index], fields) for index, fields in numbered.items()}
    if gather:
        state = apply_to_collection(state, torch.Tensor, _gathered, keep=trainee.strategy.is_global_zero)
    if own and gather:
        everyone: list[Any] = [None] * trainee.strategy.world_size
        torch.distributed.all_gather_object(everyone, (rank_key(trainee.strategy), encode_object(own).shards[0].values))
        state[BY_RANK] = dict(everyone)
    elif own:
        state[BY_RANK] = {rank_key(trainee.strategy): encode_object(own)}
    return {
        **state,
        "state": {names[index]: value for index, value in state["state"].items()},
        "param_groups": [{**group, "params": [names[i] for i in group["params"]]} for group in state["param_groups"]],
    }


def _odd_fields(
    trainee: Trainee, optimizer: Optimizer, state: Mapping[str | int, Any], parameters: Mapping[str | int, torch.Tensor]
) -> list[Any]:
    """Those with plain tensors that on some rank do not have the shard's shape, so that each rank must keep its own."""

    def is_odd(value: object, parameter: torch.Tensor) -> bool:
        if isinstance(value, torch.Tensor) and not dtensor.is_dtensor(value):
            return value.ndim > 0 and value.shape != dtensor.local_tensor(parameter).shape
        return any(tensor.ndim and not adapters.is_distributed(tensor) for _, tensor in find_tensors(value).values())

    def own() -> list[Any]:
        trainee.io.wait()
        return [
            [name, f]
            for name, fields in state.items()
            for f, value in fields.items()
            if is_odd(value, parameters[name])
        ]

    if type(optimizer).__module__.startswith(("torch.optim.", "torchao.")):  # their state is DTensors
        return []
    coordinator, path = trainee.io._runtime.callers or LOCAL, "the optimizer's state"
    odd: list[Any] = coordinator.exchange(
        "collect", path, own, lambda ranks: [list({(*f,) for own in ranks for f in own})] * len(ranks), usual=[]
    )
    return odd


def _as_dtensors(state: dict[str, Any], parameter: torch.Tensor, piecewise: bool) -> dict[str, Any]:
    """Plain tensors are taken from rank 0, which would give every rank its shard."""
    result = dict(state)
    for field, value in state.items():
        if dtensor.is_dtensor(value):
            result[field] = adapters.piecewise(value) if piecewise else value
        elif isinstance(value, torch.Tensor) and value.ndim and value.shape == dtensor.local_tensor(parameter).shape:
            result[field] = dtensor.wrap_like(value, parameter, tuple(parameter.shape))
            result.setdefault(RANK_LOCAL, []).append(field)
    return result


def _gathered(tensor: Any, keep: bool) -> torch.Tensor | None:
    if dtensor.is_dtensor(tensor):  # some ranks' shards may be low-bit, and others' plain
        local = wrappers.values_of(dtensor.local_tensor(tensor)).to(tensor.dtype)
        gatherable: Any = dtensor.wrap_like(local, tensor, tuple(tensor.shape))
        tensor = gatherable.full_tensor()
    whole: torch.Tensor = tensor
    return whole.cpu() if keep else None


def _own_fields(trainee: Trainee, by_rank: Mapping[str, Any]) -> dict[str | int, dict[str, Any]]:
    """On another mesh, only what all ranks had alike can be had."""
    keys = [key] if (key := rank_key(trainee.strategy)) in by_rank else list(by_rank)
    first, *others = [decode_object(StoredTensor.of(by_rank[key]), trainee.io._runtime.run[1]) for key in keys] or [{}]
    for other in others:
        try:
            torch.testing.assert_close(other, first, rtol=0, atol=0, equal_nan=True)
        except (AssertionError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{trainee.path} holds optimizer state of {next(iter(first))!r} that differs by rank and is no "
                "DTensor. Resume on the mesh that saved it, or drop it in on_load_checkpoint."
            ) from error
    return dict(first)


def parameters_of(trainee: Trainee, optimizer: Optimizer) -> dict[str | int, torch.Tensor]:
    """An optimizer's parameters in its order, by name, or by position for those that the module does not hold."""
    names = {id(value): plain_name(name) for name, value in trainee.module.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return {names.get(id(parameter), position): parameter for position, parameter in enumerate(parameters)}


def name_gathered_parameters(trainee: Trainee, states: list[dict[str, Any]]) -> None:
    """Where Lightning gathers, it numbers the parameters in the module's order, not in the optimizer's."""
    for state in states:
        name_parameters(state, [plain_name(name) for name, _ in trainee.module.named_parameters()])


def name_parameters(state: dict[str, Any], in_order: Sequence[str | int]) -> None:
    names = dict(enumerate(in_order))
    state["state"] = {names.get(key, key): value for key, value in state["state"].items()}
    for group in state["param_groups"]:
        group["params"] = [names.get(key, key) for key in group["params"]]


def restore(trainee: Trainee, states: list[dict[str, Any]], strict: bool) -> None:
    def mismatch(detail: str) -> CheckpointError:
        return misfit(trainee.path, "the optimizers", detail)

    for optimizer, saved in zip(trainee.optimizers, states, strict=False):
        parameters = parameters_of(trainee, optimizer)
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        names = list(parameters)
        if any(isinstance(key, str) for key in keys) and any(isinstance(name, str) for name in names):
            saved_key = {plain_name(key) if isinstance(key, str) else key: key for key in keys}
        elif len(keys) == len(names):  # other strategies save positions, not names
            saved_key = dict(zip(names, keys, strict=True))
        else:
            raise mismatch(f"it holds {len(keys)} unnamed parameters, not {len(names)}")
        if strict and (odd := saved_key.keys() ^ parameters.keys()):
            raise mismatch(f"only one side has {sorted(odd, key=str)[:8]}")
        state = {
            position: _parameter_state(saved["state"][saved_key[name]], parameter, str(name))
            for position, (name, parameter) in enumerate(parameters.items())
            if name in saved_key and saved_key[name] in saved["state"]
        }
        own = _own_fields(trainee, saved.get(BY_RANK, {}))
        state = {position: fields | own.get(names[position], {}) for position, fields in state.items()}
        group_of = {key: index for index, group in enumerate(saved["param_groups"]) for key in group["params"]}
        groups = optimizer.state_dict()["param_groups"]
        for group in groups:  # matched by their members, since their order may have changed
            members = [names[position] for position in group["params"]]
            matches = {group_of[saved_key[name]] for name in members if name in saved_key}
            if strict and len(matches) > 1:
                raise mismatch(f"it splits the group of {members[0]!r} in {len(matches)}")
            settings = saved["param_groups"][min(matches)] if matches else {}
            group.update({key: value for key, value in settings.items() if key not in ("params", "param_names")})
        optimizer.load_state_dict(
            {**saved, "state": state | copy.deepcopy(saved.get(OTHER_STATE, {})), "param_groups": groups}
        )


def _parameter_state(state: Mapping[str, Any], parameter: torch.Tensor, key: str) -> dict[str, Any]:
    restored = {}
    for field, value in state.items():
        if isinstance(value, torch.Tensor) and field != "step" and _broadcasts_to(value, parameter):
            value = adapters.distribute_like(value, parameter, f"{key}.{field}")
        restored[field] = apply_to_collection(value, torch.Tensor, _off_the_file)
    for field in restored.pop(RANK_LOCAL, ()):
        restored[field] = dtensor.local_tensor(restored[field]) if dtensor.is_dtensor(parameter) else restored[field]
    return restored


def _off_the_file(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if adapters.is_distributed(tensor) else copy.deepcopy(tensor)


def _broadcasts_to(value: torch.Tensor, parameter: torch.Tensor) -> bool:
    return value.ndim == parameter.ndim and all(
        size in (1, own) for size, own in zip(value.shape, parameter.shape, strict=True)
    )
