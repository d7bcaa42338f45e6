"""The same as tests/plugin/test_chaos.py, for a Megatron model with its distributed optimizer."""

import pytest

from tests.support import chaos


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["thread", "spawn"])
def test_no_fault_changes_the_result_or_hangs_the_job(tmp_path, mode):
    assert chaos.run_with_faults(tmp_path, "megatron", mode, steps=60).total() >= chaos.FAULTS
