"""Presents a byte range of an open file as if it were a separate file."""

from typing_extensions import override

from lightning_ckpt.storage import protocols


class Reader(protocols.Reader):
    """Reads the `size` bytes at offset `start` of an open file. Whoever opened that file must close it."""

    def __init__(self, file: protocols.Reader, start: int, size: int) -> None:
        self._file, self._start, self.size, self.is_remote = file, start, size, file.is_remote

    @override
    def read(self, offset: int, size: int) -> bytes:
        return self._file.read(self._start + offset, max(0, min(size, self.size - offset)))

    @override
    def read_into(self, offset: int, view: memoryview) -> int:
        return self._file.read_into(self._start + offset, view[: max(0, self.size - offset)])

    @override
    def close(self) -> None:
        pass
