"""A `Reader` over bytes in memory."""

from typing_extensions import override

from lightning_ckpt.storage import protocols


class Reader(protocols.Reader):
    """Reads from bytes that are in memory already, such as a skeleton."""

    def __init__(self, data: bytes) -> None:
        self._data, self.size, self.is_remote = data, len(data), False

    @override
    def read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]

    @override
    def read_into(self, offset: int, view: memoryview) -> int:
        data = self.read(offset, len(view))
        view[: len(data)] = data
        return len(data)

    @override
    def close(self) -> None:
        pass
