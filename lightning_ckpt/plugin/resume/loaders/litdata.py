"""Tracks litdata's `StreamingDataLoader`, without importing litdata."""

from typing import Any

from typing_extensions import override

from lightning_ckpt.plugin.resume import random_state
from lightning_ckpt.plugin.resume.loaders.stateful import StatefulTracker


def is_streaming_loader(loader: object) -> bool:
    """Returns whether this is a `StreamingDataLoader`, or an instance of a subclass."""
    names = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(loader).__mro__)
    return ("litdata", "StreamingDataLoader") in names


class LitdataTracker(StatefulTracker):
    """Tells the loader whether its next iterator goes on with an epoch, or begins a new one.

    That is what its `restore` flag decides. litdata guesses the flag from the number of samples in a loaded state, and
    clears it only when an iterator is exhausted. But Lightning stops at the loader's length, or at its own limit.
    """

    @override
    def adapt(self, position: Any, *, has_same_layout: bool) -> Any:
        # Its state is the same on all ranks, and it spreads the rest of an epoch over other ranks or workers itself.
        return position if isinstance(position, dict) and "latest_worker_idx" in position else None

    @override
    def seek(self, position: Any, count: int) -> int | None:
        if position is None:
            return None if count else 0
        try:
            super().seek(position, count)
        except ValueError:  # It cannot do that for a combination of datasets.
            self.loader.current_epoch = position["current_epoch"] - bool(count)
            self.loader.restore = False
            return None
        self.loader.restore = bool(count)
        return 0

    @override
    def carry_over(self, position: Any) -> None:
        self.seek(position, 0)

    @override
    def after_fetch(self, batch: int, streams_before: random_state.Streams) -> None:
        self.loader.restore = False
