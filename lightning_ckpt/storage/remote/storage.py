"""The `Storage` for URLs."""

from typing_extensions import override

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.storage import protocols
from lightning_ckpt.storage.names import MANIFEST
from lightning_ckpt.storage.remote import transaction
from lightning_ckpt.storage.remote.reader import Reader
from lightning_ckpt.storage.remote.upload import start_upload
from lightning_ckpt.storage.remote.url import Url


class RemoteStorage(protocols.Storage[Url]):
    """Serves every filesystem that fsspec knows."""

    has_directories = False
    is_mounted = False
    write_advice = "Check the bucket's name, the permissions and the memory limit."

    @override
    def abilities(self, directory: Url) -> protocols.Abilities:
        return protocols.Abilities()  # Every store gets the same transaction, which relies on no ability.

    @override
    def transaction(self, target: Url, save_id: str, abilities: protocols.Abilities) -> protocols.Transaction:
        return transaction.RemoteTransaction(target, save_id)

    @override
    def open_file(self, path: Url) -> protocols.Reader:
        return Reader(path)

    @override
    def buffered_file(self, path: Url, body: memoryview, threads: int) -> protocols.BufferedFile:
        return start_upload(path, len(body), threads, body)

    @override
    def streamed_file(self, path: Url, size: int) -> protocols.StreamedFile:
        return start_upload(path, size)

    @override
    def remove(self, target: Url) -> None:
        transaction.remove(target)

    @override
    def link(self, target: Url, link_path: Url) -> None:
        raise CheckpointError(f"{link_path} cannot be a link, since a store has none. Use save_last=True.")

    @override
    def is_published(self, path: Url) -> bool:
        # A save that is unfinished has objects under its name already, so it is not enough that the name exists.
        return path.is_file() or (path / MANIFEST).is_file()

    @override
    def is_unfinished(self, path: Url) -> bool:
        return not self.is_published(path) and transaction.is_claimed(path)

    @override
    def readable(self, path: Url) -> Url:
        return path  # One request replaces an object, so there is never a spare.

    @override
    def manifest_of(self, checkpoint: Url) -> Url:
        return checkpoint / MANIFEST

    @override
    def version_of(self, path: Url) -> object:
        return path.version() or (MANIFEST, (path / MANIFEST).version())

    @override
    def published_at(self, path: Url) -> float:
        # Where a store keeps no times, all checkpoints tie, and the numbers in their names decide.
        return (path if path.is_file() else path / MANIFEST).modified() or 0.0

    @override
    def size_of(self, path: Url) -> int:
        return int(path.info().get("size") or 0) if path.is_file() else sum(path.sizes().values())

    @override
    def sizes_in(self, directory: Url) -> dict[str, int]:
        return {url.name: size for url, size in directory.sizes().items()}

    @override
    def nearest_directory(self, directory: Url) -> Url:
        return directory
