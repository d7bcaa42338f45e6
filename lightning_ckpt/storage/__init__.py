"""Where checkpoints live, and how they appear and disappear there.

`locate` turns what a user typed into a storage path: a `Path` on a mounted filesystem, or a `Url` in an object store.
`storage_for` then picks the `Storage` that serves it, so that no other package has to ask which kind it has.

Nothing in this package talks to other ranks or imports torch, and any thread may call it.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_ckpt.storage.local.abilities import abilities_at
from lightning_ckpt.storage.local.storage import LocalStorage
from lightning_ckpt.storage.names import new_id
from lightning_ckpt.storage.protocols import (
    Abilities,
    BufferedFile,
    Reader,
    Storage,
    StoragePath,
    StreamedFile,
    Transaction,
)
from lightning_ckpt.storage.remote.storage import RemoteStorage
from lightning_ckpt.storage.remote.url import Url, is_protocol

__all__ = [
    "Abilities",
    "Reader",
    "Storage",
    "StoragePath",
    "Transaction",
    "Url",
    "abilities_for",
    "buffered_file",
    "is_published",
    "is_real_directory",
    "locate",
    "manifest_of",
    "names_in",
    "new_transaction",
    "newest_first",
    "open_file",
    "published_at",
    "readable",
    "size_of",
    "storage_for",
    "streamed_file",
    "version_of",
    "write_file",
]

_LOCAL, _REMOTE = LocalStorage(), RemoteStorage()


def locate(path: str | os.PathLike[str] | Url) -> StoragePath:
    """Returns the storage path for a path or URL as users give it.

    A path is made absolute now, so that a later `chdir` cannot redirect a background save. Links are not followed.
    """
    if isinstance(path, Url):
        return path
    # Other libraries' path objects for URLs show their protocol only through `str`.
    text = str(path) if "://" in str(path) else os.fspath(path)
    text = text.removeprefix("file://")
    # `Path("s3://bucket")` squeezes the two slashes into one.
    squeezed = re.match(r"(\w\w+):/(?=[^/])", text)
    if squeezed and is_protocol(squeezed[1]):
        text = text.replace(":/", "://", 1)
    return Url(text) if re.match(r"[A-Za-z][\w+.-]+(://|::)", text) else Path(text).expanduser().absolute()


def storage_for(path: StoragePath) -> Storage[Any]:
    """Returns the storage that serves this kind of path."""
    return _REMOTE if isinstance(path, Url) else _LOCAL


def abilities_for(target: StoragePath) -> Abilities:
    """Returns what a save to this path can do. It makes the target's directory."""
    return _REMOTE.abilities(target.parent) if isinstance(target, Url) else abilities_at(target)


def new_transaction(target: StoragePath) -> Transaction:
    """Returns a transaction with a fresh id, for a process that writes alone. It makes the target's directory."""
    return storage_for(target).transaction(target, new_id(), abilities_for(target))


def open_file(path: StoragePath) -> Reader:
    """Opens a file for positioned reads."""
    return storage_for(path).open_file(path)


def buffered_file(path: StoragePath, body: memoryview, threads: int) -> BufferedFile:
    """Creates a file that is written straight from page-aligned memory."""
    return storage_for(path).buffered_file(path, body, threads)


def streamed_file(path: StoragePath, size: int) -> StreamedFile:
    """Creates a file of about `size` bytes that is written piece by piece."""
    return storage_for(path).streamed_file(path, size)


def write_file(path: StoragePath, content: bytes) -> None:
    """Creates a durable file with this content."""
    with streamed_file(path, len(content)) as file:
        file.write_at(0, memoryview(content))


def is_published(path: StoragePath) -> bool:
    """Returns whether a finished checkpoint has this name."""
    return storage_for(path).is_published(path)


def readable(path: StoragePath) -> StoragePath:
    """Returns the path to read: the checkpoint itself, or its spare copy while an overwrite has it incomplete."""
    source: StoragePath = storage_for(path).readable(path)
    return source


def manifest_of(checkpoint: StoragePath) -> StoragePath:
    """Returns the file that commits a shard directory. It may not exist."""
    manifest: StoragePath = storage_for(checkpoint).manifest_of(checkpoint)
    return manifest


def version_of(path: StoragePath) -> object:
    """Returns a value that changes when the checkpoint is replaced or deleted."""
    return storage_for(path).version_of(path)


def published_at(path: StoragePath) -> float:
    """Returns when a checkpoint was published, in seconds since the epoch."""
    return storage_for(path).published_at(path)


def size_of(path: StoragePath) -> int:
    """Returns the size in bytes of a file, or of all the files in a directory."""
    return storage_for(path).size_of(path)


def is_real_directory(path: StoragePath) -> bool:
    """Returns whether the path is a directory, and not a link to one."""
    return path.is_dir() and not path.is_symlink()


def names_in(directory: StoragePath) -> list[str]:
    """Returns the sorted names in a directory, or an empty list for a file or for a directory that is gone."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return sorted(entry.name for entry in directory.iterdir())
    return []


def newest_first(paths: Iterable[StoragePath]) -> list[StoragePath]:
    """Returns the published checkpoints among these, from the newest to the oldest.

    A link comes right after its target. A store's clock counts whole seconds, so the numbers in the names settle ties.
    """

    def age(path: StoragePath) -> tuple[float, bool, list[int]]:
        return published_at(path), not path.is_symlink(), list(map(int, re.findall(r"\d+", path.name)))

    ages = {}
    for path in filter(is_published, paths):
        with suppress(FileNotFoundError):  # A live run has just deleted it.
            ages[path] = age(path)
    return sorted(ages, key=ages.__getitem__, reverse=True)
