"""One save's way into its storage: rank 0 claims a transaction, every rank writes its files, and rank 0 publishes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.overwrite import check_replaceable, data_in
from lightning_ckpt.engine.plan import SavePlan
from lightning_ckpt.engine.task import Task
from lightning_ckpt.errors import CheckpointError, unshared
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.formats.sharded import directory
from lightning_ckpt.formats.sharded.manifest import Manifest
from lightning_ckpt.storage import StoragePath, Transaction, locate, storage_for, write_file
from lightning_ckpt.storage.names import new_id

Checksums = dict[str, Sequence[int]]  # The checksums that are kept outside each file, by its name.
PathOf = Callable[[str], StoragePath]  # Gives the path at which to write a file of this name.
WriteTensors = Callable[[SavePlan, PathOf], Checksums]

_CLEAN_UP_SECONDS = 5.0


class Commit:
    """Takes one save through its two steps on the channel: `begin`, and then `finish`.

    Attributes:
        path: Where the checkpoint appears. After `begin` it is rank 0's, since a name may hold a metric.
        global_step: The step that the manifest gives.
        world_size: The number of ranks that the manifest gives.
    """

    _transaction: Transaction

    def __init__(self, channel: Channel, path: StoragePath, *, global_step: int | None, world_size: int) -> None:
        self.channel, self.path, self.global_step, self.world_size = channel, path, global_step, world_size
        self._is_claimed = False

    @property
    def save_id(self) -> str:
        """The id that `begin` has agreed on. It names the subdirectory that holds a shard checkpoint's files."""
        return self._transaction.id

    def begin(self, layout: str, *, usual_layout: str = "", prepare: Callable[[], list[str]] = list) -> set[str]:
        """Agrees on the path and the transaction, and returns all that any rank's `prepare` says it needs.

        All ranks call this together. A rank sends no report if it has the `usual_layout` and needs nothing.
        """

        def open_transaction(reports: list[Any]) -> tuple[str, str, list[str]]:
            with saving(self.path):
                if reports.count([layout, []]) < len(reports):
                    _check_layouts([rank_layout for rank_layout, _ in reports])
                storage = storage_for(self.path)
                self._transaction = storage.transaction(self.path, new_id())
                if storage.has_directories:  # Otherwise nothing is needed yet, and training is not to wait for it.
                    self._claim(layout)
            needs = {need for _, rank_needs in reports if rank_needs for need in rank_needs}
            return str(self.path), self._transaction.id, list(needs)

        path, save_id, needs = self.channel.agree(
            "begin", lambda: [layout, prepare()], open_transaction, usual=[usual_layout, []]
        )
        if self.channel.rank:
            self.path = locate(path)
            self._transaction = storage_for(self.path).transaction(self.path, save_id)
        return set(needs)

    def write(self, plan: SavePlan, write_tensors: WriteTensors) -> None:
        """Writes this rank's files. It runs within `finish`, in whichever thread writes."""
        rank, data = self.channel.rank, self._transaction.data
        if rank == 0:
            self._claim(plan.layout)
            self._transaction.sweep()  # It comes first, since the space may be needed.
        if plan.layout == "file":
            write_tensors(plan, lambda name: self._transaction.file)
            return
        try:
            if checksums := write_tensors(plan, lambda name: data / name):
                write_file(data / directory.checksums_file(rank), directory.encode_checksums(rank, checksums))
            if plan.rank_state is not None:
                write_file(data / directory.rank_file(rank), directory.encode_rank_file(plan.rank_state))
            if rank == 0:
                write_file(data / directory.INDEX, plan.index)
        except FileNotFoundError as error:
            if rank and storage_for(data).has_directories and not data.exists():
                raise not_visible(rank, data) from error
            raise

    def borrow(self, published: "Commit") -> None:
        """Takes the place of `write`, by using the files of a shard directory that has just been published."""
        self._claim("shards")
        source = published.path / published.save_id
        self._transaction.borrow({file.name for file in source.iterdir()} - {directory.SKELETON}, source)

    def finish(self, plan: SavePlan, write: Callable[[], None]) -> None:
        """Runs `write` on every rank, and publishes the checkpoint if it has succeeded on all.

        All ranks call this together, in the background thread unless the save blocks.
        """

        def write_and_explain() -> None:
            with saving(self.path):
                write()

        def publish(reports: list[None]) -> None:
            with saving(self.path):
                self._publish(plan)

        with self.abandoned_on_failure():
            self.channel.agree("commit", write_and_explain, publish)
        if self._is_claimed:
            self._transaction.close()

    @contextmanager
    def abandoned_on_failure(self) -> Iterator[None]:
        """Deletes what has been written if the block raises."""
        try:
            yield
        except BaseException:
            if self._is_claimed:
                close_in_time(self._transaction)
            raise

    def _claim(self, layout: str) -> None:
        if not self._is_claimed:
            self._is_claimed = True
            check_replaceable(self.path, layout)
            self._transaction.claim()

    def _publish(self, plan: SavePlan) -> None:
        transaction = self._transaction
        if plan.layout == "file":
            transaction.publish_file()
            return
        contents = {directory.SKELETON: plan.skeleton.archive(), directory.INDEX: plan.index}
        write_file(transaction.data / directory.SKELETON, contents[directory.SKELETON])
        manifest = Manifest(
            save_id=transaction.id,
            step=self.global_step,
            world_size=self.world_size,
            files={name: {"size": len(content), "crc32": crc32(content)} for name, content in contents.items()},
            rank_files=plan.rank_state is not None,
            overlays=plan.has_overlays,
        )
        transaction.publish_directory(manifest.encode(), data_in(self.path))


def _check_layouts(layouts: list[str]) -> None:
    for rank, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise CheckpointError(
                f"rank 0 chose the {layouts[0]} layout, but rank {rank} the {layout} layout. "
                "Every rank must pass the same tensors and options."
            )


def close_in_time(transaction: Transaction) -> None:
    """Closes a transaction, but waits only a few seconds: the disk may be what hangs, and an error must get out."""
    Task(transaction.close, may_hang=True).finished.wait(_CLEAN_UP_SECONDS)


def not_visible(rank: int, path: object) -> CheckpointError:
    """Returns the error for a rank that cannot see what rank 0 has made."""
    return unshared(f"rank {rank} cannot see {path}, which rank 0 has made")


@contextmanager
def saving(path: StoragePath, verdict: str = "Could not save") -> Iterator[None]:
    """Turns whatever the block raises into a `CheckpointError` that names the path and a remedy."""
    try:
        yield
    except CheckpointError as error:
        raise type(error)(f"{verdict} {path}: {error}") from error.__cause__
    except Exception as error:
        remedy = f" {storage_for(path).write_advice}" if isinstance(error, OSError) else ""
        raise CheckpointError(
            f"{verdict} {path}: {type(error).__name__}: {error}. Earlier checkpoints are intact.{remedy}"
        ) from error
