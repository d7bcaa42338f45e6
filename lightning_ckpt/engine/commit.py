"""One save's way onto the disk: rank 0 claims a hidden directory, every rank writes there, and rank 0 publishes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_ckpt.engine.background import Task
from lightning_ckpt.engine.draft import Draft
from lightning_ckpt.engine.team import Team
from lightning_ckpt.engine.writers import Checksums, check_replaceable, publish_draft, write_rest
from lightning_ckpt.errors import CheckpointError, unshared
from lightning_ckpt.storage.local import make_directories, write_file
from lightning_ckpt.storage.staging import Staging, staging_path, sweep

_CLEAN_UP_PATIENCE = 5.0  # seconds


class Commit:
    data: Path  # where the ranks write

    def __init__(self, team: Team, target: Path, step: int | None, world_size: int) -> None:
        self.team, self.target, self.step, self._world_size = team, target, step, world_size
        self._staging: Staging | None = None  # rank 0's: any other could delete what is just being published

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
                check_replaceable(self.target, layout)
                make_directories(self.target.parent)
                self._staging = staging = Staging(self.target.parent)
                (staging.path / staging.id).mkdir(parents=True)
            needs = {need for _, own in reports if own for need in own}
            return [(str(self.target), staging.id, list(needs))] * len(reports)

        target, save_id, needs = self.team.exchange(
            "begin", self.target, lambda: [layout, prepare()], decide, usual=[last_layout, []]
        )
        self.target = Path(target)
        self.data = staging_path(self.target.parent, save_id) / save_id
        return set(needs)

    def write(
        self, draft: Draft, write_tensors: Callable[[Draft, Path], Checksums], then: Callable[[], None] | None = None
    ) -> None:
        """This rank's files."""
        if self.team.rank == 0:
            sweep(self.target.parent)  # first, since the space may be needed
        try:
            write_rest(draft, self.team.rank, self.data, write_tensors(draft, self.data))
        except FileNotFoundError as error:
            if self.team.rank == 0 or self.data.exists():
                raise
            raise _unseen(self.team, self.data) from error
        if then is not None:
            then()

    def finish(self, draft: Draft, write: Callable[[], None]) -> None:
        def report() -> None:
            with saving(self.target):
                write()

        def publish(reports: list[Any]) -> list[None]:
            with saving(self.target):
                publish_draft(draft, self.data, self.target, self.step, self._world_size)
            return [None] * len(reports)

        try:
            self.team.exchange("commit", self.target, report, publish)
        except BaseException:
            self.abandon()
            raise
        if self._staging is not None:
            self._staging.close()

    def abandon(self) -> None:
        if self._staging is not None:  # the disk may be what hangs, and the error must get out
            Task(self._staging.close, may_hang=True).finished.wait(_CLEAN_UP_PATIENCE)


def rehearse(team: Team, directory: Path, all_write: bool) -> None:
    """Raise now what a save into this directory would raise later. It leaves nothing behind, not even the directory."""
    stagings: list[Staging] = []

    def claim(reports: list[None]) -> list[str]:
        with saving(directory, "Cannot save into"):
            stagings.append(Staging(next(path for path in (directory, *directory.parents) if path.exists())))
            stagings[0].path.mkdir()
        return [str(stagings[0].path)] * len(reports)

    def write() -> None:
        with saving(directory, "Cannot save into"):
            if all_write or team.rank == 0:
                if not place.exists():
                    raise _unseen(team, place)
                write_file(place / str(team.rank), b"\n")

    try:
        place = Path(team.exchange("start", directory, lambda: None, claim))
        team.exchange("start", directory, write)
    finally:
        for staging in stagings:
            staging.close()


def _unseen(team: Team, path: Path) -> CheckpointError:
    return unshared(f"rank {team.rank} cannot see {path}, which rank 0 has made")


@contextmanager
def saving(target: Path, verdict: str = "Could not save") -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise type(error)(f"{verdict} {target}: {error}") from error.__cause__
    except Exception as error:
        remedy = " Check the free space, the permissions and the memory limit." if isinstance(error, OSError) else ""
        raise CheckpointError(
            f"{verdict} {target}: {type(error).__name__}: {error}. Earlier checkpoints are intact.{remedy}"
        ) from error
