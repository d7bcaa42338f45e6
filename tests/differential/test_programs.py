"""Each program of the matrix does with the plugin what it does without, and resumes exactly or with a warning."""

import pytest

from tests.differential.comparison import differences_from_stock
from tests.differential.matrix import PROGRAMS
from tests.differential.resuming import faults_of_resumes
from tests.differential.running import run


@pytest.mark.parametrize("program", PROGRAMS, ids=repr)
def test_a_program_is_unchanged_and_resumes_as_recorded(tmp_path, program):
    stock = run(program, tmp_path, with_plugin=False)
    plugin = run(program, tmp_path, with_plugin=True)
    faults = [f"unlike stock, {difference}" for difference in differences_from_stock(program, plugin, stock)[:10]]
    for place in ("mid_epoch", "epoch_end"):
        faults += faults_of_resumes(program, tmp_path, plugin, stock, place)
    assert not faults, "\n".join(faults)
