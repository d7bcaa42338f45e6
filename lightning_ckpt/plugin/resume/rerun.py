"""Runs the batches since the last optimizer step again, to compute gradients that the record does not hold.

The checkpoint already holds the other effects of those batches, so the effects of running them again are undone. This
runs in the training thread, on all ranks together, since a forward pass may contain collectives.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torchmetrics import Metric

from lightning_ckpt.plugin.resume import random_state
from lightning_ckpt.plugin.resume.attributes import is_from_torch_or_lightning
from lightning_ckpt.plugin.resume.recorder import Recorder

_Undo = Callable[[], object]
# A larger container or tensor on a module or a callback is assumed to be data that no batch changes in place.
_MOST_ITEMS = 1000
_MOST_ELEMENTS = 2**20


def rerun_batches(fetcher: Any, streams: list[random_state.Streams], recorder: Recorder) -> None:
    """Runs the forward and backward passes of the batches before the present one, without their start and end hooks.

    Args:
        fetcher: Lightning's fetcher, which gives the first of those batches next.
        streams: The random state before each of them.
    """
    trainer = recorder.trainer
    module, loop = trainer.lightning_module, trainer.fit_loop.epoch_loop
    with _side_effects_undone(trainer):
        for index, batch_streams in enumerate(streams, loop.batch_progress.current.ready - len(streams)):
            random_state.restore(batch_streams)
            recorder.mark(index)
            batch = trainer.precision_plugin.convert_input(next(fetcher)[0])
            recorder.note_fetch(index)
            batch = module._on_before_batch_transfer(batch, dataloader_idx=0)
            batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
            loop.batch_progress.current.ready = index + 1
            trainer._logger_connector.on_batch_start(batch)
            if batch is not None:
                arguments = loop._build_kwargs(OrderedDict(), batch, index)
                loop.automatic_optimization.run(trainer.optimizers[0], index, arguments)


@contextmanager
def _side_effects_undone(trainer: Any) -> Iterator[None]:
    """Puts back all buffers, and the counters, lists and tensors that the user's modules and callbacks keep."""
    modules = list(trainer.lightning_module.modules())
    owners = [owner for owner in (*modules, *trainer.callbacks, trainer.datamodule) if owner is not None]
    steps = [step for module in modules for step in _undo_steps(module._buffers, most_elements=math.inf)]
    for owner in owners:
        if isinstance(owner, Metric) or not is_from_torch_or_lightning(owner):
            steps += _undo_steps(vars(owner))
    progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
    steps.append(partial(progress.load_state_dict, progress.state_dict()))
    yield
    with torch.no_grad():
        for step in steps:
            step()


def _undo_steps(values: dict[Any, Any], most_elements: float = _MOST_ELEMENTS, depth: int = 2) -> Iterator[_Undo]:
    """Yields the calls that will bring the values back to how they are now.

    Booleans and other objects stay as the batches leave them, because a first forward pass often uses them for a
    one-time setup that must not be undone.
    """
    for key, value in values.items():
        if type(value) in (int, float, torch.Tensor):
            yield partial(values.__setitem__, key, value)
        if type(value) is torch.Tensor and not value.requires_grad and value.numel() <= most_elements:
            yield partial(_copy_back, value, value.clone())
        elif type(value) is list:
            start = 0 if len(value) <= _MOST_ITEMS else len(value)
            yield partial(value.__setitem__, slice(start, None), value[start:])
        elif (
            issubclass(type(value), dict)
            and depth
            and len(value) <= _MOST_ITEMS
            and key not in ("_parameters", "_buffers")
        ):
            yield from _undo_steps(value, depth=depth - 1)


def _copy_back(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    # A tensor is written to only if it has changed, because writing to an expanded tensor raises.
    if tensor.layout == torch.strided and not tensor.is_meta and not torch.equal(tensor, saved):
        tensor.resize_as_(saved).copy_(saved)
