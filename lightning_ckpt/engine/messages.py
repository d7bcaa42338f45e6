"""Sends messages of any size through a c10d Store, whose server drops a client that sends more than 8 MiB at once.

A short message is stored as JSON at its key. A long one is split into chunks under separate keys, and its key holds "#"
and the number of chunks. No JSON text begins with "#", so the two cannot be confused.
"""

import json
from typing import Any

CHUNK_SIZE = 4 << 20
_CHUNKED = "#"


def pack(store: Any, key: str, message: object) -> str:
    """Returns the value that the caller must set at `key` to send the message, after storing any chunks."""
    text = json.dumps(message)  # It is ASCII, so its length is its size in bytes.
    if len(text) <= CHUNK_SIZE:
        return text
    starts = range(0, len(text), CHUNK_SIZE)
    value = f"{_CHUNKED}{len(starts)}"
    for chunk_key, start in zip(chunk_keys(key, value), starts, strict=True):
        store.set(chunk_key, text[start : start + CHUNK_SIZE])
    return value


def unpack(store: Any, key: str, value: bytes, *, is_only_reader: bool) -> Any:
    """Returns the message for the value that was found at `key`. With `is_only_reader`, it deletes the chunks too."""
    keys = chunk_keys(key, text := value.decode())
    if not keys:
        return json.loads(text)
    message = json.loads(b"".join(store.get(chunk_key) for chunk_key in keys))
    if is_only_reader:
        for chunk_key in keys:
            store.delete_key(chunk_key)
    return message


def chunk_keys(key: str, value: str) -> list[str]:
    """Returns the keys of the chunks that the value at `key` refers to. A short message has none."""
    count = int(value.removeprefix(_CHUNKED)) if value.startswith(_CHUNKED) else 0
    return [f"{key}/chunk {number}" for number in range(count)]
