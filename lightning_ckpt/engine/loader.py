"""Loads a checkpoint into memory. Every load, of any layout and from any caller, goes through `load_checkpoint`."""

import os
import secrets
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from lightning_ckpt import adapters
from lightning_ckpt.engine import sparing
from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.coordinator import LOCAL
from lightning_ckpt.engine.cutting import unpickle_cut
from lightning_ckpt.engine.rank_local.loading import StoredOverlays, place_overlays
from lightning_ckpt.engine.requests import LoadRequest, LoadResult, LoadTarget, Read, read_whole
from lightning_ckpt.engine.selection import checked_patterns, load_matching
from lightning_ckpt.engine.sparing import Fills, Unpickled, Unread
from lightning_ckpt.engine.split import collector_paused
from lightning_ckpt.engine.unpacking import Unpacker
from lightning_ckpt.engine.verification import again_if_replaced, reading
from lightning_ckpt.errors import ReplacedError
from lightning_ckpt.formats.keys import FROZEN, OPTIMIZERS, RANKS, WRAPPED
from lightning_ckpt.formats.opening import check_unchanged, open_checkpoint
from lightning_ckpt.formats.reader import CheckpointReader, TensorIndex
from lightning_ckpt.formats.skeleton import as_if_saved_on_cpu
from lightning_ckpt.formats.torch_zip.unpickling import stays_on_cpu
from lightning_ckpt.shard import Shape, StoredTensor, TensorInfo
from lightning_ckpt.storage import StoragePath, locate, storage_for, version_of
from lightning_ckpt.storage.remote.shared_downloads import SharedDownloads, shared_downloads


def load(
    path: str | os.PathLike[str],
    *,
    keys: str | Iterable[str] | None = None,
    map_location: Any = None,
    weights_only: bool | None = None,
) -> dict[str, Any]:
    """Reads a checkpoint of any format into the usual dict, with whole tensors, in this process alone.

    Quantized weights come as plain float32.

    Args:
        path: A path or a URL.
        keys: Glob patterns over dotted keys, such as "state_dict.head.*". The dict then holds only what matches, and
            no other tensor is read.
        map_location: As for `torch.load`. With `keys`, or in a directory, the tensors count as saved on the CPU.
        weights_only: As for `torch.load`.
    """
    request = LoadRequest(
        path=locate(path), map_location=map_location, weights_only=weights_only, dequantize=True, lenient=True
    )
    if keys is not None:
        patterns, relocate = checked_patterns(keys), partial(_relocate, map_location=map_location)
        select = partial(
            load_matching, request.path, patterns, relocate=relocate, load_all=lambda: load_checkpoint(request).state
        )
        with reading(request.path):
            matching: dict[str, Any] = again_if_replaced(select)
        return matching
    state = load_checkpoint(request).state
    if isinstance(state, dict) and state.get(FROZEN):
        warnings.warn(
            f"{request.path} leaves out {len(state[FROZEN])} frozen weights, which its base model has.", stacklevel=2
        )
    return state


def load_checkpoint(request: LoadRequest) -> LoadResult:
    """Loads a checkpoint. All ranks of the request call this together, in the training thread.

    If any rank fails, all raise. The tensors are new ones, except the request's `live_weights`. Those are overwritten
    last, once every rank has checked all that it reads, so only a failure of that second read leaves a model changed.

    Opening the checkpoint is a separate step, because the request's target may call collectives, which no rank may
    enter if another has failed to open it.
    """
    return again_if_replaced(partial(_load_once, request))


def _load_once(request: LoadRequest) -> LoadResult:
    coordinator, versions = request.coordinator, []
    # Filling live weights reads them twice, which from an object store means two downloads.
    if not storage_for(request.path).is_mounted:
        request = replace(request, live_weights=())
    with (
        collector_paused(),
        reading(request.path, coordinator) as channel,
        _sharing_downloads(request, channel) as shared,
        ExitStack() as open_files,
    ):

        def open_reader() -> CheckpointReader:
            if coordinator.size > 1 or request.memory_map or request.defers_optimizers:
                versions.append(version_of(request.path))
            opening = open_checkpoint(request.path, bypasses_cache=_reads_alone(request), shared=shared)
            return open_files.enter_context(opening)

        def read_and_check() -> tuple[LoadResult, Fills]:
            # Closing a file in a store raises the errors that its reads have met, so that belongs to this step.
            with open_files.pop_all() as closing_now:
                state, fills, lacks_optimizers = cut or _read_skeleton(reader, request)
                state = _complete(state, reader, request)
                has_stages = _place_overlays(state, reader, request)
                fills.check()
                if fills:  # The live weights are read later, so the files must stay open until the whole load ends.
                    open_files.enter_context(closing_now.pop_all())
            if is_mapped:  # Torch has opened the path anew, after it was verified.
                check_unchanged(request.path, *versions)
            if lacks_optimizers:
                state[OPTIMIZERS] = Unread.reading(partial(_read_optimizers, _full_request(request), *versions))
            is_file = reader.layout == "file"
            result = LoadResult(
                state=state, is_single_file=is_file, written_by_us=reader.written_by_us, has_stages=has_stages
            )
            return result, fills

        reader = channel.all_ok("open", open_reader)
        if coordinator.size > 1:
            _check_all_have_the_same(channel, request.path, reader, *versions)
        if reader.tensors is not None:
            request = replace(request, map_location=as_if_saved_on_cpu(request.map_location))
        cut = unpickle_cut(reader, request, channel) if request.memory_map and reader.layout == "file" else None
        if is_mapped := cut is None and _is_mapped(reader, request):
            channel.all_ok("open", partial(reader.verify, coordinator.rank, coordinator.size))
        result, fills = channel.all_ok("load", read_and_check)
        channel.all_ok("fill", partial(fills.fill, request.path))
        return result


@contextmanager
def _sharing_downloads(request: LoadRequest, channel: Channel) -> Iterator[SharedDownloads | None]:
    """Lets the ranks of each host share one download of a replicated model. All ranks enter it together."""
    if channel.size == 1 or request.reads_own_shards or storage_for(request.path).is_mounted:
        yield None
        return
    with ExitStack() as stack:
        token = channel.broadcast("open", secrets.token_hex)
        yield channel.all_ok("open", lambda: stack.enter_context(shared_downloads(token, channel.rank)))


def _reads_alone(request: LoadRequest) -> bool:
    """Returns whether no other rank on this host is likely to read the same bytes."""
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return ranks == 1 or request.reads_own_shards


def _full_request(request: LoadRequest) -> LoadRequest:
    """Returns a copy of the request that reads every tensor whole into new memory."""
    return replace(
        request, target=read_whole, memory_map=False, cuts_file=False, live_weights=(), defers_optimizers=False
    )


def _read_optimizers(request: LoadRequest, version: object) -> list[Any]:
    """Reads the optimizer state that an earlier load has left on disk. It involves no other rank."""
    optimizers: list[Any] = load_checkpoint(replace(request, coordinator=LOCAL)).state[OPTIMIZERS]
    check_unchanged(request.path, version)
    return optimizers


def _check_all_have_the_same(channel: Channel, path: StoragePath, reader: CheckpointReader, version: object) -> None:
    """Raises if the ranks may have opened different saves under one name. All ranks call this together."""
    first_path, first_id = channel.broadcast("open", lambda: [str(path), reader.save_id])

    def compare() -> None:
        check_unchanged(path, version)
        if first_path == str(path) and first_id != reader.save_id:
            raise ReplacedError(
                f"{path} is another save for rank {channel.rank} than for rank 0. Either a host has a separate copy "
                "of the checkpoint, or its mount has cached an earlier save. Copy the checkpoint again, or remount."
            )

    channel.all_ok("open", compare)


def _is_mapped(reader: CheckpointReader, request: LoadRequest) -> bool:
    return request.memory_map and reader.layout == "file" and storage_for(request.path).is_mounted


def _read_skeleton(reader: CheckpointReader, request: LoadRequest) -> Unpickled:
    """Reads the tensors, except those that need no memory (`sparing.py`), and unpickles the skeleton around them."""
    if reader.layout == "file" and not reader.has_checksums:
        warnings.warn(f"{request.path} was saved without checksums, so it is loaded unchecked.", stacklevel=1)
    options: dict[str, Any] = {"map_location": request.map_location, "weights_only": request.weights_only}
    unpickle: Callable[[Mapping[str, Any]], Any] = partial(
        reader.skeleton, **options, memory_map=_is_mapped(reader, request)
    )
    if (index := reader.tensors) is None:
        unpickled = None if request.memory_map else sparing.unpickle_file(reader, request)
        return unpickled or Unpickled(unpickle({}), Fills())
    # The target is asked before anything is read. It may make a device mesh, which is a collective, and would hang if a
    # read had already failed on some rank.
    targets = {key: Read.LAZY if _is_wrapper_part(info) else request.target(info) for key, info in index.infos.items()}
    spared = sparing.spared_keys(index, request)
    tensors = _read_tensors(index, {key: targets[key] for key in targets if key not in spared}, request)
    if unpickled := sparing.unpickle_directory(index, spared, request, lambda blanks: unpickle(tensors | blanks)):
        return unpickled
    tensors |= _read_tensors(index, {key: targets[key] for key in targets if key in spared}, request)
    return Unpickled(unpickle(tensors), Fills())


def _complete(state: Any, reader: CheckpointReader, request: LoadRequest) -> Any:
    """Adds the ranks' records to an unpickled state, and puts its wrapper tensors together."""
    index = reader.tensors
    # A process that loads alone may hand the state on to other ranks, so it gets the records of all ranks.
    if rank_states := reader.rank_state(request.coordinator.rank if request.coordinator.size > 1 else None):
        state[RANKS] = rank_states
    if index is None:  # Its tensors are in memory already, where `map_location` has put them.
        read_part = partial(_read_whole, map_location=None)
    else:
        tied = {info.same_as: None for info in index.infos.values()}
        read_part = partial(_read_once, map_location=request.map_location, tied=tied)
    return Unpacker(
        request.path,
        None if request.memory_map and index is None else partial(_template_for, request.target),
        read_part,
        request.weights_only,
        dequantize=request.dequantize,
        lenient=request.lenient,
    ).unpack(state)


def _place_overlays(state: Any, reader: CheckpointReader, request: LoadRequest) -> bool:
    """Applies the overlays of the ranks other than rank 0.

    Returns whether the state then has several pipeline stages.
    """
    if (overlays := StoredOverlays.take_from(state, reader, request.path)) is None:
        return False
    full_request = _full_request(request)

    def read(overlay: CheckpointReader) -> Any:
        return _complete(_read_skeleton(overlay, full_request).state, overlay, full_request)

    load_whole = partial(_read_whole, map_location=request.map_location)
    return place_overlays(state, overlays, request, read=read, load_whole=load_whole)


def _read_tensors(
    index: TensorIndex, targets: Mapping[str, torch.Tensor | Read], request: LoadRequest
) -> dict[str, torch.Tensor | StoredTensor]:
    """Returns the tensors that have a target, by their keys, each in the form that its target asks for."""
    infos, is_for_gpu = index.infos, str(request.map_location).startswith("cuda")
    whole: dict[str, torch.Tensor] = {}  # By the key that holds the values, so that tied tensors stay tied.
    if stays_on_cpu(request.map_location):
        wanted = (infos[key] for key, target in targets.items() if target is Read.WHOLE)
        whole = index.start_whole(info.key for info in wanted if info.stride is None and info.same_as is None)
    tensors: dict[str, torch.Tensor | StoredTensor] = dict(whole)
    for key in [key for key in targets if key not in whole]:
        info, target = infos[key], targets[key]
        owner = info.same_as or key
        if target is Read.WHOLE and owner in whole:
            tensors[key] = whole[owner].detach()
        elif target is Read.SKIP:
            tensors[key] = _meta_tensor(info)
        else:
            stored = index.stored(key)  # This also refuses an absurd size, before memory is allocated for it.
            if target is Read.LAZY:
                tensors[key] = stored
            elif not isinstance(target, Read):
                tensors[key] = tensor = adapters.empty_like(target, info.dtype, info.shape, index.empty)
                index.start_reading(key, adapters.shards_of(tensor, key))
            elif is_for_gpu and info.stride is None:
                tensors[key] = whole[owner] = torch.empty(info.shape, dtype=info.dtype, device=request.map_location)
                index.start_reading(key, adapters.shards_of(whole[owner], key))
            else:
                tensors[key] = whole[owner] = _read_whole(stored, map_location=request.map_location, stride=info.stride)
    index.finish_reading()
    return tensors


def _is_wrapper_part(info: TensorInfo) -> bool:
    """Returns whether a tensor belongs to a wrapper tensor. The `Unpacker` reads only those parts that it needs."""
    return bool(info.quantized) or info.address[:1] == (WRAPPED,)


def _template_for(target: LoadTarget, info: TensorInfo) -> torch.Tensor | None:
    """Turns a load target's answer into a template for the `Unpacker`.

    A wrapper tensor cannot stay on disk, so `Read.LAZY` loads it whole.
    """
    answer = target(info)
    if answer is Read.SKIP:
        return _meta_tensor(info)
    return None if isinstance(answer, Read) else answer


def _meta_tensor(info: TensorInfo) -> torch.Tensor:
    return torch.empty(info.shape, dtype=info.dtype, device="meta")


def _read_whole(stored: StoredTensor | torch.Tensor, *, map_location: Any, stride: Shape | None = None) -> torch.Tensor:
    return _relocate(stored if isinstance(stored, torch.Tensor) else stored.whole(stride), map_location)


def _read_once(stored: StoredTensor | torch.Tensor, *, map_location: Any, tied: dict[Any, Any]) -> torch.Tensor:
    """Reads a tensor whole. If its key is in `tied`, it is cached there, so that tied tensors share their memory."""
    if isinstance(stored, torch.Tensor) or stored.key not in tied:
        return _read_whole(stored, map_location=map_location)
    if tied[stored.key] is None:
        tied[stored.key] = tensor = _read_whole(stored, map_location=map_location)
    else:
        tensor = tied[stored.key].detach()
    return tensor


def _relocate(tensor: torch.Tensor, map_location: Any) -> torch.Tensor:
    """Moves a CPU tensor as `torch.load` would, for each form that `map_location` can take."""
    if callable(map_location):
        storage = map_location(tensor.untyped_storage(), "cpu")
        if storage is None:
            return tensor
        return torch.empty(0, dtype=tensor.dtype, device=storage.device).set_(storage, 0, tensor.shape, tensor.stride())
    device = map_location.get("cpu") if isinstance(map_location, dict) else map_location
    return tensor if device is None else tensor.to(device)
