"""Optimizer state by parameter name, which holds on any mesh and in any order of groups."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning_utilities.core.apply_func import apply_to_collection
from torch.optim import Optimizer

from lightning_ckpt import adapters
from lightning_ckpt.adapters import dtensor, torchao
from lightning_ckpt.errors import CheckpointError, misfit
from lightning_ckpt.plugin.names import plain_name

_LOCAL = "rank_local"  # lists the fields that the optimizer keeps as plain tensors of its shard's shape
_OTHER = "other_state"  # what it keeps under keys that are no parameters


def collect(trainer: Trainer, optimizer: Optimizer, gather: bool) -> dict[str, Any]:
    if isinstance(optimizer, LightningOptimizer):
        optimizer = optimizer.optimizer
    parameters = parameters_of(trainer, optimizer)
    names, state = list(parameters), optimizer.state_dict()
    piecewise = torchao.is_low_bit_optimizer(optimizer) and not gather
    own = {key: value for key, value in state["state"].items() if isinstance(key, int)}
    if other := {key: value for key, value in state["state"].items() if key not in own}:
        state[_OTHER] = other
    state["state"] = {index: _as_dtensors(value, parameters[names[index]], piecewise) for index, value in own.items()}
    if gather:
        state = apply_to_collection(state, torch.Tensor, _gathered, keep=trainer.is_global_zero)
    return {
        **state,
        "state": {names[index]: value for index, value in state["state"].items()},
        "param_groups": [{**group, "params": [names[i] for i in group["params"]]} for group in state["param_groups"]],
    }


def _as_dtensors(state: dict[str, Any], parameter: torch.Tensor, piecewise: bool) -> dict[str, Any]:
    """Plain tensors are taken from rank 0, which would give every rank its shard."""
    if not dtensor.is_dtensor(parameter):
        return state
    result = dict(state)
    for field, value in state.items():
        if dtensor.is_dtensor(value):
            result[field] = adapters.piecewise(value) if piecewise else value
        elif isinstance(value, torch.Tensor) and value.ndim and value.shape == dtensor.local_tensor(parameter).shape:
            result[field] = dtensor.around(value, parameter, tuple(parameter.shape))
            result.setdefault(_LOCAL, []).append(field)
    return result


def _gathered(tensor: Any, keep: bool) -> torch.Tensor | None:
    whole: torch.Tensor = tensor.full_tensor() if adapters.is_distributed(tensor) else tensor
    return whole.cpu() if keep else None


def parameters_of(trainer: Trainer, optimizer: Optimizer) -> dict[str | int, torch.Tensor]:
    """An optimizer's parameters in its order, by name, or by position for those that the module does not hold."""
    names = {id(value): plain_name(name) for name, value in trainer.lightning_module.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return {names.get(id(parameter), position): parameter for position, parameter in enumerate(parameters)}


def name_gathered_parameters(trainer: Trainer, states: list[dict[str, Any]]) -> None:
    """Where Lightning gathers, it numbers the parameters in the module's order, not in the optimizer's."""
    names = dict(enumerate(plain_name(name) for name, _ in trainer.lightning_module.named_parameters()))
    for state in states:
        state["state"] = {names.get(key, key): value for key, value in state["state"].items()}
        for group in state["param_groups"]:
            group["params"] = [names.get(key, key) for key in group["params"]]


def restore(trainer: Trainer, states: list[dict[str, Any]], strict: bool) -> None:
    def mismatch(detail: str) -> CheckpointError:
        return misfit(trainer.ckpt_path, "the optimizers", detail)

    for optimizer, saved in zip(trainer.optimizers, states, strict=False):
        parameters = parameters_of(trainer, optimizer)
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        names = list(parameters)
        if any(isinstance(key, str) for key in keys):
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
            {**saved, "state": state | copy.deepcopy(saved.get(_OTHER, {})), "param_groups": groups}
        )


def _parameter_state(state: Mapping[str, Any], parameter: torch.Tensor, key: str) -> dict[str, Any]:
    restored = {}
    for field, value in state.items():
        if isinstance(value, torch.Tensor) and field != "step" and _broadcasts_to(value, parameter):
            value = adapters.distribute_like(value, parameter, f"{key}.{field}")
        restored[field] = apply_to_collection(value, torch.Tensor, _off_the_file)
    for field in restored.pop(_LOCAL, ()):
        restored[field] = dtensor.local_tensor(restored[field]) if dtensor.is_dtensor(parameter) else restored[field]
    return restored


def _off_the_file(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if adapters.is_distributed(tensor) else copy.deepcopy(tensor)


def _broadcasts_to(value: torch.Tensor, parameter: torch.Tensor) -> bool:
    return value.ndim == parameter.ndim and all(
        size in (1, own) for size, own in zip(value.shape, parameter.shape, strict=True)
    )
