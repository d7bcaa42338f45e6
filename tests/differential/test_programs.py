"""Each program of the matrix does with the plugin what it does without, and resumes exactly or with a warning."""

from importlib.util import find_spec

import pytest

from tests.differential.comparison import differences_from_stock
from tests.differential.contents import GATHERING_STRATEGIES
from tests.differential.differences import differences
from tests.differential.matrix import GROUPS, PROGRAMS
from tests.differential.program import Program
from tests.differential.resuming import faults_of_resumes, resume
from tests.differential.running import run


def _case(program):
    """The sample holds a case of each kind. A combination covers several features for the price of one."""
    kind = "combination" if program in GROUPS["Combinations"] else f"{program.ranks} ranks"
    # One program under ddp_spawn or a sharding strategy costs as much as the rest of the sample together.
    marks = [] if program.strategy in ("auto", "ddp") else [pytest.mark.slow]
    if program.needs and find_spec(program.needs) is None:
        marks.append(pytest.mark.skip(reason=f"needs {program.needs}, which `make test` installs"))
    return pytest.param(program, kind, id=program.name.partition(":")[0].replace(" ", "_"), marks=marks)


@pytest.mark.sampled("kind", at_least=4)
@pytest.mark.parametrize(("program", "kind"), [_case(program) for program in PROGRAMS])
def test_program(tmp_path, program, kind):
    stock = run(program, tmp_path, with_plugin=False)
    plugin = run(program, tmp_path, with_plugin=True)
    faults = [f"Unlike stock, {difference}" for difference in differences_from_stock(program, plugin, stock)[:10]]
    for place in ("mid_epoch", "epoch_end"):
        faults += faults_of_resumes(program, tmp_path, plugin, stock, place)
    if faults:
        pytest.fail("\n".join([f"{program.name}. Its runs are in {tmp_path}.", *faults]), pytrace=False)


@pytest.mark.sampled(at_least=1)
@pytest.mark.parametrize("strategy", GATHERING_STRATEGIES)
def test_stock_lightning_resumes_the_plugins_gathered_file_as_it_does_its_own(tmp_path, strategy):
    """This is the one kind of file whose keys are not stock's."""
    program = Program("short", strategy=strategy, trainer_options={"max_epochs": 2, "limit_train_batches": 1})
    saving_runs = [run(program, tmp_path, with_plugin=with_plugin) for with_plugin in (True, False)]
    from_ours, from_stock = (
        resume(program, tmp_path, saving_run, "epoch_end/epoch=0.ckpt", with_plugin=False) for saving_run in saving_runs
    )
    for actual, expected in zip(from_ours.ranks, from_stock.ranks, strict=True):
        assert (actual.events_before_resume, actual.final_state["step"]) == (3, 2)
        assert differences(actual.final_state, expected.final_state, "final state") == []
