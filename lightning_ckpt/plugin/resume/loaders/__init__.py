"""Tracks where each training loader stands in its epoch, and puts it back there on a resume.

A loader's place is given by its *position*, a value that its tracker defines and a checkpoint stores, and by the number
of batches that have been taken. `track` picks the tracker for a loader. Everything here is rank-local and runs in the
training thread.
"""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_ckpt.plugin.released_pickles import stand_ins_for
from lightning_ckpt.plugin.resume.loaders.indexed import SamplerTracker
from lightning_ckpt.plugin.resume.loaders.litdata import LitdataTracker, is_streaming_loader
from lightning_ckpt.plugin.resume.loaders.stateful import StatefulTracker
from lightning_ckpt.plugin.resume.loaders.tracker import LoaderTracker
from lightning_ckpt.plugin.resume.report import Report

__getattr__ = stand_ins_for(__name__)


def track(loader: Any, name: str, report: Report, *, is_resuming: bool) -> LoaderTracker:
    """Builds the tracker that suits a training loader.

    Args:
        loader: Any iterable of batches.
        name: The loader's name in records and warnings.
        report: Collects the ways in which a resumed loader differs from the saved one.
        is_resuming: Whether a checkpoint is being resumed. A map-style loader then gives training no batches until
            its tracker's `seek` or `carry_over` has been called.
    """
    if is_streaming_loader(loader):
        return LitdataTracker(loader, name, report)
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        return StatefulTracker(loader, name, report)
    # A subclass with its own `__iter__` may not get its batches from the sampler.
    iterates_as_usual = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    if iterates_as_usual and not isinstance(loader.dataset, IterableDataset):
        return SamplerTracker(loader, name, report, is_idle=is_resuming)
    return LoaderTracker(loader, name, report)
