"""The benchmark that `make test-gpu` ends with, on the CPU and with a tiny state, so that it cannot rot."""

from functools import partial
from unittest import mock

import pytest

from tests.support.ranks import run_ranks


def time_tiny_saves(directory):
    from benchmarks import saves, states

    tiny = mock.patch.dict(states.STATES, B=partial(states.many_experts, count=4))
    with tiny, mock.patch.object(saves, "warm_free_memory"):
        return set(saves.time_saves("B", directory, rounds=1))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_it_times_our_stall_beside_a_copy_and_dcps_stall(tmp_path, ranks):
    wanted = {"copy", "ours, shards, thread stall", "dcp.async_save, thread stall", "ours, shards, thread load"}
    assert wanted <= run_ranks(ranks, time_tiny_saves, tmp_path)[0]
