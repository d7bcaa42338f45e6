"""The steps of one save, from the caller's state to the commit. They are the same for both layouts and every mode.

`SavePreparer` plans the save and finds room for its snapshot. `PreparedSave` then copies, writes and commits.
"""

import copy
import secrets
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from lightning_ckpt.engine.background import Background
from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.commit import CLEAN_UP_SECONDS, Commit, WriteTensors, saving
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.handle import SaveHandle
from lightning_ckpt.engine.head_start import HeadStart
from lightning_ckpt.engine.memory import find_room
from lightning_ckpt.engine.plan import PlanCache, SavePlan
from lightning_ckpt.engine.planner import Planner
from lightning_ckpt.engine.rank_state import gather_rank_states
from lightning_ckpt.engine.requests import SaveRequest
from lightning_ckpt.engine.signals import handlers_deferred
from lightning_ckpt.engine.snapshot import Snapshot
from lightning_ckpt.engine.split import FoundTensors
from lightning_ckpt.engine.staging import LateCopy, PlannedFile, Stager, buffer_size_for
from lightning_ckpt.engine.task import Task, within
from lightning_ckpt.engine.wrapped import pack
from lightning_ckpt.engine.writer import SnapshotWriter, StreamingWriter
from lightning_ckpt.engine.writer_process import WriterProcess
from lightning_ckpt.errors import StalledError, stalled
from lightning_ckpt.formats.keys import RANKS
from lightning_ckpt.formats.watermark import WHOLE
from lightning_ckpt.options import EngineOptions
from lightning_ckpt.shard import Address
from lightning_ckpt.storage import StoragePath, storage_for


@dataclass(frozen=True)
class Resources:
    """What all saves of one engine share."""

    options: EngineOptions
    stager: Stager = field(default_factory=Stager)
    writer_process: WriterProcess = field(default_factory=WriterProcess)
    background: Background = field(default_factory=Background)
    head_start: HeadStart = field(default_factory=HeadStart)


class Placeholder(NamedTuple):
    """A unique string that is pickled in place of a request's `varying_text`, so that the pickle can be reused."""

    unique: str
    text: str


@dataclass(frozen=True, kw_only=True)
class PreparedSave:
    """A save that is ready to be copied and written. Unless it streams, it holds no live tensor once it has run.

    Attributes:
        snapshot: What `write_tensors` writes from. Without one the save streams, and so must block.
        shortage: Why there was no room for a snapshot, if there was none.
    """

    resources: Resources
    coordinator: Coordinator
    commit: Commit
    plan: SavePlan
    snapshot: Snapshot | None
    write_tensors: WriteTensors
    placeholder: Placeholder | None
    shortage: str | None

    def run(self, *, background: bool, after_write: Callable[[SavePlan], None] | None) -> SaveHandle:
        """Takes the snapshot, and writes and commits it, in this thread or in the background.

        All ranks call this together, in the training thread. `after_write` runs in the writing thread once this rank's
        files are written.
        """
        commit, snapshot, start = self.commit, self.snapshot, time.monotonic()
        plan = self._plan_with(self.placeholder.text) if self.placeholder else self.plan
        # `save_also` writes a single file again from the snapshot, which a streamed save lacks. A shard directory is
        # repeated from its published files, which always works.
        can_repeat = self.placeholder is not None and (not self.shortage or plan.layout == "shards")
        # So the handle of a shard directory keeps neither the buffer nor, if the save streams, the live tensors alive.
        repeated = replace(self, snapshot=None, write_tensors=StreamingWriter([])) if plan.layout == "shards" else self
        handle = self._new_handle(commit.path, repeated.repeat if can_repeat else None)

        def write() -> None:
            if snapshot is not None and not commit.has_random_writes:
                # The write waits for the whole snapshot. An object store's client would compete with the copy for the
                # GIL, and some mounts overwrite a file as it is opened. Both are so slow that an early start would gain
                # little.
                snapshot.watermark.wait_for(WHOLE)
            commit.write(plan, self.write_tensors)
            if after_write is not None:
                after_write(plan)

        if not background or snapshot is None:
            with nullcontext() if snapshot is None else closing(snapshot):
                commit.finish(plan, write)
            handle.write_seconds = time.monotonic() - start
            handle.settle(True)
            return handle
        writing = self._take_while_writing(snapshot, write)
        end_of_stall = time.monotonic()

        def finish() -> None:
            commit.finish(plan, partial(self._wait_for, writing, snapshot.late_copying))
            handle.write_seconds = time.monotonic() - end_of_stall
            self.resources.head_start.learn(stall_seconds=end_of_stall - start, write_seconds=handle.write_seconds)

        self.resources.background.start(finish, handle, self.coordinator, commit.channel)
        return handle

    def _take_while_writing(self, snapshot: Snapshot, write: Callable[[], None]) -> Task[None]:
        """Starts the write in a thread, and takes the snapshot. Returns the write's task once training may go on."""
        writing = None
        with self.commit.abandoned_on_failure():
            try:
                writing = Task(write, may_hang=True)
                snapshot.take(self.resources.head_start)
            except BaseException:  # After Ctrl-C, for example, the writer must end before its files and its buffer go.
                snapshot.interrupt()
                self._wait_or_abandon(CLEAN_UP_SECONDS, writing, snapshot.late_copying)
                raise
        return writing

    def _wait_for(self, writing: Task[None], late_copying: Task[None] | None) -> None:
        """Waits in the background thread until the write ends, or until the timeout."""
        timeout = self.resources.options.timeout
        # A write that fails may end before the late copy.
        if not self._wait_or_abandon(timeout, writing, late_copying):
            raise stalled("the write", timeout)
        writing.result()

    def _wait_or_abandon(self, seconds: float, *tasks: Task[None] | None) -> bool:
        """Waits for the threads that use the buffer, and returns whether they have ended in time.

        If not, it kills the writer process and gives up the buffer, which those threads may still touch.
        """
        deadline = time.monotonic() + seconds
        if all(task.finished.wait(deadline - time.monotonic()) for task in tasks if task is not None):
            return True
        self.resources.writer_process.stop()
        self.resources.stager.abandon()
        return False

    def repeat(self, path: StoragePath, text: str) -> SaveHandle:
        """Carries out `SaveHandle.save_also`. All ranks call it together, in the training thread.

        It queues a second checkpoint that rank 0 makes alone. A single file is written again from the buffer, and the
        files of a shard directory are linked or copied.
        """
        start, first, plan = time.monotonic(), self.commit, self._plan_with(text)
        handle = self._new_handle(path, repeat=None)

        def save() -> None:
            write_start = time.monotonic()
            commit = Commit(Channel(), path, global_step=first.global_step, world_size=first.world_size)
            with commit.abandoned_on_failure():
                commit.begin(plan.layout)
            if plan.layout == "file":
                commit.finish(plan, partial(commit.write, plan, self.write_tensors))
            else:
                commit.finish(plan, partial(commit.borrow, first))
            handle.write_seconds = time.monotonic() - write_start

        def save_in_time() -> None:
            try:
                within(self.resources.options.timeout, f"The save of {path}", save)
            except StalledError:
                self.resources.stager.abandon()
                raise

        with handlers_deferred():
            self.resources.background.follow(save if first.timeout is None else save_in_time, handle, self.coordinator)
        handle.stall_seconds = time.monotonic() - start
        return handle

    def _new_handle(self, path: StoragePath, repeat: Callable[[StoragePath, str], SaveHandle] | None) -> SaveHandle:
        return SaveHandle(path=path, size=self.plan.size, wait=self.resources.background.wait, repeat=repeat)

    def _plan_with(self, text: str) -> SavePlan:
        assert self.placeholder is not None
        return replace(self.plan, skeleton=self.plan.skeleton.replacing(self.placeholder.unique, text))


class SavePreparer:
    """Plans a save of the live state and finds room for it, while training waits. Only the training thread uses it.

    Args:
        uses_process: Whether background saves to a mounted filesystem go to the writer process.
        claim_buffer: Waits for the work in flight, and takes the one buffer away from the last save.
        plan_overlay: Plans the file for this rank's overlay, if the ranks write such files.
    """

    def __init__(
        self,
        request: SaveRequest,
        found: FoundTensors,
        *,
        layout: str,
        uses_process: bool,
        coordinator: Coordinator,
        resources: Resources,
        cache: PlanCache,
        claim_buffer: Callable[[], None],
        plan_overlay: Callable[[], PlannedFile] | None,
    ) -> None:
        self._request, self._found, self._layout, self._uses_process = request, found, layout, uses_process
        self._coordinator, self._resources = coordinator, resources
        self._cache, self._claim_buffer = cache, claim_buffer
        step = request.state.get("global_step") if isinstance(request.state, dict) else None
        self._commit = Commit(
            coordinator.open("save", request.path),
            request.path,
            global_step=step if isinstance(step, int) else None,
            world_size=coordinator.size,
            timeout=resources.options.timeout if request.background else None,
        )
        self._plan_overlay = plan_overlay
        self._overlay_files: list[PlannedFile] = []
        self._placeholder: Placeholder | None = None
        self._rank_state: bytes | None = None

    def prepare(self) -> PreparedSave:
        """Agrees on who writes what and on whether there is room. All ranks call it together.

        Once a plan is cached and the buffer is large enough, agreeing takes one step on the channel.
        """
        commit, channel = self._commit, self._commit.channel
        with commit.abandoned_on_failure():
            rank_states = []
            if self._layout == "file" and self._request.rank_state is not None:
                rank_states = gather_rank_states(channel, self._collect_rank_state)
            needs = commit.begin(
                self._layout, usual_layout=self._cache.layout, prepare=partial(self._plan, rank_states)
            )
            self._cache.layout = self._layout
            if "plan" in needs:
                with saving(commit.path):
                    self._planner.assign_shards(channel)
            shortage = None
            if "memory" in needs:
                shortage = find_room(
                    self._resources.stager,
                    channel,
                    partial(self._buffer_size, is_newly_assigned="plan" in needs),
                    shared=self._uses_process,
                    limit=self._resources.options.max_host_memory,
                )
            plan, files = self._planner.plan, self._files
            assert plan is not None
            snapshot = None if shortage else self._new_snapshot(files)
            return PreparedSave(
                resources=self._resources,
                coordinator=self._coordinator,
                commit=commit,
                plan=replace(plan, rank_state=self._rank_state, has_overlays=self._plan_overlay is not None),
                snapshot=snapshot,
                write_tensors=StreamingWriter(files) if snapshot is None else self._writer_of(snapshot),
                placeholder=self._placeholder,
                shortage=shortage,
            )

    @property
    def _files(self) -> list[PlannedFile]:
        return [*self._planner.files, *self._overlay_files]

    def _collect_rank_state(self) -> bytes | None:
        self._claim_buffer()
        with saving(self._commit.path):
            return self._request.rank_state() if self._request.rank_state else None

    def _plan(self, rank_states: list[bytes | None]) -> list[str]:
        """Plans as far as this rank can by itself, and returns the further steps that it needs: "plan" and "memory"."""
        request, state = self._request, self._request.state
        self._claim_buffer()
        if self._layout == "shards":
            self._rank_state = self._collect_rank_state()
        with saving(self._commit.path):
            if self._plan_overlay is not None and self._coordinator.rank:
                self._overlay_files = [self._plan_overlay()]
            if request.varying_text is not None:
                state, self._placeholder = _with_placeholder(state, request.varying_text)
            state, found = pack(state, self._found, self._layout, request.weight_keys)
            if rank_states and isinstance(state, dict):
                state = {**state, RANKS: rank_states}
            self._planner = Planner(
                state,
                found,
                layout=self._layout,
                coordinator=self._coordinator,
                replicated=request.replicated,
                cache=self._cache,
            )
        if self._planner.plan is None:
            return ["plan", "memory"]
        has_room = self._resources.stager.holds(buffer_size_for(self._files), self._uses_process)
        return [] if has_room else ["memory"]

    def _buffer_size(self, is_newly_assigned: bool) -> int:
        # The files are laid out within the "memory" step, so that a failure is raised on all ranks.
        if is_newly_assigned:
            with saving(self._commit.path):
                self._planner.plan_shards()
        return buffer_size_for(self._files)

    def _new_snapshot(self, files: list[PlannedFile]) -> Snapshot:
        request = self._request
        late_copy = request.late_copy if request.background and request.late_copy else LateCopy({})
        return Snapshot(self._resources.stager, files, late_copy, background=request.background)

    def _writer_of(self, snapshot: Snapshot) -> WriteTensors:
        request, resources = self._request, self._resources
        goes_to_process = self._uses_process and request.background and storage_for(self._commit.path).is_mounted
        return SnapshotWriter(
            snapshot=snapshot,
            process=resources.writer_process if goes_to_process else None,
            threads=resources.options.write_threads,
        )


def _with_placeholder(state: Any, address: Address) -> tuple[Any, Placeholder]:
    """Returns the state with a unique string in place of the one at the address. The caller's state is not changed.

    A hook may have dropped that entry, and a repeated save then has nothing to replace.
    """
    unique, holders = secrets.token_hex(16), [state]
    for step in address:
        if not isinstance(holders[-1], dict) or step not in holders[-1]:
            return state, Placeholder(unique, "")
        holders.append(holders[-1][step])
    text, changed = str(holders.pop()), unique
    for holder, step in zip(reversed(holders), reversed(address), strict=True):
        holder = copy.copy(holder)
        holder[step], changed = changed, holder
    return changed, Placeholder(unique, text)
