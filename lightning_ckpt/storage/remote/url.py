"""Names objects in a store, and makes requests for them through fsspec, with bounded retries."""

import copy
import fnmatch
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self, TypeVar

from lightning_ckpt.errors import CheckpointError, StoreError

Result = TypeVar("Result")

REQUESTS = 8  # A rank keeps this many requests in flight at once.
PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)  # These are the seconds to wait before each retry.

# Each client has its own word for what changes when an object is written again. The best of them come first.
_VERSION_FIELDS = ("generation", "ETag", "etag", "blob_id", "mtime", "LastModified", "last_modified", "created")


class Url:
    """Names an object, or the prefix of several, and offers those methods of `Path` that we use. Nothing is cached.

    Attributes:
        text: The URL as the user gave it.
        fs: The fsspec filesystem that serves it.
        key: Its path in that filesystem.
        is_s3: Whether S3's own calls, such as multipart uploads, are available.
    """

    def __init__(self, text: str) -> None:
        from fsspec.core import url_to_fs  # The writer process has no use for fsspec, so it is imported late.

        try:
            self.fs, key = url_to_fs(text, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise CheckpointError(
                f"{text} cannot be opened: {error}. Check the protocol, and install its fsspec package, such as s3fs."
            ) from error
        self.text, self.key = text.rstrip("/"), str(key).rstrip("/")
        self.is_s3 = hasattr(self.fs, "call_s3")
        if self.is_s3:
            # The retries are ours. s3fs would send a half-read part again, and botocore's draw from `random`.
            self.fs.retries, defaults = 1, {"retries": {"total_max_attempts": 1}, "max_pool_connections": 256}
            self.fs.config_kwargs = defaults | self.fs.config_kwargs

    def __str__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __truediv__(self, name: str) -> Self:
        return self._moved(lambda path: f"{path}/{name}")

    @property
    def parent(self) -> Self:
        """The prefix that this name lies under."""
        return self._moved(lambda path: path.rpartition("/")[0])

    @property
    def name(self) -> str:
        """The last part of the name."""
        return self.text.rpartition("/")[2]

    def _moved(self, move: Callable[[str], str]) -> Self:
        url = copy.copy(self)
        url.text, url.key = move(self.text), move(self.key)
        return url

    def attempt(self, verb: str, request: Callable[[], Result]) -> Result:
        """Makes a request, with retries, and returns its result.

        Raises:
            FileNotFoundError: The object is not there.
            StoreError: The store has refused, or has failed every attempt. `verb` says in it what was tried.
        """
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
            # The jitter keeps the ranks from all coming back at once.
            time.sleep(pause * secrets.SystemRandom().uniform(0.5, 1.5))

    def info(self) -> dict[str, Any]:
        """Returns what the store knows of this name, which is nothing if it does not exist."""
        try:
            return dict(self.attempt("look up", lambda: self.fs.info(self.key)))
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def is_file(self) -> bool:
        """Returns whether an object has exactly this name."""
        info = self.info()
        return info.get("type") == "file" and info.get("mimetype") != "text/html"  # HTML is a web server's listing.

    def version(self) -> object:
        """Returns a token that changes when the object is replaced, or None if no object has exactly this name."""
        info = self.info()
        if info.get("type") != "file" or info.get("mimetype") == "text/html":
            return None
        return next((info[field] for field in _VERSION_FIELDS if info.get(field)), None), info.get("size")

    def is_dir(self) -> bool:
        """Returns whether this name is only a prefix of other objects."""
        return self.exists() and not self.is_file()

    def exists(self) -> bool:
        """Returns whether this name is an object or a prefix."""
        return bool(self.info())

    def is_symlink(self) -> bool:
        """Returns False, since a store has no links."""
        return False

    def resolve(self) -> Self:
        """Returns this URL, since a store has no links."""
        return self

    def modified(self) -> float:
        """Returns when the object was written, in seconds since the epoch."""
        return float(self.attempt("look up", lambda: self.fs.modified(self.key)).timestamp())

    def iterdir(self) -> list[Self]:
        """Returns the names directly under this prefix, sorted."""
        try:
            keys = self.attempt("list", lambda: self.fs.ls(self.key, detail=False))
        except (FileNotFoundError, NotADirectoryError):
            return []
        names = {key.rstrip("/").rpartition("/")[2] for key in keys if key.rstrip("/") != self.key}
        return [self / name for name in sorted(names)]

    def glob(self, pattern: str) -> Iterator[Self]:
        """Yields the names under this prefix that match the pattern. The prefix itself is never read as one."""
        first, _, rest = pattern.partition("/")
        for child in self.iterdir():
            if fnmatch.fnmatchcase(child.name, first):
                yield from child.glob(rest) if rest else [child]

    def sizes(self) -> dict[Self, int]:
        """Returns the size of every object at or under this name."""
        found = self.attempt("list", lambda: self.fs.find(self.key, detail=True))
        names = {key.removeprefix(self.key).removeprefix("/"): info["size"] for key, info in found.items()}
        return {self / name if name else self: size for name, size in names.items()}

    def read_bytes(self) -> bytes:
        """Returns the whole object."""
        return bytes(self.attempt("read", lambda: self.fs.cat_file(self.key)))

    def unlink(self) -> None:
        """Deletes the object, if it is there."""
        with suppress(FileNotFoundError, NotADirectoryError):
            self.attempt("delete", lambda: self.fs.rm_file(self.key))

    def forget_listings(self) -> None:
        """Clears the listings that other clients in this process, such as ModelCheckpoint's, have cached."""
        for client in list(getattr(type(self.fs), "_cache", {}).values()):
            client.invalidate_cache()


def is_protocol(name: str) -> bool:
    """Returns whether fsspec knows a remote protocol of this name."""
    from fsspec import available_protocols

    return name != "file" and name in available_protocols()


def in_parallel(request: Callable[[Any], Result], items: Iterable[Any]) -> list[Result]:
    """Makes one request for each item, several at a time, and returns the results in order."""
    pool = ThreadPoolExecutor(REQUESTS, "lightning_ckpt-store")
    try:
        return list(pool.map(request, items))
    finally:
        pool.shutdown(cancel_futures=True)
