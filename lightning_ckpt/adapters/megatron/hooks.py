"""Fresh weights under overlapped parameter gathering, where a step leaves the gather to the next forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def fresh_weights(chunks: Sequence[Any], optimizers: Sequence[Any]) -> Iterator[None]:
    """Gather the weights of these DDP chunks and switch their hooks off. On leaving, put back what was there."""
    chunks = [chunk for chunk in chunks if chunk.remove_forward_pre_hook_handles]
    with ExitStack() as undo:
        with torch.no_grad():
            finish_gathers(chunks)
            for group in _bucket_groups(chunks):
                # Left set between the gradients and the step, this would make training skip its next gather.
                undo.callback(setattr, group, "param_gather_dispatched", group.param_gather_dispatched)
            _stage_masters(chunks, optimizers, undo)
            for chunk in chunks:
                _disable_hooks(chunk, undo)
            for group in _bucket_groups(chunks):
                # What the hook does. On 0.16, a forced sync skips the FP8 work that follows the gather.
                group.param_gather_dispatched = False
                group.finish_param_sync(skip_next_bucket_dispatch=True)
        yield


def finish_gathers(chunks: Sequence[Any]) -> None:
    """Complete the gathers in flight, as the next forward pass would."""
    for group in _bucket_groups(chunks):
        if group.param_gather_handle is not None:
            group.finish_param_sync(skip_next_bucket_dispatch=True)


def _bucket_groups(chunks: Sequence[Any]) -> list[Any]:
    groups = [group for chunk in chunks for group in chunk.bucket_groups + chunk.expert_parallel_bucket_groups]
    return [group for group in groups if getattr(group, "param_sync_via_bucket_group", True)]


def _disable_hooks(chunk: Any, undo: ExitStack) -> None:
    """`enable_forward_pre_hook` would register new hooks, behind any that the user has added since."""
    handles = chunk.remove_forward_pre_hook_handles
    for registry in (handles, *(handle.hooks_dict_ref() for handle in handles.values())):
        undo.callback(_refill, registry, dict(registry))
    chunk.disable_forward_pre_hook(param_sync=False)


def _refill(registry: dict[Any, Any], content: dict[Any, Any]) -> None:
    registry.clear()
    registry.update(content)


def _stage_masters(chunks: Sequence[Any], optimizers: Sequence[Any], undo: ExitStack) -> None:
    """Under MXFP8 the gather borrows the gradient buffer, and the masters must be copied there first."""
    borrowing = [chunk for chunk in chunks if chunk.ddp_config.reuse_grad_buf_for_mxfp8_param_ag]
    owners = [
        optimizer
        for optimizer in optimizers
        if not optimizer.is_stub_optimizer and any(c in borrowing for c in getattr(optimizer, "model_chunks", ()))
    ]
    # Megatron's trainer zeroes the gradients here, which would ruin a step that is under way. We put them aside.
    for group in _bucket_groups(list({id(c): c for optimizer in owners for c in optimizer.model_chunks}.values())):
        if group.grad_reduce_handle is not None:
            group.grad_reduce_handle.wait()
        for buffer in (bucket.param_data for bucket in group.buckets):
            if buffer.view(torch.uint8).any():
                undo.callback(buffer.copy_, buffer.to("cpu", copy=True))
            else:
                undo.callback(buffer.zero_)
    for optimizer in owners:
        optimizer._copy_main_params_to_param_buffer()
