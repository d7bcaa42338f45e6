"""Load checkpoints of either layout."""

import math
import os
import warnings
from dataclasses import replace
from functools import partial
from typing import IO, Any, cast

import torch

from lightning_ckpt import adapters
from lightning_ckpt.engine.coordinator import LOCAL, Coordinator
from lightning_ckpt.engine.opening import checked_zip, is_directory, on_every_rank, shard_directory
from lightning_ckpt.engine.split import collector_paused
from lightning_ckpt.engine.wrapped import LoadTarget, Unpacker
from lightning_ckpt.errors import damaged
from lightning_ckpt.formats import parsing
from lightning_ckpt.formats.keys import RANKS, WRAPPED
from lightning_ckpt.formats.sharded.directory import ShardDirectory
from lightning_ckpt.formats.skeleton import filled, load_around
from lightning_ckpt.shard import Address, Shape, StoredTensor
from lightning_ckpt.storage import StoragePath, Url, locate


def load(path: str | os.PathLike[str], *, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
    """Read a checkpoint of either layout into the usual dict, with whole tensors, in this process alone.

    Both options mean what they do for `torch.load`. The tensors of a shard directory count as saved on the CPU.
    Quantized weights come as plain float32.
    """
    return restore(locate(path), map_location=map_location, weights_only=weights_only, dequantize=True, lenient=True)


def restore(
    path: StoragePath,
    *,
    map_location: Any,
    weights_only: bool | None,
    coordinator: Coordinator = LOCAL,
    place: LoadTarget | None = None,
    defer_scattered: bool = False,
    dequantize: bool = False,
    lenient: bool = False,
) -> dict[str, Any]:
    """Load on every rank of the team. If any rank fails, all raise, before any has changed its model.

    `Unpacker` says what the last two options do.
    """
    state: dict[str, Any] = {}
    unpacker = Unpacker(path, place, partial(_whole, None), weights_only, dequantize, lenient)

    def read() -> None:
        nonlocal state
        if not is_directory(path):
            with checked_zip(path) as archive, archive.loading() as stream:
                if not archive.has_checksums:
                    warnings.warn(f"{path} was saved without checksums, so it is loaded unchecked.", stacklevel=1)
                if _is_cpu(map_location) and archive.has_checksums:
                    state = load_around(stream, archive.read_storages(), weights_only)
                else:  # one by one, so that the host never holds it all
                    state = torch.load(stream, map_location=map_location, weights_only=weights_only, mmap=False)
            state = unpacker.unpack(state)
            return
        with shard_directory(path) as directory:
            tensors = _read_tensors(directory, map_location, place, defer_scattered)
            with filled(directory.skeleton, tensors) as stream:
                state = torch.load(stream, map_location=map_location, weights_only=weights_only, mmap=False)
            with parsing(damaged(path, "its index and its skeleton disagree")):
                for key, (info, _) in directory.entries.items():
                    if info.scattered:
                        add_at(state, info.address, tensors[key])
            if records := directory.rank_files(None if lenient else coordinator.rank):
                state[RANKS] = records
            tied = {entry.info.same_as: None for entry in directory.entries.values()}
            state = replace(unpacker, read=partial(_whole_once, map_location, tied)).unpack(state)

    with collector_paused():
        on_every_rank(coordinator, path, read)
    return state


def add_at(holder: Any, address: Address, value: object) -> None:
    """The skeleton is rank 0's, and lacks what only other ranks held."""
    for step in address[:-1]:
        holder = holder.setdefault(step, {}) if isinstance(holder, dict) else holder[step]
    if isinstance(holder, dict):
        holder.setdefault(address[-1], value)


def map_file(path: StoragePath, *, weights_only: bool | None, coordinator: Coordinator) -> tuple[dict[str, Any], bool]:
    """Check a single file together, then map it, so that each rank can copy out just its part. Says if we wrote it."""
    is_ours, state = False, None

    def check() -> None:
        nonlocal is_ours, state
        with checked_zip(path) as archive:
            is_ours = archive.is_ours
            if isinstance(path, Url):  # which cannot be mapped
                state = load_around(cast(IO[bytes], archive), archive.read_storages(), weights_only)
            archive.verify(coordinator.rank, coordinator.size)

    on_every_rank(coordinator, path, check)
    if not isinstance(path, Url):
        state = torch.load(path, map_location="cpu", weights_only=weights_only, mmap=True)
    return Unpacker(path, None, partial(_whole, None), weights_only).unpack(state), is_ours


def _read_tensors(
    directory: ShardDirectory, map_location: Any, place: LoadTarget | None, defer_scattered: bool
) -> dict[str, torch.Tensor | StoredTensor]:
    def empty(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        storage = directory.blocks.allocate(math.prod(shape) * dtype.itemsize)
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(shape)

    infos = [info for info, _ in directory.entries.values()]
    deferred = {i.key for i in infos if (i.scattered and defer_scattered) or i.quantized or i.address[:1] == (WRAPPED,)}
    # First, since placing may make a mesh, for which no rank may have failed yet.
    templates = {info.key: place(info) for info in infos if place and info.key not in deferred}
    tensors: dict[str, torch.Tensor | StoredTensor] = {}
    whole: dict[str, torch.Tensor] = {}  # by the key that holds the values, so that tied tensors stay tied
    for info in infos:
        key, template, owner = info.key, templates.get(info.key), info.same_as or info.key
        stored = StoredTensor(directory, owner, info.dtype, info.shape)
        directory.check_size(key)
        if key in deferred:
            tensors[key] = stored
        elif template is not None and not adapters.is_distributed(template):
            tensors[key] = template
        elif template is not None:
            tensors[key] = tensor = adapters.empty_like(template, info.dtype, info.shape, empty)
            directory.start_reading(key, adapters.shards_of(tensor, key))
        elif owner in whole:
            tensors[key] = whole[owner].detach()
        elif _is_cpu(map_location) and info.stride is None:
            tensors[key] = whole[owner] = tensor = empty(info.shape, info.dtype)
            directory.start_reading(key, adapters.shards_of(tensor, key))
        else:
            tensors[key] = whole[owner] = _whole(map_location, stored, info.stride)
    directory.blocks.finish()
    return tensors


def _is_cpu(map_location: Any) -> bool:
    return (
        not torch.accelerator.is_available() if map_location is None else map_location in ("cpu", torch.device("cpu"))
    )


def _whole(map_location: Any, stored: StoredTensor | torch.Tensor, stride: Shape | None = None) -> torch.Tensor:
    return _relocate(stored if isinstance(stored, torch.Tensor) else stored.whole(stride), map_location)


def _whole_once(map_location: Any, tied: dict[Any, Any], stored: StoredTensor | torch.Tensor) -> torch.Tensor:
    if isinstance(stored, torch.Tensor) or stored.key not in tied:
        return _whole(map_location, stored)
    tied[stored.key] = tensor = _whole(map_location, stored) if tied[stored.key] is None else tied[stored.key].detach()
    return tensor


def _relocate(tensor: torch.Tensor, map_location: Any) -> torch.Tensor:
    if callable(map_location):
        storage = map_location(tensor.untyped_storage(), "cpu")
        if storage is None:
            return tensor
        return torch.empty(0, dtype=tensor.dtype, device=storage.device).set_(storage, 0, tensor.shape, tensor.stride())
    device = map_location.get("cpu") if isinstance(map_location, dict) else map_location
    return tensor if device is None else tensor.to(device)
