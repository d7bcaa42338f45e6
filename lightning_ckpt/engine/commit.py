"""Gets one save into its storage: rank 0 claims a transaction, every rank writes its files, and rank 0 publishes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

from lightning_ckpt.engine import completeness
from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.overwrite import check_replaceable, data_in
from lightning_ckpt.engine.plan import SavePlan
from lightning_ckpt.engine.task import Task, within
from lightning_ckpt.errors import CheckpointError, StalledError, unshared
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.formats.file_layout import WrittenFile
from lightning_ckpt.formats.sharded import directory
from lightning_ckpt.formats.sharded.manifest import Manifest
from lightning_ckpt.storage import Abilities, StoragePath, Transaction, abilities_for, locate, storage_for, write_file
from lightning_ckpt.storage.names import new_id

Result = TypeVar("Result")
PathOf = Callable[[str], StoragePath]  # Gives the path at which to write a file of this name.
WriteTensors = Callable[[SavePlan, PathOf], dict[str, WrittenFile]]  # Its result is by the files' names.

CLEAN_UP_SECONDS = 5.0
_log = logging.getLogger("lightning_ckpt")


class Commit:
    """Takes one save through its steps on the channel: `begin`, and then `finish`.

    Attributes:
        path: Where the checkpoint appears. After `begin` it is rank 0's, since a name may hold a metric.
        global_step: The step to record in the manifest.
        world_size: The number of ranks to record in the manifest.
        timeout: The seconds that each of rank 0's operations on the storage may take. With None they have no limit, and
            run in the caller's thread.
        file_sizes: The size of each file of a published shard directory, by its name. Only rank 0 knows them.
        error_prefix: The words with which its errors begin. The default is "Could not save" and the path.
    """

    _transaction: Transaction

    def __init__(
        self,
        channel: Channel,
        path: StoragePath,
        *,
        global_step: int | None,
        world_size: int,
        timeout: float | None = None,
        error_prefix: str | None = None,
    ) -> None:
        self.channel, self.path, self.global_step, self.world_size = channel, path, global_step, world_size
        self.timeout, self.error_prefix = timeout, error_prefix
        self._is_claimed = self._is_publishing = False
        self._abilities = Abilities()
        self._written: dict[str, int] = {}  # The size of each file that this rank has written, by its name.
        self.file_sizes: dict[str, int] = {}

    @property
    def save_id(self) -> str:
        """The id that `begin` has agreed on. It names the subdirectory that holds a shard checkpoint's files."""
        return self._transaction.id

    @property
    def has_random_writes(self) -> bool:
        """Whether the storage lets a part of a file be written a second time. It is known after `begin`."""
        return storage_for(self.path).is_mounted and self._abilities.random_writes

    def begin(self, layout: str, *, usual_layout: str = "", prepare: Callable[[], list[str]] = list) -> set[str]:
        """Agrees on the path and the transaction. All ranks call this together.

        Each rank first runs `prepare`, which returns the names of the further steps that it needs. The result is the
        union of those names over all ranks. A rank sends no report if it needs none and has the `usual_layout`.
        """

        def open_transaction() -> None:
            storage = storage_for(self.path)
            self._abilities = abilities_for(self.path)
            self._transaction = storage.transaction(self.path, new_id(), self._abilities)
            # An object store is claimed later, in `write`, so that training does not wait for the request.
            if storage.has_directories:
                self._claim(layout)

        def decide(reports: list[Any]) -> tuple[str, str, list[str], list[str]]:
            with self._saving():
                if reports.count([layout, []]) < len(reports):
                    _check_layouts([rank_layout for rank_layout, _ in reports])
                self._in_time("making its directory", open_transaction)
            needs = {need for _, rank_needs in reports if rank_needs for need in rank_needs}
            missing_abilities = [name for name, is_able in self._abilities._asdict().items() if not is_able]
            return str(self.path), self._transaction.id, missing_abilities, list(needs)

        path, save_id, missing_abilities, needs = self.channel.agree(
            "begin", lambda: [layout, prepare()], decide, usual=[usual_layout, []]
        )
        if self.channel.rank:
            self.path, self._abilities = locate(path), Abilities(**dict.fromkeys(missing_abilities, False))
            self._transaction = storage_for(self.path).transaction(self.path, save_id, self._abilities)
        return set(needs)

    def write(self, plan: SavePlan, write_tensors: WriteTensors) -> None:
        """Writes this rank's files. It runs within `finish`, in whichever thread writes."""
        rank, transaction = self.channel.rank, self._transaction
        if rank == 0:
            self._claim(plan.layout)
            transaction.sweep()  # Leftovers are deleted before the write, which may need their space.
        if plan.layout == "file":
            for file in write_tensors(plan, lambda name: transaction.file).values():
                if storage_for(self.path).is_mounted:  # A store checks the parts as it completes the upload.
                    completeness.check_own_file(transaction.file, file.size)
            return
        if rank and not transaction.join():
            raise unshared(f"rank {rank} cannot see {transaction.data}, which rank 0 has made")
        files = write_tensors(plan, lambda name: transaction.data / name)
        self._written = {name: file.size for name, file in files.items()}
        if checksums := {name: file.checksums for name, file in files.items()}:
            self._write_file(directory.checksums_file(rank), directory.encode_checksums(rank, checksums))
        if plan.rank_state is not None:
            self._write_file(directory.rank_file(rank), directory.encode_rank_file(plan.rank_state))
        if rank == 0:
            self._write_file(directory.INDEX, plan.index)

    def borrow(self, published: "Commit") -> None:
        """Replaces `write` for a second checkpoint, by linking or copying the files of one that was just published."""
        self._claim("shards")
        self._written = {name: size for name, size in published.file_sizes.items() if name != directory.SKELETON}
        self._transaction.borrow(self._written, published.path / published.save_id)

    def finish(self, plan: SavePlan, write: Callable[[], None]) -> None:
        """Runs `write` on every rank, and publishes the checkpoint if it has succeeded on all and is whole.

        All ranks call this together, in the background thread unless the save blocks.
        """

        def write_and_count() -> None:
            with self._saving():
                write()
            if plan.layout == "shards":
                self.channel.add_to_total(completeness.digest_of(self._written))

        def publish(reports: list[None]) -> bool:
            digest = self.channel.take_total() if plan.layout == "shards" else 0
            return self._run_publishing(partial(self._publish_if_whole, plan, digest))

        with self.abandoned_on_failure():
            if not self.channel.agree("commit", write_and_count, publish):
                self._publish_once_visible(plan)
        if self._is_claimed:
            try:
                self._in_time(f"Deleting what {self.path} has replaced", self._transaction.close)
            except StalledError as error:  # The checkpoint is durable, and the other ranks have been told so.
                _log.warning("lightning_ckpt: %s", error)

    @contextmanager
    def abandoned_on_failure(self) -> Iterator[None]:
        """Deletes what has been written if the block raises."""
        try:
            yield
        except BaseException:
            # A rename that hangs may still happen, and must then find all files. A later save sweeps what is left.
            if self._is_claimed and not self._is_publishing:
                close_in_time(self._transaction)
            raise

    def _claim(self, layout: str) -> None:
        if not self._is_claimed:
            self._is_claimed = True
            check_replaceable(self.path, layout, save_id=self.save_id)
            self._transaction.claim(is_directory=layout == "shards")

    def _saving(self) -> AbstractContextManager[None]:
        return saving(self.path, self.error_prefix)

    def _write_file(self, name: str, content: bytes) -> None:
        write_file(self._transaction.data / name, content)
        self._written[name] = len(content)

    def _in_time(self, what: str, work: Callable[[], Result]) -> Result:
        return work() if self.timeout is None else within(self.timeout, what, work)

    def _run_publishing(self, publish: Callable[[], Result]) -> Result:
        """Runs a part of rank 0's publishing under the timeout, and forbids any clean-up for as long as it runs."""

        def publish_without_clean_up() -> Result:
            self._is_publishing = True
            try:
                return publish()
            finally:
                self._is_publishing = False

        with self._saving():
            return self._in_time("publishing it", publish_without_clean_up)

    def _publish_if_whole(self, plan: SavePlan, digest_of_ranks: int) -> bool:
        """Publishes and returns True if rank 0 sees exactly the files that the ranks have written."""
        if plan.layout == "file":
            self._transaction.publish_file()
            return True
        # The skeleton is written before the listing, since a change to the directory makes an NFS client list it
        # afresh.
        self._write_file(directory.SKELETON, skeleton := plan.skeleton.archive())
        self.file_sizes = completeness.sizes_in(self._transaction.data)
        expected = digest_of_ranks + completeness.digest_of({directory.SKELETON: len(skeleton)})
        if completeness.digest_of(self.file_sizes) != expected:
            return False
        self._publish_directory(plan, skeleton)
        return True

    def _publish_once_visible(self, plan: SavePlan) -> None:
        """Finds the file that rank 0 does not see as it was written, waits for it, and then publishes.

        It raises at once if the rank that wrote the file does not see it either. All ranks call this together.
        """
        data = self._transaction.data

        def check_own_files() -> dict[str, int]:
            with self._saving():
                self._in_time("listing its files", partial(completeness.check_own_files, data, self._written))
            return self._written

        def wait_and_publish(by_rank: list[dict[str, int]]) -> None:
            seconds = min(completeness.CACHE_SECONDS, self.channel.timeout / 2)
            completeness.wait_for_files(data, by_rank, seconds, self._transaction.refresh)
            self.file_sizes = {name: size for written in by_rank for name, size in written.items()}
            self._publish_directory(plan, plan.skeleton.archive())

        self.channel.agree(
            "list files", check_own_files, lambda by_rank: self._run_publishing(partial(wait_and_publish, by_rank))
        )

    def _publish_directory(self, plan: SavePlan, skeleton: bytes) -> None:
        transaction, contents = self._transaction, {directory.SKELETON: skeleton, directory.INDEX: plan.index}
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
    Task(transaction.close, may_hang=True).finished.wait(CLEAN_UP_SECONDS)


@contextmanager
def saving(path: StoragePath, error_prefix: str | None = None) -> Iterator[None]:
    """Turns whatever the block raises into a `CheckpointError` that names the path and a remedy."""
    error_prefix = error_prefix or f"Could not save {path}"
    try:
        yield
    except CheckpointError as error:
        raise type(error)(f"{error_prefix}: {error}") from error.__cause__
    except Exception as error:
        remedy = f" {storage_for(path).write_advice}" if isinstance(error, OSError) else ""
        raise CheckpointError(
            f"{error_prefix}: {type(error).__name__}: {error}. Earlier checkpoints are intact.{remedy}"
        ) from error
