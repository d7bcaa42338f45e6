from contextlib import ExitStack
from functools import cache

import pytest

from lightning_ckpt.storage.remote import upload
from tests.support import store_servers
from tests.support.s3 import three_quick_attempts

PART = 5 << 20  # This is the least that S3 takes.


def pytest_collection_modifyitems(items):
    if not store_servers.PROGRAMS:
        for item in items:
            if "servers" in item.fixturenames:
                item.add_marker(pytest.mark.skip(reason="needs the servers that `make test-stores` installs"))


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    with ExitStack() as stack:
        yield cache(lambda kind: stack.enter_context(store_servers.serving(kind, tmp_path_factory.mktemp(kind))))


@pytest.fixture(params=[*store_servers.CLOUDS, "sftp"])
def store(request, servers, monkeypatch):
    monkeypatch.setattr(upload, "PART_SIZE", PART)
    with (store := servers(request.param).new_bucket()).configured(), three_quick_attempts():
        yield store
