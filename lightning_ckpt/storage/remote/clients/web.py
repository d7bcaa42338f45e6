"""A web server, through fsspec's client for HTTP. It can only be read."""

from typing_extensions import override

from lightning_ckpt.storage.remote.clients.base import Client, Info


class WebClient(Client):
    """Treats an HTML page as a directory listing, and anything else as a file."""

    has_queries = True

    @override
    def info(self, key: str) -> Info:
        info = super().info(key)
        # Many web frameworks label whatever they send as HTML, so only the content can tell.
        if info.get("mimetype") == "text/html" and self._starts_with_a_tag(key):
            return {"type": "directory", "size": 0}
        return info

    def _starts_with_a_tag(self, key: str) -> bool:
        # The file is streamed, because the server may not support range requests.
        with self.fs.open(key, "rb", block_size=0) as stream:
            start: bytes = stream.read(256)
        # A safetensors file starts with its header's length, whose first byte may be "<". Unlike text, that length
        # contains zero bytes.
        return b"\0" not in start and start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<")
