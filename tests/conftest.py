import os

import pytest
import torch

pytest.register_assert_rewrite("tests.support")
os.environ["HF_HUB_OFFLINE"] = "1"  # the models are built from a config


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(params=["file", "shards"])
def layout(request):
    return request.param
