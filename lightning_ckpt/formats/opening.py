"""Finds out what lies at a path, and opens it with the right reader. Nothing here talks to other ranks."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext

from lightning_ckpt.errors import CorruptCheckpointError, MissingCheckpointError, replaced
from lightning_ckpt.formats.blocks import BlockReader, Progress
from lightning_ckpt.formats.dcp.directory import DcpDirectory, is_dcp
from lightning_ckpt.formats.dcp.reader import DcpReader
from lightning_ckpt.formats.huggingface.directory import holds_weights
from lightning_ckpt.formats.huggingface.reader import open_weights_directory, open_weights_file
from lightning_ckpt.formats.huggingface.safetensors_file import is_safetensors
from lightning_ckpt.formats.reader import CheckpointReader
from lightning_ckpt.formats.sharded.directory import ShardDirectory
from lightning_ckpt.formats.sharded.reader import ShardedReader
from lightning_ckpt.formats.torch_zip.checked_zip import CheckedZip
from lightning_ckpt.formats.torch_zip.reader import TorchZipReader
from lightning_ckpt.formats.unreadable import HEAD_SIZE, refuse_known_file, refuse_other_directory
from lightning_ckpt.storage import (
    StoragePath,
    manifest_of,
    memory,
    names_in,
    open_file,
    readable,
    storage_for,
    version_of,
)
from lightning_ckpt.storage.names import MANIFEST
from lightning_ckpt.storage.remote.shared_downloads import SharedDownloads

NEMO_WEIGHTS = "weights"  # A NeMo checkpoint keeps our shard directory in this subdirectory, beside NeMo's context.

_log = logging.getLogger("lightning_ckpt")


@contextmanager
def open_checkpoint(
    path: StoragePath,
    progress: Progress | None = None,
    *,
    bypasses_cache: bool = False,
    shared: SharedDownloads | None = None,
) -> Iterator[CheckpointReader]:
    """Opens a checkpoint of any format, and checks its metadata. The options are those of `BlockReader`.

    Raises:
        ReplacedError: Opening or reading the checkpoint has failed, and another job has replaced or deleted it since it
            was opened.
    """
    version = version_of(path)
    try:
        with _open(path, BlockReader(progress, bypasses_cache=bypasses_cache, shared=shared)) as reader:
            yield reader
    except (CorruptCheckpointError, OSError):
        check_unchanged(path, version)
        raise


def check_unchanged(path: StoragePath, version: object) -> None:
    """Raises a `ReplacedError` if the checkpoint has changed since `version_of` returned `version` for it."""
    if version_of(path) != version:
        raise replaced(path) from None


@contextmanager
def _open(path: StoragePath, blocks: BlockReader) -> Iterator[CheckpointReader]:
    if (source := readable(path)) != path:
        _log.warning("lightning_ckpt: an overwrite of %s is running or was killed, so %s is read.", path, source)
    if storage_for(source).is_mounted and storage_for(source).is_unfinished(source):
        raise CorruptCheckpointError(f"{path} is not whole: its save is still running, or never finished.")
    if is_directory(source):
        with _open_directory(source, blocks) as reader:
            yield reader
        return
    if not source.exists():
        reason = f"it links to {os.readlink(str(path))}, which is gone" if path.is_symlink() else "nothing is there"
        raise MissingCheckpointError(f"Checkpoint file not found: {path}: {reason}. Check the path.")
    with closing(open_file(source)) as file, closing(blocks):  # Its threads must end before the file closes.
        try:
            archive = CheckedZip(str(source), file, blocks)
        except CorruptCheckpointError:
            if not is_safetensors(head := file.read(0, HEAD_SIZE)):
                refuse_known_file(source, head)
                raise
            archive = None
        with (
            open_weights_file(source, blocks)
            if archive is None
            else nullcontext(TorchZipReader(source, archive)) as reader
        ):
            yield reader


@contextmanager
def _open_directory(path: StoragePath, blocks: BlockReader) -> Iterator[CheckpointReader]:
    shards = shards_in(path)
    names = [] if manifest_of(shards).exists() else names_in(path)
    if is_dcp(names):
        with closing(DcpDirectory(path, blocks)) as dcp:
            yield DcpReader(path, dcp, blocks)
    elif holds_weights(names):
        with open_weights_directory(path, names, blocks) as reader:
            yield reader
    elif NEMO_WEIGHTS in names and is_dcp(names_in(path / NEMO_WEIGHTS)):
        with _open_directory(path / NEMO_WEIGHTS, blocks) as inner:
            yield inner
    else:
        refuse_other_directory(path, names)
        with closing(ShardDirectory(shards, blocks)) as directory:
            yield ShardedReader(path, directory)


def is_checkpoint_directory(path: StoragePath) -> bool:
    """Returns whether a directory is one checkpoint of any format, and not a run's directory."""
    if path.name.endswith(".ckpt") or (shards_in(path) / MANIFEST).is_file():
        return True
    return is_dcp(names := names_in(path)) or holds_weights(names)


@contextmanager
def open_bytes(path: StoragePath, data: bytes) -> Iterator[CheckpointReader]:
    """Opens the bytes of a `torch.save` file that is nested in a checkpoint. Errors name the checkpoint's `path`."""
    with closing(BlockReader()) as blocks:
        yield TorchZipReader(path, CheckedZip(str(path), memory.Reader(data), blocks))


def is_directory(path: StoragePath) -> bool:
    """Returns whether the path is a directory. A web server may serve a directory's files, and not the directory."""
    return not path.is_file() and (path.is_dir() or (path / MANIFEST).is_file())


def shards_in(path: StoragePath) -> StoragePath:
    """Returns the shard directory inside a checkpoint of NeMo's, or else the path itself."""
    inner = path / NEMO_WEIGHTS
    return inner if not (path / MANIFEST).exists() and (inner / MANIFEST).exists() else path
