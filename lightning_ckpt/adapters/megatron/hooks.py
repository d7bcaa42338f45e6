"""Brings the weights up to date for a save under Megatron's `overlap_param_gather`.

With that option, each data-parallel rank steps only its share of the weights, and forward pre-hooks gather the other
shares during the next forward pass. Until then the other shares are one step old, so a save has to gather them first.

A *chunk* is one of Megatron's `DistributedDataParallel` wrappers. A rank has one for each virtual pipeline stage.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from lightning_ckpt import adapters
from lightning_ckpt.adapters.megatron import offloading

# Returns at least this many bytes of host memory, for copies to and from this device.
Scratch = Callable[[int, torch.device], torch.Tensor]


@contextmanager
def fresh_weights(chunks: Sequence[Any], optimizers: Sequence[Any], scratch: Scratch) -> Iterator[None]:
    """Gathers the chunks' weights, and keeps their forward pre-hooks off until the context ends.

    When the context ends, it restores the hooks, the flags that track the gathers, and any gradients that it had to
    overwrite, so that training goes on as if there had been no save. All ranks must call this together, in the training
    thread, since it runs all-gathers on the training process groups.

    Args:
        chunks: The DDP chunks. A chunk whose hooks are off has no gather outstanding, and is left alone.
        optimizers: The Megatron optimizers that train the chunks.
        scratch: Gives the host memory in which overwritten gradients are kept meanwhile.
    """
    chunks = [chunk for chunk in chunks if chunk.remove_forward_pre_hook_handles]
    with ExitStack() as undo:
        with torch.no_grad():
            finish_gathers(chunks)
            for group in _bucket_groups(chunks):
                # In a save between the backward pass and the optimizer step, leaving this flag set would make
                # training skip its next gather.
                undo.callback(setattr, group, "param_gather_dispatched", group.param_gather_dispatched)
            _copy_masters_to_param_buffers(chunks, optimizers, scratch, undo)
            for chunk in chunks:
                _disable_hooks(chunk, undo)
            for group in _bucket_groups(chunks):
                # This is what the hook does. On 0.16, a forced sync would skip the FP8 work that follows the gather.
                group.param_gather_dispatched = False
                group.finish_param_sync(skip_next_bucket_dispatch=True)
        yield


def finish_gathers(chunks: Sequence[Any]) -> None:
    """Waits for the parameter gathers that are in flight, as the next forward pass would, and starts no new one.

    All ranks must call this together, in the training thread.
    """
    for group in _bucket_groups(chunks):
        if group.param_gather_handle is not None:
            group.finish_param_sync(skip_next_bucket_dispatch=True)


@contextmanager
def replacing_weights(chunks: Sequence[Any]) -> Iterator[None]:
    """A context for loading weights into the chunks, which keeps a later gather from bringing the old weights back.

    When a fit ends, Lightning moves the module to the CPU, so the parameters are no longer views of Megatron's buffers.
    From Megatron 0.21 on, a gather copies the buffer over such parameters, so the buffer must get the loaded weights
    too. All ranks must call this together, in the training thread.
    """
    with offloading.resident(chunks, "write"):
        finish_gathers(chunks)
        yield
        for buffer in offloading.buffers_of(chunks):
            if offloading.borrows_gradients(buffer):
                continue
            for parameter, (start, end, _) in buffer.param_index_map.items():
                in_buffer = buffer.param_data[start:end]
                is_alike = adapters.is_plain(parameter) and parameter.dtype == in_buffer.dtype
                if is_alike and parameter.data_ptr() != in_buffer.data_ptr():
                    in_buffer.copy_(parameter.detach().flatten())


def skip_next_gather(chunks: Sequence[Any]) -> None:
    """Marks the weights as gathered, as a forward pass does, before evaluating weights that have just been loaded.

    Under MXFP8 the gather goes through the gradient buffer, and would overwrite the weights with whatever that buffer
    holds. All ranks must call this together, in the training thread.
    """
    finish_gathers(chunks)
    for group in _bucket_groups([chunk for chunk in chunks if chunk.remove_forward_pre_hook_handles]):
        group.param_gather_dispatched = True


def _bucket_groups(chunks: Sequence[Any]) -> list[Any]:
    """Returns the chunks' dense and expert bucket groups, except those whose parameters are synced another way."""
    groups = [group for chunk in chunks for group in chunk.bucket_groups + chunk.expert_parallel_bucket_groups]
    return [group for group in groups if getattr(group, "param_sync_via_bucket_group", True)]


def _disable_hooks(chunk: Any, undo: ExitStack) -> None:
    """Removes a chunk's forward pre-hooks, and has `undo` put the same hooks back in the same order.

    Megatron's methods for this cannot be used. `disable_forward_pre_hook` raises if the model has gained or lost a
    module since it was wrapped, and `enable_forward_pre_hook` would register new hooks, after any that the user has
    added.
    """
    handles = chunk.remove_forward_pre_hook_handles
    registries = [handles, *(handle.hooks_dict_ref() for handle in handles.values())]
    undo.callback(_refill, registries, list(map(dict, registries)))
    for handle in handles.values():
        handle.remove()
    handles.clear()


def _refill(registries: list[dict[Any, Any]], contents: list[dict[Any, Any]]) -> None:
    for registry, content in zip(registries, contents, strict=True):
        registry.clear()
        registry.update(content)


def _copy_masters_to_param_buffers(
    chunks: Sequence[Any], optimizers: Sequence[Any], scratch: Scratch, undo: ExitStack
) -> None:
    """Prepares the gather under `reuse_grad_buf_for_mxfp8_param_ag`, where the gradient buffer is the parameter buffer.

    The master weights must be copied into that buffer first, which overwrites the gradients. `undo` restores the
    gradients.
    """
    reusing_chunks = [chunk for chunk in chunks if chunk.ddp_config.reuse_grad_buf_for_mxfp8_param_ag]
    owners = [
        optimizer
        for optimizer in optimizers
        if not optimizer.is_stub_optimizer
        and any(chunk in reusing_chunks for chunk in getattr(optimizer, "model_chunks", ()))
    ]
    overwritten_chunks = {id(chunk): chunk for optimizer in owners for chunk in optimizer.model_chunks}
    # Megatron's trainer zeroes the gradients here, which would ruin a step that is under way. We keep a copy of them on
    # the CPU instead. A bucket that holds only zeros needs no copy.
    in_use = []
    for group in _bucket_groups(list(overwritten_chunks.values())):
        if group.grad_reduce_handle is not None:
            group.grad_reduce_handle.wait()
        for bucket in group.buckets:
            if (data := bucket.param_data.view(torch.uint8)).any():
                in_use.append(data)
            else:
                undo.callback(data.zero_)
    if in_use:
        sizes = [len(data) for data in in_use]
        memory = scratch(sum(sizes), in_use[0].device)[: sum(sizes)]
        for data, kept in zip(in_use, memory.split(sizes), strict=True):
            undo.callback(data.copy_, kept.copy_(data))
    for optimizer in owners:
        optimizer._copy_main_params_to_param_buffer()
