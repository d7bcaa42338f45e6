"""The `Storage` for paths on a mounted filesystem."""

import os
import shutil
from pathlib import Path

from typing_extensions import override

from lightning_ckpt.storage import protocols
from lightning_ckpt.storage.local import files
from lightning_ckpt.storage.local.claims import Claim
from lightning_ckpt.storage.local.transaction import LocalTransaction, is_real_directory, replace


class LocalStorage(protocols.Storage[Path]):
    """Serves local disks and network mounts."""

    has_directories = True
    is_mounted = True
    write_advice = "Check the free space, the permissions and the memory limit."

    @override
    def transaction(self, target: Path, save_id: str) -> protocols.Transaction:
        return LocalTransaction(target, save_id)

    @override
    def open_file(self, path: Path) -> protocols.Reader:
        return files.Reader(path)

    @override
    def buffered_file(self, path: Path, body: memoryview, threads: int) -> protocols.BufferedFile:
        return files.DirectFile(path, body, threads)

    @override
    def streamed_file(self, path: Path, size: int) -> protocols.StreamedFile:
        return files.StreamedFile(path)

    @override
    def remove(self, target: Path) -> None:
        if not is_real_directory(target):
            target.unlink(missing_ok=True)
            return
        # A directory loses its name first, since deleting its files takes many steps.
        with Claim(target.parent) as hidden:
            os.rename(target, hidden)
            files.sync_directory(target.parent)

    @override
    def link(self, target: Path, link_path: Path) -> None:
        with Claim(link_path.parent) as staged:
            try:
                os.symlink(os.path.relpath(target, link_path.parent), staged)
            except OSError:  # A filesystem without links gets a copy, as it does from Lightning.
                _copy_durably(target, staged)
            replace(staged, link_path)

    @override
    def is_published(self, path: Path) -> bool:
        return path.exists()

    @override
    def published_at(self, path: Path) -> float:
        return path.stat().st_mtime_ns / 1e9

    @override
    def size_of(self, path: Path) -> int:
        entries = path.rglob("*") if path.is_dir() else [path]
        return sum(entry.stat().st_size for entry in entries if entry.is_file())

    @override
    def nearest_directory(self, directory: Path) -> Path:
        return next(path for path in (directory, *directory.parents) if path.exists())


def _copy_durably(source: Path, copy: Path) -> None:
    """Copies a file or a directory, and syncs all of it, so that no power cut can leave its name without its bytes."""
    if not source.is_dir():
        shutil.copy(source, copy)
        with open(copy, "rb") as file:
            os.fsync(file.fileno())
        return
    copy.mkdir()
    for entry in source.iterdir():
        _copy_durably(entry, copy / entry.name)
    files.sync_directory(copy)
