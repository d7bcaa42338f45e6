"""Google Cloud Storage, through gcsfs."""

import inspect
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar
from urllib.parse import quote

from typing_extensions import override

from lightning_ckpt.errors import RefusedError
from lightning_ckpt.storage.remote.clients import base
from lightning_ckpt.storage.remote.clients.base import Attempt, Client, Info, Parts, Snapshot, Views
from lightning_ckpt.storage.remote.parallel import in_parallel

_MOST_SOURCES = 32  # GCS composes at most this many objects in one request.


class GcsClient(Client):
    """Calls the JSON API through gcsfs. A zonal bucket lacks that API, and gets the generic `Client` behaviour."""

    _options: ClassVar[dict[str, Any]] = {"use_listings_cache": False}

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        # This strips the decorator that adds gcsfs's retries. They draw from `random`, and would resend a part whose
        # body has been half consumed.
        fs._request = partial(inspect.unwrap(type(fs)._request), fs)

    def _is_zonal(self, key: str) -> bool:
        return hasattr(self.fs, "_is_zonal_bucket") and self.run(self.fs._is_zonal_bucket(key.partition("/")[0]))

    @override
    def tree(self, key: str) -> dict[str, int]:
        try:
            return base.sizes_under(key, self.fs.find(key, detail=True))
        except FileNotFoundError:
            return {}

    @override
    def open(self, key: str, info: Info) -> Snapshot:
        if self._is_zonal(key):
            return super().open(key, info)
        generation = str(info["generation"])

        def read(start: int, end: int) -> bytes:
            span = {"Range": f"bytes={start}-{end - 1}"}
            headers, data = self.run(self.fs._call("GET", self.fs.url(key), headers=span, ifGenerationMatch=generation))
            # An emulator neither heeds the condition nor names the generation that it has sent.
            base.require_version(headers.get("x-goog-generation") or str(self.info(key).get("generation")), generation)
            return bytes(data)

        return Snapshot(info["size"], read)

    @override
    def parts(self, key: str, scratch: str, attempt: Attempt) -> Parts | None:
        return None if attempt(partial(self._is_zonal, key)) else _CompositeUpload(self, key, scratch, attempt)

    def put(self, key: str, views: Views) -> None:
        """Writes an object in one request, and checks it as gcsfs's `consistency` option asks."""
        from gcsfs.checkers import get_consistency_checker

        if not base.size_of(views):  # Not every server takes a request without a body.
            self.fs.pipe_file(key, b"")
            return
        bucket, _, name = key.partition("/")
        address = f"{self.fs.base.removesuffix('/storage/v1/')}/upload/storage/v1/b/{quote(bucket)}/o"
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(base.size_of(views))}
        options = {"uploadType": "media", "name": name, "headers": headers, "json_out": True}
        answer = self.run(self.fs._call("POST", address, data=base.chunks_of(views), **options))
        checker = get_consistency_checker(self.fs.consistency)
        for view in views:
            checker.update(view)
        checker.validate_json_response(answer)

    @override
    def make_directory(self, key: str) -> None:
        pass

    @override
    def move(self, source: str, key: str) -> None:
        self.fs.mv_file(source, key)


class _CompositeUpload(Parts):
    """Sends each part as an object under the scratch key, and composes them, since GCS's own uploads are serial."""

    def __init__(self, client: GcsClient, key: str, scratch: str, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._client, self._key, self._scratch = client, key, scratch
        self._names: list[str] = []  # These may exist under the scratch key.

    @override
    def put(self, views: Views) -> None:
        self._attempt(partial(self._client.put, self._key, views))

    @override
    def send(self, number: int, offset: int, views: Views) -> None:
        self._names.append(str(number))
        self._attempt(partial(self._client.put, f"{self._scratch}/{number}", views))

    @override
    def join(self, sizes: list[int]) -> None:
        names = [str(number) for number in range(1, len(sizes) + 1)]
        with suppress(
            RefusedError
        ):  # Listing is a permission of its own. GCS still composes only if no part is missing.
            self._attempt(lambda: base.require_parts(list(map(self._client.tree(self._scratch).get, names)), sizes))
        while len(names) > _MOST_SOURCES:
            groups = [names[first : first + _MOST_SOURCES] for first in range(0, len(names), _MOST_SOURCES)]
            names = in_parallel(self._compose_group, groups)
        self._compose(self._key, names)

    def _compose_group(self, names: list[str]) -> str:
        self._names.append(name := f"{names[0]}-on")
        self._compose(f"{self._scratch}/{name}", names)
        return name

    def _compose(self, key: str, names: list[str]) -> None:
        sources = [f"{self._scratch}/{name}" for name in names]
        self._attempt(lambda: self._client.run(self._client.fs._merge(key, sources)))

    @override
    def discard(self) -> None:
        if self._names:
            in_parallel(self._delete, self._names)
            with suppress(OSError):  # A bucket with a hierarchical namespace has made a folder for them.
                self._client.delete_directory(self._scratch)
            self._names = []

    def _delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._attempt(partial(self._client.delete, f"{self._scratch}/{name}"))
