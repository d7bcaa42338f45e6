"""Loads optimizer state from boxes of the model's global tensors, whatever parallel layout has saved it.

`optimizer.py` saves that state, and explains the terms. Everything here is rank-local and runs in the caller's thread.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lightning_ckpt.adapters import wrappers
from lightning_ckpt.adapters.capturable import keeping_settings_on_device
from lightning_ckpt.adapters.megatron import is_a
from lightning_ckpt.adapters.megatron.offloading import is_freed, offloaded_error
from lightning_ckpt.adapters.megatron.optimizer import (
    IMPLEMENTATION_KEYS,
    INNER_MASTER,
    MASTER,
    SHARDED,
    without,
)
from lightning_ckpt.adapters.megatron.sharding import Part
from lightning_ckpt.adapters.megatron.slots import (
    DP_RESHARDABLE,
    ParameterMap,
    Slot,
    inner_of,
    is_megatron_optimizer,
)
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.shard import OverlappingReads, Shard, StoredTensor

# Megatron sorts parameters into groups by these settings. NeMo adds the last two.
_GROUP_KIND_KEYS = ("wd_mult", "lr_mult", "is_decoupled_lr", "pre_wd_mult", "pre_lr_mult")
# Where the groups have changed, these settings tell which saved group belongs to a live one.
_GROUP_IDENTITY_KEYS = (*_GROUP_KIND_KEYS, "max_lr", "min_lr", "start_wd", "end_wd", "optimizer")
# These depend on the layout or are restored separately, so they are never taken from a saved group.
_STRUCTURAL_KEYS = ("params", "param_names", "is_expert_parallel", "step")

# Given an optimizer and one of its slots, returns where a checkpoint has that slot's state.
Locate = Callable[[Any, Slot], list[Part]]


class SlotState(NamedTuple):
    """The state that has been read for one slot: a CPU tensor in the shape of `slot.stepped` for each field."""

    slot: Slot
    tensors: dict[str, torch.Tensor]


class OptimizerLoad:
    """Loads a saved state into a chain of optimizers, in two phases.

    The constructor reads and checks this rank's share, and raises a `CheckpointError` if it does not fit. Nothing
    changes until `apply`, so the caller can first make sure that every rank has got that far.

    Args:
        optimizers: The links of the chain, or one torch optimizer that trains Megatron's weights.
        parameter_map: Says where their parameters lie in global tensors.
        saved: The state, in the form that `collect_optimizers` gives it. Its tensors may still be on disk.
        strict: Whether to refuse a parameter or a group that has no saved state. Otherwise its state starts afresh.
        locate: Finds a slot's state in a checkpoint whose state is not laid out like the weights. It is None for any
            other checkpoint.

    Attributes:
        slots: What has been read, as one list for each optimizer that has something to train.
    """

    def __init__(
        self,
        optimizers: Sequence[Any],
        parameter_map: ParameterMap,
        saved: Mapping[str, Any],
        strict: bool,
        locate: Locate | None,
    ) -> None:
        self._saved, self._strict, self._reads = saved, strict, OverlappingReads()
        self._optimizers = [optimizer for optimizer in optimizers if inner_of(optimizer) is not None]
        live_groups = [group for optimizer in self._optimizers for group in inner_of(optimizer).param_groups]
        self._group_settings = _match_groups(live_groups, saved["param_groups"], strict)
        self._step = None
        if "step" in saved:
            step = torch.empty((), dtype=torch.int64)
            StoredTensor.of(saved["step"]).read([Shard((), step)])
            self._step = int(step)
        self.slots: list[list[SlotState]] = []
        for optimizer in self._optimizers:
            slot_states = []
            for slot in parameter_map.slots(optimizer):
                parts = locate(optimizer, slot) if locate else slot.parts
                slot_states.append(SlotState(slot, self._read_slot(optimizer, slot, parts)))
            self.slots.append(slot_states)
        self._reads.finish()

    def _read_slot(self, optimizer: Any, slot: Slot, stacked_parts: list[Part]) -> dict[str, torch.Tensor]:
        """Starts reading each field that the checkpoint has for all of a slot's parts."""
        if is_freed(slot.stepped):
            raise offloaded_error(f"the optimizer's master of {stacked_parts[0].key!r}")
        tensors, fields = {}, self._saved[SHARDED]
        for field, saved_by_key in fields.items():
            # A weight of which some layers were frozen has its state stored layer by layer.
            parts = [part if part.key in saved_by_key else part.unstacked() for part in stacked_parts]
            if not all(part.key in saved_by_key for part in parts):
                continue
            sources = [StoredTensor.of(saved_by_key[part.key]) for part in parts]
            values = torch.zeros(slot.stepped.numel(), dtype=sources[0].dtype, device="cpu")
            for part, source in zip(parts, sources, strict=True):
                part.check(source)
                self._reads.start(source, part.shards(values, slot.start))
            tensors[field] = values.view(slot.stepped.shape)
        # Megatron gives every parameter a state, but the links of a chain may keep different fields. So a slot's
        # state counts as missing only if it has none of the saved moments.
        moments = [field for field in fields if field != MASTER]
        if moments and tensors.keys() <= {MASTER} and is_megatron_optimizer(optimizer):
            self._report_missing(field=moments[0], key=stacked_parts[0].key, saved_by_key=fields[moments[0]])
        if MASTER in tensors and (tensors[MASTER].dtype == torch.int16) != _keeps_remainders(optimizer, slot):
            # A state with nothing but masters was saved before the first step, so the weights can serve as masters.
            if tensors.keys() == {MASTER}:
                return {}
            raise CheckpointError(
                f"only one of the checkpoint and this run keeps the master of {stacked_parts[0].key!r} as an int16 "
                "remainder. Use the store_param_remainders of the run that saved"
            )
        return tensors

    def _report_missing(self, field: str, key: str, saved_by_key: Mapping[str, object]) -> None:
        """Raises for a weight that has no saved state, or only warns if the load is not strict."""
        name = key.partition(DP_RESHARDABLE)[0]
        if DP_RESHARDABLE in key or any(saved_key.startswith(name + DP_RESHARDABLE) for saved_key in saved_by_key):
            problem = f"the optimizer state of {name!r} is dp_reshardable, and needs the split that it was saved with"
        else:
            problem = f"it has no {field!r} for {key!r}"
        if self._strict:
            raise CheckpointError(problem)
        warnings.warn(f"Starting some optimizer state afresh, since {problem}.", stacklevel=1)

    @torch.no_grad()
    def apply(self) -> None:
        """Sets the optimizers' masters, moments, steps, parameter groups and loss scale to what has been read.

        The model's weights must have been loaded already, since a master that was not saved is made from its weight.
        """
        group_settings = iter(self._group_settings)
        for optimizer, slot_states in zip(self._optimizers, self.slots, strict=True):
            inner = inner_of(optimizer)
            state = {slot.position: self._prepare_slot(optimizer, slot, tensors) for slot, tensors in slot_states}
            groups = [{**group, **next(group_settings)} for group in inner.state_dict()["param_groups"]]
            if self._step is not None and _counts_steps_by_group(inner):
                for group in groups:
                    group["step"] = self._step
            with keeping_settings_on_device([inner]):
                _load_inner(inner, state, groups)
            # CPU offloading may leave some parameters to a fused optimizer on the GPU, which counts steps by group.
            gpu_optimizer: Any = getattr(inner, "gpu_optimizer", None)
            if self._step is not None and _counts_steps_by_group(gpu_optimizer):
                for group in gpu_optimizer.param_groups:
                    group["step"] = self._step
                for parameter_state in gpu_optimizer.state.values():
                    parameter_state.pop("step", None)
            if getattr(optimizer, "grad_scaler", None) is not None and self._saved.get("grad_scaler"):
                optimizer.grad_scaler.load_state_dict(self._saved["grad_scaler"])

    def _prepare_slot(self, optimizer: Any, slot: Slot, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns a slot's state for the inner optimizer. A master that is not part of that state is set in place."""
        state = dict(tensors)
        master = state.pop(MASTER) if MASTER in state else weights_of(slot).float()
        if _is_precision_aware(optimizer):
            # An empty state must stay empty, so that the optimizer still initializes it at its first step.
            if state:
                state[INNER_MASTER] = master
        elif slot.stepped is not slot.parameter:
            slot.stepped.copy_(master)
        # SGD, whose only field is its momentum buffer, counts no steps.
        needs_step = bool(state.keys() - {"momentum_buffer"}) and not _counts_steps_by_group(inner_of(optimizer))
        if needs_step and self._step is not None:
            # Each parameter needs a tensor of its own, because Adam increments it in place.
            state["step"] = torch.tensor(float(self._step))
        return state


def _load_inner(inner: Any, state: dict[int, dict[str, torch.Tensor]], groups: list[dict[str, Any]]) -> None:
    """Calls the inner optimizer's `load_state_dict`, and works around a fault of the CPU-offloading optimizer."""
    if not is_a(inner, "optimizer.cpu_offloading.hybrid_optimizer", "HybridDeviceOptimizer"):
        non_empty = {position: tensors for position, tensors in state.items() if tensors}
        inner.load_state_dict({"state": non_empty, "param_groups": groups})
        return

    def update_masters() -> None:
        """Replaces Megatron's method, which on 0.16 raises KeyError for a parameter that has no state yet."""
        for parameter, parameter_state in inner.state.items():
            if INNER_MASTER in parameter_state:
                inner.param_to_inner_param[parameter].data.copy_(parameter_state[INNER_MASTER])

    inner._update_fp32_params_by_new_state = update_masters
    try:
        inner.load_state_dict({"state": state, "param_groups": groups})
    finally:
        del inner._update_fp32_params_by_new_state


def weights_of(slot: Slot) -> torch.Tensor:
    """Returns the model's weights in the slot's range, dequantized if need be, in the shape of `slot.stepped`."""
    flat = wrappers.values_of(slot.parameter).detach().reshape(-1)
    return flat[slot.start : slot.start + slot.stepped.numel()].view(slot.stepped.shape)


def _is_precision_aware(optimizer: Any) -> bool:
    """Returns whether the inner optimizer keeps the masters in its own state."""
    return bool(getattr(getattr(optimizer, "config", None), "use_precision_aware_optimizer_no_fp8_or_ds_fp8", False))


def _keeps_remainders(optimizer: Any, slot: Slot) -> bool:
    """Returns whether the optimizer keeps, in place of a master, only the 16 bits that the bf16 weight lacks."""
    return bool(getattr(inner_of(optimizer), "store_param_remainders", False)) and slot.stepped.dtype == torch.bfloat16


def _counts_steps_by_group(inner: Any) -> bool:
    """Returns whether the optimizer is a fused one from Transformer Engine or Apex.

    These keep one step for each parameter group, whereas torch's optimizers keep one for each parameter.
    """
    return any(cls.__module__.startswith(("transformer_engine.", "apex.")) for cls in type(inner).__mro__)


def _match_groups(live: list[dict[str, Any]], saved: list[dict[str, Any]], strict: bool) -> list[dict[str, Any]]:
    """Returns the saved settings, such as the learning rate, for each live parameter group.

    Groups are paired by position if both runs have the same kinds in the same order, and otherwise by their settings.
    The lists may differ between layouts, because experts have groups of their own only under expert parallelism.
    """

    def is_expert(group: Mapping[str, Any]) -> bool:
        return bool(group.get("is_expert_parallel"))

    def kind_of(group: Mapping[str, Any]) -> object:
        return is_expert(group), [group.get(key) for key in _GROUP_KIND_KEYS]

    def best_match(group: Mapping[str, Any]) -> dict[str, Any]:
        identity = {key: group[key] for key in _GROUP_IDENTITY_KEYS if key in group}
        alike = [other for other in saved if all(other.get(key, value) == value for key, value in identity.items())]
        if not alike and strict:
            raise CheckpointError(f"it has no parameter group with {identity}")
        # An expert group prefers a saved expert group, and a dense group a dense one, but either will do.
        return min(alike, key=lambda other: is_expert(other) != is_expert(group), default={})

    has_same_groups = list(map(kind_of, saved)) == list(map(kind_of, live))
    matched = saved if has_same_groups else [best_match(group) for group in live]
    return [without(group, *_STRUCTURAL_KEYS, *IMPLEMENTATION_KEYS) for group in matched]
