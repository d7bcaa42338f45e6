"""The steps that the ranks of one save or load take together."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Result = TypeVar("Result")
Decide = Callable[[list[Any]], Sequence[Any]]  # Turns the ranks' results into one answer for each rank.


class Channel:
    """A numbered sequence of steps, which belongs to one save, load or check. `Coordinator.open` makes one.

    In a step, every rank runs a function, rank 0 collects the results, and every rank gets an answer. If a function
    that is passed in raises on any rank, the method raises on every rank. The `step` argument names the step in errors.

    Every rank calls the same methods in the same order. Only one thread uses a channel at a time, but it may hand the
    channel on, as a save does when it moves to the background. Whatever is sent must be JSON, and may have any size.

    This class serves a single process. `StoreChannel` serves several ranks.
    """

    rank = 0
    size = 1
    timeout = math.inf  # The most seconds that one rank waits for another.
    _total = 0

    def exchange(self, step: str, work: Callable[[], Any], decide: Decide, usual: object = None) -> Any:
        """Runs `work` on every rank, lets rank 0 `decide` on one answer for each, and returns this rank's answer.

        `usual` is the result that most ranks are expected to have, and must be the same on all ranks. A rank with that
        result only signals its arrival, and does not send it. An answer that is equal for all ranks is sent once. In
        such a step, rank 0 therefore sends and receives the same at any number of ranks.
        """
        return decide([work()])[0]

    def post(self, name: str, message: object) -> None:
        """Leaves a message for whichever ranks want it. They can read it once the next step is over."""

    def read_post(self, name: str) -> Any:
        """Returns the message that some rank has posted under this name, or None."""
        return None

    def withdraw_posts(self) -> None:
        """Deletes the messages that this rank has posted.

        Call it only after a step by which all ranks have read them.
        """

    def add_to_total(self, amount: int) -> None:
        """Adds to a sum over all ranks, which costs rank 0 the same at any number of them. Call it within a step."""
        self._total += amount

    def take_total(self) -> int:
        """Returns the sum that `add_to_total` has built, and clears it.

        Only rank 0 calls it, once all ranks have arrived at the step.
        """
        total, self._total = self._total, 0
        return total

    def agree(
        self, step: str, work: Callable[[], Any], combine: Callable[[list[Any]], Any], usual: object = None
    ) -> Any:
        """Runs `work` on every rank, lets rank 0 `combine` the results, and returns that on every rank."""
        return self.exchange(step, work, lambda results: [combine(results)] * len(results), usual)

    def all_ok(self, step: str, work: Callable[[], Result]) -> Result:
        """Runs `work` on every rank, and returns its result, which is not sent, once it has succeeded on all."""
        kept: list[Result] = []
        self.agree(step, lambda: kept.append(work()), lambda results: None)
        return kept.pop()

    def gather(self, step: str, work: Callable[[], Any]) -> list[Any]:
        """Runs `work` on every rank, and returns the list of results on rank 0, and an empty list elsewhere."""
        gathered: list[Any] = []
        self.agree(step, work, gathered.extend)
        return gathered

    def broadcast(self, step: str, work: Callable[[], Any]) -> Any:
        """Runs `work` on rank 0 once all ranks have arrived, and returns its result on every rank."""
        return self.agree(step, lambda: None, lambda results: work())
