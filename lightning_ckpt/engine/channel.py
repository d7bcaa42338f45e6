"""The steps that the ranks of one save or load take together."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Result = TypeVar("Result")
Decide = Callable[[list[Any]], Sequence[Any]]  # Turns the ranks' results into one answer for each rank.


class Channel:
    """A numbered sequence of steps, which belongs to one save, load or check. `Coordinator.open` makes one.

    Every rank calls the same methods in the same order. One thread uses a channel at a time, but it may hand it on, as
    a save does when it moves to the background. Whatever is sent must be JSON, and may have any size. If a function
    that is passed in raises on any rank, the method raises on every rank. `step` names the step in errors.

    This class serves a single process. `StoreChannel` serves several ranks.
    """

    rank = 0
    size = 1
    timeout = math.inf  # The most seconds that one rank waits for another.
    _total = 0

    def exchange(self, step: str, work: Callable[[], Any], decide: Decide, usual: object = None) -> Any:
        """Runs `work` on every rank, lets rank 0 `decide` on one answer for each, and returns this rank's answer.

        A result that equals `usual`, which must be the same on all ranks, is counted and not sent. An answer that all
        ranks share is sent once. So the usual step costs rank 0 the same at any number of ranks.
        """
        return decide([work()])[0]

    def post(self, name: str, message: object) -> None:
        """Leaves a message for whichever ranks want it. They can read it once the next step is over."""

    def read_post(self, name: str) -> Any:
        """Returns the message that some rank has posted under this name, or None."""
        return None

    def withdraw_posts(self) -> None:
        """Deletes this rank's messages. It must come after a step that follows the reads."""

    def add_to_total(self, amount: int) -> None:
        """Adds to a sum over all ranks, which costs rank 0 the same at any number of them. Call it within a step."""
        self._total += amount

    def take_total(self) -> int:
        """Returns that sum, and clears it. Only rank 0 calls it, once all ranks have arrived at the step."""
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
