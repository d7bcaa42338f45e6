"""Bytes in memory, in place of a file."""

from collections.abc import Iterable


class Reader:
    is_remote = False

    def __init__(self, data: bytes) -> None:
        self._data, self.size = data, len(data)

    def prefetch(self, offsets: Iterable[int]) -> None:
        pass

    def read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]

    def read_into(self, offset: int, view: memoryview) -> int:
        data = self.read(offset, len(view))
        view[: len(data)] = data
        return len(data)

    def close(self) -> None:
        pass
