"""One save, from the caller's state to the commit. Both layouts and every mode take this path."""

import base64
import logging
import time
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightning_ckpt.adapters import wrappers
from lightning_ckpt.engine.background import Background, Task
from lightning_ckpt.engine.buffer import Buffer
from lightning_ckpt.engine.checks import warn_if_refused
from lightning_ckpt.engine.commit import Checksums, Commit, Where, WriteTensors, saving
from lightning_ckpt.engine.coordinator import LOCAL, Coordinator
from lightning_ckpt.engine.memory import find_room
from lightning_ckpt.engine.planner import Draft, Drafter, Drafting
from lightning_ckpt.engine.signals import handlers_deferred
from lightning_ckpt.engine.split import FoundTensors, collector_paused
from lightning_ckpt.engine.staging import File, LateCopy, Stager, Taken, pieces_of, size_of
from lightning_ckpt.engine.wrapped import pack
from lightning_ckpt.engine.writer_process import WriterProcess
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.file_layout import FileLayout, stream_file, write_files
from lightning_ckpt.formats.keys import RANKS
from lightning_ckpt.formats.torch_zip.layout import ZipLayout
from lightning_ckpt.shard import Address
from lightning_ckpt.storage import StoragePath, storage_for

_log = logging.getLogger("lightning_ckpt")


@dataclass(frozen=True)
class Request:
    state: object
    found: FoundTensors
    target: StoragePath
    layout: str
    background: bool
    spawn: bool  # whether background saves to a filesystem go to the writer process
    coordinator: Coordinator
    replicated: Callable[[], Set[int]] = frozenset  # the addresses of the plain tensors that are equal on all ranks
    late: LateCopy = field(default_factory=lambda: LateCopy({}))
    own: Callable[[], bytes | None] | None = None  # what each rank has of its own. All have some, or none has
    blank: tuple[str, str] | None = None  # a unique text in the state, and what to save in its place
    weights: Address = ("state_dict",)  # the keys at the state's root that hold weights


@dataclass
class Receipt:
    target: StoragePath
    size: int  # of the tensors, in bytes. Only rank 0 knows it
    write_seconds: float = 0.0  # set once it is durable


class Saver:
    """Holds what saves share: the snapshot buffer, the last draft, the writer process, and the work in flight."""

    def __init__(self, timeout: float, max_host_memory: int | None, write_threads: int) -> None:
        self._timeout, self._max_host_memory, self._write_threads = timeout, max_host_memory, write_threads
        self.background, self.snapshot, self._process = Background(), Stager(), WriterProcess()
        self._drafter, self._layout, self._has_streamed = Drafter(), "", False
        self._vetted: set[frozenset[object]] = set()
        self.save_again: Callable[[StoragePath, str], Receipt] | None = None  # the last snapshot, its blank filled anew
        self.receipt: Receipt | None = None  # of the last save

    def save(self, request: Request) -> None:
        step = request.state.get("global_step") if isinstance(request.state, dict) else None
        commit = Commit(
            request.coordinator, request.target, step if isinstance(step, int) else None, request.coordinator.size
        )
        self.save_again = None
        with handlers_deferred():
            try:
                with collector_paused():
                    draft, fits = self._prepare(request, commit)
                    files, draft.files = draft.files, []  # the state may hold large temporary copies
                    write = self._capture(request, files, commit.target) if fits else partial(_stream, files)
            except BaseException:
                commit.abandon()
                raise
            background, filled = fits and request.background, _filled(draft, request.blank)
            if request.blank and (fits or draft.layout == "shards"):
                rewrite = write if draft.layout == "file" else None
                self.save_again = partial(self._again, commit, draft, rewrite, request.blank[0])
            self.receipt = Receipt(commit.target, draft.size)
            work = partial(commit.write, filled, write, self._vetting(request, filled, commit.target))
            if not background:
                _timed(self.receipt, time.monotonic(), partial(commit.finish, filled, work))
                return
            finish = partial(commit.finish, filled, partial(self._in_time, Task(work, may_hang=True)))
            self.background.start(
                partial(_timed, self.receipt, time.monotonic(), finish), commit.target, commit.coordinator
            )

    def prepare(
        self, coordinator: Coordinator, directory: StoragePath, size: int, spawn: bool, gpu: torch.device | None
    ) -> None:
        """Get a buffer of about the right size ready for a first save. All ranks call this together."""
        if not find_room(self.snapshot, coordinator, directory, lambda: self._idle(size), spawn, self._max_host_memory):
            self.snapshot.warm(gpu)
            if spawn and size and isinstance(directory, Path):
                self._process.start()

    def _idle(self, size: int) -> int:
        self.background.wait()  # for a save that this rank has made by itself
        return size

    def remove(self, target: StoragePath) -> None:
        """Delete a checkpoint, once the save in flight is durable, and never if that fails."""
        self.background.then(partial(_change, "delete", target, storage_for(target).remove), target, exists=False)

    def link(self, target: Path, link_path: Path) -> None:
        """Point a link at a checkpoint, on the same terms."""
        self.background.then(
            partial(_change, "link", link_path, partial(storage_for(target).link, target)), link_path, exists=True
        )

    def release(self) -> None:
        """Give back the buffer and the writer process. Nothing may be in flight."""
        self.save_again = None
        self.snapshot.release()
        self._process.stop()

    def _prepare(self, request: Request, commit: Commit) -> tuple[Draft, bool]:
        """Agree on who writes what, and on whether there is room for a snapshot. Usually that takes one exchange."""
        coordinator = request.coordinator
        drafting: Drafting
        own, everyones = None, _gather(request, self.background) if request.layout == "file" else []

        def split() -> list[str]:
            nonlocal drafting, own
            self.background.wait()  # there is one buffer
            with saving(commit.target):
                state, found = pack(request.state, request.found, request.layout, request.weights)
                if request.own and request.layout == "shards":
                    own = request.own()
                elif everyones and isinstance(state, dict):
                    state = {**state, RANKS: everyones}
                drafting = Drafting(self._drafter, state, found, request.layout, coordinator, request.replicated)
            if drafting.draft is None:
                return ["plan", "memory"]
            return [] if self.snapshot.holds(size_of(drafting.draft.files), request.spawn) else ["memory"]

        def size() -> int:
            if "plan" in needs:
                with saving(commit.target):
                    drafting.draft_shards()
            return size_of(drafting.draft.files if drafting.draft else [])

        needs = commit.begin(request.layout, self._layout if coordinator.size > 1 else "", split)
        self._layout = request.layout if coordinator.size > 1 else self._layout
        if "plan" in needs:
            with saving(commit.target):
                drafting.plan(commit.target)
        shortage = None
        if "memory" in needs:
            shortage = find_room(self.snapshot, coordinator, commit.target, size, request.spawn, self._max_host_memory)
        if shortage and coordinator.rank == 0 and not self._has_streamed:
            self._has_streamed = True
            _log.warning("lightning_ckpt: %s, so saves stream to the disk and block until there is room.", shortage)
        assert drafting.draft is not None
        drafting.draft.own = own
        return drafting.draft, not shortage

    def _capture(self, request: Request, files: list[File], target: StoragePath) -> WriteTensors:
        """Take the snapshot, and return what writes it."""
        late = request.late if request.background else LateCopy({})
        try:
            taken = self.snapshot.take(files, late)
        except Exception as error:
            late.moves.clear()
            return partial(_fail, error)  # the other ranks hear of it at the commit, which they are heading for
        process = self._process if request.spawn and request.background and isinstance(target, Path) else None
        return partial(self._write, taken, self.snapshot.buffer, late, process)

    def _write(
        self,
        taken: list[Taken],
        buffer: Buffer | None,
        late: LateCopy,
        process: WriterProcess | None,
        draft: Draft,
        where: Where,
    ) -> Checksums:
        late.complete(buffer)
        orders = [(where(name), _with_skeleton(file_layout, draft), start) for name, file_layout, start in taken]
        if process is not None and buffer is not None and orders:
            checksums = process.write(buffer.descriptor, orders, self._write_threads)
        else:
            checksums = write_files(buffer.view if buffer else memoryview(b""), orders, self._write_threads)
        return {file.name: own for file, own in zip(taken, checksums, strict=True)}

    def _again(
        self, first: Commit, draft: Draft, rewrite: WriteTensors | None, blank: str, target: StoragePath, text: str
    ) -> Receipt:
        """It queues behind the first. Rank 0 does it alone: a file from its buffer, and shards by links or copies."""
        draft, self.receipt = _filled(draft, (blank, text)), Receipt(target, draft.size)

        def work() -> None:
            commit = Commit(LOCAL, target, first.step, first.coordinator.size)
            try:
                commit.begin(draft.layout, "", list)
            except BaseException:
                commit.abandon()
                raise
            commit.finish(draft, partial(commit.write, draft, rewrite) if rewrite else partial(commit.borrow, first))

        with handlers_deferred():
            self.background.follow(partial(_timed, self.receipt, None, work), target, first.coordinator)
        return self.receipt

    def _vetting(self, request: Request, draft: Draft, target: StoragePath) -> Callable[[], None] | None:
        parts = frozenset(request.state if isinstance(request.state, dict) else ())  # the first may be weights only
        if request.coordinator.rank or parts in self._vetted:
            return None
        self._vetted.add(parts)
        return partial(
            warn_if_refused, draft.skeleton, wrappers.recipes_of(t for _, t in request.found.values()), target
        )

    def _in_time(self, write: Task[None]) -> None:
        if not write.finished.wait(self._timeout):
            self._process.stop()
            self.snapshot = Stager()  # the write may wake up yet, and go on using the old buffer
            raise CheckpointError(
                f"the write has not finished after {self._timeout:g} seconds. Earlier checkpoints are intact. "
                "If the disk is merely slow, raise SafeCheckpointIO's timeout."
            )
        write.result()


def _gather(request: Request, background: Background) -> list[bytes]:
    """Rank 0 gets what each rank has of its own."""
    gathered: list[bytes] = []

    def send() -> str | None:
        background.wait()
        with saving(request.target):
            content = request.own and request.own()
        return base64.b64encode(content).decode() if content else None

    def keep(reports: list[str | None]) -> list[None]:
        gathered.extend(base64.b64decode(report) for report in reports if report)
        return [None] * len(reports)

    if request.own:
        request.coordinator.exchange("gather", request.target, send, keep)
    return gathered


def _filled(draft: Draft, blank: tuple[str, str] | None) -> Draft:
    return draft if blank is None else replace(draft, skeleton=draft.skeleton.replacing(*blank))


def _with_skeleton(file_layout: FileLayout, draft: Draft) -> FileLayout:
    return file_layout.with_records(draft.skeleton.records()) if isinstance(file_layout, ZipLayout) else file_layout


def _stream(files: list[File], draft: Draft, where: Where) -> Checksums:
    def write(file: File) -> Sequence[int]:
        return stream_file(
            where(file.name), _with_skeleton(file.file_layout, draft), lambda at: pieces_of(file.tensors[at])
        )

    return {file.name: write(file) for file in files}


def _fail(error: Exception, draft: Draft, where: Where) -> Checksums:
    raise error


def _timed(receipt: Receipt, start: float | None, work: Callable[[], None]) -> None:
    start = start or time.monotonic()
    work()
    receipt.write_seconds = time.monotonic() - start


def _change(verb: str, path: StoragePath, action: Callable[[Any], None]) -> None:
    try:
        action(path)
    except OSError as error:
        raise CheckpointError(f"Could not {verb} {path}: {error}. Check the directory's permissions.") from error
