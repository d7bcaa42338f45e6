import os

import pytest

pytest.register_assert_rewrite("tests.support")
os.environ["HF_HUB_OFFLINE"] = "1"  # the models are built from a config


@pytest.fixture(params=["file", "shards"])
def layout(request):
    return request.param
