"""Azure Blob Storage, through the client of Azure's SDK that adlfs has set up.

adlfs's methods are not used, since they cannot pin a read to a version, and return before a copy has finished.
"""

import errno
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from typing_extensions import override

from lightning_ckpt.errors import RefusedError, StoreError, stalled
from lightning_ckpt.storage.remote import retries
from lightning_ckpt.storage.remote.clients import base
from lightning_ckpt.storage.remote.clients.base import Attempt, Client, Info, Parts, Snapshot, Views

_TIMEOUTS = ("timeout", "connection_timeout", "read_timeout")  # adlfs passes these options to each call.
_log = logging.getLogger("lightning_ckpt")


class AzureClient(Client):
    """Serves flat containers, and those with a hierarchical namespace, where a directory is a marked blob."""

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        timeouts = {name: fs.storage_options[name] for name in _TIMEOUTS if fs.storage_options.get(name) is not None}
        self._call_options = {"retry_total": 0, **timeouts}

    @override
    def run(self, request: Coroutine[Any, Any, Any]) -> Any:
        try:
            return super().run(request)
        except Exception as error:
            if retries.http_status(error) == 404:
                raise FileNotFoundError(errno.ENOENT, str(error).partition("\n")[0]) from error
            raise

    def call(self, method: str, key: str, *arguments: Any, **options: Any) -> Any:
        """Calls one method of the SDK's `BlobClient`."""
        container, name = self._split(key)
        name, _, version_id = name.partition("?versionid=") if self.fs.version_aware else (name, "", "")
        if version_id:
            options["version_id"] = version_id
        blob = self.fs.service_client.get_blob_client(container, name)
        return self.run(getattr(blob, method)(*arguments, **options, **self._call_options))

    @staticmethod
    def _split(key: str) -> tuple[str, str]:
        container, _, name = key.lstrip("/").partition("/")
        return container, name

    def _list(self, key: str, method: str, limit: int | None = None) -> dict[str, Any]:
        """Returns the blobs and prefixes that a method of the SDK's `ContainerClient` finds, by path from the key."""
        container, name = self._split(key)
        prefix, blobs = f"{name}/" if name else "", {}
        listing = getattr(self.fs.service_client.get_container_client(container), method)

        async def collect() -> None:
            options = {"include": ["metadata"], "results_per_page": limit, **self._call_options}
            async for blob in listing(name_starts_with=prefix, **options):
                blobs[blob.name.removeprefix(prefix)] = blob
                if len(blobs) == limit:
                    break

        with suppress(FileNotFoundError):
            self.run(collect())
        return blobs

    @override
    def info(self, key: str) -> Info:
        if self._split(key)[1]:
            with suppress(FileNotFoundError):
                return _info_of(self.call("get_blob_properties", key))
        if not self._list(key, "list_blobs", limit=1):
            raise FileNotFoundError(errno.ENOENT, "No such blob", key)
        return {"type": "directory", "size": 0}

    @override
    def modified(self, key: str) -> float:
        return float(self.call("get_blob_properties", key).last_modified.timestamp())

    @override
    def children(self, key: str) -> dict[str, Info]:
        return {name.rstrip("/"): _info_of(blob) for name, blob in self._list(key, "walk_blobs").items() if name}

    @override
    def tree(self, key: str) -> dict[str, int]:
        blobs = self._list(key, "list_blobs").items()
        return {f"{path.rstrip('/')}/" if _is_directory(blob) else path: blob.size for path, blob in blobs}

    @override
    def read(self, key: str) -> bytes:
        data: bytes = self.run(self.call("download_blob", key).readall())
        return data

    @override
    def open(self, key: str, info: Info) -> Snapshot:
        def read(start: int, end: int) -> bytes:
            download = self.call("download_blob", key, start, end - start, headers={"If-Match": f'"{info["etag"]}"'})
            base.require_version(download.properties.etag.strip('"'), info["etag"])
            data: bytes = self.run(download.readall())
            return data

        return Snapshot(info["size"], read)

    @override
    def parts(self, key: str, scratch: str, attempt: Attempt) -> Parts:
        return _BlockUpload(self, key, attempt)

    @override
    def make_directory(self, key: str) -> None:
        pass

    @override
    def copy(self, source: str, key: str) -> None:
        source_url = self.fs.service_client.get_blob_client(*self._split(source)).url
        try:
            status = self.call("start_copy_from_url", key, source_url)["copy_status"]
        except Exception as error:
            if getattr(error, "error_code", None) != "PendingCopyOperation":  # An earlier attempt has started it.
                raise
            status = "pending"
        start, limit = time.monotonic(), retries.timeout()
        while status == "pending":
            if (elapsed := time.monotonic() - start) > limit:
                raise stalled(f"Azure's copy to {key}", limit)
            time.sleep(min(0.05 + elapsed / 10, 5.0))
            status = self.call("get_blob_properties", key).copy.status
        if status != "success":
            raise OSError(f"the copy has ended with the status {status!r}")

    @override
    def delete(self, key: str) -> None:
        self.call("delete_blob", key)

    @override
    def delete_directory(self, key: str) -> None:
        for marker in (key, f"{key}/"):
            with suppress(FileNotFoundError):
                if _is_directory(properties := self.call("get_blob_properties", marker)):
                    self.call("delete_blob", marker, headers={"If-Match": properties.etag})


def _is_directory(blob: Any) -> bool:
    metadata = {name.lower(): value for name, value in (blob.get("metadata") or {}).items()}
    return blob.name.endswith("/") or "true" in (metadata.get("hdi_isfolder"), metadata.get("is_directory"))


def _info_of(blob: Any) -> Info:
    if _is_directory(blob):
        return {"type": "directory", "size": 0}
    return {"type": "file", "size": blob.size, "etag": blob.etag.strip('"')}


class _BlockUpload(Parts):
    """Stages blocks on the blob itself, which keeps its old content until their list is committed."""

    def __init__(self, client: AzureClient, key: str, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._client, self._key = client, key
        self._version_at_start: object = None

    @override
    def put(self, views: Views) -> None:
        self._attempt(partial(self._client.call, "upload_blob", self._key, b"".join(views), overwrite=True))

    @override
    def begin(self) -> None:
        with suppress(RefusedError):  # A token may allow only writing.
            self._version_at_start = self._version()

    @override
    def send(self, number: int, offset: int, views: Views) -> None:
        stage = partial(self._client.call, "stage_block", self._key, self._block_id(number))
        self._attempt(lambda: stage(base.chunks_of(views), length=base.size_of(views)))

    @override
    def join(self, sizes: list[int]) -> None:
        ids = [self._block_id(number) for number in range(1, len(sizes) + 1)]

        def check_blocks() -> None:
            _, staged = self._client.call("get_block_list", self._key, "uncommitted")
            stored = {block.id: block.size for block in staged}
            base.require_parts([stored.get(block_id) for block_id in ids], sizes)

        try:
            with suppress(RefusedError):  # Azure still commits the list only if no block is missing.
                self._attempt(check_blocks)
            self._attempt(
                partial(self._client.call, "commit_block_list", self._key, ids, metadata={"upload": self.token})
            )
        except StoreError as error:
            # Azure drops all staged blocks of a blob when anyone commits it. The outcome is then the same as if this
            # upload had come first, and had been overwritten at once.
            if retries.is_transient(error) or retries.is_refusal(error) or not self._has_been_overtaken():
                raise
            _log.warning("lightning_ckpt: another job has written %s during this save, and its file stays.", self._key)

    def _has_been_overtaken(self) -> bool:
        return self._version() not in (None, self._version_at_start)

    @override
    def discard(self) -> None:
        """Does nothing, since staged blocks cannot be deleted. Azure drops them after a week."""

    def _block_id(self, number: int) -> str:
        # All block ids of a blob must have the same length, and this is the length that adlfs uses.
        return f"{self.token}{number:016d}"

    def _version(self) -> object:
        with suppress(FileNotFoundError):
            return self._attempt(partial(self._client.call, "get_blob_properties", self._key)).etag
        return None
