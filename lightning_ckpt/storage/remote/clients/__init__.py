"""One client for each kind of store. A client wraps an fsspec filesystem, so users' fsspec configuration applies."""

import re
import weakref
from typing import Any

from lightning_ckpt.storage.remote.clients.azure import AzureClient
from lightning_ckpt.storage.remote.clients.base import Client
from lightning_ckpt.storage.remote.clients.gcs import GcsClient
from lightning_ckpt.storage.remote.clients.hub import HubClient
from lightning_ckpt.storage.remote.clients.memory import MemoryClient
from lightning_ckpt.storage.remote.clients.s3 import S3Client
from lightning_ckpt.storage.remote.clients.sftp import SftpClient
from lightning_ckpt.storage.remote.clients.web import WebClient

_CLIENT_BY_FILESYSTEM: dict[str, type[Client]] = {
    "AzureBlobFileSystem": AzureClient,
    "GCSFileSystem": GcsClient,
    "HTTPFileSystem": WebClient,
    "HfFileSystem": HubClient,
    "MemoryFileSystem": MemoryClient,
    "S3FileSystem": S3Client,
    "SFTPFileSystem": SftpClient,
}
# A local cache would serve a checkpoint that has since been replaced, so we go straight to the store behind it.
_CACHES = re.compile(r"^((simplecache|filecache|blockcache|cached)::)+(?=\w+://)")
# In these URLs, fsspec would take a "?" in a name for the start of a query. The only real query is `?versionid=`.
_ORIGIN_AND_NAME = re.compile(r"((?:sftp|ssh|abfs|abfss|az)://[^/]+/)(.*)", re.DOTALL)

# fsspec keeps one filesystem for each configuration, and we keep one client for as long as it does.
_clients: weakref.WeakKeyDictionary[Any, Client] = weakref.WeakKeyDictionary()


def connect(url: str) -> tuple[Client, str]:
    """Returns the client that serves a URL, and the key by which that client knows it."""
    from fsspec.core import url_to_fs  # The writer process has no use for fsspec, so it is imported late.

    url = _CACHES.sub("", url)
    if "?versionid=" not in url and (match := _ORIGIN_AND_NAME.fullmatch(url)):
        shared, root = url_to_fs(match[1])
        key = root + match[2]
    else:
        shared, key = url_to_fs(url)
    if not shared.cachable:
        return _client_class(shared)(shared), key
    if (client := _clients.get(shared)) is None:
        client = _clients[shared] = _client_class(shared).like(shared)
    return client, key


def _client_class(fs: Any) -> type[Client]:
    names = [kind.__name__ for kind in type(fs).__mro__]
    return next((_CLIENT_BY_FILESYSTEM[name] for name in names if name in _CLIENT_BY_FILESYSTEM), Client)
