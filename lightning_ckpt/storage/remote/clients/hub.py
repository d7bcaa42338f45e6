"""The Hugging Face Hub, through huggingface_hub's filesystem."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typing_extensions import override

from lightning_ckpt.storage.remote.clients.base import Client, Info, Snapshot


class HubClient(Client):
    """Reads a repository's file at the commit that was the newest when the file was opened."""

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        # The Hub rate-limits look-ups. A commit never changes, so this second filesystem can keep its cache.
        self._commits = type(fs)(*fs.storage_args, **fs.storage_options, skip_instance_cache=True)

    @override
    @contextmanager
    def turn(self) -> Iterator[Any]:
        with self._lock:
            self.fs.dircache.clear()  # `invalidate_cache` would also forget which repositories exist.
            yield self.fs

    @override
    def open(self, key: str, info: Info) -> Snapshot:
        from huggingface_hub import HfApi

        with self.turn() as fs:
            path = fs.resolve_path(key)
        if not hasattr(path, "repo_id"):  # A bucket has no commits.
            return super().open(key, info)
        api = HfApi(endpoint=self.fs.endpoint, token=self.fs.token)
        commit = api.repo_info(path.repo_id, repo_type=path.repo_type, revision=path.revision).sha
        kind = "" if path.repo_type == "model" else f"{path.repo_type}s/"
        pinned = f"{kind}{path.repo_id}@{commit}/{path.path_in_repo}"

        def read(start: int, end: int) -> bytes:
            # The default cache would read 5 MiB ahead of every range.
            return bytes(self._commits.cat_file(pinned, start=start, end=end, cache_type="none"))

        return Snapshot(self._commits.info(pinned)["size"], read)
