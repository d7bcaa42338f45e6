"""Reads a safetensors file from any source, through the safetensors library. Such a file has no checksums."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from lightning_ckpt.errors import CheckpointError, damaged
from lightning_ckpt.formats import parsing
from lightning_ckpt.formats.blocks import BlockReader
from lightning_ckpt.formats.checksum import bytes_of
from lightning_ckpt.formats.limits import checked_shape, past_limit
from lightning_ckpt.formats.safetensors_layout import DTYPES, LENGTH_SIZE, MAX_HEADER, PACKED
from lightning_ckpt.shard import Shard, StoredTensor
from lightning_ckpt.storage import Reader, StoragePath, open_file

_TORCH_DTYPES = {name: getattr(torch, torch_name.removeprefix("torch."), None) for torch_name, name in DTYPES.items()}


def is_safetensors(head: bytes) -> bool:
    """Returns whether a file's first bytes look like safetensors: a length, followed by a JSON object."""
    return head[LENGTH_SIZE:].lstrip(b" ").startswith((b'{"', b"{}", b"{ ", b"{\n"))


@contextmanager
def open_safetensors(path: StoragePath, blocks: BlockReader) -> Iterator[dict[str, StoredTensor]]:
    """Checks that the header describes exactly the file's bytes, and yields the tensors in the file's order."""
    with ExitStack() as stack:
        file = stack.enter_context(closing(open_file(path)))
        header_size = int.from_bytes(file.read(0, LENGTH_SIZE), "little")
        if MAX_HEADER < header_size < file.size:
            raise past_limit(path, f"its header has more than {MAX_HEADER:,} bytes")
        data_start = min(LENGTH_SIZE + header_size, file.size, LENGTH_SIZE + MAX_HEADER)
        local = path if isinstance(path, Path) else stack.enter_context(_with_header_only(file, data_start))
        try:
            opened: Any = stack.enter_context(safe_open(local, "pt"))
        except SafetensorError as error:
            raise damaged(
                path, f"the safetensors library refuses it, so it was probably cut short ({error})"
            ) from error
        source = _Mapped(opened, blocks) if isinstance(path, Path) else _Downloaded(file, blocks)
        stack.callback(blocks.close)  # Its threads must end before the file closes.
        tensors = {name: _describe(path, source, name, opened.get_slice(name)) for name in opened.offset_keys()}
        if isinstance(source, _Downloaded):
            source.locate(tensors, data_start)
        yield tensors


@contextmanager
def _with_header_only(file: Reader, header_end: int) -> Iterator[str]:
    """Yields the path of a sparse local file that has a remote file's header and size.

    The safetensors library opens only local files, and this lets it validate the header without a full download.
    """
    with tempfile.NamedTemporaryFile(prefix="lightning_ckpt-") as sparse:
        sparse.write(file.read(0, header_end))
        sparse.truncate(file.size)
        sparse.flush()
        yield sparse.name


def _describe(path: StoragePath, source: "_Mapped | _Downloaded", name: str, entry: Any) -> StoredTensor:
    stored_dtype, sizes = entry.get_dtype(), entry.get_shape()
    dtype = _TORCH_DTYPES.get(stored_dtype)
    if dtype is None or (stored_dtype == PACKED and sizes[-1] % 2):
        raise CheckpointError(f"{name!r} in {path} has the dtype {stored_dtype}, in a form that this torch lacks.")
    if stored_dtype == PACKED:
        sizes[-1] //= 2
    with parsing(damaged(path, f"{name!r} has an absurd shape")):
        return StoredTensor(source, name, dtype, checked_shape(sizes))


class _Mapped:
    """The `Source` for a mounted file. The library maps it, so only the pages that a shard needs are read."""

    def __init__(self, opened: Any, blocks: BlockReader) -> None:
        self._opened, self._blocks = opened, blocks

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        """Copies the values out, so that nothing stays mapped to the file."""
        if shards:
            with torch.device("cpu"):
                mapped = self._opened.get_tensor(key)
            self._blocks.report(Shard((0,) * mapped.ndim, mapped).copy_to(shards) * mapped.itemsize)

    def close(self) -> None:
        """Does nothing, since whoever opened the file closes it."""


class _Downloaded:
    """The `Source` for a file in a store. It fetches the rows that a shard touches."""

    def __init__(self, file: Reader, blocks: BlockReader) -> None:
        self._file, self._blocks = file, blocks
        self._places: dict[str, tuple[int, StoredTensor]] = {}

    def locate(self, tensors: dict[str, StoredTensor], data_start: int) -> None:
        """Notes where each tensor starts. The library has checked that they follow each other without a gap."""
        for name, tensor in tensors.items():
            self._places[name] = data_start, tensor
            data_start += tensor.nbytes

    def read(self, key: str, shards: Sequence[Shard]) -> None:
        """Fills the shards, each of which must lie inside the tensor."""
        start, tensor = self._places[key]
        row_size = math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
        for shard in shards:
            offset = (*shard.offset[:1], *[0] * len(shard.offset[1:]))
            rows = torch.empty((*shard.values.shape[:1], *tensor.shape[1:]), dtype=tensor.dtype, device="cpu")
            self._blocks.start(self._file, start + sum(offset) * row_size, rows.nbytes, bytes_of(rows), lambda _: None)
            self._blocks.finish()
            Shard(offset, rows).copy_to([shard])

    def close(self) -> None:
        """Does nothing, since whoever opened the file closes it."""
