"""Optimizer state as boxes of the model's global tensors, so that it loads on any parallel layout.

It goes through the inner optimizer's own state_dict and load_state_dict, which is where Transformer Engine's
FusedAdam unscales its state and the CPU-offloading optimizer moves it. Megatron's lose the moments, the step, or both.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters import wrappers
from lightning_ckpt.adapters.megatron import is_a
from lightning_ckpt.adapters.megatron.sharding import Part, add
from lightning_ckpt.adapters.megatron.slots import DP_RESHARDABLE, ParameterMap, Slot, inner_of, is_megatron_optimizer
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.shard import ScatteredTensor, Shard, StoredTensor

SHARDED, MASTER = "sharded", "fp32_param"
_OWN_MASTER = "master_param"  # where a precision-aware optimizer keeps it
_GROUP_KIND = ("wd_mult", "lr_mult", "is_decoupled_lr", "pre_wd_mult", "pre_lr_mult")  # the last two are NeMo's
_GROUP_IDENTITY = (*_GROUP_KIND, "max_lr", "min_lr", "start_wd", "end_wd", "optimizer")
_STRUCTURAL = ("params", "param_names", "is_expert_parallel", "step")
_HOW_IT_RUNS = (  # the new run's choice, and some are classes, which weights_only would refuse
    *("fused", "foreach", "capturable", "offload_fraction", "cpu_optimizer_cls", "gpu_optimizer_cls"),
    *("param_update_in_fp32", "pin_cpu_grads", "pin_cpu_params", "overlap_cpu_optimizer_d2h_h2d"),
)

Locate = Callable[[Any, Slot], list[Part]]


def collect_optimizers(optimizers: Sequence[Any], parameter_map: ParameterMap, frozen: Set[str]) -> dict[str, Any]:
    """One state for a whole chain, since how it is split into dense and expert optimizers depends on the layout.

    Where any rank has `frozen` a layer of a stacked weight, the state would have holes, so it is kept layer by layer.
    """
    fields: dict[str, dict[str, ScatteredTensor]] = defaultdict(dict)
    state: dict[str, Any] = {"param_groups": []}
    steps = set()
    for optimizer in (optimizer for optimizer in optimizers if inner_of(optimizer) is not None):
        inner = inner_of(optimizer).state_dict()
        for group in inner["param_groups"]:
            state["param_groups"].append(_without(group, "params", "step", *_HOW_IT_RUNS))
            if group["params"] and "step" in group:  # FusedAdam counts by group
                steps.add(int(group["step"]))
        for slot in parameter_map.slots(optimizer):
            tensors = {key: value for key, value in inner["state"].get(slot.position, {}).items() if value is not None}
            if "step" in tensors:
                steps.add(int(tensors.pop("step")))
            if _OWN_MASTER in tensors or (slot.stepped is not slot.parameter and slot.stepped.dtype == torch.float32):
                tensors[MASTER] = tensors.pop(_OWN_MASTER, slot.stepped)
            for field, tensor in tensors.items() if slot.writes else ():
                values = _flat(tensor, slot, field)
                for part in (part.unstacked() if part.key in frozen else part for part in slot.parts):
                    add(fields[field], part, values.dtype, part.shards(values, slot.start))
        if getattr(optimizer, "grad_scaler", None) is not None:
            state["grad_scaler"] = optimizer.grad_scaler.state_dict()
    if len(steps) > 1:
        raise CheckpointError(
            f"The optimizer's parameters are at different steps, {sorted(steps)}, and a Megatron checkpoint holds one. "
            "Give every trainable parameter a gradient in every step, as Megatron's DistributedDataParallel does."
        )
    if steps:  # rank 0 may train nothing
        state["step"] = ScatteredTensor(torch.int64, (), [Shard((), torch.tensor(steps.pop()))])
    return {**state, SHARDED: dict(fields)}


def _flat(tensor: object, slot: Slot, field: str) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or tensor.shape != slot.stepped.shape:
        raise CheckpointError(
            f"The optimizer's {field!r} for {slot.parts[0].key!r} does not have one value for each weight, so it "
            "cannot be sharded as the weight is. Use one of Megatron's optimizers."
        )
    return adapters.plain_values(tensor, f"{field}.{slot.parts[0].key}").reshape(-1)


class OptimizerLoad:
    """Reads and checks everything first. Nothing changes until `apply`."""

    def __init__(
        self,
        optimizers: Sequence[Any],
        parameter_map: ParameterMap,
        saved: Mapping[str, Any],
        strict: bool,
        locate: Locate | None,
    ) -> None:
        self._saved, self._strict = saved, strict
        self._optimizers = [optimizer for optimizer in optimizers if inner_of(optimizer) is not None]
        self._groups = _match_groups([g for o in self._optimizers for g in inner_of(o).param_groups], saved, strict)
        self._step = None
        if "step" in saved:
            StoredTensor.of(saved["step"]).read([Shard((), step := torch.empty((), dtype=torch.int64))])
            self._step = int(step)
        self.slots = [
            [(slot, self._read(o, slot, locate(o, slot) if locate else slot.parts)) for slot in parameter_map.slots(o)]
            for o in self._optimizers
        ]

    def _read(self, optimizer: Any, slot: Slot, stacked: list[Part]) -> dict[str, torch.Tensor]:
        tensors, fields = {}, self._saved[SHARDED]
        for field, saved in fields.items():
            parts = [part if part.key in saved else part.unstacked() for part in stacked]
            if not all(part.key in saved for part in parts):
                continue
            sources = [StoredTensor.of(saved[part.key]) for part in parts]
            values = torch.zeros(slot.stepped.numel(), dtype=sources[0].dtype, device="cpu")
            for part, source in zip(parts, sources, strict=True):
                part.check(source)
                source.read(part.shards(values, slot.start))
            tensors[field] = values.view(slot.stepped.shape)
        # Megatron gives every parameter a state, but the links of a chain may keep different fields.
        moments = [field for field in fields if field != MASTER]
        if moments and tensors.keys() <= {MASTER} and is_megatron_optimizer(optimizer):
            self._lacks(moments[0], stacked[0].key, fields[moments[0]])
        if MASTER in tensors and (tensors[MASTER].dtype == torch.int16) != _keeps_remainders(optimizer, slot):
            if tensors.keys() == {MASTER}:  # saved before the first step, so the weights will do
                return {}
            raise CheckpointError(
                f"only one side keeps the master of {stacked[0].key!r} as an int16 remainder. "
                "Use the store_param_remainders of the run that saved"
            )
        return tensors

    def _lacks(self, field: str, key: str, saved: Mapping[str, object]) -> None:
        name = key.partition(DP_RESHARDABLE)[0]
        if DP_RESHARDABLE in key or any(other.startswith(name + DP_RESHARDABLE) for other in saved):
            problem = f"the optimizer state of {name!r} is dp_reshardable, and needs the split that it was saved with"
        else:
            problem = f"it has no {field!r} for {key!r}"
        if self._strict:
            raise CheckpointError(problem)
        warnings.warn(f"Starting some optimizer state afresh, since {problem}.", stacklevel=1)

    @torch.no_grad()
    def apply(self) -> None:
        saved_groups = iter(self._groups)
        for optimizer, slots in zip(self._optimizers, self.slots, strict=True):
            inner = inner_of(optimizer)
            state = {slot.position: self._place(optimizer, slot, tensors) for slot, tensors in slots}
            groups = [{**group, **next(saved_groups)} for group in inner.state_dict()["param_groups"]]
            for group in groups if self._step is not None and _counts_by_group(inner) else ():
                group["step"] = self._step
            _load_inner(inner, state, groups)
            on_gpu: Any = getattr(inner, "gpu_optimizer", None)  # the part that CPU offloading leaves there
            if self._step is not None and _counts_by_group(on_gpu):
                for group in on_gpu.param_groups:
                    group["step"] = self._step
                for own in on_gpu.state.values():
                    own.pop("step", None)
            if getattr(optimizer, "grad_scaler", None) is not None and self._saved.get("grad_scaler"):
                optimizer.grad_scaler.load_state_dict(self._saved["grad_scaler"])

    def _place(self, optimizer: Any, slot: Slot, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Set the master, and return the rest of the parameter's state."""
        state = dict(tensors)
        master = state.pop(MASTER) if MASTER in state else weights_of(slot).float()
        if _is_precision_aware(optimizer):
            state |= {_OWN_MASTER: master} if state else {}
        elif slot.stepped is not slot.parameter:
            slot.stepped.copy_(master)
        counts = state.keys() - {"momentum_buffer"} and not _counts_by_group(inner_of(optimizer))  # SGD never does
        if counts and self._step is not None:
            state["step"] = torch.tensor(float(self._step))  # one each: Adam adds to them in place
        return state


def _load_inner(inner: Any, state: dict[int, dict[str, torch.Tensor]], groups: list[dict[str, Any]]) -> None:
    if not is_a(inner, "optimizer.cpu_offloading.hybrid_optimizer", "HybridDeviceOptimizer"):
        inner.load_state_dict({"state": {key: own for key, own in state.items() if own}, "param_groups": groups})
        return

    def update_masters() -> None:
        """On 0.16, its own raises KeyError on a parameter that has no state yet."""
        for parameter, own in inner.state.items():
            if _OWN_MASTER in own:
                inner.param_to_inner_param[parameter].data.copy_(own[_OWN_MASTER])

    inner._update_fp32_params_by_new_state = update_masters
    try:
        inner.load_state_dict({"state": state, "param_groups": groups})
    finally:
        del inner._update_fp32_params_by_new_state


def weights_of(slot: Slot) -> torch.Tensor:
    """The model's weights in the slot's range."""
    flat = wrappers.values_of(slot.parameter).detach().reshape(-1)
    return flat[slot.start : slot.start + slot.stepped.numel()].view(slot.stepped.shape)


def _is_precision_aware(optimizer: Any) -> bool:
    return bool(getattr(getattr(optimizer, "config", None), "use_precision_aware_optimizer_no_fp8_or_ds_fp8", False))


def _keeps_remainders(optimizer: Any, slot: Slot) -> bool:
    return bool(getattr(inner_of(optimizer), "store_param_remainders", False)) and slot.stepped.dtype == torch.bfloat16


def _counts_by_group(inner: Any) -> bool:
    """Transformer Engine's and Apex's fused optimizers do. Torch's count by parameter."""
    return any(kind.__module__.startswith(("transformer_engine.", "apex.")) for kind in type(inner).__mro__)


def _match_groups(live: list[dict[str, Any]], state: Mapping[str, Any], strict: bool) -> list[dict[str, Any]]:
    """The saved settings for each live group. Experts have groups of their own only under expert parallelism."""
    saved = state["param_groups"]

    def is_expert(group: Mapping[str, Any]) -> bool:
        return bool(group.get("is_expert_parallel"))

    def match(group: Mapping[str, Any]) -> Mapping[str, Any]:
        identity = {key: group[key] for key in _GROUP_IDENTITY if key in group}
        alike = [other for other in saved if all(other.get(key, value) == value for key, value in identity.items())]
        if not alike and strict:
            raise CheckpointError(f"it has no parameter group with {identity}")
        best: Mapping[str, Any] = min(alike, key=lambda other: is_expert(other) != is_expert(group), default={})
        return best

    def kind(group: Mapping[str, Any]) -> object:
        return is_expert(group), [group.get(key) for key in _GROUP_KIND]

    matched = saved if list(map(kind, saved)) == list(map(kind, live)) else map(match, live)
    return [_without(group, *_STRUCTURAL, *_HOW_IT_RUNS) for group in matched]


def _without(group: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in keys}
