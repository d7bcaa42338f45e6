"""A stand-in for the Hugging Face Hub on loopback, with as much of its API as the real client needs for reading."""

import hashlib
import http.server
import json
import re
import threading
from contextlib import contextmanager
from unittest import mock
from urllib.parse import unquote, urlsplit

import fsspec
from huggingface_hub import constants, get_session

REPOSITORY = "team/model"


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.downloads = {}, []  # Each commit's files by their paths, and the size of each download.

    def commit(self, directory):
        """Makes the files of a directory the repository's newest commit."""
        files = {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
        self.newest = f"{len(self.commits):040x}"
        self.commits[self.newest] = files


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        route = rf"(?:/api/models)?/{REPOSITORY}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        kind, revision, path = re.fullmatch(route, unquote(urlsplit(self.path).path)).groups()
        commit = self.server.newest if revision in (None, "main") else revision
        files = self.server.commits[commit]
        if kind == "resolve":
            span = self.headers["Range"]
            start, end = map(int, re.findall(r"\d+", span)) if span else (0, len(files[path]))
            self.server.downloads.append(len(content := files[path][start : end + 1]))
            self._answer(206 if span else 200, content)
        elif kind == "tree":
            entries = _entries(files, f"{path}/" if path else "")
            self._answer(200 if entries else 404, json.dumps(entries or {"error": "Entry not found"}).encode())
        else:
            self._answer(200, json.dumps({"id": REPOSITORY, "sha": commit}).encode())

    def do_POST(self):
        """Only a name that no listing has shown is asked for in this way."""
        self.rfile.read(int(self.headers["Content-Length"]))
        self._answer(200, b"[]")

    def _answer(self, status, content):
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def _entries(files, prefix):
    names = {prefix + path.removeprefix(prefix).partition("/")[0] for path in files if path.startswith(prefix)}
    return [
        {"type": "file", "path": name, "size": len(files[name]), "oid": hashlib.sha1(files[name]).hexdigest()}
        if name in files
        else {"type": "directory", "path": name, "oid": "0"}
        for name in sorted(names)
    ]


def _stay_on_loopback(request):
    assert request.url.host == "127.0.0.1", f"{request.url} is not the stand-in's"


@contextmanager
def serving():
    """Takes the client out of its offline mode, but stops any request to another host before it is sent."""
    hooks = get_session().event_hooks
    with (
        Hub() as hub,
        mock.patch.dict(hooks, request=[_stay_on_loopback, *hooks["request"]]),
        mock.patch.dict(fsspec.config.conf, hf={"endpoint": f"http://127.0.0.1:{hub.server_port}", "token": False}),
        mock.patch.multiple(constants, HF_HUB_OFFLINE=False, HF_HUB_DISABLE_TELEMETRY=True),
    ):
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
