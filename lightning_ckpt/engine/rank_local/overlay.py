"""Builds a rank's overlay, and lays it over rank 0's state again. docs/format.md describes what an overlay holds."""

from collections.abc import Sequence
from typing import Any

import torch

from lightning_ckpt.adapters import dtensor, is_plain
from lightning_ckpt.engine.rank_local.differences import Differences
from lightning_ckpt.engine.rank_local.fingerprints import plain_parts
from lightning_ckpt.engine.rank_local.sections import MISSING, NESTED, edited, sections_of, step_for, value_at
from lightning_ckpt.engine.rank_local.survey import Leaf, take_fingerprints
from lightning_ckpt.errors import some_of
from lightning_ckpt.formats.keys import OVERLAYS, display_name
from lightning_ckpt.shard import Address, ScatteredTensor

AS_ON_RANK_ZERO = "lightning_ckpt: as on rank 0"  # In an overlay, it stands for rank 0's value at the same address.
SHARD = "lightning_ckpt_shard"  # A dict with this key stands for a DTensor, and holds this rank's shard.

_SCHEDULERS = "lr_schedulers"
_NAMES_SHOWN = 12


def build_overlay(state: dict[Any, Any], differences: Differences) -> dict[Any, Any]:
    """Returns the overlay for a rank's state. The overlay refers to the live tensors."""

    def stored_form(address: Address, value: Any) -> Any:
        if (leaf := differences.own.get(address)) is not None:
            return _without_unused_memory(value) if leaf.mesh is None else _shard_record(address, leaf)
        return AS_ON_RANK_ZERO if address in differences.compared or isinstance(value, ScatteredTensor) else value

    overlay: dict[Any, Any] = {}
    sections, root_keys = sections_of(state), {step_for(key): key for key in state}
    for address in differences.sections:
        section = edited(sections[address], address, stored_form)
        if len(address) == 1:
            overlay[root_keys[address[0]]] = section
        else:
            overlay.setdefault(address[0], {})[address[1]] = section
    has_own_optimizers = "optimizer_states" in overlay or differences.optimizer_count is not None
    # Schedulers hold a value per parameter group, so they are stored with the optimizers.
    if has_own_optimizers and _SCHEDULERS in state:
        overlay.setdefault(_SCHEDULERS, state[_SCHEDULERS])
    overlay[OVERLAYS] = {
        "optimizer_count": differences.optimizer_count,
        "nested": [key for key in NESTED if any(address[:-1] == (key,) for address in differences.sections)],
        "lacks": {address[0]: lacks for address, lacks in differences.sections.items() if lacks is not None},
        "on_rank_zero": list(differences.on_rank_zero.items()),
        "own": [(address, leaf.fingerprint, address in differences.extra) for address, leaf in differences.own.items()],
    }
    return overlay


def _without_unused_memory(value: Any) -> Any:
    """Copies a small view of a large storage, because the file would otherwise hold the whole storage."""
    is_small_view = (
        type(value) is torch.Tensor and is_plain(value) and value.untyped_storage().nbytes() > 2 * value.nbytes
    )
    return value.detach().clone() if is_small_view else value


def _shard_record(address: Address, leaf: Leaf) -> dict[str, Any]:
    tensor = leaf.value
    region = dtensor.region_of(tensor, name_of(address))
    assert region is not None
    return {
        SHARD: dtensor.local_tensor(tensor),
        "shape": tuple(tensor.shape),
        "region": [[(run.start, run.stop) for run in runs] for runs in region],
        "is_partial": dtensor.is_partial(tensor),
        **dtensor.describe_placement(tensor),
    }


def is_shard_record(value: object) -> bool:
    """Returns whether a value of an overlay stands for a DTensor."""
    return isinstance(value, dict) and SHARD in value


def has_meshes_for(overlay: dict[Any, Any], meshes: Sequence[Any]) -> bool:
    """Returns whether `meshes` includes the mesh of every DTensor in an overlay."""
    records = [value_at(overlay, address) for address, _, _ in overlay[OVERLAYS]["own"]]
    ranks = [mesh.mesh.tolist() for mesh in meshes]
    return all(record["ranks"] in ranks for record in records if is_shard_record(record))


def edited_since(overlay: dict[Any, Any], state: dict[Any, Any]) -> list[Address]:
    """Returns the addresses at which rank 0's state has been edited since the overlay was saved."""
    changed = []
    for address, expected in overlay[OVERLAYS]["on_rank_zero"]:
        value = value_at(state, address)
        leaves = [Leaf(value, plain_parts(value)) for _ in range(2)]
        take_fingerprints(leaves[:1])
        take_fingerprints(leaves[1:], as_on_gpu=True)
        if expected not in [leaf.fingerprint for leaf in leaves]:
            changed.append(address)
    return changed


def apply_overlay(state: dict[Any, Any], overlay: dict[Any, Any], meshes: Sequence[Any]) -> None:
    """Turns rank 0's loaded state into that of the overlay's rank, in place."""

    def live_form(address: Address, value: Any) -> Any:
        if is_shard_record(value):
            return dtensor.place_as_described(value[SHARD], value["shape"], value, meshes)
        return value_at(state, address) if isinstance(value, str) and value == AS_ON_RANK_ZERO else value

    header = overlay[OVERLAYS]
    sections = {key: edited(value, (step_for(key),), live_form) for key, value in overlay.items() if key != OVERLAYS}
    for key, section in sections.items():
        if key in header["nested"]:
            _set_entries(state, key, section)
        elif step_for(key) in header["lacks"] and isinstance(state.get(key), dict):
            _merge_weights(state[key], section, lacks=header["lacks"][step_for(key)])
        elif section is not MISSING:
            state[key] = section
    if header["optimizer_count"] is not None:
        del state["optimizer_states"][header["optimizer_count"] :]


def _set_entries(state: dict[Any, Any], key: str, entries: dict[Any, Any]) -> None:
    holder = state.setdefault(key, [] if key == "optimizer_states" else {})
    for step, section in entries.items():
        if isinstance(holder, list):
            holder += [{}] * (step + 1 - len(holder))
        holder[step] = section


def _merge_weights(weights: Any, own_weights: Any, lacks: list[str]) -> None:
    for name in lacks:
        weights.pop(name, None)
    weights.update(own_weights)
    if hasattr(weights, "_metadata"):  # `_metadata` holds the modules' versions.
        vars(weights)["_metadata"].update(getattr(own_weights, "_metadata", {}))


def some_names(addresses: Sequence[Address]) -> str:
    """Returns the names of the first few of these tensors, and how many more there are."""
    return some_of(list(map(name_of, addresses)), _NAMES_SHOWN)


def name_of(address: Address) -> str:
    """Returns the name by which messages call the tensor at an address."""
    return display_name(".".join(map(str, address)))
