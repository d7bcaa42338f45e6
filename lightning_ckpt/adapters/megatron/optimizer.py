"""Saves optimizer state as boxes of the model's global tensors, so that it loads on any parallel layout.

A Megatron optimizer wraps an *inner* torch optimizer. The `state_dict` and `load_state_dict` of the Megatron optimizer
lose the moments, the step, or both, so the inner optimizer's methods are used. Those methods are also where Transformer
Engine's FusedAdam unscales its state, and where the CPU-offloading optimizer moves its state.

A *field* is one entry of a parameter's state, such as `exp_avg`. The *master* is the fp32 copy of a low-precision
weight, and is stored as one more field. Everything here is rank-local and runs in the caller's thread.
"""

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters.megatron.offloading import is_freed, offloaded_error
from lightning_ckpt.adapters.megatron.shard_cache import cache_of
from lightning_ckpt.adapters.megatron.sharding import add
from lightning_ckpt.adapters.megatron.slots import (
    ParameterMap,
    Slot,
    inner_of,
    stepped_tensors,
)
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.shard import ScatteredTensor, Shard

# A saved state has its tensors under this key, by field and then by the weight's key.
SHARDED = "sharded"
# A checkpoint has the masters in this field.
MASTER = "fp32_param"
# A precision-aware optimizer keeps the masters in the inner optimizer's state, in this field.
INNER_MASTER = "master_param"

# These say how the optimizer is run, which is for the new run to choose. Some of them also hold classes, which
# `weights_only` would refuse.
IMPLEMENTATION_KEYS = (
    "fused",
    "foreach",
    "capturable",
    "offload_fraction",
    "cpu_optimizer_cls",
    "gpu_optimizer_cls",
    "param_update_in_fp32",
    "pin_cpu_grads",
    "pin_cpu_params",
    "overlap_cpu_optimizer_d2h_h2d",
)

# The global tensors of an optimizer's state, by field and by the weight's key.
_ShardedFields = dict[tuple[str, str], ScatteredTensor]


class _Link(NamedTuple):
    """One optimizer of a chain, and the fields that its inner optimizer keeps for each slot, by position."""

    optimizer: Any
    states: Mapping[int, Mapping[str, Any]]


def collect_optimizers(optimizers: Sequence[Any], parameter_map: ParameterMap, frozen: Set[str]) -> dict[str, Any]:
    """Returns this rank's share of the state of a chain of optimizers, with no gather.

    The whole chain gets one state, because its split into dense and expert optimizers depends on the parallel layout.
    docs/format.md describes that state.

    Args:
        optimizers: The links of the chain, or one torch optimizer that trains Megatron's weights.
        parameter_map: Says where their parameters lie in global tensors.
        frozen: The keys of the weights of which any rank has frozen a part. Megatron stacks the layers of a weight into
            one global tensor, and a frozen layer would leave a hole in that tensor's state. So the state of these
            weights is stored layer by layer.

    Raises:
        CheckpointError: The parameters are at different steps, or a field does not have one value for each weight.
    """
    state: dict[str, Any] = {"param_groups": []}
    steps, links = set(), []
    for optimizer in optimizers:
        if inner_of(optimizer) is None:
            continue
        inner_state = inner_of(optimizer).state_dict()
        for group in inner_state["param_groups"]:
            state["param_groups"].append(without(group, "params", "step", *IMPLEMENTATION_KEYS))
            if group["params"] and "step" in group:  # FusedAdam counts steps by group.
                steps.add(int(group["step"]))
        steps |= _distinct_steps([fields.get("step") for fields in inner_state["state"].values()])
        links.append(_Link(optimizer, inner_state["state"]))
        if getattr(optimizer, "grad_scaler", None) is not None:
            state["grad_scaler"] = optimizer.grad_scaler.state_dict()
    if len(steps) > 1:
        raise CheckpointError(
            f"The optimizer's parameters are at different steps, {sorted(steps)}, and a Megatron checkpoint holds one. "
            "Give every trainable parameter a gradient in every step, as Megatron's DistributedDataParallel does."
        )
    if steps:
        # A plain number would be saved from rank 0 alone, which may train nothing and so have no step.
        state["step"] = ScatteredTensor(dtype=torch.int64, shape=(), shards=[Shard((), torch.tensor(steps.pop()))])
    sharded: dict[str, dict[str, ScatteredTensor]] = defaultdict(dict)
    for (field, key), tensor in _shard_fields_with_cache(links, parameter_map, frozen).items():
        sharded[field][key] = tensor
    return {**state, SHARDED: dict(sharded)}


def _distinct_steps(steps: list[Any]) -> set[int]:
    """Returns the distinct values of the parameters' steps. Steps on a GPU are fetched together, to wait only once."""
    on_gpu = [step for step in steps if isinstance(step, torch.Tensor) and not step.is_cpu]
    others = [step for step in steps if step is not None and getattr(step, "is_cpu", True)]
    fetched = torch.stack([step.reshape(()).to(on_gpu[0].device) for step in on_gpu]).tolist() if on_gpu else []
    return set(map(int, (*fetched, *others)))


def _shard_fields_with_cache(links: list[_Link], parameter_map: ParameterMap, frozen: Set[str]) -> _ShardedFields:
    """Returns the result of `_shard_fields`, and reuses the last save's description if nothing has changed."""
    if not links:
        return {}
    sources, layouts = [], []
    for optimizer, states in links:
        stepped = stepped_tensors(optimizer)
        names = [(position, field) for position, fields in states.items() for field in fields if field != "step"]
        names = [(position, field) for position, field in names if states[position][field] is not None]
        sources += [*stepped, *(states[position][field] for position, field in names)]
        layouts.append((weakref.ref(optimizer), list(map(id, stepped)), names))
    parameter_signature = parameter_map.signature()
    shards: _ShardedFields = cache_of(links[0].optimizer).shards(
        partial(_shard_fields, links, parameter_map, frozen),
        signature=None if parameter_signature is None else (parameter_signature, frozenset(frozen), layouts),
        sources=sources,
    )
    return shards


def _shard_fields(links: list[_Link], parameter_map: ParameterMap, frozen: Set[str]) -> _ShardedFields:
    """Cuts each slot's masters and fields into boxes of the model's global tensors."""
    fields: dict[str, dict[str, ScatteredTensor]] = defaultdict(dict)
    for optimizer, states in links:
        for slot in parameter_map.slots(optimizer):
            if not slot.writes:
                continue
            slot_state = states.get(slot.position, {})
            tensors = {field: value for field, value in slot_state.items() if value is not None and field != "step"}
            if INNER_MASTER in tensors:
                tensors[MASTER] = tensors.pop(INNER_MASTER)
            elif slot.stepped is not slot.parameter and slot.stepped.dtype == torch.float32:
                tensors[MASTER] = slot.stepped
            parts = [part.unstacked() if part.key in frozen else part for part in slot.parts]
            for field, tensor in tensors.items():
                values = _flat_values(tensor, slot, field)
                for part in parts:
                    add(fields[field], part, values.dtype, part.shards(values, slot.start))
    return {(field, key): tensor for field, by_key in fields.items() for key, tensor in by_key.items()}


def _flat_values(tensor: object, slot: Slot, field: str) -> torch.Tensor:
    """Returns one field of a slot's state as a flat plain tensor, and refuses one that has another shape."""
    if not isinstance(tensor, torch.Tensor) or tensor.shape != slot.stepped.shape:
        raise CheckpointError(
            f"The optimizer's {field!r} for {slot.parts[0].key!r} does not have one value for each weight, so it "
            "cannot be sharded as the weight is. Use one of Megatron's optimizers."
        )
    if is_freed(tensor):
        raise offloaded_error(f"the optimizer's {field!r} for {slot.parts[0].key!r}")
    return adapters.plain_values(tensor, f"{field}.{slot.parts[0].key}").reshape(-1)


def without(group: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """Returns a parameter group's settings, except those under these keys."""
    return {key: value for key, value in group.items() if key not in keys}
