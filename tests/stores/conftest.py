from contextlib import ExitStack
from functools import cache

import pytest

from lightning_ckpt.storage.remote import upload
from tests.support import store_servers
from tests.support.s3 import three_quick_attempts

PART = 5 << 20  # This is the least that S3 takes.


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    if not store_servers.PROGRAMS:
        pytest.skip("needs the servers that `make test-stores` installs")
    with ExitStack() as stack:
        yield cache(lambda kind: stack.enter_context(store_servers.serving(kind, tmp_path_factory.mktemp(kind))))


@pytest.fixture(params=[*store_servers.CLOUDS, "sftp"])
def store(request, servers, monkeypatch):
    monkeypatch.setattr(upload, "PART_SIZE", PART)
    with (store := servers(request.param).new_bucket()).configured(), three_quick_attempts():
        yield store
