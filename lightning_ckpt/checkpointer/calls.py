"""One save and one load of a dict of live objects. All ranks call these together, in the training thread."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import MappingProxyType
from typing import Any

from lightning_ckpt.checkpointer import megatron, own_values
from lightning_ckpt.checkpointer.live_objects import Filter, LiveObjects
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.handle import SaveHandle
from lightning_ckpt.engine.requests import LoadRequest, SaveRequest
from lightning_ckpt.engine.staging import LateCopy
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.keys import CONFIGS, FROZEN, OWN_TENSORS, RANKS, WEIGHTS
from lightning_ckpt.state import frozen, late_copy
from lightning_ckpt.state.model import Source
from lightning_ckpt.storage import StoragePath

RAW = ""  # A checkpoint that is one object's state dict counts as a state that has that object under this key.


def save_objects(
    objects: LiveObjects,
    path: StoragePath,
    coordinator: Coordinator,
    *,
    background: bool,
    filters: Filter = MappingProxyType({}),
) -> SaveHandle:
    """Collects the objects' state, and hands it to the engine."""
    engine = objects.engine

    def collect_and_save(offer: LateCopy | None) -> SaveHandle:
        checkpoint, encode_record = _collect(objects, filters, coordinator, path)
        request = SaveRequest(
            state=checkpoint,
            path=path,
            coordinator=coordinator,
            background=background,
            weight_keys=objects.weight_keys,
            replicated=objects.replicated_addresses,
            live=objects.live_tensors(filters, coordinator),
            late_copy=offer,
            rank_state=encode_record,
        )
        return engine.save(request)

    copies_late = background and engine.allows_background and late_copy.is_possible()
    with (
        objects.settled(coordinator),
        late_copy.offering(objects.optimizers, engine) if copies_late else nullcontext() as late,
    ):
        handle = collect_and_save(late.copy if late else None)
    if late is not None:  # The checkpoint's dict is gone now, which referred to the optimizers' state.
        late.confirm()
        if late.obstacle:
            engine.announce_once(
                "late copy", f"optimizer state is copied before a save returns, since {late.obstacle}."
            )
    return handle


def _collect(
    objects: LiveObjects, filters: Filter, coordinator: Coordinator, path: StoragePath
) -> tuple[dict[Any, Any], Callable[[], bytes] | None]:
    """Returns the checkpoint, and what encodes this rank's own values if any rank has some.

    If an object's `state_dict` fails on one rank, all ranks raise.
    """
    if coordinator.size == 1:
        return objects.collect(filters, coordinator), None
    # A rank that failed among collectives could not tell the others, so those come before the step.
    collected = objects.collect_together(coordinator)
    checkpoint: dict[Any, Any] = {}
    found: list[own_values.OwnValues] = []

    def collect_the_rest() -> None:
        objects.engine.wait()  # No channel may be used while a save is in flight.
        checkpoint.update(objects.collect(filters, coordinator, collected))
        entries = {key: checkpoint[key] for key in objects.keys_kept_by_rank if key in checkpoint}
        is_fabrics = not objects.conventions.is_plain_loop
        found.append(own_values.OwnValues(entries, layout=objects.parallel_layout, yields_to_rank_zero=is_fabrics))

    channel = coordinator.open("values", path)
    of_rank_zero = channel.agree("collect", collect_the_rest, lambda _: found[0].summary)
    return checkpoint, found[0].compare(of_rank_zero, channel)


def load_objects(
    objects: LiveObjects,
    path: StoragePath,
    source: Source,
    coordinator: Coordinator,
    *,
    is_raw: bool = False,
    flatten: Callable[[dict[Any, Any]], None] = lambda checkpoint: None,
) -> dict[Any, Any]:
    """Loads a checkpoint into the objects, and returns the entries that they do not ask for.

    Args:
        is_raw: Whether the checkpoint is the state dict of a single object, which lies under the key `RAW`.
        flatten: Gives the checkpoint's entries, in place, the keys that the objects have.
    """
    if objects.megatron_groups:
        coordinator.open("format", path).all_ok("check", partial(megatron.refuse_torch_dist, path))
    weights_key, live_weights = objects.fillable_weights()
    has_shards_of_torchs = objects.is_sharded and not objects.megatron_groups
    request = LoadRequest(
        path=path,
        coordinator=coordinator,
        role=objects.role(),
        weights_only=source.weights_only,
        target=objects.load_target(root=(RAW,) if is_raw else ()),
        memory_map=has_shards_of_torchs,
        cuts_file=has_shards_of_torchs,
        reads_own_shards=objects.is_sharded,
        weights_key=weights_key,
        live_weights=live_weights,
    )
    result = objects.engine.load(request)
    if not isinstance(result.state, dict):
        raise CheckpointError(f"{path} holds a {type(result.state).__name__}, and no dict. Use torch.load for it.")
    records = result.state.get(RANKS)
    left_out = result.state.pop(FROZEN, None) if WEIGHTS in objects.weight_keys else None
    checkpoint = {RAW: without_our_keys(result.state)} if is_raw else without_our_keys(result.state)
    flatten(checkpoint)
    if objects.conventions.is_plain_loop:
        objects.remove_ddp_prefixes(checkpoint)

    def complete_and_check() -> None:
        if records and own_values.are_among(records) and not is_raw:
            own_values.restore(
                checkpoint,
                records,
                objects.keys_kept_by_rank,
                rank=objects.conventions.topology.rank,
                world_size=objects.conventions.topology.world_size,
                layout=objects.parallel_layout,
                path=path,
                weights_only=source.weights_only,
            )
        objects.check_has_all(checkpoint, source)
        if result.is_single_file and objects.conventions.is_plain_loop:
            for group in objects.megatron_groups:
                group.refuse_whole_tensors(checkpoint, path)

    channel = coordinator.open("objects", path)
    channel.all_ok("check", complete_and_check)
    if result.has_stages:
        objects.keep_own_stage(checkpoint, coordinator)
    if has_shards_of_torchs and result.is_single_file:  # What no backend copies into shards must not stay mapped.
        checkpoint |= {key: copy.deepcopy(value) for key, value in checkpoint.items() if not objects.is_sharded_at(key)}
    if left_out:  # A Trainer has saved it with `skip_frozen`.
        live = objects.backends[WEIGHTS].live_weights()
        frozen.check_base(path, left_out, live, coordinator.open("base", path))
        frozen.supply(checkpoint[WEIGHTS], left_out, live)
    if not result.is_single_file:  # A file has whole tensors, as Fabric saves them without the plugin.
        for group in objects.megatron_groups:
            group.load(checkpoint, path, source, coordinator)
    objects.apply(checkpoint, source, channel)
    return checkpoint


def without_our_keys(checkpoint: dict[Any, Any]) -> dict[Any, Any]:
    """Takes this package's own entries out of a loaded checkpoint, and returns it."""
    for key in (RANKS, CONFIGS, OWN_TENSORS):
        checkpoint.pop(key, None)
    return checkpoint
