"""How ranks agree. Messages go through the c10d Store, so a background thread never touches a process group."""

import json
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError, MissingCheckpointError

_ERRORS = {error.__name__: error for error in (CorruptCheckpointError, MissingCheckpointError, CheckpointError)}
_FAREWELL = timedelta(seconds=10)

Decide = Callable[[list[Any]], Sequence[Any]]


def _nothing(reports: list[Any]) -> list[None]:
    return [None] * len(reports)


class Team:
    """One process, which only has itself to agree with."""

    rank, size = 0, 1

    def exchange(self, step: str, path: Path, work: Callable[[], Any], decide: Decide | None = None) -> Any:
        """Every rank runs `work`; rank 0 turns the results into one answer for each; each returns its own.

        Results and answers must be JSON. If `work` or `decide` raises anywhere, every rank raises.
        """
        return (decide or _nothing)([work()])[0]


SOLO = Team()


class RankTeam(Team):
    """All ranks of the default process group. All must create it together, and then take the same steps."""

    def __init__(self, timeout: float) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._timeout = timedelta(seconds=timeout)
        self._exchanges = 0
        self.group = dist.group.WORLD
        name = [secrets.token_hex(8)]  # the store may outlive a run, and still hold its keys
        dist.broadcast_object_list(name, src=0)
        # On a shared connection, our waits would hold up the training thread's own use of the store.
        shared: Any = dist.distributed_c10d._get_default_store()
        self._store: Any = dist.PrefixStore(f"lightning_ckpt/{name[0]}", shared.clone())

    def exchange(self, step: str, path: Path, work: Callable[[], Any], decide: Decide | None = None) -> Any:
        own_error: Exception | None = None
        try:
            report = {"value": work()}
        except Exception as error:
            own_error, report = error, self._failure(error)
        self._exchanges += 1  # only now, since `work` may wait for an exchange in the background
        prefix, occasion = f"{self._exchanges}/{step}", f"the '{step}' step for {path}"
        try:
            if self.rank:
                answer = self._follow(prefix, report)
            else:
                answers, decide_error = self._lead(prefix, occasion, report, decide or _nothing)
                answer, own_error = answers[0], own_error or decide_error
        except dist.DistError as error:
            raise CheckpointError(
                f"Rank {self.rank} lost touch with the other ranks at {occasion} ({error}). Look for an "
                "earlier error on them. If they are merely slow, raise SafeCheckpointIO's timeout."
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
        return {"kind": kind or CheckpointError.__name__, "message": f"{message} (Reported by rank {self.rank}.)"}

    def _follow(self, prefix: str, report: object) -> Any:
        report_key, answer_key = f"{prefix}/report/{self.rank}", f"{prefix}/answer/{self.rank}"
        self._store.set(report_key, json.dumps(report))
        self._store.wait([answer_key], 2 * self._timeout)  # outlasts rank 0, which can say who is late
        answer = json.loads(self._store.get(answer_key))
        with suppress(dist.DistError):  # the answer stands even if rank 0 is gone by now
            self._store.delete_key(report_key)
            self._store.delete_key(answer_key)
            if self._store.add(f"{prefix}/answered", 1) == self.size - 1:
                self._store.set(f"{prefix}/done", "")
        return answer

    def _lead(self, prefix: str, occasion: str, report: Any, decide: Decide) -> tuple[list[Any], Exception | None]:
        keys = [f"{prefix}/report/{rank}" for rank in range(1, self.size)]
        late, decide_error = self._late_ranks(keys), None
        reports = [report] if late else [report, *map(json.loads, self._store.multi_get(keys))]
        failures = [report for report in reports if "value" not in report]
        try:
            if late and not failures:
                raise CheckpointError(
                    f"Ranks {late[:16]} did not reach {occasion} within {self._timeout.total_seconds():g} "
                    "seconds. Every rank must take part. If they are merely slow, raise SafeCheckpointIO's timeout."
                )
            if not failures:
                answers: list[Any] = [{"value": value} for value in decide([report["value"] for report in reports])]
        except Exception as error:
            decide_error, failures = error, [self._failure(error)]
        if failures:
            answers = [min(failures, key=lambda failure: list(_ERRORS).index(failure["kind"]))] * self.size
        answer_keys = [f"{prefix}/answer/{rank}" for rank in range(1, self.size)]
        self._store.multi_set(answer_keys, [json.dumps(answer) for answer in answers[1:]])
        with suppress(dist.DistError):  # rank 0 may host the store, so it must not exit before the others have read
            self._store.wait([f"{prefix}/done"], min(_FAREWELL, self._timeout))
            self._store.delete_key(f"{prefix}/done")
            self._store.delete_key(f"{prefix}/answered")
        return answers, decide_error

    def _late_ranks(self, keys: list[str]) -> list[int]:
        try:
            self._store.wait(keys, self._timeout)
        except dist.DistStoreError:
            return [rank for rank, key in enumerate(keys, 1) if not self._store.check([key])]
        return []


def all_ranks(timeout: float, previous: Team | None) -> Team:
    """The team of the default process group: the previous one, if that still serves."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return SOLO
    if isinstance(previous, RankTeam) and previous.group is dist.group.WORLD:
        return previous
    return RankTeam(timeout)
