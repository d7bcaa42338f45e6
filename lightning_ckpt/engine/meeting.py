"""Lets any rank ask all ranks to stop at the same point of their loop, as after a signal that reached only one.

The request is a *call*, and the stop is a *meeting*. A rank that has not seen the call yet is never held up.

Every rank passes the same rising sequence of points, such as the ends of batches. At each point, it asks the store
whether there is a call. If so, it signs in by writing its position to the store, and gives the others a moment to do
the same. The first rank that is done waiting decides for all whether they meet at this point. They do if all have
signed in, since every rank will then look that decision up.

So the ranks meet at the first point that no rank has passed before the call: the next one, or else the one after that.
"""

import json
import time
from collections.abc import Callable, Sequence

import torch.distributed as dist
from typing_extensions import override

from lightning_ckpt.engine.store_client import StoreClient, is_true_within
from lightning_ckpt.errors import OutOfTouchError

# Returns ranges of points as (first, last) pairs. This rank is sure to pass every point in those ranges.
Outlook = Callable[[], list[tuple[list[int], list[int]]]]

_SECONDS_BETWEEN_LOOKS_PER_RANK = 2e-4  # This keeps the store's load at 5,000 requests a second at any size.
_PATIENCE_FOR_A_LOOK = 0.5
# A rank that passed a point just before the call may be waiting for this rank in a collective, so the first wait for
# the others is short. After a further training step they must be on their way to this point, and a longer wait saves
# running another step.
_PATIENCE_FOR_OTHERS, _PATIENCE_AFTER_A_STEP = 0.25, 5.0
# After this many points a rank stops waiting for the others. One that has not signed in by then has no more batches in
# this evaluation.
_POINTS_WITH_PATIENCE = 3


class Meeting:
    """The meeting of a single process, which always stops at the next point. Only the training thread uses it.

    Attributes:
        calls: The reasons for which this rank has called, and that no meeting has dealt with yet.
    """

    def __init__(self) -> None:
        self.calls: set[str] = set()

    def call(self, reason: str) -> None:
        """Asks for a meeting. It never waits, so a signal handler may use it."""
        self.calls.add(reason)

    def pass_point(self, point: Sequence[int], outlook: Outlook | None = None, *, ends_step: bool = False) -> set[str]:
        """Returns the reasons if all ranks meet at this point, and otherwise an empty set.

        Args:
            point: Where this rank stands. Points are compared as lists.
            outlook: Must be given at a point that some rank may never reach, such as a validation batch. It is asked
                only after some rank has called for a meeting.
            ends_step: Whether a training step lies between the last point and this one.
        """
        reasons, self.calls = self.calls, set()
        return reasons


class StoreMeeting(Meeting):
    """The meeting of several ranks that share a c10d Store.

    Args:
        name: The prefix of its keys in the store, which no other meeting may have.
        reasons: All the reasons that a rank may give.
    """

    def __init__(self, store: StoreClient, *, name: str, rank: int, size: int, reasons: Sequence[str]) -> None:
        super().__init__()
        self._store, self._name, self._rank, self._size, self._reasons = store, name, rank, size, reasons
        self._meetings_held = 0
        self._points_since_call = 0
        self._next_look = 0.0

    @override
    def call(self, reason: str) -> None:
        super().call(reason)
        self._publish(reason)

    @override
    def pass_point(self, point: Sequence[int], outlook: Outlook | None = None, *, ends_step: bool = False) -> set[str]:
        if not (self._points_since_call or self.calls or self._hears_a_call()):
            return set()
        self._points_since_call += 1
        point, spans = list(point), outlook() if outlook else []
        try:
            self._store.set(self._key(f"rank {self._rank}"), json.dumps([point, spans]))
            self._wait_for_others(point, ends_step, must_be_here=outlook is not None and not _covers(spans, point))
            proposal = json.dumps(self._reasons_to_meet(point, do_all_pass=outlook is None))
            reasons = set(json.loads(self._store.compare_set(self._key(f"at {point}"), "", proposal)))
        except dist.DistError as error:
            raise OutOfTouchError(
                f"Rank {self._rank} lost touch with the store as the job was stopping ({error})."
            ) from error
        if reasons:
            self._meetings_held, self._points_since_call = self._meetings_held + 1, 0
            self.calls -= reasons
            for reason in list(self.calls):  # These calls came too late for this meeting, so they ask for the next.
                self._publish(reason)
        return reasons

    def _key(self, name: str) -> str:
        return f"{self._name}/{self._meetings_held}/{name}"

    def _publish(self, reason: str) -> None:
        self._store.submit("multi_set", [self._key(reason), self._key("called")], ["", ""])

    def _hears_a_call(self) -> bool:
        """Returns whether the store has a call from any rank.

        If the store is slow or gone, the answer is False. Training then goes on, and fails wherever it would without
        us.
        """
        now = time.monotonic()
        if now < self._next_look or not self._store.is_idle:
            return False
        self._next_look = now + self._size * _SECONDS_BETWEEN_LOOKS_PER_RANK
        return is_true_within(self._store.submit("check", [self._key("called")]), _PATIENCE_FOR_A_LOOK)

    def _wait_for_others(self, point: list[int], ends_step: bool, must_be_here: bool) -> None:
        """Counts this rank as signed in, and waits briefly until all ranks are.

        With `must_be_here`, only ranks that have signed in at this very point count.
        """
        if self._points_since_call > _POINTS_WITH_PATIENCE:
            return
        is_first_point, pause = self._points_since_call == 1, self._size * _SECONDS_BETWEEN_LOOKS_PER_RANK
        patience = _PATIENCE_AFTER_A_STEP if ends_step and not is_first_point else _PATIENCE_FOR_OTHERS
        deadline = time.monotonic() + max(patience, pause)  # By then, every rank is due to ask the store again.
        count = self._store.add(counter := self._key("signed in"), int(is_first_point))
        if must_be_here:
            count = self._store.add(counter := self._key(f"signed in at {point}"), 1)
        while count < self._size and time.monotonic() < deadline:
            time.sleep(max(pause, 0.005))
            count = self._store.add(counter, 0)

    def _reasons_to_meet(self, point: list[int], do_all_pass: bool) -> list[str]:
        """Returns the reasons of all calls if every rank is sure to stop at this point, and otherwise an empty list."""
        keys = [self._key(f"rank {rank}") for rank in range(self._size)]
        if not self._store.check(keys):
            return []
        for other_point, spans in map(json.loads, self._store.multi_get(keys)):
            # A rank that had not heard of the call when it passed this point has signed in at a later one.
            if other_point > point or not (do_all_pass or other_point == point or _covers(spans, point)):
                return []
        return [reason for reason in self._reasons if self._store.check([self._key(reason)])]


def _covers(spans: list[tuple[list[int], list[int]]], point: list[int]) -> bool:
    return any(first <= point <= last for first, last in spans)
