"""Computes fingerprints (checksums) of tensors, so that ranks can compare tensors without sending them."""

import functools
import pickle
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters import wrappers
from lightning_ckpt.formats.checksum import bytes_of, crc32

_SAMPLE_SIZE = 2048  # A sample is this many bytes from each end of a tensor.
# The length is odd, so that a change to every word of a row, such as flipping all signs, cannot cancel out.
_ROW_LENGTH = 1021


def plain_parts(value: Any) -> list[torch.Tensor]:
    """Returns the plain tensors that make up a tensor, or that another object holds. Skips distributed tensors."""
    if isinstance(value, torch.Tensor) and adapters.is_plain(unwrapped := adapters.unwrap(value)):
        return [unwrapped]
    if wrappers.adapter_of(value) and (parts := wrappers.parts_of(value)):
        return list(parts.values())
    collector = _TensorCollector()
    with suppress(Exception):  # If the object must be saved, the save itself explains why it cannot be pickled.
        collector.dump(value)
    return collector.tensors


class _TensorCollector(pickle.Pickler):
    """Finds the tensors inside an object by pickling it, and throws the pickle away."""

    def __init__(self) -> None:
        nowhere = SimpleNamespace(write=lambda data: None)
        super().__init__(nowhere, protocol=5, buffer_callback=lambda buffer: None)  # NumPy's arrays are not copied.
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, obj: Any) -> object:
        """Collects a plain tensor or a storage. Any other kind of tensor pickles itself, and its parts come here."""
        if isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
            storage = getattr(obj, "_untyped_storage", obj)
            obj = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        if isinstance(obj, torch.Tensor) and adapters.is_plain(obj):
            self.tensors.append(obj)
            return len(self.tensors)
        return 0 if adapters.is_distributed(obj) else None


def fingerprints(tensors: Sequence[torch.Tensor], is_sampled: Sequence[bool], *, as_on_gpu: bool = False) -> list[int]:
    """Returns a 32-bit number for each plain tensor, from its dtype, its shape and all its bytes or a sample of them.

    A tensor on a GPU is first reduced there to a summary of about a thousandth of its size, and a single copy fetches
    all summaries. The same values therefore get different fingerprints on a GPU and on the CPU, unless `as_on_gpu` is
    set.
    """
    results = [_fingerprint_of_type(tensor.dtype, tensor.shape) for tensor in tensors]
    by_device: dict[torch.device, list[tuple[int, torch.Tensor]]] = defaultdict(list)
    for position, (tensor, samples) in enumerate(zip(tensors, is_sampled, strict=True)):
        if not tensor.numel():
            continue
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        if as_on_gpu or not tensor.is_cpu:
            by_device[tensor.device].append((position, summary_on_device(tensor, samples)))
        elif len(data := bytes_of(tensor)) > 2 * _SAMPLE_SIZE and samples:
            results[position] = crc32(data[-_SAMPLE_SIZE:], crc32(data[:_SAMPLE_SIZE], results[position]))
        else:
            results[position] = crc32(data, results[position])
    for summaries in by_device.values():
        fetched = torch.cat([summary for _, summary in summaries]).cpu()
        data, start = bytes_of(fetched), 0
        for position, summary in summaries:
            results[position] = crc32(data[start : start + len(summary)], results[position])
            start += len(summary)
    return results


def summary_on_device(tensor: torch.Tensor, samples: bool) -> torch.Tensor:
    """Returns a few bytes that depend on a contiguous tensor's values and their order. It does not synchronize.

    The words are laid out as a matrix, and summed along its rows and its columns. Integer sums wrap around, so they are
    the same in any order of addition.
    """
    data = tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
    if len(data) <= 2 * _SAMPLE_SIZE:
        return data
    if samples:
        return torch.cat([data[:_SAMPLE_SIZE], data[-_SAMPLE_SIZE:]])
    if data.storage_offset() % 4:
        data = data.clone()
    split = len(data) - len(data) % (4 * _ROW_LENGTH)
    words = data[:split].view(torch.int32).view(-1, _ROW_LENGTH)
    sums = [words.sum(dim, dtype=torch.int32).view(torch.uint8) for dim in (0, 1)]
    return torch.cat([*sums, data[split:]])


@functools.lru_cache(maxsize=4096)
def _fingerprint_of_type(dtype: torch.dtype, shape: torch.Size) -> int:
    return crc32(f"{dtype}{shape}".encode())
