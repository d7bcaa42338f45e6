"""A directory on an SSH server, through the paramiko connection that fsspec opens."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from stat import S_ISDIR
from typing import Any

from typing_extensions import override

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.storage.remote.clients import base
from lightning_ckpt.storage.remote.clients.base import Attempt, Client, Info, Parts, Snapshot, Views
from lightning_ckpt.storage.remote.retries import is_transient

_PACKET_SIZE = 32768  # Every server takes a write of this size.


class SftpClient(Client):
    """Has one connection, which the threads use in turn. The connection is opened again if it breaks."""

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._is_broken = False

    @contextmanager
    def session(self) -> Iterator[Any]:
        """Yields paramiko's `SFTPClient` once this thread may use it."""
        with self._lock:
            if self._is_broken:
                self.fs.client.close()
                self.fs._connect()
                self._is_broken = False
            channel = self.fs.ftp.get_channel()
            channel.settimeout(base.REQUEST_SECONDS)
            try:
                yield self.fs.ftp
            except Exception as error:
                if is_transient(error) or channel.closed or not channel.get_transport().is_active():
                    self._is_broken = True
                    raise ConnectionError(f"the connection broke: {error!r}") from error
                raise

    @override
    def info(self, key: str) -> Info:
        with self.session() as sftp:
            return _info_of(sftp.stat(key or "/"))

    @override
    def modified(self, key: str) -> float:
        return float(self.info(key)["mtime"])

    @override
    def children(self, key: str) -> dict[str, Info]:
        with self.session() as sftp:
            if self.info(key)["type"] != "directory":  # Servers differ in how they refuse to list a file.
                return {}
            return {entry.filename: _info_of(entry) for entry in sftp.listdir_attr(key or "/")}

    @override
    def read(self, key: str) -> bytes:
        with self.session() as sftp, sftp.open(key, "rb") as file:
            return bytes(file.read())

    @override
    def open(self, key: str, info: Info) -> Snapshot:
        """Keeps the file open, so that the server goes on serving it after it has been replaced or deleted."""
        with self.session() as sftp:
            file = sftp.open(key, "rb")
            opened = _info_of(file.stat())

        def read(start: int, end: int) -> bytes:
            nonlocal file
            with self.session() as sftp:
                if file.sftp is not sftp:  # The connection has been opened again.
                    reopened = sftp.open(key, "rb")
                    base.require_version(_info_of(reopened.stat()), opened)
                    file = reopened
                file.seek(start)
                return bytes(file.read(end - start))

        def close() -> None:
            with self._lock, suppress(Exception):
                file.close()

        return Snapshot(opened["size"], read, close)

    @override
    def parts(self, key: str, scratch: str, attempt: Attempt) -> Parts:
        return _RenamedFile(self, key, scratch, attempt)

    @override
    def make_directory(self, key: str) -> None:
        with self.session() as sftp:
            try:
                if self.info(key)["type"] != "directory":
                    raise CheckpointError("this store cannot put a directory in place of a file. Use another name.")
            except FileNotFoundError:
                self.make_directory(posixpath.dirname(key))
                try:
                    sftp.mkdir(key)
                except OSError:
                    if not self.exists(key):  # Otherwise another rank has just made it.
                        raise

    def exists(self, key: str) -> bool:
        """Returns whether a file or a directory has this name."""
        with suppress(FileNotFoundError):
            return bool(self.info(key))
        return False

    @override
    def copy(self, source: str, key: str) -> None:
        """Copies by way of this machine, since SFTP has no request for it."""
        with self.session() as sftp, sftp.open(source, "rb") as original, sftp.open(key, "wb") as copy:
            while data := original.read(_PACKET_SIZE):
                copy.write(data)

    @override
    def delete(self, key: str) -> None:
        with self.session() as sftp:
            sftp.remove(key)

    @override
    def delete_directory(self, key: str) -> None:
        with self.session() as sftp:
            sftp.rmdir(key)


def _info_of(stat: Any) -> Info:
    return {"type": "directory" if S_ISDIR(stat.st_mode) else "file", "size": stat.st_size, "mtime": stat.st_mtime}


class _RenamedFile(Parts):
    """Writes the parts into a file at the scratch key, and renames that."""

    def __init__(self, client: SftpClient, key: str, scratch: str, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._client, self._key, self._scratch = client, key, scratch
        self._has_scratch = False

    @override
    def put(self, views: Views) -> None:
        self.begin()
        self.send(1, 0, views)
        self.join([base.size_of(views)])

    @override
    def begin(self) -> None:
        def create() -> None:
            with self._client.session() as sftp:
                self._client.make_directory(posixpath.dirname(self._scratch))
                sftp.open(self._scratch, "wb").close()

        self._has_scratch = True
        self._attempt(create)

    @override
    def send(self, number: int, offset: int, views: Views) -> None:
        packets = [view[start : start + _PACKET_SIZE] for view in views for start in range(0, len(view), _PACKET_SIZE)]

        def write() -> None:
            with self._client.session() as sftp, sftp.open(self._scratch, "r+b") as file:
                file.seek(offset)
                for count, packet in enumerate(packets, start=1):
                    # paramiko reports the failures of pipelined writes only at the next write that is not.
                    file.set_pipelined(count < len(packets))
                    file.write(bytes(packet))

        self._attempt(write)

    @override
    def join(self, sizes: list[int]) -> None:
        self._attempt(partial(self._prepare, sum(sizes)))
        is_retry = False

        def rename() -> None:
            nonlocal is_retry
            with self._client.session() as sftp:
                if is_retry and not self._client.exists(self._scratch):  # Only the answer was lost.
                    return
                is_retry = True
                sftp.posix_rename(self._scratch, self._key)

        self._attempt(rename)
        self._has_scratch = False

    def _prepare(self, size: int) -> None:
        with self._client.session() as sftp:
            new = self._client.info(self._scratch)
            base.require_parts([new["size"]], [size])
            self._client.make_directory(posixpath.dirname(self._key))
            with suppress(FileNotFoundError):
                old = self._client.info(self._key)
                if old["type"] == "directory":
                    raise CheckpointError("this store cannot put a file in place of a directory. Use another name.")
                # Readers tell two versions of the same size apart only by their modification times, which SFTP gives in
                # whole seconds. So the new file must get a later time than the old file.
                if 0 <= old["mtime"] - new["mtime"] < 60:
                    with suppress(PermissionError):
                        sftp.utime(self._scratch, (old["mtime"] + 1,) * 2)

    @override
    def discard(self) -> None:
        if self._has_scratch:
            with suppress(FileNotFoundError):
                self._attempt(partial(self._client.delete, self._scratch))
            self._has_scratch = False
