"""Tracks litdata's `StreamingDataLoader`, without importing litdata."""

import copy
from typing import Any

from typing_extensions import override

from lightning_ckpt.plugin.resume import random_state
from lightning_ckpt.plugin.resume.loaders.stateful import StatefulTracker


def is_streaming_loader(loader: object) -> bool:
    """Returns whether this is a `StreamingDataLoader`, or an instance of a subclass."""
    names = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(loader).__mro__)
    return ("litdata", "StreamingDataLoader") in names


class LitdataTracker(StatefulTracker):
    """Tells the loader whether its next iterator continues an epoch or begins a new one.

    The loader's `restore` flag decides that. litdata guesses the flag from the number of samples in a loaded state, and
    clears it only when an iterator is exhausted. But Lightning never exhausts the iterator: it stops at the loader's
    length, or at the Trainer's limit.
    """

    # The loaded position, which is kept until a batch has been fetched. Until then, the state that the loader reports
    # is one worker ahead.
    _loaded: Any = None

    @override
    def position(self) -> Any:
        return super().position() if self._loaded is None else self._loaded

    @override
    def adapt(self, position: Any, *, has_same_layout: bool) -> Any:
        # The loader's state is the same on all ranks, and the loader may be able to spread the rest of an epoch over
        # other ranks or workers. If it cannot, it raises only when it is asked for a batch.
        if not (isinstance(position, dict) and "latest_worker_idx" in position):
            return None
        try:
            self.seek(position, 1)
            with random_state.borrowed():
                next(iter(self.loader), None)
        except ValueError:
            self.loader.current_epoch, self.loader.restore, self._loaded = position["current_epoch"], False, None
            return None
        return position

    @override
    def seek(self, position: Any, count: int) -> int | None:
        if position is None:
            return None if count else 0
        # `load_state_dict` does not set the dataset's epoch, and the next call of `state_dict` would overwrite the
        # loaded epoch with the dataset's.
        self.loader.dataset.reset_state_dict()
        self.loader.dataset.set_epoch(position["current_epoch"])
        super().seek(copy.deepcopy(position), count)
        self.loader.restore, self._loaded = bool(count), position
        return 0

    @override
    def carry_over(self, position: Any) -> None:
        self.seek(position, 0)

    @override
    def after_fetch(self, batch: int, streams_before: random_state.Streams) -> None:
        self.loader.restore, self._loaded = False, None
