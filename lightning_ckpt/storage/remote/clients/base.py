"""The operations that we need from a store, with an implementation that works on any fsspec filesystem.

Each method of a `Client` makes a single attempt, and its caller retries. Any thread may call the methods. A key is
always literal text, so nothing here uses the methods of fsspec that expand globs, such as `rm` and `copy`.
"""

import glob
import shutil
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from lightning_ckpt.errors import ReplacedError
from lightning_ckpt.storage.names import new_id
from lightning_ckpt.storage.remote.retries import Retries, is_refusal

Info = dict[str, Any]  # What fsspec's `info` returns. It has at least a "type" and a "size".
Views = list[memoryview]  # The bytes of one request, which need not lie side by side in memory.

REQUEST_SECONDS = 300.0  # The time limit of one request. No other timeout fires if the peer merely stops reading.
_CHUNK_SIZE = 1 << 20  # An HTTP client copies what it is handed, so it gets a request's body in pieces of this size.
# The fields of `Info` that change when an object is written again. Clients differ in which they have, and the most
# reliable come first.
_VERSION_FIELDS = (
    *("generation", "ETag", "etag", "blob_id", "xet_hash"),
    *("mtime", "LastModified", "last_modified", "Last-Modified", "modify", "created"),
)


class Snapshot(NamedTuple):
    """One version of an object, open for reading.

    Attributes:
        size: Its size in bytes, or None if a web server does not tell it.
        read: Takes a start and an end, and returns those bytes of this version. It raises rather than read another
            version.
        close: Lets go of what the store keeps open for it. It never raises.
    """

    size: int | None
    read: Callable[[int, int], bytes]
    close: Callable[[], None] = lambda: None


class Attempt(Protocol):
    """Makes one request with retries."""

    def __call__(self, request: Callable[[], Any], /) -> Any:
        """Returns what the request returns."""


class Parts(ABC):
    """An object that is sent in numbered parts, several at once, and that appears only when they are joined.

    Unlike the methods of a `Client`, these methods retry each of their requests, by way of `attempt`.

    Attributes:
        token: Sets this upload apart from any other to the same key.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self.token = attempt, new_id()

    @abstractmethod
    def put(self, views: Views) -> None:
        """Writes a small object in one step. The other methods are then not needed."""

    def begin(self) -> None:  # noqa: B027
        """Prepares for the first part."""

    @abstractmethod
    def send(self, number: int, offset: int, views: Views) -> None:
        """Sends one part. The numbers start at 1."""

    @abstractmethod
    def join(self, sizes: list[int]) -> None:
        """Makes sure that the store holds parts of exactly these sizes, and then makes them the object."""

    @abstractmethod
    def discard(self) -> None:
        """Deletes what the store holds besides the object. It may be called again, and after `join`."""


class Client:
    """Works with any fsspec filesystem. Subclasses add faster or safer operations for particular stores.

    Attributes:
        fs: Our own instance of the filesystem, which Lightning and the user's code never see.
        retries: Makes this store's requests.
    """

    has_queries: ClassVar[bool] = False  # Whether a "?" ends a name, and starts a query such as a signature.
    # Extra options for our instance of the filesystem. Only subclasses set any, since some filesystems pass unknown
    # options on to their library.
    _options: ClassVar[dict[str, Any]] = {}

    def __init__(self, fs: Any) -> None:
        self.fs, self.retries = fs, Retries()
        # A filesystem that is not asynchronous may have one connection, which only one thread may use at a time.
        self._lock: AbstractContextManager[object] = nullcontext() if fs.async_impl else threading.RLock()

    @classmethod
    def like(cls, shared: Any) -> Self:
        """Returns a client on a new filesystem instance that has the same configuration as `shared`."""
        return cls(
            type(shared)(*shared.storage_args, **shared.storage_options | cls._options, skip_instance_cache=True)
        )

    @contextmanager
    def turn(self) -> Iterator[Any]:
        """Yields the filesystem once this thread may use it, with nothing in its cache of listings."""
        with self._lock:
            self.fs.invalidate_cache()
            yield self.fs

    def info(self, key: str) -> Info:
        """Returns what the store knows of an object or a directory."""
        with self.turn() as fs:
            return dict(fs.info(key))

    def modified(self, key: str) -> float | None:
        """Returns when an object was written, in seconds since the epoch, or None if the store does not tell."""
        with self.turn() as fs, suppress(NotImplementedError):
            return float(fs.modified(key).timestamp())
        mtime = self.info(key).get("mtime")
        return float(mtime) if isinstance(mtime, int | float) else None

    def children(self, key: str) -> dict[str, Info]:
        """Returns what lies directly under a key, by name."""
        with self.turn() as fs:
            entries = {entry["name"].rstrip("/"): entry for entry in fs.ls(key, detail=True)}
        return {path.rpartition("/")[2]: entry for path, entry in entries.items() if path.strip("/") != key.strip("/")}

    def tree(self, key: str) -> dict[str, int]:
        """Returns the size of everything under a key, by its path from there. A directory's path ends in a slash.

        fsspec's own `find` would take a directory that it fails to list for an empty one.
        """
        try:
            children = self.children(key)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        sizes = {}
        for name, entry in children.items():
            if entry["type"] == "directory":
                sizes[f"{name}/"] = 0
                sizes.update({f"{name}/{path}": size for path, size in self.tree(f"{key}/{name}").items()})
            else:
                sizes[name] = entry["size"] or 0
        return sizes

    def read(self, key: str) -> bytes:
        """Returns a whole object."""
        with self.turn() as fs:
            return bytes(fs.cat_file(key))

    def open(self, key: str, info: Info) -> Snapshot:
        """Opens the version that `info` describes.

        Not every store can pin a read to a version, so the object's version is looked up again after each read.
        """
        from fsspec import AbstractFileSystem

        # fsspec's default opens a file, which would read megabytes ahead of every range.
        opens_a_file = not self.fs.async_impl and type(self.fs).cat_file is AbstractFileSystem.cat_file
        options = {"cache_type": "none"} if opens_a_file else {}

        def read(start: int, end: int) -> bytes:
            with self.turn() as fs:
                data: bytes = fs.cat_file(key, start=start, end=end, **options)
            require_version(version_of(self.info(key)), version_of(info))
            return data

        return Snapshot(info.get("size"), read)

    def parts(self, key: str, scratch: str, attempt: Attempt) -> Parts | None:
        """Returns an upload in parts, or None if this store takes only a stream. It may use the key `scratch`."""
        return None

    def make_directory(self, key: str) -> None:
        """Makes a directory and its parents, if the store needs them before an object can be written there."""
        with self.turn() as fs:
            fs.makedirs(key, exist_ok=True)

    def copy(self, source: str, key: str) -> None:
        """Copies an object, and returns when the copy is whole."""
        with self.turn() as fs:
            try:
                fs.cp_file(source, key)
            except NotImplementedError:
                _copy_through_this_machine(fs, source, key)

    def move(self, source: str, key: str) -> None:
        """Gives an object another name, in one step if the store can rename."""
        from fsspec import AbstractFileSystem

        # fsspec's default `mv` copies and deletes too, but it would expand globs in both names.
        if type(self.fs).mv is AbstractFileSystem.mv:
            self.copy(source, key)
            try:
                self.delete(source)
            except Exception as error:
                # If the store only refuses to delete the source, the object has still arrived.
                if not is_refusal(error):
                    raise
            return
        with self.turn() as fs:
            fs.mv(source, key)

    def delete(self, key: str) -> None:
        """Deletes an object."""
        with self.turn() as fs:
            try:
                fs.rm_file(key)
            except NotImplementedError:
                if glob.has_magic(key):
                    raise
                fs.rm(key)

    def delete_directory(self, key: str) -> None:
        """Deletes an empty directory, or the object that marks one."""
        with self.turn() as fs:
            fs.rmdir(key)

    def abort_uploads(self, key: str, before: float) -> None:
        """Aborts the uploads at or under a key that began before this time.

        Only stores whose unfinished uploads do not show in a listing need this.
        """

    def run(self, request: Coroutine[Any, Any, Any]) -> Any:
        """Runs a request on the event loop of an asynchronous filesystem, and returns its result."""
        from fsspec.asyn import sync

        return sync(self.fs.loop, lambda: request, timeout=REQUEST_SECONDS)


def _copy_through_this_machine(fs: Any, source: str, key: str) -> None:
    from fsspec.spec import AbstractBufferedFile

    with fs.open(source, "rb") as original, fs.open(key, "wb") as copy:
        try:
            shutil.copyfileobj(original, copy, _CHUNK_SIZE)
        except BaseException:
            # Closing the file would replace the old object with the partial copy.
            if isinstance(copy, AbstractBufferedFile):
                copy.closed = True
                with suppress(Exception):
                    copy.discard()
            raise


def version_of(info: Info) -> object:
    """Returns a token that changes when the object is replaced, or None if this is no object."""
    if info.get("type") != "file":
        return None
    return next((info[field] for field in _VERSION_FIELDS if info.get(field)), None), info.get("size")


def require_version(found: object, opened: object) -> None:
    """Raises if a read has found another version than was opened. `Reader` adds the object's name to the error."""
    if found != opened:
        raise ReplacedError(f"found version {found} in place of {opened}")


def require_parts(stored: list[int | None], sent: list[int]) -> None:
    """Raises unless the store holds each part with the size that was sent. None stands for one that is missing."""
    for number, (stored_size, sent_size) in enumerate(zip(stored, sent, strict=True), start=1):
        if stored_size != sent_size:
            state = "is missing" if stored_size is None else f"has {stored_size} bytes in place of {sent_size}"
            raise OSError(f"part {number} of {len(sent)} {state}")


def sizes_under(key: str, found: dict[str, Info]) -> dict[str, int]:
    """Turns what an object store's `find` returns into what `Client.tree` returns."""
    prefix = f"{key}/"
    return {path.removeprefix(prefix) or "/": info["size"] for path, info in found.items() if path.startswith(prefix)}


def size_of(views: Views) -> int:
    """Returns the number of bytes in a request's body."""
    return sum(map(len, views))


async def chunks_of(views: Views) -> AsyncIterator[memoryview]:
    """Yields a request's body to an asynchronous HTTP client, without copying it."""
    for view in views:
        for start in range(0, len(view), _CHUNK_SIZE):
            yield view[start : start + _CHUNK_SIZE]
