"""Objects in a store, through fsspec: names, listings and ranged reads, with bounded retries."""

import bisect
import copy
import errno
import fnmatch
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self, TypeVar

from lightning_ckpt.errors import CheckpointError, StoreError

Result = TypeVar("Result")

REQUESTS = 8  # in flight at once
PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)  # seconds, before each retry
_NEARBY = 4096  # bytes. Fetching a gap of this size costs less than another request


class Url:
    """An object, or the prefix of several, with those methods of `Path` that we use. Nothing is cached."""

    def __init__(self, text: str) -> None:
        from fsspec.core import url_to_fs  # here, since the writer process has no use for it

        try:
            self.fs, key = url_to_fs(text, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise CheckpointError(
                f"{text} cannot be opened: {error}. Check the protocol, and install its fsspec package, such as s3fs."
            ) from error
        self._text, self.key = text.rstrip("/"), str(key).rstrip("/")
        self.is_s3 = hasattr(self.fs, "call_s3")
        if self.is_s3:
            # The retries are ours. s3fs would send a half-read part again, and botocore's draw from `random`.
            self.fs.retries, defaults = 1, {"retries": {"total_max_attempts": 1}, "max_pool_connections": 256}
            self.fs.config_kwargs = defaults | self.fs.config_kwargs

    def __str__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __truediv__(self, name: str) -> Self:
        return self._moved(lambda path: f"{path}/{name}")

    @property
    def parent(self) -> Self:
        return self._moved(lambda path: path.rpartition("/")[0])

    @property
    def name(self) -> str:
        return self._text.rpartition("/")[2]

    def _moved(self, move: Callable[[str], str]) -> Self:
        url = copy.copy(self)
        url._text, url.key = move(self._text), move(self.key)
        return url

    def attempt(self, verb: str, request: Callable[[], Result]) -> Result:
        """Make a request, again and again if need be. What is not there raises FileNotFoundError."""
        pauses = iter(PAUSES)
        while True:
            try:
                return request()
            except (FileNotFoundError, NotADirectoryError, StoreError):
                raise
            except Exception as error:
                is_final = isinstance(error, PermissionError | NotImplementedError) or "Credentials" in repr(error)
                if is_final or (pause := next(pauses, None)) is None:
                    raise StoreError(
                        f"The store failed to {verb} {self}{'' if is_final else f' in {len(PAUSES) + 1} attempts'} "
                        f"({type(error).__name__}: {' '.join(str(error).split())}). Nothing in it has been lost. "
                        "Check the network, the endpoint and the credentials."
                    ) from error
            time.sleep(pause * secrets.SystemRandom().uniform(0.5, 1.5))  # so that the ranks do not come back at once

    def info(self) -> dict[str, Any]:
        try:
            return dict(self.attempt("look up", lambda: self.fs.info(self.key)))
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def is_file(self) -> bool:
        info = self.info()
        return info.get("type") == "file" and info.get("mimetype") != "text/html"  # a web server's listing

    def is_dir(self) -> bool:
        return self.exists() and not self.is_file()

    def exists(self) -> bool:
        return bool(self.info())

    def is_symlink(self) -> bool:
        return False

    def resolve(self) -> Self:
        return self

    def modified(self) -> float:
        return float(self.attempt("look up", lambda: self.fs.modified(self.key)).timestamp())

    def iterdir(self) -> list[Self]:
        try:
            keys = self.attempt("list", lambda: self.fs.ls(self.key, detail=False))
        except (FileNotFoundError, NotADirectoryError):
            return []
        names = {key.rstrip("/").rpartition("/")[2] for key in keys if key.rstrip("/") != self.key}
        return [self / name for name in sorted(names)]

    def glob(self, pattern: str) -> Iterator[Self]:
        first, _, rest = pattern.partition("/")
        for child in (child for child in self.iterdir() if fnmatch.fnmatchcase(child.name, first)):
            yield from child.glob(rest) if rest else [child]

    def sizes(self) -> dict[Self, int]:
        """Of every object at or under this name."""
        found = self.attempt("list", lambda: self.fs.find(self.key, detail=True))
        names = {key.removeprefix(self.key).removeprefix("/"): info["size"] for key, info in found.items()}
        return {self / name if name else self: size for name, size in names.items()}

    def read_bytes(self) -> bytes:
        return bytes(self.attempt("read", lambda: self.fs.cat_file(self.key)))

    def unlink(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            self.attempt("delete", lambda: self.fs.rm_file(self.key))

    def forget_listings(self) -> None:
        """Other clients in this process, such as ModelCheckpoint's, cache them."""
        for client in list(getattr(type(self.fs), "_cache", {}).values()):
            client.invalidate_cache()


def is_protocol(name: str) -> bool:
    from fsspec import available_protocols

    return name != "file" and name in available_protocols()


def in_parallel(request: Callable[[Any], Result], items: Iterable[Any]) -> list[Result]:
    pool = ThreadPoolExecutor(REQUESTS, "lightning_ckpt-store")
    try:
        return list(pool.map(request, items))
    finally:
        pool.shutdown(cancel_futures=True)


class Reader:
    """An object that several threads may read at once, each range by a request of its own."""

    is_remote = True

    def __init__(self, url: Url) -> None:
        if not (info := url.info()):
            raise FileNotFoundError(errno.ENOENT, "No such object", str(url))
        self._url = url
        self._failure: StoreError | None = None
        self._fetched: list[tuple[int, bytes]] = []  # by rising offset
        if info.get("size") is None:  # a web server need not say
            self._fetched = [(0, url.read_bytes())]
        self.size: int = len(self._fetched[0][1]) if self._fetched else info["size"]

    def prefetch(self, offsets: Iterable[int]) -> None:
        """Small reads will follow at these rising offsets."""
        spans: list[list[int]] = []
        for offset in (offset for offset in offsets if 0 <= offset < self.size and not self._fetched):
            if not spans or offset > spans[-1][1] + _NEARBY:
                spans.append([offset, offset])
            spans[-1][1] = min(self.size, offset + 1024)
        fetched = in_parallel(lambda span: (span[0], self._fetch(*span)), spans)
        self._fetched = self._fetched or fetched

    def read(self, offset: int, size: int) -> bytes:
        end, fetched = min(offset + size, self.size), self._fetched
        if at := bisect.bisect_right(fetched, offset, key=lambda span: span[0]):
            start, data = fetched[at - 1]
            if end <= start + len(data):
                return data[offset - start : end - start]
        return self._fetch(offset, end) if offset < end else b""

    def read_into(self, offset: int, view: memoryview) -> int:
        data = self.read(offset, len(view))
        view[: len(data)] = data
        return len(data)

    def _fetch(self, start: int, end: int) -> bytes:
        def request() -> bytes:
            data: bytes = self._url.fs.cat_file(self._url.key, start=start, end=end)
            if len(data) == self.size != end - start:  # a server that knows no ranges
                self._fetched, data = [(0, data)], data[start:end]
            if len(data) != end - start:
                raise OSError(f"it sent {len(data)} bytes of {end - start}")
            return data

        if self._failure is None:
            try:
                return self._url.attempt("read", request)
            except StoreError as error:
                self._failure = error
            except FileNotFoundError:
                self._failure = StoreError(f"{self._url} was deleted while it was being read. Name another checkpoint.")
        raise self._failure

    def close(self) -> None:
        """Zip parsers take a failed read for damage, which would make a resume fall back to an older checkpoint."""
        if self._failure is not None:
            raise self._failure
