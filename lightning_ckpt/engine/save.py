"""One save, from the caller's state to the commit. Both layouts and every mode take this path."""

import gc
import logging
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lightning_ckpt.adapters import wrappers
from lightning_ckpt.engine import memory
from lightning_ckpt.engine.background import Background, Task
from lightning_ckpt.engine.buffer import Buffer
from lightning_ckpt.engine.checks import warn_if_refused_after
from lightning_ckpt.engine.commit import Commit, saving
from lightning_ckpt.engine.plan import Plan, make_plan
from lightning_ckpt.engine.signals import handlers_deferred
from lightning_ckpt.engine.snapshot import File, Snapshot, Taken, pieces_of, size_of
from lightning_ckpt.engine.split import Found
from lightning_ckpt.engine.team import Team
from lightning_ckpt.engine.wrapped import pack
from lightning_ckpt.engine.writer_process import WriterProcess
from lightning_ckpt.engine.writers import Checksums, FileWriter, ShardsWriter, Writer
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.image import stream_image, write_images
from lightning_ckpt.storage import publish
from lightning_ckpt.storage.staging import this_host

_log = logging.getLogger("lightning_ckpt")


@dataclass(frozen=True)
class Request:
    state: object
    found: Found
    target: Path
    layout: str
    background: bool
    spawn: bool  # whether background saves go to the writer process
    team: Team
    replicated: Set[int]  # the memory addresses of the plain tensors that are equal on all ranks


class Saver:
    """Holds what saves share: the snapshot buffer, the plan, the writer process, and the work in flight."""

    def __init__(self, timeout: float, max_host_memory: int | None) -> None:
        self._timeout, self._max_host_memory = timeout, max_host_memory
        self.background, self.snapshot, self._process = Background(), Snapshot(), WriterProcess()
        self._plan: Plan | None = None
        self._has_streamed = False
        self._vetted: set[frozenset[object]] = set()

    def save(self, request: Request) -> None:
        commit = Commit(request.team, request.target)
        with handlers_deferred():
            try:
                with _collector_paused():
                    writer, files, fits = self._prepare(request, commit)
                    write = self._capture(request, files) if fits else partial(_stream, files)
                    writer.forget_tensors()
            except BaseException:
                commit.abandon()
                raise
            work = partial(commit.write, writer, write)
            parts = frozenset(request.state if isinstance(request.state, dict) else ())  # the first may be weights only
            if request.team.rank == 0 and parts not in self._vetted:
                self._vetted.add(parts)
                work = partial(
                    warn_if_refused_after,
                    work,
                    writer,
                    wrappers.recipes_of(tensor for _, tensor in request.found.values()),
                    commit.target,
                )
            if not (fits and request.background):
                commit.finish(writer, work)
                return
            finish = partial(commit.finish, writer, partial(self._in_time, Task(work, may_hang=True)))
            latest = partial(request.team.latest, commit.target) if request.team.size > 1 else None
            self.background.start(finish, commit.target, latest)

    def remove(self, target: Path) -> None:
        """Delete a checkpoint, once the save in flight is durable, and never if that fails."""
        self.background.then(partial(_change, "delete", target, publish.remove), target, exists=False)

    def link(self, target: Path, link_path: Path) -> None:
        """Point a link at a checkpoint, on the same terms."""
        self.background.then(partial(_change, "link", link_path, partial(publish.link, target)), link_path, exists=True)

    def release(self) -> None:
        """Give back the buffer and the writer process. Nothing may be in flight."""
        self.snapshot.release()
        self._process.stop()

    def _prepare(self, request: Request, commit: Commit) -> tuple[Writer, list[File], bool]:
        """Agree on who writes what, and on whether there is room for a snapshot. Usually that takes one exchange."""
        team = request.team
        writer: Writer
        files: list[File] = []

        def split() -> list[str]:
            nonlocal writer, files
            self.background.wait()  # there is one buffer
            with saving(commit.target):
                state, found = pack(request.state, request.found, request.layout)
                if request.layout == "file":
                    writer = FileWriter(state, found, team)
                else:
                    writer = ShardsWriter(state, found, team, request.replicated)
                    if not writer.adopt(self._plan):
                        return ["plan", "memory"]
                files = writer.lay_out()
            return [] if self.snapshot.holds(files, request.spawn) else ["memory"]

        def reserve() -> dict[str, Any]:
            nonlocal files
            if "plan" in needs:
                with saving(commit.target):
                    files = writer.lay_out()
            return self._reserve(files, request.spawn)

        def judge(reports: list[Any]) -> list[str | None]:
            return [memory.shortage(reports, self._max_host_memory)] * len(reports)

        needs = commit.begin(request.layout, split)
        if "plan" in needs and isinstance(writer, ShardsWriter):
            self._plan = None
            with saving(commit.target):
                self._plan = writer.plan = make_plan(writer.shared, writer.own, team, commit.target)
        shortage = team.exchange("memory", commit.target, reserve, judge) if "memory" in needs else None
        if shortage:
            self.snapshot.release()
            if team.rank == 0 and not self._has_streamed:
                _log.warning("lightning_ckpt: %s, so saves stream to the disk and block until there is room.", shortage)
            self._has_streamed = True
        return writer, files, not shortage

    def _reserve(self, files: list[File], shared: bool) -> dict[str, Any]:
        size, grows, error = size_of(files), not self.snapshot.holds(files, shared), None
        try:
            if grows:
                self.snapshot.reserve(files, shared)
        except OSError as refusal:
            error = str(refusal)
        return {"host": this_host(), "size": size, "new": size * grows, "free": memory.free_memory(), "error": error}

    def _capture(self, request: Request, files: list[File]) -> Callable[[Path], Checksums]:
        """Take the snapshot, and return what writes it."""
        try:
            taken = self.snapshot.take(files)
        except Exception as error:
            return partial(_fail, error)  # the other ranks hear of it at the commit, which they are heading for
        process = self._process if request.spawn and request.background else None
        return partial(_write, taken, self.snapshot.buffer, process)

    def _in_time(self, write: Task[Any]) -> Any:
        if not write.finished.wait(self._timeout):
            self._process.stop()
            self.snapshot = Snapshot()  # the write may wake up yet, and go on using the old buffer
            raise CheckpointError(
                f"the write has not finished after {self._timeout:g} seconds. Earlier checkpoints are intact. "
                "If the disk is merely slow, raise SafeCheckpointIO's timeout."
            )
        return write.result()


def _write(taken: list[Taken], buffer: Buffer | None, process: WriterProcess | None, data: Path) -> Checksums:
    if buffer is None or not taken:
        return {}
    orders = [(data / name, image, start) for name, image, start in taken]
    checksums = process.write(buffer.descriptor, orders) if process else write_images(buffer.view, orders)
    return {file.name: own for file, own in zip(taken, checksums, strict=True)}


def _stream(files: list[File], data: Path) -> Checksums:
    return {name: stream_image(data / name, image, map(pieces_of, tensors)) for name, image, tensors in files}


def _fail(error: Exception, data: Path) -> Checksums:
    raise error


def _change(verb: str, path: Path, action: Callable[[Path], None]) -> None:
    try:
        action(path)
    except OSError as error:
        raise CheckpointError(f"Could not {verb} {path}: {error}. Check the directory's permissions.") from error


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Splitting makes many short-lived objects, which would set off collections of the whole program's heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
