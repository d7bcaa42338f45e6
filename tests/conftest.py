import gc
import os
from functools import partial
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")
os.environ["HF_HUB_OFFLINE"] = "1"  # the models are built from a config, but for one test in a process of its own

from tests.support import s3, sampling  # noqa: E402

# Every process that the tests start imports this checkout, and runs the sitecustomize.py in the second directory.
_PATHS = [str(Path(__file__).parents[1]), str(Path(__file__).parent / "support/startup")]
os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, [*_PATHS, os.environ.get("PYTHONPATH")])))
s3.point_clients_at_loopback()


def pytest_addoption(parser, pluginmanager):
    if not pluginmanager.hasplugin("xdist"):
        parser.addoption("--dist", help="pyproject.toml sets it for pytest-xdist, which tests/gpu can do without")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"Sweeps were sampled with SAMPLE_SEED={sampling.SEED}.")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports torch and Lightning, whose million objects the garbage collector would walk over and over."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before `-m` looks at the marks
def pytest_collection_modifyitems(items):
    import torch  # here, so that the process that only hands out the tests starts without it

    sampling.mark_cases_outside_the_sample_as_slow(items)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session", autouse=True)
def no_rank_outlives_the_tests():
    from tests.support import ranks

    yield
    ranks.end_idle_ranks()


@pytest.fixture(scope="module", autouse=True)
def only_small_groups_of_ranks_outlive_a_file():
    """Idle ranks keep polling their sockets, which costs more than it saves for the sizes that few tests use."""
    from tests.support import ranks

    yield
    ranks.end_idle_ranks(keep=(1, 2))


@pytest.fixture(params=["sample", pytest.param("all", marks=pytest.mark.slow)])
def sweep(request):
    """`sweep(values, count)` gives a seeded sample of the values, or in the test's slow twin all of them."""
    return partial(sampling.some_of, test=request.node.nodeid) if request.param == "sample" else sampling.all_of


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
