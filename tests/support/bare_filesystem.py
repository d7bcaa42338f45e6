"""`bare://`, a filesystem such as users write. It lists, opens and deletes, and leaves the rest to fsspec."""

from typing import ClassVar

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem


class BareFileSystem(AbstractFileSystem):
    protocol = "bare"
    objects: ClassVar[dict] = {}

    def ls(self, path, detail=True, **_):
        path, objects, entries = self._strip_protocol(path), dict(self.objects), {}
        for key in objects:
            if key.startswith(f"{path}/"):
                name = f"{path}/{key.removeprefix(f'{path}/').partition('/')[0]}"
                entries[name] = {"name": name, "type": "directory", "size": 0}
        for name in entries or [path]:
            if name in objects:
                entries[name] = {"name": name, "type": "file", "size": len(objects[name])}
        if not entries:
            raise FileNotFoundError(path)
        return list(entries.values() if detail else entries)

    def _open(self, path, mode="rb", **options):
        return BareFile(self, path, mode, **options)

    def _rm(self, path):
        self.objects.pop(self._strip_protocol(path), None)


class BareFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        return self.fs.objects[self.path][start:end]

    def _initiate_upload(self):
        self.sent = b""

    def _upload_chunk(self, final=False):
        self.sent += self.buffer.getvalue()
        if final:
            self.fs.objects[self.path] = self.sent
