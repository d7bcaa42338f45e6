"""Names objects in a store, and makes requests for them, with retries."""

import fnmatch
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.storage.remote.clients import connect
from lightning_ckpt.storage.remote.clients.base import version_of
from lightning_ckpt.storage.remote.parallel import in_parallel

Result = TypeVar("Result")


class Url:
    """Names an object, or the prefix of several, and offers those methods of `Path` that we use. Nothing is cached.

    Attributes:
        text: The URL as the user gave it.
        client: The client of the store that it lies in.
        key: Its path in that store.
    """

    def __init__(self, text: str) -> None:
        try:
            self.client, key = connect(text)
        except (ImportError, ValueError) as error:
            raise CheckpointError(
                f"{text} cannot be opened: {error}. Check the protocol, and install its fsspec package, such as s3fs."
            ) from error
        except Exception as error:  # Some filesystems log in as soon as they are made.
            raise CheckpointError(
                f"{text} cannot be opened: {type(error).__name__}: {error}. Check the address and the credentials."
            ) from error
        self.text, self.key = text.rstrip("/"), str(key).rstrip("/")

    def __str__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __reduce__(self) -> tuple[type["Url"], tuple[str]]:
        # Only the text is pickled, because a client's connections cannot move to another process.
        return Url, (self.text,)

    def __truediv__(self, name: str) -> Self:
        return self._moved(lambda path: f"{path}/{name}")

    @property
    def parent(self) -> Self:
        """The prefix that this name lies under."""
        return self._moved(lambda path: path.rpartition("/")[0])

    @property
    def name(self) -> str:
        """The last part of the name."""
        return self._split_query(self.text)[0].rpartition("/")[2]

    def _split_query(self, text: str) -> tuple[str, str]:
        path, mark, query = text.partition("?") if self.client.has_queries else (text, "", "")
        return path, mark + query

    def _moved(self, move: Callable[[str], str]) -> Self:
        (text, query), (key, _) = self._split_query(self.text), self._split_query(self.key)
        url = object.__new__(type(self))
        vars(url).update(vars(self), text=move(text) + query, key=move(key) + query)
        return url

    def attempt(self, verb: str, request: Callable[[], Result], cancelled: threading.Event | None = None) -> Result:
        """Makes a request as `Retries.attempt` does. `verb` says in an error what was tried."""
        return self.client.retries.attempt(f"{verb} {self}", request, cancelled)

    def _ask(self, verb: str, method: Callable[[str], Result]) -> Result:
        return self.attempt(verb, partial(method, self.key))

    def info(self) -> dict[str, Any]:
        """Returns the store's metadata for this name, or an empty dict if the name does not exist."""
        try:
            return self._ask("look up", self.client.info)
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def is_file(self) -> bool:
        """Returns whether an object has exactly this name."""
        return self.version() is not None

    def version(self) -> object:
        """Returns a token that changes when the object is replaced, or None if no object has exactly this name."""
        return version_of(self.info())

    def is_dir(self) -> bool:
        """Returns whether this name is only a prefix of other objects."""
        info = self.info()
        return bool(info) and version_of(info) is None

    def exists(self) -> bool:
        """Returns whether this name is an object or a prefix."""
        return bool(self.info())

    def is_symlink(self) -> bool:
        """Returns False, since a store has no links."""
        return False

    def resolve(self) -> Self:
        """Returns this URL, since a store has no links."""
        return self

    def modified(self) -> float | None:
        """Returns when the object was written, in seconds since the epoch, or None if the store does not tell."""
        return self._ask("look up", self.client.modified)

    def iterdir(self) -> list[Self]:
        """Returns the names directly under this prefix, sorted."""
        try:
            return [self / name for name in sorted(self._ask("list", self.client.children))]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def glob(self, pattern: str) -> Iterator[Self]:
        """Yields the names under this prefix that match the pattern. Wildcards in the prefix are taken literally."""
        first, _, rest = pattern.partition("/")
        for child in self.iterdir():
            if fnmatch.fnmatchcase(child.name, first):
                yield from child.glob(rest) if rest else [child]

    def tree(self) -> dict[str, int]:
        """Returns the size of everything under this prefix, by relative path. Directories end in a slash."""
        try:
            return self._ask("list", self.client.tree)
        except FileNotFoundError:
            return {}

    def sizes(self) -> dict[Self, int]:
        """Returns the size of every object under this prefix from one listing, or this object's size if it has none."""
        if sizes := {self / path: size for path, size in self.tree().items() if not path.endswith("/")}:
            return sizes
        info = self.info()
        return {} if version_of(info) is None else {self: info["size"] or 0}

    def read_bytes(self) -> bytes:
        """Returns the whole object."""
        return self._ask("read", self.client.read)

    def unlink(self) -> None:
        """Deletes the object, if it is there."""
        with suppress(FileNotFoundError, NotADirectoryError):
            self._ask("delete", self.client.delete)

    def delete_tree(self, last: Collection[str] = ()) -> None:
        """Deletes everything under this prefix, and the paths in `last` only after all others."""
        paths = self.tree()
        files = {path for path in paths if not path.endswith("/")}
        for batch in (files.difference(last), files.intersection(last)):
            in_parallel(Url.unlink, [self / path for path in batch])
        for directory in sorted((path for path in paths if path.endswith("/") and path != "/"), reverse=True):
            (self / directory.rstrip("/")).delete_empty_directory()
        self.delete_empty_directory()

    def delete_empty_directory(self) -> None:
        """Deletes the directory with this name, or its marker object, unless another job is using the directory."""
        if "/" in self.key.strip("/"):  # Otherwise fsspec would delete a bucket.
            with suppress(Exception):
                self.client.delete_directory(self.key)

    def forget_listings(self) -> None:
        """Clears the listings that other clients in this process, such as ModelCheckpoint's, have cached."""
        for fs in list(getattr(type(self.client.fs), "_cache", {}).values()):
            fs.invalidate_cache()


def is_protocol(name: str) -> bool:
    """Returns whether fsspec knows a remote protocol of this name."""
    from fsspec import available_protocols

    return name != "file" and name in available_protocols()
