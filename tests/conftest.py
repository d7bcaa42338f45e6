import os

import pytest
import torch

pytest.register_assert_rewrite("tests.support")
os.environ["HF_HUB_OFFLINE"] = "1"  # the models are built from a config, but for one test in a process of its own

from tests.support import s3  # noqa: E402

s3.point_clients_at_loopback()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(params=["file", "shards"])
def layout(request):
    return request.param


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with s3.serving(tmp_path_factory.mktemp("s3")) as directory:
        yield directory


@pytest.fixture
def bucket(s3_server):
    return s3.Bucket.make(s3_server)
