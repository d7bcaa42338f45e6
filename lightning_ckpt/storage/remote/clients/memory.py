"""fsspec's `memory://`, where two saves at once can give a file and a directory one name."""

from typing_extensions import override

from lightning_ckpt.storage.remote.clients.base import Client, Info


class MemoryClient(Client):
    """Shows both the file and the directory, as a store does.

    fsspec's `info` would hide the file, and its `ls` would hide the directory.
    """

    @override
    def info(self, key: str) -> Info:
        if (file := self.fs.store.get(key)) is None:
            return super().info(key)
        return {"type": "file", "size": file.size, "created": file.created}

    @override
    def children(self, key: str) -> dict[str, Info]:
        if key not in self.fs.store:
            return super().children(key)
        prefix = f"{key}/"
        paths = [path.removeprefix(prefix) for path in list(self.fs.store) if path.startswith(prefix)]
        return {name: self.info(prefix + name) for name in {path.partition("/")[0] for path in paths}}

    @override
    def make_directory(self, key: str) -> None:
        pass
