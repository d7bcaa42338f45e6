"""How ranks agree. Messages go through the c10d Store, so a background thread never touches a process group."""

import json
import math
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_ckpt.errors import (
    CheckpointError,
    CorruptCheckpointError,
    MissingCheckpointError,
    OutOfTouchError,
    StoreError,
)

_KINDS = (OutOfTouchError, StoreError, CorruptCheckpointError, MissingCheckpointError, CheckpointError)  # gravest first
_ERRORS = {kind.__name__: kind for kind in _KINDS}
_GRACE = 10.0  # seconds, for ranks that should be there at any moment
_REPORTED = "(Reported by rank"

Decide = Callable[[list[Any]], Sequence[Any]]


def _nothing(reports: list[Any]) -> list[None]:
    return [None] * len(reports)


class Coordinator:
    """One process, which only has itself to agree with."""

    rank, size = 0, 1

    def exchange(
        self, step: str, path: object, work: Callable[[], Any], decide: Decide | None = None, usual: object = None
    ) -> Any:
        """Every rank runs `work`; rank 0 turns the results into one answer for each; each returns its own.

        Results and answers must be JSON. If `work` or `decide` raises anywhere, every rank raises. A `usual`
        result, which must be the same on all ranks, is only counted, and an answer that all share is sent once.
        """
        return (decide or _nothing)([work()])[0]

    def latest(self, path: object, number: int) -> int:
        """The largest of the ranks' numbers."""
        with self.hurried():
            return int(self.exchange("stop", path, lambda: number, lambda numbers: [max(numbers)] * len(numbers)))

    @contextmanager
    def hurried(self) -> Iterator[None]:
        """Rank 0 waits for those that missed the roll call only as long as its own work took, or a few seconds."""
        yield

    def roll_call(self, patience: float) -> bool:
        """Whether all ranks call this within so many seconds. All get the same answer, however late they are."""
        return True

    def dismiss(self) -> None:
        """The others stay until rank 0 calls this, if it answers the roll call at all. Their exit would end the job."""

    def start_over(self) -> None:
        """Get in step after a roll call that all have answered: an exception may have struck each at another step."""

    def meet(self, point: Sequence[int], is_new: bool) -> bool:
        """Find a point that all ranks pass, without holding any of them up. True at that one.

        Once a rank wants to meet, it calls this at each point that it passes, in rising order, first with `is_new`.
        """
        return True


LOCAL = Coordinator()


class StoreCoordinator(Coordinator):
    """Several ranks, which must all take the same steps."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float, group: object = None) -> None:
        self.rank, self.size, self.group = rank, size, group
        self._timeout, self._grace, self._hurried_since = timeout, min(_GRACE, timeout), math.inf
        self._exchanges = self._roll_calls = self._meetings = self._era = 0
        # On a shared connection, our waits would hold up the training thread's own use of the store.
        self._store, self._board = store.clone(), store  # the board is for the training thread, and never waits

    def exchange(
        self, step: str, path: object, work: Callable[[], Any], decide: Decide | None = None, usual: object = None
    ) -> Any:
        own_error: Exception | None = None
        start = time.monotonic()
        try:
            report = {"value": work()}
        except OutOfTouchError:  # from the exchange before, so every rank that is left has it
            raise
        except Exception as error:
            own_error, report = error, self._failure(error)
        self._exchanges += 1  # only now, since `work` may wait for an exchange in the background
        prefix, occasion = f"{self._era}/{self._exchanges}/{step}", f"the '{step}' step for {path}"
        try:
            if self.rank:
                answer = self._follow(prefix, None if report == {"value": usual} else report)
            else:
                answers, decide_error = self._lead(prefix, occasion, report, decide or _nothing, start, usual)
                answer, own_error = answers[0], own_error or decide_error
        except dist.DistError as error:
            raise OutOfTouchError(
                f"Rank {self.rank} lost touch with {'rank 0' if self.rank else 'the store'} at {occasion} ({error}). "
                "Look for an earlier error there. If it is merely slow, raise SafeCheckpointIO's timeout."
            ) from own_error or error
        if "value" in answer:
            return answer["value"]
        kind = _ERRORS[answer["kind"]]
        if own_error is not None and not isinstance(own_error, CheckpointError) and kind is CheckpointError:
            raise own_error  # keeps its type, as Lightning's own load would
        raise kind(answer["message"]) from own_error

    def _failure(self, error: Exception) -> dict[str, str]:
        kind = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), None)
        message = str(error) if kind else f"{type(error).__name__}: {error}"
        source = "" if _REPORTED in message else f" {_REPORTED} {self.rank}.)"
        return {"kind": kind or CheckpointError.__name__, "message": message + source}

    def _follow(self, prefix: str, report: object) -> Any:
        own_key = f"{prefix}/rank {self.rank}"
        self._store.set(own_key, "")  # only to name those that are late
        if report is not None:
            self._store.set(
                f"{prefix}/report/{self._store.add(f'{prefix}/reports', 1)}", json.dumps([self.rank, report])
            )
        self._store.add(f"{prefix}/arrived", 1)
        # This outlasts rank 0's own work and its wait, so that it can say who is late.
        self._store.wait([f"{prefix}/answer"], timedelta(seconds=2 * self._timeout + self._grace))
        answer = json.loads(self._store.get(f"{prefix}/answer") or self._store.get(own_key))
        with suppress(dist.DistError):  # the answer stands even if rank 0 is gone by now
            self._store.delete_key(own_key)
            if self._store.add(f"{prefix}/answered", 1) >= self.size - 1:
                self._store.set(f"{prefix}/done", "")
        return answer

    def _lead(
        self, prefix: str, occasion: str, report: Any, decide: Decide, start: float, usual: object
    ) -> tuple[list[Any], Exception | None]:
        arrival, decide_error = time.monotonic(), None
        late = self._late_ranks(prefix, patience=max(self._grace, arrival - start))
        keys = [f"{prefix}/report/{number + 1}" for number in range(self._store.add(f"{prefix}/reports", 0))]
        keys = [key for key in keys if self._store.check([key])] if late else keys
        reports = {0: report, **dict(map(json.loads, self._store.multi_get(keys) if keys else ()))}
        failures = [reports[rank] for rank in sorted(reports) if "value" not in reports[rank]]
        try:
            if late:
                raise OutOfTouchError(
                    f"Ranks {sorted(late)[:16]} did not reach {occasion} within {time.monotonic() - arrival:.0f} "
                    "seconds: they have died or stalled, or did not make the call. If they are merely slow, raise "
                    f"SafeCheckpointIO's timeout. {failures[0]['message'] if failures else ''}".rstrip()
                )
            if not failures:
                results = [usual] * self.size
                for rank, own in reports.items():
                    results[rank] = own["value"]
                values = list(decide(results))
                answers: list[Any] = [
                    {"value": v} for v in (values[:1] if values == values[:1] * self.size else values)
                ]
        except Exception as error:
            decide_error, failures = error, [self._failure(error)]
        if failures:
            answers = [min(failures, key=lambda failure: list(_ERRORS).index(failure["kind"]))]
        if len(answers) > 1:
            self._store.multi_set(
                [f"{prefix}/rank {r}" for r in range(1, self.size)], list(map(json.dumps, answers[1:]))
            )
        self._store.set(f"{prefix}/answer", "" if len(answers) > 1 else json.dumps(answers[0]))
        with suppress(dist.DistError):  # rank 0 may host the store, so it must not exit before the others have read
            if not (late and self._store.add(f"{prefix}/answered", len(late)) >= self.size - 1):
                self._store.wait([f"{prefix}/done"], timedelta(seconds=self._grace))
            names = ("done", "answered", "arrived", "reports", "answer")
            for key in () if late else (*keys, *(f"{prefix}/{name}" for name in names)):  # the late may still come
                self._store.delete_key(key)
        return answers, decide_error

    def _late_ranks(self, prefix: str, patience: float) -> set[int]:
        """Polls, since another thread may call for haste at any time."""
        start = time.monotonic()
        while self._store.add(f"{prefix}/arrived", 0) < self.size - 1:
            now = time.monotonic()
            if now > min(start + self._timeout, max(start, self._hurried_since) + patience):
                late = {rank for rank in range(1, self.size) if not self._store.check([f"{prefix}/rank {rank}"])}
                if now > start + self._timeout or not all(self._store.check([self._here(rank)]) for rank in late):
                    return late or set(range(1, self.size))  # one has died between signing in and being counted
            time.sleep(min(0.05, (now - start) / 16))
        return set()

    @contextmanager
    def hurried(self) -> Iterator[None]:
        before, self._hurried_since = self._hurried_since, min(self._hurried_since, time.monotonic())
        try:
            yield
        finally:
            self._hurried_since = before

    def roll_call(self, patience: float) -> bool:
        self._roll_calls += 1
        verdict = f"roll call {self._roll_calls}"
        try:
            self._board.set(self._here(self.rank), "")
            all_here = self._board.add(f"{verdict}/here", 1) == self.size
            self._appears(verdict, 0 if all_here else min(patience, self._grace))
            return bool(self._board.compare_set(verdict, "", "yes" if all_here else "no") == b"yes")
        except dist.DistError:
            return False

    def dismiss(self) -> None:
        key = f"roll call {self._roll_calls}/dismissed"
        with suppress(dist.DistError):
            if self.rank == 0:
                self._board.set(key, "")
            elif self._appears(self._here(0), self._grace):
                self._appears(key, self._timeout)

    def _here(self, rank: int) -> str:
        return f"roll call {self._roll_calls}/rank {rank}"

    def _appears(self, key: str, patience: float) -> bool:
        deadline = time.monotonic() + patience
        while not (is_there := bool(self._board.check([key]))) and time.monotonic() < deadline:
            time.sleep(0.02)
        return is_there

    def start_over(self) -> None:
        self._era, self._exchanges = self._roll_calls, 0

    def meet(self, point: Sequence[int], is_new: bool) -> bool:
        self._meetings += is_new
        keys = [f"meeting {self._meetings}/rank {rank}" for rank in range(self.size)]
        if is_new:
            self._board.set(keys[self.rank], json.dumps(point))
        # A rank that has already passed this point has signed in at a later one. The first to get here decides for all.
        ready = self._board.check(keys) and max(map(json.loads, self._board.multi_get(keys))) <= list(point)
        verdict = self._board.compare_set(f"meeting {self._meetings}/at {point}", "", "yes" if ready else "no")
        return bool(verdict == b"yes")


def all_ranks(timeout: float, previous: Coordinator | None) -> Coordinator:
    """The team of the default process group: the previous one, if that still serves."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return LOCAL
    if isinstance(previous, StoreCoordinator) and previous.group is dist.group.WORLD:
        return previous
    name = [secrets.token_hex(8)]  # the store may outlive a run, and still hold its keys
    dist.broadcast_object_list(name, src=0)
    store = dist.PrefixStore(f"lightning_ckpt/{name[0]}", dist.distributed_c10d._get_default_store())
    return StoreCoordinator(store, dist.get_rank(), dist.get_world_size(), timeout, dist.group.WORLD)
