"""Tracks the loaders that have a `state_dict`."""

from typing import Any

from torch.utils.data import IterableDataset
from typing_extensions import override

from lightning_ckpt.plugin.resume import random_state
from lightning_ckpt.plugin.resume.loaders.tracker import Description, LoaderTracker

# torchdata's StatefulDataLoader has this key in its state, to say whether its iterator has run out.
_FINISHED = "_iterator_finished"
# We add this key to such a state if the next fetch from it is the one that finds the iterator empty.
_ALMOST_FINISHED = "lightning_ckpt_almost_finished"


class StatefulTracker(LoaderTracker):
    """Tracks a loader that has a `state_dict`, such as torchdata's `StatefulDataLoader`. That state is its position."""

    KIND = "Stateful"

    @override
    def _follows(self, path: str, part: object) -> bool:
        # The state of a loader without a sampler is meant to cover all that lies behind it.
        dataset = getattr(self.loader, "dataset", None)
        return dataset is not None and not isinstance(dataset, IterableDataset)

    @override
    def _restores_counters_of(self, path: str, part: object) -> bool:
        return False

    @override
    def restore_parts(self, saved: Description, position: Any, *, is_over: bool) -> None:
        self.parts.restore_seeds(saved["parts"])

    @override
    def kind(self) -> tuple[str, int]:
        return self.KIND, getattr(self.loader, "num_workers", 0)

    @override
    def position(self) -> Any:
        return self.loader.state_dict()

    @override
    def seek(self, position: Any, count: int) -> int | None:
        if position is None:
            return None if count else 0
        self.loader.load_state_dict(position)
        return 0

    @override
    def at_end(self, before_last_fetch: Any) -> Any:
        # Under torchdata, a dataset takes up a loaded state at its next iteration, so that iteration must be the one
        # that ends this epoch. We save the state from before the last fetch, and `carry_over` repeats that fetch.
        if _is_torchdata_state(before_last_fetch):
            return {**before_last_fetch, _ALMOST_FINISHED: True}
        return self.position()

    @override
    def carry_over(self, position: Any) -> None:
        if not _is_torchdata_state(position):
            self.seek(position, 0)
            return
        # torchdata applies a loaded state to its next iterator, which would spend the coming epoch on finishing the
        # last one. So an iterator that is made here, and thrown away, takes up the state.
        state = {key: value for key, value in position.items() if key != _ALMOST_FINISHED}
        state[_FINISHED] = False
        self.loader.load_state_dict(state)
        with random_state.borrowed():
            iterator = iter(self.loader)
            if _ALMOST_FINISHED in position:
                next(iterator, None)


def _is_torchdata_state(position: Any) -> bool:
    return isinstance(position, dict) and _FINISHED in position
