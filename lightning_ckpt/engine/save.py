"""One save, from the caller's state to the commit. Both layouts and every mode take this path."""

import gc
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lightning_ckpt import adapters
from lightning_ckpt.engine.background import Background
from lightning_ckpt.engine.plan import Plan, make_plan
from lightning_ckpt.engine.snapshot import Snapshot
from lightning_ckpt.engine.split import Found, distributed_tensors, whole_tensor
from lightning_ckpt.engine.team import Team
from lightning_ckpt.engine.writers import FileWriter, ShardsWriter, Writer, check_replaceable
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.storage import publish
from lightning_ckpt.storage.local import make_directories


@dataclass(frozen=True)
class Request:
    state: object
    found: Found
    target: Path
    layout: str
    background: bool
    team: Team
    replicated: Set[int]  # the memory addresses of the plain tensors that are equal on all ranks


def choose_layout(wanted: str, found: Found) -> tuple[str, str]:
    """The layout, and the reason for it."""
    if wanted != "auto":
        return wanted, "as requested"
    for key, _ in distributed_tensors(found):
        return "shards", f"{key!r} is sharded"
    return "file", "no tensor is sharded"


def check_savable(layout: str, found: Found) -> None:
    """Raise now what a save of these tensors would raise later."""
    for key, tensor in distributed_tensors(found):
        (whole_tensor if layout == "file" else adapters.shards_of)(tensor, key)


class Saver:
    """Holds what saves share: the snapshot buffer, the plan, and the work in flight."""

    def __init__(self) -> None:
        self.background = Background()
        self.snapshot = Snapshot()
        self._plan: Plan | None = None

    def save(self, request: Request) -> None:
        with _collector_paused():
            target, finish = self._capture(request)
        if request.background:
            self.background.start(finish, target, exists=True)
        else:
            finish()

    def _capture(self, request: Request) -> tuple[Path, Callable[[], None]]:
        """All that training must wait for. Returns rank 0's path, and the rest of the work."""
        target, team = request.target, request.team
        writer: Writer

        def prepare() -> dict[str, Any]:
            nonlocal writer
            self.background.wait()  # there is one buffer
            with _saving(target):
                if request.layout == "file":
                    writer = FileWriter(request.state, request.found, team)
                    return {"layout": request.layout, "replan": False}
                writer = ShardsWriter(request.state, request.found, team, request.replicated)
                return {"layout": request.layout, "replan": not writer.fits(self._plan)}

        opening = team.exchange("begin", target, prepare, partial(_begin, target))
        target = Path(opening["target"])
        if isinstance(writer, ShardsWriter):
            if opening["replan"]:
                self._plan = None
                with _saving(target):
                    self._plan = make_plan(writer.shared, writer.own, team, target)
            assert self._plan is not None
            writer.plan = self._plan
        failure = None
        try:
            writer.capture(self.snapshot)
        except Exception as error:
            failure = error  # the other ranks hear of it at the commit, which they are already heading for
        return target, partial(_write_and_commit, writer, failure, team, target, opening["save_id"])

    def remove(self, target: Path) -> None:
        """Delete a checkpoint, once the save in flight is durable, and never if that fails."""
        self.background.then(partial(_change, "delete", target, publish.remove), target, exists=False)

    def link(self, target: Path, link_path: Path) -> None:
        """Point a link at a checkpoint, on the same terms."""
        self.background.then(partial(_change, "link", link_path, partial(publish.link, target)), link_path, exists=True)


def _begin(target: Path, reports: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """On rank 0. Its path wins, since a file name may hold a metric that differs between the ranks."""
    with _saving(target):
        layout = reports[0]["layout"]
        for rank, report in enumerate(reports):
            if report["layout"] != layout:
                raise CheckpointError(
                    f"rank 0 chose the {layout} layout, but rank {rank} the {report['layout']} layout. "
                    "Every rank must pass the same tensors and options."
                )
        check_replaceable(target, layout)
        make_directories(target.parent)
    replan = any(report["replan"] for report in reports)
    return [{"target": str(target), "save_id": publish.new_save_id(), "replan": replan}] * len(reports)


def _write_and_commit(writer: Writer, failure: Exception | None, team: Team, target: Path, save_id: str) -> None:
    staging = publish.staging_path(target, save_id)

    def write() -> Any:
        with _saving(target):
            if failure is not None:
                raise failure
            return writer.write(staging, save_id)

    def commit(reports: list[Any]) -> list[None]:
        with _saving(target):
            writer.publish(staging, save_id, target, reports)
        return [None] * len(reports)

    try:
        team.exchange("commit", target, write, commit)
    except BaseException:
        if team.rank == 0:  # any other rank could delete what rank 0 is just publishing
            publish.discard(staging)
        raise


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


@contextmanager
def _saving(target: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"Could not save {target}: {error}") from error.__cause__
    except Exception as error:
        remedy = " Check the free space, the permissions and the memory limit." if isinstance(error, OSError) else ""
        raise CheckpointError(
            f"Could not save {target}: {type(error).__name__}: {error}. Earlier checkpoints are intact.{remedy}"
        ) from error
