import os
import shutil

import pytest

from tests.support import ranks

os.environ.update(WANDB_MODE="disabled", HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_OFFLINE="1")
ranks.PRELOAD[1:] = ["pytest", "tests.bridge.support"]


@pytest.fixture(scope="session")
def reference():
    """What each rank sees of stock Bridge's own run, in which nothing is saved."""
    from tests.bridge.support import tiny_recipe, train

    return train(tiny_recipe(None))


@pytest.fixture(scope="session")
def first_half(tmp_path_factory):
    """The directory of a run that has stopped after three steps, and what its ranks saw. Tests only read it."""
    from tests.bridge.support import our_recipe, train

    root = tmp_path_factory.mktemp("first-half")
    return root, train(our_recipe(root, {"train.exit_interval": 3}))


@pytest.fixture
def stopped(first_half, tmp_path):
    """A copy of that directory."""
    return shutil.copytree(first_half[0], tmp_path / "run")
