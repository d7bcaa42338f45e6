"""The `CheckpointReader` for a directory of `torch.distributed.checkpoint`, plain or as Lightning lays it out."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

from typing_extensions import override

from lightning_ckpt.errors import damaged
from lightning_ckpt.formats import inert, parsing
from lightning_ckpt.formats.blocks import BlockReader
from lightning_ckpt.formats.dcp.directory import LIGHTNINGS_REST, MEGATRONS_REST, DcpDirectory
from lightning_ckpt.formats.dcp.metadata import DCP_METADATA
from lightning_ckpt.formats.foreign import ForeignReader
from lightning_ckpt.formats.keys import OPTIMIZERS, WEIGHTS
from lightning_ckpt.formats.reader import CheckpointReader, KnownFunctions
from lightning_ckpt.formats.torch_zip.checked_zip import CheckedZip
from lightning_ckpt.formats.torch_zip.reader import TorchZipReader
from lightning_ckpt.shard import Address, Shard, TensorInfo
from lightning_ckpt.storage import StoragePath, memory, open_file

# A sharding with no details. It tells a resume that the tensor may have been sharded, and should be sharded again.
_UNKNOWN_SHARDING = "{}"


class DcpReader(ForeignReader):
    """Rebuilds the nested state that was saved. A Trainer's state gets the keys that a single file would have.

    Attributes:
        saved_roots: The keys at the root of the state that was given to DCP. They differ between Lightning's
            strategies.
    """

    layout = "dcp"
    has_checksums = True

    def __init__(self, path: StoragePath, directory: DcpDirectory, blocks: BlockReader) -> None:
        self._directory, entries = directory, directory.entries
        directory.check_sizes()
        self._rest = _open_rest(path, blocks)
        rest = inert.as_dict(self._rest.inert_skeleton({})) if self._rest else {}
        is_trainers = isinstance(rest, dict) and "pytorch-lightning_version" in rest
        self.saved_roots = {entry.address[0] for entry in entries.values()}
        self._addresses = {
            key: _as_in_a_file(entry.address) if is_trainers else entry.address for key, entry in entries.items()
        }
        infos = [
            TensorInfo(key, self._addresses[key], entry.dtype, entry.shape)._replace(
                sharding=_UNKNOWN_SHARDING if entry.shape else None
            )
            for key, entry in entries.items()
            if entry.dtype is not None
        ]
        super().__init__(path, sorted(infos, key=lambda info: info.address[0] != WEIGHTS), directory.stored())

    @override
    def start_checking(self, key: str, shards: Sequence[Shard]) -> None:
        self._directory.check(key, shards)

    @override
    def skeleton(
        self, tensors: Mapping[str, Any], *, map_location: Any, weights_only: bool | None, memory_map: bool
    ) -> Any:
        options = {"map_location": map_location, "weights_only": weights_only, "memory_map": False}
        return self._state(tensors, lambda reader: reader.skeleton({}, **options))

    @override
    def inert_skeleton(self, known: KnownFunctions) -> Any:
        return self._state(self._stored, lambda reader: inert.as_dict(reader.inert_skeleton(known)))

    @override
    def verify(self, rank: int = 0, world_size: int = 1) -> None:
        if self._rest is not None:
            self._rest.verify(rank, world_size)
        chunks = sorted((place, key) for key, entry in self._directory.entries.items() for _, place in entry.chunks)
        for place, key in chunks[rank::world_size]:
            with self._directory.archive(repr(key), place) as archive:
                archive.verify()

    def _state(self, tensors: Mapping[str, Any], unpickle: Callable[[CheckpointReader], Any]) -> Any:
        values = {}
        for key in self._directory.entries:
            if key in self.infos:
                values[key] = tensors[key]
            else:  # A pickled object. Its tensors may be read after the file has been closed.
                file = memory.Reader(self._stored[key].whole().numpy().tobytes())
                archive = CheckedZip(f"{key!r} in {self._path}", file, BlockReader())
                values[key] = unpickle(TorchZipReader(self._path, archive))
        rest = unpickle(self._rest) if self._rest else {}
        with parsing(damaged(self._path, f"the addresses in {DCP_METADATA} contradict each other")):
            state: dict[Any, Any] = {}
            for key, value in values.items():
                _put(state, self._addresses[key], value)
            _mend_optimizers(state)
            return {**rest, **state}


def _open_rest(path: StoragePath, blocks: BlockReader) -> CheckpointReader | None:
    """Opens the file in which Lightning or Megatron keeps the state that DCP did not store, if there is such a file."""
    rest = next((path / name for name in (LIGHTNINGS_REST, MEGATRONS_REST) if (path / name).is_file()), None)
    if rest is None:
        return None
    with closing(open_file(rest)) as file:
        content = memory.Reader(file.read(0, file.size))
    return TorchZipReader(path, CheckedZip(f"the loop state in {rest}", content, blocks))


def _as_in_a_file(address: Address) -> Address:
    """Undoes the renaming of Lightning's strategies. FSDPStrategy calls the weights "model"."""
    root, *rest = address
    if optimizer := re.fullmatch(r"optimizer_(\d{1,3})", str(root)):
        return (OPTIMIZERS, int(optimizer[1]), *rest)
    return (WEIGHTS if root == "model" else root, *rest)


def _put(state: dict[Any, Any], address: Address, value: Any) -> None:
    """Puts a value at an address, and makes the containers on the way. An integer step leads into a list."""
    holder: Any = state
    for position, step in enumerate(address, 1):
        if isinstance(holder, list):
            holder += [None] * (step + 1 - len(holder))  # type: ignore[operator]
        elif not isinstance(holder, dict):
            raise TypeError("a value is also a container")
        elif step not in holder:
            holder[step] = None
        if position == len(address):
            holder[step] = value
        elif holder[step] is None:
            holder[step] = [] if isinstance(address[position], int) else {}
        holder = holder[step]


def _mend_optimizers(value: Any, depth: int = 3) -> None:
    """Restores what DCP's flattening drops from an optimizer's state dict: integer keys, and an empty `state`."""
    groups = value.get("param_groups") if isinstance(value, dict) else None
    if isinstance(groups, list) and all(isinstance(group, dict) and "params" in group for group in groups):
        positions = {str(key): key for group in groups for key in group["params"] if isinstance(key, int)}
        value["state"] = {positions.get(key, key): fields for key, fields in value.get("state", {}).items()}
    elif depth and isinstance(value, dict | list):
        for _, child in inert.children(value):
            _mend_optimizers(child, depth - 1)
