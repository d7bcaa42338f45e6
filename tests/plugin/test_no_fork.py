"""No mode forks."""

import multiprocessing

import pytest

from lightning_ckpt import SafeCheckpointIO
from tests.support.no_fork import forbid_fork, needs_seccomp
from tests.support.processes import eventually, writers
from tests.support.ranks import run_ranks
from tests.support.training import Net, Record, every_epoch, make_strategy, make_trainer


def fit_without_forking(root, strategy, mode):
    forbid_fork()
    multiprocessing.current_process().daemon = True  # as in a Ray or Pool worker, where multiprocessing has no children
    records = Record(), Record()
    for record, resume in zip(records, (None, root / "0.ckpt"), strict=True):
        options = {"strategy": make_strategy(strategy), "plugins": [SafeCheckpointIO(mode=mode)]}
        make_trainer(root, record, every_epoch(root), **options).fit(Net(), ckpt_path=resume)
    assert records[1].losses == records[0].losses[2:]
    eventually(lambda: not writers())


@pytest.mark.sampled
@needs_seccomp
@pytest.mark.parametrize("mode", ["thread", "spawn", "sync"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_every_mode_works_in_a_daemonic_process_that_cannot_fork(tmp_path, strategy, mode):
    run_ranks(2, fit_without_forking, tmp_path, strategy, mode)
