"""A job that is struck again and again ends with the bits of one that never was. `make test-chaos` runs it longer."""

import pytest

from tests.support import chaos


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["thread", "spawn"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_no_fault_changes_the_result_or_hangs_the_job(tmp_path, strategy, mode):
    assert chaos.run_with_faults(tmp_path, strategy, mode, steps=150).total() >= chaos.FAULTS
