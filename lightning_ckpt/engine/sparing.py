"""Avoids allocating memory in a load for weights that fit the live ones, and for optimizer state that is not needed.

The skeleton is unpickled with blanks (`formats/blanks.py`) in place of those tensors. The weights are checked with the
rest of the checkpoint, but not kept. Only once that has succeeded on every rank are they read again, mostly from the
page cache, and straight into the model. So damage is still found before any model changes.

All of this runs in the thread that loads, and sends no messages to other ranks.
"""

import math
import pickle
from collections import UserList
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from lightning_ckpt import adapters
from lightning_ckpt.engine.file_contents import uses_by_record
from lightning_ckpt.engine.requests import LiveWeight, LoadRequest
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.blanks import Blanks
from lightning_ckpt.formats.keys import OPTIMIZERS, WRAPPED, plain_name
from lightning_ckpt.formats.reader import CheckpointReader, TensorIndex, TensorSource
from lightning_ckpt.formats.torch_zip.layout import shortened_key
from lightning_ckpt.shard import Shard, TensorInfo


class Fills:
    """The live weights that one load is going to overwrite, each with the key of the stored tensor that fills it."""

    def __init__(self, source: TensorSource | None = None) -> None:
        self._source = source
        self._shards: list[tuple[str, list[Shard]]] = []
        self._is_checked = False

    def __bool__(self) -> bool:
        return bool(self._shards)

    def add(self, key: str, live: torch.Tensor) -> None:
        """Notes that a stored tensor is to go into this live one."""
        self._shards.append((key, adapters.shards_of(live, key)))

    def check(self) -> None:
        """Raises if the stored values of any of these weights are damaged. It changes no weight."""
        if self._source is not None and not self._is_checked:
            for key, shards in self._shards:
                self._source.start_checking(key, shards)
            self._source.finish_reading()
            self._is_checked = True

    def fill(self, path: object) -> None:
        """Overwrites the live weights.

        A failure leaves the model partly changed. So it is raised as a plain `CheckpointError`, on which nothing
        retries the load or falls back to another checkpoint.
        """
        if self._source is None:
            return
        try:
            try:
                for key, shards in self._shards:
                    self._source.start_reading(key, shards)
            finally:
                self._source.finish_reading()
        except (CheckpointError, OSError) as error:
            raise CheckpointError(
                f"{path} has passed its check, but could not be read a second time. The model's weights are partly "
                f"overwritten, so build the model anew before you use it. {error}"
            ) from error


class Unread(UserList[Any]):
    """Stands for a list in a checkpoint, and reads the list only when something, such as a user's hook, looks at it."""

    read: Callable[[], list[Any]]

    @classmethod
    def reading(cls, read: Callable[[], list[Any]]) -> "Unread":
        """Returns an instance that calls `read` when it is first used."""
        unread = cls()
        del unread.data
        unread.read = read
        return unread

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        """The real list."""
        return self.read()

    def __copy__(self) -> Any:
        return list(self.data)

    def __reduce_ex__(self, protocol: object) -> Any:
        return list, (), None, iter(self.data)


class Unpickled(NamedTuple):
    """A state that has just been unpickled.

    Attributes:
        fills: The live weights that it holds in the place of the saved ones.
        lacks_optimizers: Whether its optimizer state has been left on disk.
    """

    state: Any
    fills: Fills
    lacks_optimizers: bool = False


def spared_keys(index: TensorIndex, request: LoadRequest) -> set[str]:
    """Returns the keys of a shard directory's tensors that probably need not be read into new memory."""
    if not (request.live_weights or request.defers_optimizers):
        return set()
    live = {
        name: (weight.tensor.dtype, weight.tensor.shape) for weight in request.live_weights for name in weight.names
    }

    def is_spared(info: TensorInfo) -> bool:
        if info.address[:1] == (OPTIMIZERS,):
            return request.defers_optimizers
        is_weight = bool(live) and len(info.address) == 2 and info.address[0] == request.weights_key
        return is_weight and live.get(plain_name(str(info.address[1]))) == (info.dtype, info.shape)

    if any(info.address[:1] == (WRAPPED,) for info in index.infos.values()):
        return set()
    return {key for key, info in index.infos.items() if is_spared(info) and 0 not in info.shape}


def unpickle_directory(
    index: TensorIndex, spared: Set[str], request: LoadRequest, unpickle: Callable[[dict[str, torch.Tensor]], Any]
) -> Unpickled | None:
    """Calls `unpickle` with blanks for these keys. Returns None if the state turns out to need their values."""
    infos = [index.infos[key] for key in spared]
    sizes = [math.prod(info.shape) * info.dtype.itemsize for info in infos]

    def with_blanks(blanks: Blanks) -> Any:
        tensors = {}
        for info, size in zip(infos, sizes, strict=True):
            blank = blanks.storage(info.same_as or info.key, size)
            tensors[info.key] = torch.empty(0, dtype=info.dtype, device="cpu").set_(blank).view(info.shape)
        return unpickle(tensors)

    return _unpickle_with_blanks(with_blanks, max(sizes), index, request) if spared else None


def unpickle_file(reader: CheckpointReader, request: LoadRequest) -> Unpickled | None:
    """Reads and unpickles a single file. Returns None if there is nothing to spare, or torch refuses the pickle."""
    on_cpu = [live for live in request.live_weights if live.tensor.is_cpu and adapters.is_plain(live.tensor)]
    if not (on_cpu or request.defers_optimizers) or (file := reader.read_partly()) is None:
        return None
    wanted = {
        (shortened_key(f"{request.weights_key}.{name}"), live.tensor.nbytes) for live in on_cpu for name in live.names
    }

    def is_left_unread(key: str, size: int) -> bool:
        return (plain_name(key), size) in wanted or (request.defers_optimizers and key.startswith(f"{OPTIMIZERS}."))

    if reader.written_by_us:  # Our records are named after their tensors.
        keys = {record: record.partition(".")[2] for record in file.sizes}
    elif uses := uses_by_record(reader, file, request):
        keys = {record: shortened_key(first.info.key) for record, (first, *_) in uses.items()}
    else:
        return None
    unread = {record: file.sizes[record] for record, key in keys.items() if is_left_unread(key, file.sizes[record])}
    file.read_all_except(unread.keys())
    unpickle = partial(file.skeleton, map_location=request.map_location, weights_only=request.weights_only)
    if spared := _unpickle_with_blanks(
        unpickle, max(unread.values(), default=0), file, replace(request, live_weights=on_cpu)
    ):
        return spared
    file.read_all_except(set())
    try:
        return Unpickled(unpickle(Blanks(0)), Fills())
    except pickle.UnpicklingError:
        return None


def _unpickle_with_blanks(
    unpickle: Callable[[Blanks], Any], largest: int, source: TensorSource, request: LoadRequest
) -> Unpickled | None:
    """Unpickles with blanks of up to `largest` bytes. Returns None if the state turns out to need their values."""
    try:
        state = unpickle(blanks := Blanks(largest))
    except Exception:  # If the blanks did not cause the error, the ordinary load raises it again.
        return None
    if not isinstance(state, dict) or WRAPPED in state:  # The loader itself needs the values of wrapper tensors.
        return None
    fills = Fills(source)
    if isinstance(state.get(request.weights_key), dict):
        put_in_live_weights(state[request.weights_key], request.live_weights, blanks, fills)
    if lacks_optimizers := request.defers_optimizers and bool(state.get(OPTIMIZERS)):
        state[OPTIMIZERS] = []
    return Unpickled(state, fills, lacks_optimizers) if blanks.are_unused() else None


def put_in_live_weights(
    weights: dict[Any, Any],
    live_weights: Sequence[LiveWeight],
    blanks: Blanks,
    fills: Fills,
    among: Set[str] | None = None,
) -> None:
    """Puts live weights in place of their blanks in `weights`, and adds them to `fills`.

    A live weight qualifies if the blanks under all its names stand for the same stored tensor, and that has its dtype
    and shape. If `among` is given, the stored tensor's name must also be in it.
    """
    saved_names, saved = {}, {}
    for name, value in weights.items():
        if isinstance(name, str) and isinstance(value, torch.Tensor) and adapters.is_plain(value):
            source = blanks.source_of(value)
            if blanks.is_all_of_one(value) and (among is None or source in among):
                saved_names[plain_name(name)] = name
                saved[plain_name(name)] = source, value.dtype, value.shape
    for live in live_weights:
        descriptions = {saved.get(name, (None, None, None)) for name in live.names}
        source, dtype, shape = descriptions.pop()
        if source is not None and not descriptions and (dtype, shape) == (live.tensor.dtype, live.tensor.shape):
            fills.add(source, live.tensor)
            weights.update((saved_names[name], live.tensor) for name in live.names)
