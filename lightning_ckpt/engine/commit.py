"""One save's way onto the disk: rank 0 claims a workspace, every rank writes there, and rank 0 publishes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_ckpt.engine.background import Task
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.overwrite import check_replaceable, data_in
from lightning_ckpt.engine.planner import Draft
from lightning_ckpt.errors import CheckpointError, unshared
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.formats.sharded import directory
from lightning_ckpt.formats.sharded.manifest import Manifest
from lightning_ckpt.storage import StoragePath, Transaction, Url, locate, storage_for, write_file
from lightning_ckpt.storage.names import new_id

Checksums = dict[str, Sequence[int]]  # by file
Where = Callable[[str], StoragePath]  # the place for a file of this name
WriteTensors = Callable[[Draft, Where], Checksums]

_CLEAN_UP_PATIENCE = 5.0  # seconds


class Commit:
    work: Transaction

    def __init__(self, coordinator: Coordinator, target: StoragePath, step: int | None, world_size: int) -> None:
        self.coordinator, self.target, self.step, self._world_size = coordinator, target, step, world_size
        self._is_claimed = False

    def begin(self, layout: str, last_layout: str, prepare: Callable[[], list[str]]) -> set[str]:
        """Returns all that any rank's `prepare` says it needs. Rank 0's path wins, since a name may hold a metric."""

        def decide(reports: list[Any]) -> list[Any]:
            with saving(self.target):
                usual = [layout, []]
                for rank, (chosen, _) in enumerate(reports if reports.count(usual) < len(reports) else ()):
                    if chosen != layout:
                        raise CheckpointError(
                            f"rank 0 chose the {layout} layout, but rank {rank} the {chosen} layout. "
                            "Every rank must pass the same tensors and options."
                        )
                self.work = storage_for(self.target).transaction(self.target, new_id())
                if isinstance(self.target, Path):  # a store needs no directory, and training is not to wait for it
                    self._claim(layout)
            needs = {need for _, own in reports if own for need in own}
            return [(str(self.target), self.work.id, list(needs))] * len(reports)

        target, save_id, needs = self.coordinator.exchange(
            "begin", self.target, lambda: [layout, prepare()], decide, usual=[last_layout, []]
        )
        if self.coordinator.rank:
            self.target = locate(target)
            self.work = storage_for(self.target).transaction(self.target, save_id)
        return set(needs)

    def _claim(self, layout: str) -> None:
        if not self._is_claimed:
            self._is_claimed = True
            check_replaceable(self.target, layout)
            self.work.claim()

    def write(self, draft: Draft, write_tensors: WriteTensors, then: Callable[[], None] | None = None) -> None:
        """This rank's files."""
        rank, data = self.coordinator.rank, self.work.data
        if rank == 0:
            self._claim(draft.layout)
            self.work.sweep()  # first, since the space may be needed
        try:
            checksums = write_tensors(draft, lambda name: self.work.file if draft.layout == "file" else data / name)
            if draft.layout == "shards" and checksums:
                write_file(data / directory.checksums_file(rank), directory.encode_checksums(rank, checksums))
            if draft.layout == "shards" and draft.own is not None:
                write_file(data / directory.rank_file(rank), directory.encode_rank_file(draft.own))
            if draft.layout == "shards" and rank == 0:
                write_file(data / directory.INDEX, draft.index)
        except FileNotFoundError as error:
            if rank == 0 or isinstance(data, Url) or data.exists():
                raise
            raise _unseen(self.coordinator, data) from error
        if then is not None:
            then()

    def borrow(self, first: "Commit") -> None:
        """In place of `write`: the same tensors as a shard directory that has been published."""
        self._claim("shards")
        source = first.target / first.work.id
        self.work.borrow({file.name for file in source.iterdir()} - {directory.SKELETON}, source)

    def finish(self, draft: Draft, write: Callable[[], None]) -> None:
        def report() -> None:
            with saving(self.target):
                write()

        def publish(reports: list[Any]) -> list[None]:
            with saving(self.target):
                self._publish(draft)
            return [None] * len(reports)

        try:
            self.coordinator.exchange("commit", self.target, report, publish)
        except BaseException:
            self.abandon()
            raise
        if self._is_claimed:
            self.work.close()

    def _publish(self, draft: Draft) -> None:
        if draft.layout == "file":
            self.work.publish_file()
            return
        contents = {directory.SKELETON: draft.skeleton.archive(), directory.INDEX: draft.index}
        write_file(self.work.data / directory.SKELETON, contents[directory.SKELETON])
        files = {name: {"size": len(own), "crc32": crc32(own)} for name, own in contents.items()}
        manifest = Manifest(self.work.id, self.step, self._world_size, files, draft.own is not None)
        self.work.publish_directory(manifest.encode(), data_in(self.target))

    def abandon(self) -> None:
        if self._is_claimed:  # the disk may be what hangs, and the error must get out
            Task(self.work.close, may_hang=True).finished.wait(_CLEAN_UP_PATIENCE)


def preflight_check(coordinator: Coordinator, place: StoragePath, all_write: bool) -> None:
    """Raise now what a save into this directory would raise later. It leaves nothing behind, not even the directory."""
    claimed: list[Transaction] = []

    def claim(reports: list[None]) -> list[str]:
        with saving(place, "Cannot save into"):
            nearest = place if isinstance(place, Url) else next(p for p in (place, *place.parents) if p.exists())
            claimed.append(work := storage_for(place).transaction(nearest / ".rehearsal", new_id()))
            work.claim()
            write_file(work.data / "0", b"\n")
        return [str(work.data)] * len(reports)

    def write() -> None:
        with saving(place, "Cannot save into"):
            if all_write and coordinator.rank:
                if not (locate(data) / "0").exists():
                    raise _unseen(coordinator, data)
                write_file(locate(data) / str(coordinator.rank), b"\n")

    try:
        data = coordinator.exchange("start", place, lambda: None, claim)
        coordinator.exchange("start", place, write)
    finally:
        for work in claimed:
            Task(work.close, may_hang=True).finished.wait(_CLEAN_UP_PATIENCE)


def _unseen(coordinator: Coordinator, path: object) -> CheckpointError:
    return unshared(f"rank {coordinator.rank} cannot see {path}, which rank 0 has made")


@contextmanager
def saving(target: StoragePath, verdict: str = "Could not save") -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise type(error)(f"{verdict} {target}: {error}") from error.__cause__
    except Exception as error:
        checks = "the bucket's name" if isinstance(target, Url) else "the free space"
        remedy = f" Check {checks}, the permissions and the memory limit." if isinstance(error, OSError) else ""
        raise CheckpointError(
            f"{verdict} {target}: {type(error).__name__}: {error}. Earlier checkpoints are intact.{remedy}"
        ) from error
