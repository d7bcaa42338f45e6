"""Recognizes a loader that the user's own code has already moved past the batches that the saved run had consumed."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class OwnOffset:
    """The evidence that a loader begins in the middle of its epoch.

    Attributes:
        batches: How many of the epoch's batches it leaves out.
        attributes: The paths of the attributes that hold that offset.
        is_shortened: Whether its length counts only the batches that are left.
        is_in_dataset: Whether the dataset leaves them out. The sampler's indices then do not show the offset.
    """

    batches: int
    attributes: frozenset[str] = frozenset()
    is_shortened: bool = False
    is_in_dataset: bool = False


@dataclass(frozen=True, kw_only=True)
class Consumed:
    """How far one rank of the saved run had come in an epoch.

    Attributes:
        epoch_batches: The length of the whole epoch, or 0 if that is unknown.
        epoch_samples: The length of the whole epoch in samples, assuming that every batch is full.
        dataset_size: The length of the dataset, or 0.
        world_size: The number of ranks. The number of data-parallel replicas may be any divisor of it.
    """

    batches: int
    samples: int
    epoch_batches: int
    epoch_samples: int
    dataset_size: int
    world_size: int

    def attributes_that_count_it(self, values: Mapping[str, float], at_start: Mapping[str, float]) -> frozenset[str]:
        """Returns the paths of the values that equal the number of consumed batches or samples.

        A value may count from the start of the epoch or from the start of the run.
        """
        return frozenset(path for path, value in values.items() if self._is_counted_by(value, at_start.get(path, 0)))

    def _is_counted_by(self, value: float, at_start: float) -> bool:
        replica_counts = [count for count in range(1, self.world_size + 1) if self.world_size % count == 0]
        # Each way of counting is a pair: the amount consumed in this epoch, and the amount that a whole epoch adds.
        ways = [(self.batches, self.epoch_batches)]
        for replicas in replica_counts:
            ways += [(self.samples * replicas, period) for period in (self.epoch_samples * replicas, self.dataset_size)]
        return type(value) is int and any(
            amount in (value, value - at_start) or (period and value > amount and (value - amount) % period == 0)
            for amount, period in ways
        )
