"""`ckpt_path="last"`: where the last checkpoint is damaged or gone, go on from the newest intact one, and say so."""

import logging
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn

from lightning_ckpt.engine.opening import verify_together
from lightning_ckpt.errors import CheckpointError, CorruptCheckpointError, OutOfTouchError, StoreError
from lightning_ckpt.plugin import megatron
from lightning_ckpt.plugin.compat import is_a
from lightning_ckpt.plugin.io import SafeCheckpointIO
from lightning_ckpt.storage import StoragePath, Url, is_published, locate, newest_first, published_at

_log = logging.getLogger("lightning_ckpt")


def around_parse(
    parse: Callable[..., Any], trainer: Trainer, io: SafeCheckpointIO, fn: TrainerFn, ckpt_path: Any, **options: Any
) -> Any:
    """Only takes note, since the ranks have not met yet, and ModelCheckpoint has not found its directory."""
    io.wait()
    directories = [trainer.default_root_dir, *(getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks)]
    for place in map(locate, filter(None, directories if fn == TrainerFn.FITTING or ckpt_path == "last" else ())):
        if isinstance(place, Url):
            place.exists()  # a store that refuses is named here, before Lightning meets it with its client's bare error
    with warnings.catch_warnings():  # Lightning finds no last checkpoint in a store, and so is not the one to say that
        warnings.filterwarnings("ignore", ".*there is no last checkpoint available")
        try:
            path = parse(fn, ckpt_path, **options)
        except IsADirectoryError:  # it has asked a store for the age of OnExceptionCheckpoint's shards
            path = None
    has_implied = any(is_a(callback, OnExceptionCheckpoint) for callback in trainer.checkpoint_callbacks)
    is_hpc = path is not None and path == trainer._checkpoint_connector._hpc_resume_path
    if is_hpc and isinstance(place := locate(path), Url):  # Lightning takes an unfinished one's prefix for it
        saves = {
            int(each.name[9:-5]): each for each in place.parent.glob("hpc_ckpt_*.ckpt") if each.name[9:-5].isdigit()
        }
        path = next((str(saves[n]) for n in sorted(saves, reverse=True) if is_published(saves[n])), ckpt_path and path)
    is_implied = has_implied and ckpt_path is None and fn == TrainerFn.FITTING and not is_hpc
    io._runtime.meant_by_last = [path] if ckpt_path == "last" or is_implied else []
    return path


def resume(start: Callable[[Any], None], trainer: Trainer, io: SafeCheckpointIO, path: Any) -> None:
    if path not in io._runtime.meant_by_last:
        return start(path)
    io._runtime.meant_by_last = []
    coordinator = io._team(trainer.world_size)
    last, lost, others = coordinator.exchange(
        "last", trainer.default_root_dir, lambda: None, lambda ranks: [_survey(trainer, path)] * len(ranks)
    )
    problem: CheckpointError | None = CorruptCheckpointError(lost) if lost else None
    for candidate in [last, *others] if last else others:
        try:
            if megatron.models_of(trainer):  # whose tensors are read only when it is too late to choose another
                verify_together(locate(candidate), coordinator)
            start(candidate)
        except CorruptCheckpointError as error:
            problem = problem or error
            continue
        except Exception as error:
            if candidate == last or isinstance(error, OutOfTouchError | StoreError):
                raise
            _log.warning("lightning_ckpt: passing over %s: %r", candidate, error)  # it may be anyone's file
            continue
        is_whole = "lr_schedulers" in trainer._checkpoint_connector._loaded_checkpoint
        if candidate == last or is_whole or trainer.state.fn != TrainerFn.FITTING:  # weights alone cannot resume
            if candidate != last and coordinator.rank == 0:
                reason = problem or "There is no last checkpoint."
                _log.warning('lightning_ckpt: ckpt_path="last" FALLS BACK to %s. %s', candidate, reason)
            return None
    if problem is not None:
        raise CorruptCheckpointError(
            f'ckpt_path="last" finds no intact checkpoint to resume. Drop it to start from step 0. {problem}'
        )
    trainer._checkpoint_connector._loaded_checkpoint = {}
    rank_zero_warn('ckpt_path="last" is set, but there is no last checkpoint available, so none is loaded.')
    return start(None)


def _survey(trainer: Trainer, last: Any) -> tuple[str | None, str | None, list[str]]:
    """The last checkpoint, what has become of it if it is lost, and the others from the newest on."""
    callbacks = [c for c in trainer.checkpoint_callbacks if is_a(c, ModelCheckpoint) and c.dirpath]
    on_exception = [locate(c.ckpt_path) for c in trainer.checkpoint_callbacks if is_a(c, OnExceptionCheckpoint)]
    found: set[StoragePath] = set()
    lasts: list[StoragePath] = [place for place in on_exception if isinstance(place, Url)]
    for callback in callbacks:
        directory = locate(callback.dirpath or "")
        for depth in {0, (callback.filename or "").count("/")}:
            found.update(directory.glob("[!.]*/" * depth + f"[!.]*{callback.FILE_EXTENSION}"))
        lasts += directory.glob(f"{callback.CHECKPOINT_NAME_LAST}*{callback.FILE_EXTENSION}")
    if stored := [place for place in lasts if isinstance(place, Url)]:
        last = next(iter(newest_first([*stored, *([locate(last)] if last else [])])), None)
    lost = None
    for link in (link for link in lasts if isinstance(link, Path) and not link.exists()):
        if not (last and link.lstat().st_mtime_ns / 1e9 < published_at(locate(last))):
            last, lost = None, f"{link} links to {os.readlink(link)}, which is gone."
    if not (last or lost or any(callback.save_last for callback in callbacks)):
        return None, None, []
    others = {path.resolve() for path in found} - {locate(last).resolve() if last else None}
    return last and str(last), lost, list(map(str, newest_first(filter(None, others))))
