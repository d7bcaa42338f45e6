"""Supports programs that free Megatron's parameter buffers between steps, as reinforcement learning programs do.

Such a program copies each buffer to the host and resizes the buffer's storage to zero bytes. The parameters keep their
shapes, but any use of their values fails or crashes the process. Everything here is rank-local and runs in the training
thread.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch

from lightning_ckpt import adapters
from lightning_ckpt.errors import CheckpointError


def buffers_of(chunks: Sequence[Any]) -> list[Any]:
    """Returns the DDP chunks' dense and expert buffers that hold parameters, and not only gradients."""
    buffers = [buffer for chunk in chunks for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers)]
    return [buffer for buffer in buffers if buffer.param_data is not None]


def borrows_gradients(buffer: Any) -> bool:
    """Returns whether the buffer's parameter data shares its memory with the gradients, as it does under MXFP8.

    The parameters then do not live in the buffer, and only pass through it during a gather.
    """
    return buffer.param_data.untyped_storage() is buffer.grad_data.untyped_storage()


def is_freed(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor is a plain tensor whose storage has been resized to zero bytes."""
    return adapters.is_plain(tensor) and not tensor.untyped_storage().nbytes() and tensor.numel() > 0


def are_offloaded(chunks: Sequence[Any]) -> bool:
    """Returns whether any of the chunks' parameter buffers is freed at present."""
    return any(is_freed(buffer.param_data) for buffer in buffers_of(chunks))


def can_bring_back(chunks: Sequence[Any]) -> bool:
    """Returns whether every freed buffer either has a known copy on the host, or holds no weights."""
    freed = [buffer for buffer in buffers_of(chunks) if is_freed(buffer.param_data)]
    return all(_host_copy(buffer) is not None or _holds_no_weights(buffer) for buffer in freed)


def offloaded_error(what: str) -> CheckpointError:
    """Returns the error for tensors whose values the program has put where we cannot find them."""
    return CheckpointError(
        f"The memory of {what} has been freed, and lightning_ckpt cannot tell where the values are kept. Offload with "
        "Megatron's offload_to_cpu, or bring them back before a checkpoint is saved or loaded. ModelCheckpoint saves "
        "before the LightningModule's on_train_batch_end, so that hook is a safe place to offload."
    )


@contextmanager
def resident(chunks: Sequence[Any], purpose: Literal["describe", "read", "write"]) -> Iterator[None]:
    """Gives the freed parameter buffers their memory back until the context ends, and then frees them again.

    Args:
        chunks: The DDP chunks.
        purpose: With "describe", the buffers are filled with zeros, since only the parameters' places are needed. With
            "read", they are filled from the copy on the host. With "write", that copy is also updated at the end.

    Raises:
        CheckpointError: The values are needed, and no copy of them is known.
    """
    if purpose != "describe" and not can_bring_back(chunks):
        raise offloaded_error("Megatron's parameter buffers")
    with ExitStack() as undo:
        for buffer in buffers_of(chunks):
            if not is_freed(data := buffer.param_data):
                continue
            data.untyped_storage().resize_((data.storage_offset() + data.numel()) * data.itemsize)
            undo.callback(data.untyped_storage().resize_, 0)
            host_copy = None if purpose == "describe" else _host_copy(buffer)
            if host_copy is None:
                data.zero_()
                continue
            # This copy blocks, so it also waits for any copies to the host that the program has started.
            data.copy_(host_copy)
            if purpose == "write":
                undo.callback(host_copy.copy_, data)
        yield


def _holds_no_weights(buffer: Any) -> bool:
    return borrows_gradients(buffer) and not any(map(is_freed, buffer.param_index_map))


def _host_copy(buffer: Any) -> torch.Tensor | None:
    """Returns the host copy of a buffer that Megatron's `offload_to_cpu` or verl keeps.

    The result is None if there is no copy that fits. It is also None if both exist, since either might be stale.
    """
    data = buffer.param_data
    candidates = getattr(buffer, "param_data_cpu", None), getattr(data, "cpu_data", None)
    copies = [copy for copy in candidates if isinstance(copy, torch.Tensor) and not is_freed(copy)]
    return copies[0] if [(copy.shape, copy.dtype) for copy in copies] == [(data.shape, data.dtype)] else None
