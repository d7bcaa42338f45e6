"""SIGTERM to one rank of a Megatron job stops all of them at one step, from which the run goes on exactly."""

from contextlib import suppress

from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from tests.megatron.support import _fit, fit, fit_once
from tests.plugin.test_sigterm import Signals
from tests.support.compare import assert_same
from tests.support.ranks import run_ranks


def stop(root):
    with suppress(SIGTERMException):
        _fit(root, 6, every=5, callbacks=[Signals("on_train_batch_start", 1, [1]), OnExceptionCheckpoint(root, "stop")])


def test_the_step_is_saved_with_fresh_weights(tmp_path):
    straight = fit_once(2, tmp_path / "straight", 6)
    run_ranks(2, stop, tmp_path)
    resumed = fit(2, tmp_path / "resumed", 6, resume=tmp_path / "stop.ckpt")
    assert 1 < resumed.first_global_step < 5
    assert_same(resumed.end, straight.end)
