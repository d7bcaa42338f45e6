"""The `Storage` for paths on a mounted filesystem."""

import errno
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from typing_extensions import override

from lightning_ckpt.storage import protocols
from lightning_ckpt.storage.local import files, spares
from lightning_ckpt.storage.local.abilities import abilities_of
from lightning_ckpt.storage.local.claims import Claim
from lightning_ckpt.storage.local.in_place import InPlaceTransaction, remove_directory
from lightning_ckpt.storage.local.renaming import RenamingTransaction, replace
from lightning_ckpt.storage.names import SAVE_ID, new_id

# From this many files on, their sizes are looked up in parallel, since each look-up may be a network request.
_MANY_FILES = 64
_STAT_THREADS = 16


class LocalStorage(protocols.Storage[Path]):
    """Serves local disks, network mounts and mounted buckets."""

    has_directories = True
    is_mounted = True
    write_advice = "Check the free space, the permissions and the memory limit."

    @override
    def abilities(self, directory: Path) -> protocols.Abilities:
        return abilities_of(directory)

    @override
    def transaction(self, target: Path, save_id: str, abilities: protocols.Abilities) -> protocols.Transaction:
        can_rename = abilities.renames_files and abilities.renames_directories
        return (RenamingTransaction if can_rename else InPlaceTransaction)(target, save_id, abilities)

    @override
    def open_file(self, path: Path) -> protocols.Reader:
        return files.Reader(path)

    @override
    def buffered_file(self, path: Path, body: memoryview, threads: int) -> protocols.BufferedFile:
        if isinstance(path, files.SequentialPath):
            return files.SequentialFile(path, body)
        return files.DirectFile(path, body, threads)

    @override
    def streamed_file(self, path: Path, size: int) -> protocols.StreamedFile:
        return files.SequentialFile(path) if isinstance(path, files.SequentialPath) else files.StreamedFile(path)

    @override
    def remove(self, target: Path) -> None:
        spares.discard_spares(target)
        if not files.is_real_directory(target):
            target.unlink(missing_ok=True)
            return
        abilities = protocols.Abilities()
        with suppress(OSError):  # A full disk must not stop a deletion.
            abilities = abilities_of(target.parent)
        if not abilities.deletes:
            raise PermissionError("its mount cannot delete")
        with suppress(FileNotFoundError):  # Another job may be deleting it too.
            if not (abilities.renames_directories and _hide_and_remove(target)):
                remove_directory(target)

    @override
    def link(self, target: Path, link_path: Path) -> None:
        abilities = abilities_of(link_path.parent)
        if abilities.renames_files:
            with Claim(link_path.parent) as staged:
                with suppress(OSError):
                    os.symlink(os.path.relpath(target, link_path.parent), staged)
                if staged.is_symlink():
                    if not abilities.renames_directories and files.is_real_directory(link_path):
                        remove_directory(link_path)
                    replace(staged, link_path)
                    return
        self._copy(target, link_path, abilities)  # A mount without links gets a copy, as it does from Lightning.

    def _copy(self, source: Path, copy: Path, abilities: protocols.Abilities) -> None:
        """Publishes a copy of a checkpoint as a save would. Shards keep the id that their manifest names."""
        save_id = spares.committed_id(source)
        if save_id is not None and save_id == spares.committed_id(copy):
            return
        with closing(self.transaction(copy, save_id or new_id(), abilities)) as transaction:
            if save_id is not None:
                transaction.claim(is_directory=True)
                transaction.borrow(self.sizes_in(source / save_id), source / save_id)
                outdated = filter(SAVE_ID.fullmatch, os.listdir(copy)) if files.is_real_directory(copy) else ()
                transaction.publish_directory(spares.manifest_of(source).read_bytes(), outdated)
            elif source.is_dir():
                files.copy_durably(source, Path(str(transaction.claim_plain_directory())))
                transaction.publish_plain_directory()
            else:
                transaction.claim(is_directory=False)
                files.copy_durably(source, Path(str(transaction.file)))
                transaction.publish_file()

    @override
    def is_published(self, path: Path) -> bool:
        source = spares.readable(path)
        return source.exists() and not spares.is_unfinished(source)

    @override
    def is_unfinished(self, path: Path) -> bool:
        return spares.is_unfinished(path)

    @override
    def readable(self, path: Path) -> Path:
        files.look_afresh(path)
        if path.is_symlink() and not path.exists():
            files.look_afresh(Path(os.path.realpath(path)))
        return spares.readable(path)

    @override
    def manifest_of(self, checkpoint: Path) -> Path:
        return spares.manifest_of(checkpoint)

    @override
    def version_of(self, path: Path) -> object:
        try:
            source = Path(os.path.realpath(self.readable(path)))
            if not source.is_dir():
                status = source.stat()
                return source, status.st_ino, status.st_size, status.st_mtime_ns
            manifest = spares.manifest_of(source)
            return manifest, manifest.read_bytes()
        except OSError:
            return None

    @override
    def published_at(self, path: Path) -> float:
        return spares.readable(path).stat().st_mtime_ns / 1e9

    @override
    def size_of(self, path: Path) -> int:
        source = spares.readable(path)
        if not source.is_dir():
            return _size(source) or 0
        return sum(_size(Path(parent, name)) or 0 for parent, _, names in os.walk(source) for name in names)

    @override
    def sizes_in(self, directory: Path) -> dict[str, int]:
        try:
            paths = list(directory.iterdir())
        except FileNotFoundError:
            return {}
        sizes: Iterable[int | None] = map(_size, paths)
        if len(paths) >= _MANY_FILES:
            # Python refuses a pool once the program has ended, and the sizes are then asked for in turn.
            with suppress(RuntimeError), ThreadPoolExecutor(_STAT_THREADS, "lightning_ckpt-stat") as pool:
                sizes = list(pool.map(_size, paths))
        return {path.name: size for path, size in zip(paths, sizes, strict=True) if size is not None}

    @override
    def nearest_directory(self, directory: Path) -> Path:
        return next(path for path in (directory, *directory.parents) if path.exists())


def _hide_and_remove(directory: Path) -> bool:
    """Renames a directory to a hidden name, and then deletes it. Returns False if it cannot be renamed."""
    with Claim(directory.parent, is_optional=True) as hidden:
        try:
            os.rename(directory, hidden)
        except OSError as error:
            if error.errno == errno.EXDEV:  # It has come with a container's image.
                return False
            raise
        files.sync_directory(directory.parent)
    return True


def _size(file: Path) -> int | None:
    """Returns None for a file that is gone, since a live run deletes some at any moment."""
    try:
        return file.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return None
