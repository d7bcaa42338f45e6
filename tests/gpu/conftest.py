"""`make test-gpu` runs this directory alone, where only torch, Lightning, pytest and the package may be installed.

So no file here imports another library at its top, and no test uses the server that forks the other tests' ranks.
"""

from contextlib import ExitStack

import pytest

from tests.gpu.device import as_a_rank
from tests.support.ranks import spawned_ranks


@pytest.fixture(
    scope="module", params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]
)
def on_ranks(request):
    """`on_ranks(size, function, *args)` gives each rank's result of `function(device, *args)`.

    A test that takes it runs twice: on a GPU under NCCL, and in the slow suite on the CPU under gloo. The ranks serve
    all the tests of one file.
    """
    with ExitStack() as running:
        calls = {size: running.enter_context(spawned_ranks(size)) for size in (1, 2)}
        yield lambda size, function, *args, **kwargs: calls[size](as_a_rank, request.param, function, *args, **kwargs)
