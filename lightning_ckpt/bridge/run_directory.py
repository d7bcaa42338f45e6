"""The directory of a run, as Bridge lays it out: an `iter_NNNNNNN` for each checkpoint, and trackers that name one.

Bridge starts from scratch if it finds no tracker, and trusts one that it finds. So the trackers move only after a
checkpoint's commit, and a kill between the two must be made good at the next start. To that end, the small files that
follow the commit are written first, into a hidden *pending* directory. Whoever finds it can finish the job.

One rank calls all of this, and nothing here communicates. `publish` may run in a background thread.
"""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import torch

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.storage import manifest_of, names_in, new_transaction, write_file
from lightning_ckpt.storage.local.files import copy_durably, discard, make_directories
from lightning_ckpt.storage.local.spares import committed_id

RUN_CONFIG = "run_config.yaml"
TRAIN_STATE = "train_state.pt"
_TRACKER = "latest_train_state.pt"  # Bridge reads this one, if it is there.
_LEGACY_TRACKER = "latest_checkpointed_iteration.txt"
_MEGATRONS_MARK = "metadata.json"  # Megatron writes it last, and reads no directory that lacks it.
# These are glob patterns for what else Bridge's own manager saves of a model.
_BRIDGES_FILES = (_MEGATRONS_MARK, ".metadata", "common.pt", "*.distcp", "modelopt_state", "hf")
_NOTE = "note.json"  # It is the last file of a pending directory to be written, and the first to be deleted.
_ITERATION, _PENDING = re.compile(r"iter_(\d+)"), re.compile(r"\.pending-(\d+)")


def has_our_commit(checkpoint: Path) -> bool:
    """Returns whether a save of ours has been committed at this path."""
    return manifest_of(checkpoint).is_file()


def is_ours(checkpoint: Path) -> bool:
    """Returns whether ours is also the last save there. Bridge's own would write beside it, and leave it in place."""
    return has_our_commit(checkpoint) and not (checkpoint / _MEGATRONS_MARK).exists()


class RunDirectory:
    """The directory that a recipe's `save`, `load` or `pretrained_checkpoint` names. It need not exist."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def checkpoint_at(self, step: int) -> Path:
        """Returns where the checkpoint of this step lies."""
        return self.path / f"iter_{step:07d}"

    def steps(self) -> list[int]:
        """Returns the steps that have a directory, finished or not, in order."""
        return self._numbers(_ITERATION)

    def tracked_step(self) -> int | None:
        """Returns the step that the trackers name. It is None without one, and for Megatron's "release"."""
        tracker = self.path / _TRACKER
        try:
            if tracker.is_file():
                return int(torch.load(tracker, map_location="cpu", weights_only=True)["step"])
            tracker = self.path / _LEGACY_TRACKER
            text = tracker.read_text().strip() if tracker.is_file() else "release"
            return None if text == "release" else int(text)
        except Exception as error:
            raise CheckpointError(
                f"{tracker} cannot be read: {error!r}. Copy the {TRAIN_STATE} of the checkpoint to resume from to "
                f"{self.path / _TRACKER}."
            ) from error

    def prepare(self, step: int, write_files: Callable[[Path], None]) -> None:
        """Gets ready for the save of a step. `write_files` fills a directory with what is to join the checkpoint."""
        for earlier in self._numbers(_PENDING):  # Their saves have failed, or were killed before the commit.
            self._discard_pending(earlier)
        if not _is_finished(self.checkpoint_at(step)):  # Our save would refuse to replace what a killed one has left.
            _discard_bridges_files(self.checkpoint_at(step))
        make_directories(pending := self._pending(step))
        # Bridge's functions do not sync what they write, and these files must outlast a power cut as the commit does.
        with tempfile.TemporaryDirectory() as unsynced:
            write_files(Path(unsynced))
            copy_durably(Path(unsynced), pending / "files")
        note = {"replaces": committed_id(self.checkpoint_at(step)), "follows": self.tracked_step()}
        _put(pending / _NOTE, json.dumps(note).encode())

    def publish(self, step: int) -> None:
        """Completes a step's checkpoint with its pending files, and moves the trackers to it, if it is committed."""
        pending, checkpoint = self._pending(step), self.checkpoint_at(step)
        # Another job that loads from here may be doing the same. If the note outlasts the reads, they are complete.
        try:
            files = {file.relative_to(pending / "files"): file.read_bytes() for file in _files_in(pending / "files")}
            note = json.loads((pending / _NOTE).read_bytes())
        except (FileNotFoundError, json.JSONDecodeError):  # A mount that cannot rename may show half a note.
            return
        if committed_id(checkpoint) in (None, note["replaces"]):
            return
        _discard_bridges_files(checkpoint)  # Its tools would otherwise read the weights that this save has replaced.
        for name, content in files.items():
            _put(checkpoint / name, content)
        if self.tracked_step() in (note["follows"], step):  # Otherwise a run without our manager has moved on since.
            _put(self.path / _TRACKER, files[Path(TRAIN_STATE)])
            _put(self.path / _LEGACY_TRACKER, str(step).encode())
        self._discard_pending(step)

    def catch_up(self) -> None:
        """Publishes whatever a killed job has committed. It leaves alone a save that a live job has in flight."""
        for step in self._numbers(_PENDING):
            try:
                self.publish(step)
            except OSError as error:
                raise CheckpointError(
                    f"The job that saved {self.checkpoint_at(step)} ended before its trackers named it, and they "
                    f"cannot be written now: {error}. Start once with write access to {self.path}, or load a copy."
                ) from error

    def outdated_steps(self, step: int, keep: int) -> list[int]:
        """Returns the steps to delete, so that this one is the last of `keep` finished checkpoints.

        Later steps stay and do not count. A run that has gone back would otherwise delete what it has just saved.
        """
        earlier = [other for other in self.steps() if other < step]
        finished = [other for other in earlier if _is_finished(self.checkpoint_at(other))]
        kept = [*finished, step][-max(keep, 1) :]
        return [other for other in earlier if other < kept[0]]

    def _pending(self, step: int) -> Path:
        return self.path / f".pending-{step}"

    def _discard_pending(self, step: int) -> None:
        discard(self._pending(step) / _NOTE)
        discard(self._pending(step))

    def _numbers(self, pattern: re.Pattern[str]) -> list[int]:
        return sorted(int(match[1]) for match in map(pattern.fullmatch, names_in(self.path)) if match)


def _is_finished(checkpoint: Path) -> bool:
    """Bridge's own saves write straight into their directory, so a kill leaves that unfinished."""
    return has_our_commit(checkpoint) or any((checkpoint / name).is_file() for name in (_MEGATRONS_MARK, TRAIN_STATE))


def _discard_bridges_files(checkpoint: Path) -> None:
    for path in [path for pattern in _BRIDGES_FILES for path in checkpoint.glob(pattern)]:
        discard(path)


def _files_in(directory: Path) -> Iterator[Path]:
    return (path for path in sorted(directory.rglob("*")) if path.is_file())


def _put(target: Path, content: bytes) -> None:
    """Replaces a small file durably, and in one step where the mount can."""
    with closing(new_transaction(target)) as transaction:
        transaction.claim(is_directory=False)
        write_file(transaction.file, content)
        transaction.publish_file()
