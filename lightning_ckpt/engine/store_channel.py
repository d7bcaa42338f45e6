"""A channel over the c10d Store, so that a background thread never touches a process group.

The keys of one step lie under one prefix, and rank 0 deletes them when the step is over:

    rank <r>     Rank r has arrived. Later it holds that rank's answer, unless all ranks share one.
    reports      How many ranks have sent a result that is not the usual one.
    report/<n>   The nth of those results, with its rank.
    arrived      How many ranks have finished sending.
    answer       The answer that all ranks share, or an empty value if each has its own.
    answered     How many ranks have read their answer.

All waiting is done by polling, since the ranks share their connections to the store with torch.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from typing_extensions import override

from lightning_ckpt.engine import messages
from lightning_ckpt.engine.channel import Channel, Decide
from lightning_ckpt.engine.store_client import is_true_within
from lightning_ckpt.errors import (
    CheckpointError,
    CorruptCheckpointError,
    MissingCheckpointError,
    OutOfTouchError,
    ReplacedError,
    StoreError,
)

# If several ranks fail, all raise the kind of error that comes first here.
_ERRORS = {
    kind.__name__: kind
    for kind in (
        OutOfTouchError,
        StoreError,
        ReplacedError,
        CorruptCheckpointError,
        MissingCheckpointError,
        CheckpointError,
    )
}
_REPORTED_BY = "(Reported by rank"
_SECONDS_BETWEEN_CHECKS = 1.0  # A rank looks this often whether one that it is waiting for has died.
# A wait begins with short pauses between its polls, and these grow. The bounds on them are in seconds for each rank
# that polls, so that the store gets at most 50,000 requests a second at any size, and 5,000 during a long wait.
_SHORTEST_PAUSE_PER_RANK, _LONGEST_PAUSE_PER_RANK = 2e-5, 2e-4
_LONGEST_PAUSE_OF_FEW_RANKS = 0.05

Outcome = dict[str, Any]  # It holds a "value", or else the "kind" and the "message" of an error.


@dataclass(kw_only=True)
class Patience:
    """How long the ranks wait for each other. All channels of a coordinator share one instance.

    Attributes:
        timeout: The most seconds that rank 0 waits at any step.
        grace: The seconds that rank 0 waits for ranks that should arrive at any moment.
        hurried_since: When an exception began to end the job, on the monotonic clock, or infinity. From then on rank 0
            waits only for the `grace` period. Another thread may set it at any time.
        answered_roll_call: Returns whether a rank is known to be alive. Such a rank always gets the whole timeout.
        dead_among: Returns those of the given ranks that have died, and are not waited for any longer.
        check_peers: Raises a `DistError` if a rank has died, so that there is no use in waiting for rank 0's answer.
    """

    timeout: float
    grace: float
    hurried_since: float
    answered_roll_call: Callable[[int], bool]
    dead_among: Callable[[list[int]], list[int]]
    check_peers: Callable[[], None]


@dataclass(frozen=True)
class _Late:
    """The ranks that did not arrive at a step, how long rank 0 waited for them, and those known to have died."""

    ranks: list[int]
    seconds: float
    dead: Sequence[int] = ()


class StoreChannel(Channel):
    """The channel of several ranks. Rank 0 leads each step, and the others follow.

    Args:
        name: Sets this channel's keys apart from those of any other.
        subject: What the steps are for, such as a checkpoint's path. Errors name it.
    """

    def __init__(self, store: Any, *, name: str, subject: object, rank: int, size: int, patience: Patience) -> None:
        self.rank, self.size, self.timeout = rank, size, patience.timeout
        self._store, self._name, self._subject, self._patience = store, name, subject, patience
        self._steps_taken = 0
        self._posted_keys: list[str] = []

    @override
    def exchange(self, step: str, work: Callable[[], Any], decide: Decide, usual: object = None) -> Any:
        local_error: Exception | None = None
        work_began = time.monotonic()
        try:
            report = {"value": work()}
        except OutOfTouchError:  # It comes from an earlier step, so every rank that is left has it.
            raise
        except Exception as error:
            local_error, report = error, self._failure(error)
        self._steps_taken += 1
        prefix = f"{self._name}/{self._steps_taken}/{step}"
        occasion = f"the '{step}' step for {self._subject}"
        try:
            if self.rank:
                answer = self._follow(prefix, None if report == {"value": usual} else report)
            else:
                late = self._wait_for_followers(prefix, work_seconds=time.monotonic() - work_began)
                reports = {0: report, **self._read_reports(prefix, are_all_sent=not late.ranks)}
                answers, decide_error = self._answers(reports, decide, usual, late, occasion)
                self._send_answers(prefix, answers, late_count=len(late.ranks))
                answer, local_error = answers[0], local_error or decide_error
        except dist.DistError as error:
            raise OutOfTouchError(
                f"Rank {self.rank} lost touch with {'rank 0' if self.rank else 'the store'} at {occasion} ({error}). "
                "Look for an earlier error there. If it is merely slow, raise the `timeout` option."
            ) from local_error or error
        if "value" in answer:
            return answer["value"]
        kind = _ERRORS[answer["kind"]]
        if local_error is not None and not isinstance(local_error, CheckpointError) and kind is CheckpointError:
            raise local_error  # It keeps its type, as it would in Lightning's own load.
        raise kind(answer["message"]) from local_error

    @override
    def post(self, name: str, message: object) -> None:
        key = f"{self._name}/post {name}"
        self._store.set(key, value := messages.pack(self._store, key, message))
        self._posted_keys += [key, *messages.chunk_keys(key, value)]

    @override
    def read_post(self, name: str) -> Any:
        key = f"{self._name}/post {name}"
        is_there = self._store.check([key])
        return messages.unpack(self._store, key, self._store.get(key), is_only_reader=False) if is_there else None

    @override
    def withdraw_posts(self) -> None:
        with suppress(dist.DistError):  # The next step says that the store is gone.
            while self._posted_keys:
                self._store.delete_key(self._posted_keys.pop())

    @override
    def add_to_total(self, amount: int) -> None:
        if self.rank:
            self._store.add(f"{self._name}/total", amount)
        else:
            super().add_to_total(amount)

    @override
    def take_total(self) -> int:
        total: int = self._store.add(key := f"{self._name}/total", 0)
        self._store.delete_key(key)
        return total + super().take_total()

    def _failure(self, error: Exception) -> Outcome:
        kind = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), None)
        message = str(error) if kind else f"{type(error).__name__}: {error}"
        source = "" if _REPORTED_BY in message else f" {_REPORTED_BY} {self.rank}.)"
        return {"kind": kind or CheckpointError.__name__, "message": message + source}

    def _follow(self, prefix: str, report: Outcome | None) -> Outcome:
        """Sends this rank's report, unless it is the usual one, and waits for the answer."""
        store, rank_key, shared_key = self._store, f"{prefix}/rank {self.rank}", f"{prefix}/answer"
        store.set(rank_key, "")  # With this, rank 0 can name the ranks that are late.
        if report is not None:
            key = f"{prefix}/report/{store.add(f'{prefix}/reports', 1)}"
            store.set(key, messages.pack(store, key, [self.rank, report]))
        store.add(f"{prefix}/arrived", 1)
        self._wait_for_answer(shared_key)
        shared = store.get(shared_key)
        key, value = (shared_key, shared) if shared else (rank_key, store.get(rank_key))
        answer: Outcome = messages.unpack(store, key, value, is_only_reader=not shared)
        with suppress(dist.DistError):  # The answer stands even if rank 0 is gone by now.
            store.delete_key(rank_key)
            store.add(f"{prefix}/answered", 1)
        return answer

    def _wait_for_answer(self, key: str) -> None:
        # This outlasts rank 0's own work and its wait, so that rank 0 gets to say who is late.
        deadline = time.monotonic() + (seconds := 2 * self._patience.timeout + self._patience.grace)
        for is_time_to_check in _polls(ranks_polling=self.size - 1):
            if self._store.check([key]):
                return
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"it has not answered for {seconds:.0f} seconds")
            try:
                if is_time_to_check:
                    self._patience.check_peers()
            except dist.DistError:
                # A peer may have left just now because its answer was complete.
                look = self._store.try_submit("check", [key])
                if not is_true_within(look, _SECONDS_BETWEEN_CHECKS):
                    raise

    def _wait_for_followers(self, prefix: str, work_seconds: float) -> _Late:
        """Polls until all have arrived, one has died, or time is up."""
        patience, start = self._patience, time.monotonic()
        for is_time_to_check in _polls():
            if self._store.add(f"{prefix}/arrived", 0) >= self.size - 1:
                break
            now = time.monotonic()
            is_timed_out = now > start + patience.timeout
            # In a hurry, a rank gets as long as rank 0's own work took, since its own is probably alike.
            if is_timed_out or now > max(start, patience.hurried_since) + max(patience.grace, work_seconds):
                late = self._missing(prefix)
                if is_timed_out or not all(map(patience.answered_roll_call, late)):
                    # If none is missing, one has died between signing in and being counted.
                    return _Late(late or list(range(1, self.size)), now - start)
            if is_time_to_check:
                late = self._missing(prefix) or list(range(1, self.size))
                if dead := patience.dead_among(late):
                    return _Late(self._missing(prefix) or dead, now - start, dead)
        return _Late([], 0.0)

    def _missing(self, prefix: str) -> list[int]:
        return [rank for rank in range(1, self.size) if not self._store.check([f"{prefix}/rank {rank}"])]

    def _read_reports(self, prefix: str, are_all_sent: bool) -> dict[int, Outcome]:
        """Returns the reports that are not the usual one, by rank, and deletes them."""
        store = self._store
        keys = [f"{prefix}/report/{number + 1}" for number in range(store.add(f"{prefix}/reports", 0))]
        if not are_all_sent:
            keys = [key for key in keys if store.check([key])]
        reports = {}
        for key, value in zip(keys, store.multi_get(keys) if keys else (), strict=True):
            rank, report = messages.unpack(store, key, value, is_only_reader=True)
            reports[rank] = report
            store.delete_key(key)
        return reports

    def _answers(
        self, reports: dict[int, Outcome], decide: Decide, usual: object, late: _Late, occasion: str
    ) -> tuple[list[Outcome], Exception | None]:
        """Returns one answer for each rank or a single one for all, and the error that rank 0 met in deciding."""
        failures = [reports[rank] for rank in sorted(reports) if "value" not in reports[rank]]
        try:
            if late.dead:
                raise OutOfTouchError(
                    f"Ranks {list(late.dead[:16])} did not reach {occasion}: they have died or exited. Look for the "
                    f"cause in their logs. {failures[0]['message'] if failures else ''}".rstrip()
                )
            if late.ranks:
                raise OutOfTouchError(
                    f"Ranks {late.ranks[:16]} did not reach {occasion} within {late.seconds:.0f} seconds: they have "
                    "died or stalled, or did not make the call. If they are merely slow, raise the `timeout` "
                    f"option. {failures[0]['message'] if failures else ''}".rstrip()
                )
            if failures:
                return [min(failures, key=lambda failure: list(_ERRORS).index(failure["kind"]))], None
            results = [usual] * self.size
            for rank, report in reports.items():
                results[rank] = report["value"]
            values = list(decide(results))
        except Exception as error:
            return [self._failure(error)], error
        is_shared = values == values[:1] * self.size
        return [{"value": value} for value in (values[:1] if is_shared else values)], None

    def _send_answers(self, prefix: str, answers: list[Outcome], late_count: int) -> None:
        """Sends the answers, waits until they have been read, and deletes the step's keys."""
        store, shared_key, shared = self._store, f"{prefix}/answer", ""
        if len(answers) == 1:
            shared = messages.pack(store, shared_key, answers[0])
        else:
            by_key = {f"{prefix}/rank {rank}": answers[rank] for rank in range(1, self.size)}
            store.multi_set(list(by_key), [messages.pack(store, key, answer) for key, answer in by_key.items()])
        store.set(shared_key, shared)
        with suppress(dist.DistError):
            # Rank 0 may host the store, so it must not exit before the others have read their answers.
            seconds = self._patience.timeout if messages.chunk_keys(shared_key, shared) else self._patience.grace
            have_all_read = self._wait_for_readers(prefix, self.size - 1 - late_count, seconds)
            if late_count or not have_all_read:
                return  # The other ranks may still come, and must then find the answer.
            counters = [f"{prefix}/{name}" for name in ("answered", "arrived", "reports")]
            for key in (*counters, shared_key, *messages.chunk_keys(shared_key, shared)):
                store.delete_key(key)

    def _wait_for_readers(self, prefix: str, count: int, seconds: float) -> bool:
        """Returns whether so many ranks read their answer in time. It does not wait for dead ones."""
        deadline = time.monotonic() + seconds
        for is_time_to_check in _polls():
            if self._store.add(f"{prefix}/answered", 0) >= count:
                return True
            if time.monotonic() > deadline:
                break
            if is_time_to_check:
                readers = sorted(set(range(1, self.size)) - set(self._missing(prefix)))
                if readers and self._patience.dead_among(readers) == readers:
                    break
        return False


def _polls(ranks_polling: int = 1) -> Iterator[bool]:
    """Paces a wait, without end. For each poll, it yields whether it is also time to look for dead ranks."""
    shortest = ranks_polling * _SHORTEST_PAUSE_PER_RANK
    longest = max(_LONGEST_PAUSE_OF_FEW_RANKS, ranks_polling * _LONGEST_PAUSE_PER_RANK)
    start = last_check = time.monotonic()
    while True:
        now = time.monotonic()
        if is_time_to_check := now > last_check + _SECONDS_BETWEEN_CHECKS:
            last_check = now
        yield is_time_to_check
        time.sleep(min(max(shortest, (time.monotonic() - start) / 16), longest))
