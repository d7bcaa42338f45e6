import pytest

from tests.commands.conftest import command  # noqa: F401
from tests.fine_tuning.support import save_pretrained


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return save_pretrained(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="session")
def other_qwen3(tmp_path_factory):
    return save_pretrained(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return save_pretrained(tmp_path_factory.mktemp("moe"), "qwen3_moe")
