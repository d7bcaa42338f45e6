"""Serves `ckpt_path="last"`.

If the last checkpoint is damaged or gone, the run resumes from the newest intact checkpoint, with a warning.
"""

import logging
import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn

from lightning_ckpt.engine.verification import verify_shards_together
from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError, OutOfTouchError, RefusedError, StoreError
from lightning_ckpt.plugin import megatron
from lightning_ckpt.plugin.binding import LastPath, TrainerBinding
from lightning_ckpt.plugin.compat import instances_of, is_a
from lightning_ckpt.plugin.patching import Original
from lightning_ckpt.plugin.released_pickles import stand_ins_for
from lightning_ckpt.storage import (
    StoragePath,
    Url,
    is_published,
    locate,
    newest_first,
    published_at,
    readable,
    storage_for,
)
from lightning_ckpt.storage.names import SPARE_PREFIX

__getattr__ = stand_ins_for(__name__)

_log = logging.getLogger("lightning_ckpt")


class _Candidates(NamedTuple):
    """The checkpoints that "last" may resume from."""

    last: str | None
    loss: str | None  # A message that says why the last checkpoint is gone, if it is.
    others: list[str]  # From the newest to the oldest.


def parse_ckpt_path(
    original: Original, binding: TrainerBinding, state_fn: TrainerFn, ckpt_path: Any, *args: Any, **kwargs: Any
) -> Any:
    """Replaces the connector's `_parse_ckpt_path`. Every rank calls it, but it waits for no other rank.

    It only records that the path stands for "last". The search for a fallback comes later, in `resume`, since the ranks
    are not connected yet and ModelCheckpoint has not resolved its directory.
    """
    trainer = binding.trainer
    binding.engine.wait()
    if state_fn == TrainerFn.FITTING or ckpt_path == "last":
        _try_stores(trainer)
    # Lightning never finds a last checkpoint in a store, so its warning may be false. `resume` gives the warning.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*there is no last checkpoint available")
        try:
            path = original(state_fn, ckpt_path, *args, **kwargs)
        except IsADirectoryError:  # Lightning has asked a store for the age of OnExceptionCheckpoint's shard directory.
            path = None
    # The name is tested first, since `_hpc_resume_path` lists the root directory.
    is_requeued = "hpc_ckpt_" in str(path) and path == trainer._checkpoint_connector._hpc_resume_path
    if is_requeued and (isinstance(place := locate(path), Url) or not is_published(place)):
        path = _newest_requeue_checkpoint(place.parent) or (ckpt_path and path)
    # With an OnExceptionCheckpoint, Lightning takes a fit without a path to mean "last".
    has_exception_checkpoint = any(is_a(callback, OnExceptionCheckpoint) for callback in trainer.checkpoint_callbacks)
    is_implied = has_exception_checkpoint and ckpt_path is None and state_fn == TrainerFn.FITTING and not is_requeued
    binding.last_path = LastPath(path) if ckpt_path == "last" or is_implied else None
    return path


def _try_stores(trainer: Trainer) -> None:
    """Contacts each store, so that a refusal raises our error with the store's name, and not the client's error."""
    directories = [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks]
    for place in {locate(directory or trainer.default_root_dir) for directory in directories}:
        if isinstance(place, Url):
            place.exists()
    if isinstance(root := locate(trainer.default_root_dir), Url):
        with suppress(RefusedError):  # A root that takes only logs need not be readable.
            root.exists()


def _newest_requeue_checkpoint(directory: StoragePath) -> str | None:
    """Returns the newest finished checkpoint of a SLURM requeue. In a bucket, Lightning accepts unfinished saves."""
    by_number = {
        int(match[1]): path
        for path in directory.glob("hpc_ckpt_*.ckpt")
        if (match := re.fullmatch(r"hpc_ckpt_(\d+)\.ckpt", path.name))
    }
    newest_to_oldest = (by_number[number] for number in sorted(by_number, reverse=True))
    return next(map(str, filter(is_published, newest_to_oldest)), None)


def resume(binding: TrainerBinding, path: Any, start: Callable[[Any], None]) -> None:
    """Calls `start` to load the path. If that stands for "last", it tries one checkpoint after another.

    All ranks call this together, in the training thread.
    """
    if binding.last_path != LastPath(path):
        start(path)
        return
    binding.last_path = None
    trainer, coordinator = binding.trainer, binding.coordinator()
    channel = coordinator.open("last", trainer.default_root_dir)
    last, loss, others = _Candidates(*channel.broadcast("last", lambda: _find_candidates(trainer, path)))
    problem: CheckpointError | None = CorruptCheckpointError(loss) if loss else None
    for candidate in [last, *others] if last else others:
        binding.run.is_trying_fallback = candidate != last
        try:
            # Megatron's tensors are read only later, when it is too late to choose another checkpoint.
            if megatron.has_models(binding):
                verify_shards_together(locate(candidate), coordinator)
            start(candidate)
        except CorruptCheckpointError as error:
            problem = problem or error
            continue
        except Exception as error:
            if candidate == last or isinstance(error, OutOfTouchError | StoreError):
                raise
            # The file may belong to another program.
            _log.warning("lightning_ckpt: passing over %s: %r", candidate, error)
            continue
        if candidate == last:
            return
        # A checkpoint of only the weights lacks this key.
        is_resumable = "lr_schedulers" in trainer._checkpoint_connector._loaded_checkpoint
        if is_resumable or trainer.state.fn != TrainerFn.FITTING:
            if coordinator.rank == 0:
                reason = problem or "There is no last checkpoint."
                _log.warning('lightning_ckpt: ckpt_path="last" FALLS BACK to %s. %s', candidate, reason)
            return
    if problem is not None:
        raise CorruptCheckpointError(
            f'ckpt_path="last" finds no intact checkpoint to resume. Drop it to start from step 0. {problem}'
        )
    trainer._checkpoint_connector._loaded_checkpoint = {}
    rank_zero_warn('ckpt_path="last" is set, but there is no last checkpoint available, so none is loaded.')
    start(None)


def candidates(binding: TrainerBinding) -> list[str]:
    """Returns the checkpoints that "last" is going to try, in order. Rank 0 calls it before `resume`."""
    last, _, others = _find_candidates(binding.trainer, binding.last_path and binding.last_path.path)
    return [last, *others] if last else others


def _find_candidates(trainer: Trainer, last: Any) -> _Candidates:
    """Looks through the callbacks' directories, on rank 0. `last` is what Lightning has found."""
    callbacks = trainer.checkpoint_callbacks
    savers = [callback for callback in instances_of(ModelCheckpoint, callbacks) if callback.dirpath]
    on_exception = [locate(callback.ckpt_path) for callback in instances_of(OnExceptionCheckpoint, callbacks)]
    found: set[StoragePath] = set()
    named_last: list[StoragePath] = [path for path in on_exception if _is_hidden_from_lightning(path)]
    for callback in savers:
        directory = locate(callback.dirpath or "")
        for depth in {0, (callback.filename or "").count("/")}:
            found.update(_names_in(directory, "[!.]*/" * depth, f"[!.]*{callback.FILE_EXTENSION}"))
        named_last += _names_in(directory, "", f"{callback.CHECKPOINT_NAME_LAST}*{callback.FILE_EXTENSION}")
    hidden = list(filter(_is_hidden_from_lightning, named_last))
    if last and storage_for(place := locate(last)).is_unfinished(place):
        hidden = named_last
    if hidden or (last and not is_published(locate(last))):
        last = next(iter(newest_first([*hidden, *([locate(last)] if last else [])])), None)
    loss = None
    for link in named_last:
        if isinstance(link, Path) and link.is_symlink() and not is_published(link):
            is_superseded = last and link.lstat().st_mtime_ns / 1e9 < published_at(locate(last))
            if not is_superseded:
                last, loss = None, f"{link} links to {os.readlink(link)}, which is gone."
    if not (last or loss or any(callback.save_last for callback in savers)):
        return _Candidates(None, None, [])
    others = {path.resolve() for path in found} - {locate(last).resolve() if last else None}
    return _Candidates(last and str(last), loss, list(map(str, newest_first(filter(None, others)))))


def _names_in(directory: StoragePath, parents: str, pattern: str) -> list[StoragePath]:
    """Returns the paths that match, including those for which a killed overwrite has left only a spare copy."""
    spares = directory.glob(f"{parents}{SPARE_PREFIX}*/{pattern}") if isinstance(directory, Path) else ()
    return [*directory.glob(parents + pattern), *(spare.parent.parent / spare.name for spare in spares)]


def _is_hidden_from_lightning(path: StoragePath) -> bool:
    """Returns whether the checkpoint is in a store, or exists only as a spare copy. Lightning finds neither kind."""
    return isinstance(path, Url) or readable(path) != path
