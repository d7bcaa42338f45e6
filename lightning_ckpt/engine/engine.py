"""`Engine`, through which the plugin and `Checkpointer` save, load, link and delete checkpoints."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_ckpt.adapters import wrappers
from lightning_ckpt.engine import checks, loader
from lightning_ckpt.engine.coordinator import LOCAL, Coordinator, connect
from lightning_ckpt.engine.handle import SaveHandle
from lightning_ckpt.engine.memory import find_room
from lightning_ckpt.engine.overwrite import check_removable
from lightning_ckpt.engine.plan import PlanCache, SavePlan
from lightning_ckpt.engine.preflight import preflight_check
from lightning_ckpt.engine.rank_local.comparison import has_found_own_state
from lightning_ckpt.engine.rank_local.saving import RankLocalSave
from lightning_ckpt.engine.requests import LoadRequest, LoadResult, SaveRequest
from lightning_ckpt.engine.save import Resources, SavePreparer
from lightning_ckpt.engine.signals import handlers_deferred
from lightning_ckpt.engine.split import FoundTensors, collector_paused, distributed_tensors, find_tensors
from lightning_ckpt.engine.task import within
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.keys import OVERLAYS
from lightning_ckpt.options import EngineOptions
from lightning_ckpt.storage import StoragePath, is_published, storage_for
from lightning_ckpt.storage.remote import retries

_log = logging.getLogger("lightning_ckpt")


class Engine:
    """Saves and loads checkpoints for one process. It alone holds the snapshot buffer and the work in flight.

    Only the training thread calls its methods. At most one save is in flight, and the next one waits for it.

    Attributes:
        announce: Logs one line for the user, once for the whole job.
        resources: The buffer, the writer process and the background queue.
        latest_save: The handle of the last save that took a snapshot or streamed.
    """

    def __init__(self, options: EngineOptions, announce: Callable[[str], object] = _log.info) -> None:
        # The timeout is global, and a process may have several engines. So each sets it again in `save` and `load`.
        retries.set_timeout(options.timeout)
        self.announce = announce
        self.resources = Resources(options)
        self.latest_save: SaveHandle | None = None
        self._options, self._background = options, self.resources.background
        self._all_ranks = LOCAL
        self._is_isolated = False
        self._mode_by_layout: dict[str, str] = {}
        # A save that one rank makes alone has a separate cache, so that it leaves the plan of all ranks intact.
        self._local_cache, self._shared_cache = PlanCache(), PlanCache()
        self._rank_findings: set[str] = set()  # Where the ranks' states have differed so far.
        self._has_warned_of_streaming = False
        self._announced_topics: set[str] = set()
        # The directories in which a preflight check could not delete.
        self._undeletable_directories: set[StoragePath] = set()
        self._checked_root_keys: set[frozenset[object]] = set()

    def save(self, request: SaveRequest) -> SaveHandle:
        """Saves a state, and blocks until it is durable unless the request allows the background.

        All ranks of the request's coordinator call this together, and a failure on one is raised on all.
        """
        start = time.monotonic()
        retries.set_timeout(self._options.timeout)
        if not self.allows_background:
            request = replace(request, background=False)
        # A background save makes many short-lived objects. They are freed before the garbage collector runs again, so
        # it never has to scan them.
        with handlers_deferred(), collector_paused() if request.background else nullcontext():
            self.latest_save = handle = self._save(request)
        handle.stall_seconds = time.monotonic() - start
        return handle

    def _save(self, request: SaveRequest) -> SaveHandle:
        with collector_paused():
            found = find_tensors(request.state)
            coordinator = request.coordinator or self.coordinator_for(found)
            plan_overlay = None
            if coordinator.size > 1 and isinstance(request.state, dict):
                local = self._compare_ranks(request, found, coordinator)
                layout = self._layout_for_all(local, request)
                if layout == "file":
                    local.gather_into_state()
                elif local.outcome.has_overlays:
                    local.announce_files()
                    plan_overlay = local.plan_file
                request, found = replace(request, state=local.state), local.found
            else:
                layout = self.choose_layout(found)
            prepared = SavePreparer(
                request,
                found,
                layout=layout,
                uses_process=self._mode_by_layout[layout] == "spawn",
                coordinator=coordinator,
                resources=self.resources,
                cache=self._shared_cache if coordinator.size > 1 else self._local_cache,
                claim_buffer=self._claim_buffer,
                plan_overlay=plan_overlay,
            ).prepare()
        check_classes = None
        if coordinator.rank == 0:
            self._warn_of_streaming(prepared.shortage)
            check_classes = self._class_check(request, found)
        return prepared.run(background=request.background, after_write=check_classes)

    def gather_overlays(self, request: SaveRequest) -> dict[str, Any]:
        """Returns the entries with the other ranks' overlays, which rank 0 must add to a state that it saves alone.

        All ranks of the request's coordinator call this together.
        """
        if request.coordinator is None or request.coordinator.size == 1 or not isinstance(request.state, dict):
            return {}
        local = self._compare_ranks(request, find_tensors(request.state), request.coordinator)
        local.gather_into_state()
        return {OVERLAYS: local.state[OVERLAYS]} if OVERLAYS in local.state else {}

    def load(self, request: LoadRequest) -> LoadResult:
        """Waits for the work in flight, and loads a checkpoint. All ranks of the request call this together."""
        self.wait()
        retries.set_timeout(self._options.timeout)
        return loader.load_checkpoint(request)

    def remove(self, path: StoragePath, *, spares_other_directories: bool = False) -> None:
        """Deletes a checkpoint once the save in flight is durable, and never if that save fails. One rank calls it.

        As in Lightning, it deletes whatever is at the path. With `spares_other_directories`, it fails instead if the
        path is a directory that is not a checkpoint.
        """
        is_refusal_known = any(str(path).startswith(f"{directory}/") for directory in self._undeletable_directories)

        def remove() -> None:
            if spares_other_directories:
                _change("delete", path, check_removable)
            try:
                _change("delete", path, storage_for(path).remove)
            except CheckpointError:
                if not is_refusal_known:  # Otherwise the user has been told at start-up that old checkpoints will stay.
                    raise

        self._background.then(self._in_time(f"Deleting {path}", remove), path, exists_afterwards=False)

    def link(self, target: StoragePath, link_path: StoragePath) -> None:
        """Points a link at a checkpoint once the save in flight is durable, and never if that save fails.

        One rank calls it.
        """
        link = partial(_change, "link", link_path, partial(storage_for(target).link, target))
        self._background.then(self._in_time(f"Linking {link_path}", link), link_path, exists_afterwards=True)

    def then(self, what: str, change: Callable[[], None], path: StoragePath) -> None:
        """Runs `change`, which creates `path`, once the save in flight is durable, and never if that save fails.

        One rank calls it. `what` names the change in the error for a timeout.
        """
        self._background.then(self._in_time(what, change), path, exists_afterwards=True)

    def wait(self) -> None:
        """Blocks until the work in flight is done, and raises what failed. A failure is raised once."""
        self._background.wait()

    def poll(self) -> None:
        """Reports a save that has ended, so that all ranks raise its failure at the same step.

        Every rank calls it before every training step. It never waits for a write.
        """
        self._background.poll()

    def close(self) -> None:
        """Waits, then gives back the buffer and ends the writer process. The engine stays usable."""
        self._claim_buffer()
        self.resources.stager.release()
        self.resources.stager.scratch.release()
        self.resources.writer_process.stop()

    def announce_once(self, topic: str, message: str) -> None:
        """Announces a line, unless it has announced one on this topic before."""
        if topic not in self._announced_topics:
            self._announced_topics.add(topic)
            self.announce(f"lightning_ckpt: {message}")

    @property
    def allows_background(self) -> bool:
        """Whether its mode lets any save run in the background."""
        return self._options.mode != "sync"

    @property
    def have_ranks_differed(self) -> bool:
        """Whether some save has found state that differs by rank, which rank 0 could not save by itself."""
        return has_found_own_state(self._rank_findings)

    @property
    def is_busy(self) -> bool:
        """Whether any work is still running."""
        return self._background.is_busy

    @property
    def unreported_save(self) -> SaveHandle | None:
        """The last save whose outcome has not been reported yet."""
        return self._background.unreported_save

    def will_exist(self, path: StoragePath) -> bool:
        """Returns whether a checkpoint will have this name once the work in flight is done."""
        queued = self._background.will_exist
        return queued[path] if path in queued else is_published(path)

    def choose_layout(self, found: FoundTensors, growth: int = 1) -> str:
        """Returns the layout for a state with these tensors. The first time, it also settles and announces the mode.

        `growth` is the factor by which the number of tensors will grow before the first save.
        """
        layout, reason = checks.choose_layout(self._options.layout, found)
        self._settle_mode(layout, reason, tensor_count=len(found) * growth)
        return layout

    def try_directory(
        self, directory: StoragePath, *, layout: str, coordinator: Coordinator, will_overwrite: bool
    ) -> None:
        """Raises now what a save into this directory would raise later. All ranks call this together."""
        timeout = self._options.timeout
        if preflight_check(coordinator, directory, layout=layout, timeout=timeout, will_overwrite=will_overwrite):
            self._undeletable_directories.discard(directory)
        else:
            self._undeletable_directories.add(directory)

    def prepare_buffer(self, size: int, *, layout: str, directory: StoragePath, coordinator: Coordinator) -> None:
        """Gets a buffer of about the right size ready for a first save. All ranks call this together."""

        def size_once_idle() -> int:
            self._claim_buffer()  # This rank may have made a save by itself.
            return size

        uses_process = self._mode_by_layout.get(layout) == "spawn"
        channel, stager = coordinator.open("prepare", directory), self.resources.stager
        if not find_room(stager, channel, size_once_idle, shared=uses_process, limit=self._options.max_host_memory):
            stager.warm()
            if uses_process and size and storage_for(directory).is_mounted:
                self.resources.writer_process.start()

    def all_ranks(self) -> Coordinator:
        """Returns the coordinator of the default process group. All ranks must make the first call together."""
        if self._is_isolated:
            return LOCAL
        self._all_ranks = connect(self._options.timeout, self._all_ranks)
        return self._all_ranks

    @property
    def connected_ranks(self) -> Coordinator:
        """The coordinator that `all_ranks` last made. It never connects, so one rank may ask for it alone."""
        return self._all_ranks

    def coordinator_for(self, found: FoundTensors) -> Coordinator:
        """Returns the ranks that must save these tensors together: all if any is distributed, or else this one."""
        return self.all_ranks() if any(distributed_tensors(found)) else LOCAL

    def disconnect(self) -> None:
        """Makes the next `all_ranks` connect afresh, since an exception may have left the ranks at different steps."""
        self._all_ranks = LOCAL

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Within this context, `all_ranks` has only this rank, for a save that the others are not going to join."""
        self._is_isolated = True
        try:
            yield
        finally:
            self._is_isolated = False

    def _settle_mode(self, layout: str, layout_reason: str, *, tensor_count: int) -> None:
        if layout not in self._mode_by_layout:
            mode, mode_reason = checks.choose_mode(self._options.mode, tensor_count)
            self._mode_by_layout[layout] = mode
            effect = "Every save blocks." if mode == "sync" else "Routine saves run in the background."
            self.announce(f"lightning_ckpt: mode={mode} ({mode_reason}), layout={layout} ({layout_reason}). {effect}")

    def _compare_ranks(self, request: SaveRequest, found: FoundTensors, coordinator: Coordinator) -> RankLocalSave:
        channel = coordinator.open("compare", request.path)
        return RankLocalSave(request, found, channel, known=self._rank_findings, wait_until_idle=self._claim_buffer)

    def _layout_for_all(self, local: RankLocalSave, request: SaveRequest) -> str:
        """Returns the layout for a save of several ranks, which may hold different kinds of tensors."""
        reason = None
        if self._options.layout == "auto" and not any(distributed_tensors(local.found)):
            if local.outcome.rank_zero_is_sharded:
                reason = "rank 0 has a sharded tensor"
            # A program that gathers its weights on rank 0 wants a single file.
            elif local.outcome.is_large and not request.live.ungathered:
                reason = "the ranks hold too much state of their own to gather it"
        if reason is None:
            return self.choose_layout(local.found)
        self._settle_mode("shards", reason, tensor_count=len(local.found))
        return "shards"

    def _in_time(self, what: str, change: Callable[[], None]) -> Callable[[], None]:
        return partial(within, self._options.timeout, what, change)

    def _claim_buffer(self) -> None:
        """Waits for the work in flight, and takes the buffer away from the last save, which cannot be repeated then."""
        self.wait()
        if self.latest_save is not None:
            self.latest_save.forget_snapshot()

    def _warn_of_streaming(self, shortage: str | None) -> None:
        if shortage and not self._has_warned_of_streaming:
            self._has_warned_of_streaming = True
            _log.warning("lightning_ckpt: %s, so saves stream to the disk and block until there is room.", shortage)

    def _class_check(self, request: SaveRequest, found: FoundTensors) -> Callable[[SavePlan], None] | None:
        """Returns a function that warns of classes that a load would refuse, or None if no check is needed.

        A state is checked once for each set of root keys. One check for the whole run would not be enough, since the
        first save may hold only weights.
        """
        root_keys = frozenset(request.state if isinstance(request.state, dict) else ())
        if root_keys in self._checked_root_keys:
            return None
        self._checked_root_keys.add(root_keys)
        recipes, path = wrappers.recipes_of(tensor for _, tensor in found.values()), request.path
        return lambda plan: checks.warn_if_refused(plan.skeleton, recipes, path)


def _change(verb: str, path: StoragePath, action: Callable[[Any], None]) -> None:
    try:
        action(path)
    except OSError as error:
        raise CheckpointError(f"Could not {verb} {path}: {error}. Check the directory's permissions.") from error
