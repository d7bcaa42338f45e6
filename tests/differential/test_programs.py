"""Each program of the matrix does with the plugin what it does without, and resumes exactly or with a warning."""

import pytest

from tests.differential.comparison import differences_from_stock
from tests.differential.matrix import GROUPS
from tests.differential.resuming import faults_of_resumes
from tests.differential.running import run


def _case(group, program):
    # Each process that ddp_spawn starts imports torch anew, which takes too long for any sample.
    marks = [pytest.mark.slow] if program.strategy == "ddp_spawn" else []
    return pytest.param(group, program, id=program.name.partition(":")[0].replace(" ", "_"), marks=marks)


@pytest.mark.sampled("group")
@pytest.mark.parametrize(("group", "program"), [_case(group, each) for group in GROUPS for each in GROUPS[group]])
def test_program(tmp_path, group, program):
    stock = run(program, tmp_path, with_plugin=False)
    plugin = run(program, tmp_path, with_plugin=True)
    faults = [f"Unlike stock, {difference}" for difference in differences_from_stock(program, plugin, stock)[:10]]
    for place in ("mid_epoch", "epoch_end"):
        faults += faults_of_resumes(program, tmp_path, plugin, stock, place)
    if faults:
        pytest.fail("\n".join([f"{group}: {program.name}. Its runs are in {tmp_path}.", *faults]), pytrace=False)
