"""Where bytes go, and how they are published. A place is a `Path` on a mounted filesystem, or a `Url` in a store."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from lightning_ckpt.storage import local, memory, publish, remote, remote_publish
from lightning_ckpt.storage.remote import Url, is_protocol
from lightning_ckpt.storage.staging import MANIFEST
from lightning_ckpt.storage.upload import Upload, start_upload

StoragePath = Path | Url
Reader = local.Reader | remote.Reader | memory.Reader


class Workspace(Protocol):
    """Where one save's files lie until they are published. Every rank has one, and only rank 0 uses the verbs."""

    id: str

    @property
    def data(self) -> StoragePath:
        """The directory of a shard checkpoint's files."""

    @property
    def file(self) -> StoragePath:
        """A checkpoint that is one file."""

    def claim(self) -> None: ...

    def sweep(self) -> None:
        """Delete what dead runs left beside the target."""

    def borrow(self, names: Iterable[str], source: StoragePath) -> None:
        """Take these files from another checkpoint's data."""

    def publish_file(self) -> None: ...

    def publish_directory(self, manifest: bytes, outdated: Iterable[str]) -> None: ...

    def close(self) -> None:
        """Delete what was not published. It never raises."""


def locate(path: str | os.PathLike[str] | Url) -> StoragePath:
    """A path is made absolute now, so that a later chdir cannot redirect a background save. Links stay links."""
    if isinstance(path, Url):
        return path
    text = (str(path) if "://" in str(path) else os.fspath(path)).removeprefix("file://")  # other libraries' URL paths
    if (squeezed := re.match(r"(\w\w+):/(?=[^/])", text)) and is_protocol(squeezed[1]):  # as Path("s3://...") leaves it
        text = text.replace(":/", "://", 1)
    return Url(text) if re.match(r"[A-Za-z][\w+.-]+(://|::)", text) else Path(text).expanduser().absolute()


def workspace(target: StoragePath, save_id: str) -> Workspace:
    return remote_publish.Workspace(target, save_id) if isinstance(target, Url) else publish.Workspace(target, save_id)


def open_file(place: StoragePath) -> Reader:
    return remote.Reader(place) if isinstance(place, Url) else local.Reader(place)


def buffered_file(place: StoragePath, body: memoryview, threads: int) -> local.DirectFile | Upload:
    """A new file of this page-aligned memory."""
    return (
        start_upload(place, len(body), threads, body)
        if isinstance(place, Url)
        else local.DirectFile(place, body, threads)
    )


def streamed_file(place: StoragePath, size: int) -> local.StreamedFile | Upload:
    """A new file of about this size."""
    return start_upload(place, size) if isinstance(place, Url) else local.StreamedFile(place)


def write_file(place: StoragePath, content: bytes) -> None:
    with streamed_file(place, len(content)) as file:
        file.write_at(0, memoryview(content))


def remove(target: StoragePath) -> None:
    remote_publish.remove(target) if isinstance(target, Url) else publish.remove(target)


def is_published(place: StoragePath) -> bool:
    """In a store, a save that is unfinished has objects under its name already."""
    return place.is_file() or (place / MANIFEST).is_file() if isinstance(place, Url) else place.exists()


def published_at(place: StoragePath) -> float:
    if isinstance(place, Url):
        return (place if place.is_file() else place / MANIFEST).modified()
    return place.stat().st_mtime_ns / 1e9


def size_of(place: StoragePath) -> int:
    """Of a file, or of all the files in a directory."""
    if isinstance(place, Url):
        return int(place.info().get("size") or 0) if place.is_file() else sum(place.sizes().values())
    return sum(file.stat().st_size for file in (place.rglob("*") if place.is_dir() else [place]) if file.is_file())


def newest_first(places: Iterable[StoragePath]) -> list[StoragePath]:
    """A store's clock counts whole seconds, so the numbers in the names settle a tie. A link follows its target."""

    def age(place: StoragePath) -> tuple[float, bool, list[int]]:
        return published_at(place), not place.is_symlink(), list(map(int, re.findall(r"\d+", place.name)))

    return sorted(filter(is_published, places), key=age, reverse=True)
