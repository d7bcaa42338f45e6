"""Get a save's tensors out of the live state: all at once into one reused buffer, or else piece by piece."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from lightning_ckpt.engine.buffer import Buffer
from lightning_ckpt.formats.checksum import bytes_of
from lightning_ckpt.formats.image import Image
from lightning_ckpt.shard import computed
from lightning_ckpt.storage.local import ALIGNMENT

_HUGE_PAGE = 2 << 20
_PARALLEL_COPY_SIZE = 1 << 20
_PIECE_SIZE = 16 << 20


class File(NamedTuple):
    name: str
    image: Image
    tensors: Sequence[torch.Tensor]


class Taken(NamedTuple):
    """A file that lies in the buffer, from a page-aligned start."""

    name: str
    image: Image
    start: int


def size_of(files: Sequence[File]) -> int:
    return sum(file.image.size + -file.image.size % ALIGNMENT for file in files)


class Snapshot:
    """The buffer is laid out as the files will be, so that writing is a checksum and a few large writes."""

    def __init__(self) -> None:
        self.buffer: Buffer | None = None

    def holds(self, files: Sequence[File], shared: bool) -> bool:
        if self.buffer is None:
            return not files
        return len(self.buffer.view) >= size_of(files) and (self.buffer.shared or not shared)

    def reserve(self, files: Sequence[File], shared: bool) -> None:
        """Costs no memory until the first `take`."""
        self.release()
        # The slack absorbs the few bytes by which checkpoints grow, such as a longer list of best scores.
        self.buffer = Buffer((size_of(files) // _HUGE_PAGE + 2) * _HUGE_PAGE, shared)

    def take(self, files: Sequence[File]) -> list[Taken]:
        if not files:
            return []
        assert self.buffer is not None
        gpus = {tensor.device for file in files for tensor in file.tensors if tensor.is_cuda}
        if gpus:
            self.buffer.pin()
        memory, taken = torch.frombuffer(self.buffer.view, dtype=torch.uint8), []
        for position, (name, image, tensors) in enumerate(files):
            start = size_of(files[:position])
            taken.append(Taken(name, image, start))
            for offset, tensor in zip(image.offsets, tensors, strict=True):
                _copy(computed(tensor), memory, start + offset)
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
        return taken

    def release(self) -> None:
        buffer, self.buffer = self.buffer, None
        if buffer is not None:
            buffer.unpin()  # here, in the thread that has chosen a device


def pieces_of(tensor: torch.Tensor) -> Iterator[memoryview]:
    """A tensor's bytes in row-major order. Each piece lasts until the next, and costs at most its own size."""
    tensor = computed(tensor)
    if tensor.nbytes <= _PIECE_SIZE:
        piece = tensor if _is_raw(tensor) else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        yield from [bytes_of(piece)] if piece.nbytes else ()
        return
    rows = _PIECE_SIZE // (tensor.nbytes // len(tensor))
    for part in tensor.split(rows) if rows else tensor.unbind():
        yield from pieces_of(part)


def _is_raw(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _copy(tensor: torch.Tensor, buffer: torch.Tensor, offset: int) -> None:
    size = tensor.nbytes
    if _is_raw(tensor) and (size < _PARALLEL_COPY_SIZE or torch.get_num_threads() == 1):
        ctypes.memmove(buffer.data_ptr() + offset, tensor.data_ptr(), size)
    else:
        buffer[offset : offset + size].view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=tensor.is_cuda)
