"""SIGKILL of either rank, at every step of a commit. The chaos tests kill ranks and writers at random."""

import itertools
import os
import signal

import pytest
import torch
import torch.distributed as dist

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from tests.engine.test_ranks import spread
from tests.support.faults import listening
from tests.support.files import save
from tests.support.ranks import outcomes


def save_together_and_die(path, victim, calls):
    count, state = (
        itertools.count(),
        {"state_dict": {"weight": spread(torch.full((2000,), 2))}, "moment": spread(torch.full((4,), 2))},
    )

    def kill(event, arguments):
        if event in ("open", "os.mkdir", "os.rename", "os.remove") and str(arguments[0]).startswith(str(path.parent)):  # noqa: SIM102
            if dist.get_rank() == victim and next(count) == calls:
                os.kill(os.getpid(), signal.SIGKILL)

    with listening(kill):
        try:
            # Rank 0's death is noticed at once, but rank 1's only when the timeout is over.
            SafeCheckpointIO(timeout=1 if victim else 60).save_checkpoint(state, path)
        except CheckpointError as error:
            return str(error)
    return None


def outcomes_of_a_kill(root, victim, overwrites, calls):
    """The path and each rank's outcome. Under load the short timeout may end a save first, so that is repeated."""
    for attempt in range(10):
        path = root / f"{calls}-{attempt}" / "a.ckpt"
        old = {"state_dict": {"weight": torch.full((2000,), 1)}, "moment": torch.full((4,), 1)}
        save(old, path, layout="shards") if overwrites else path.parent.mkdir()
        results = outcomes(2, save_together_and_die, path, victim, calls)
        if results[victim] in ((False, "died"), (True, None)):
            return path, results
        assert (victim, results[victim][0]) == (1, True), results
    pytest.fail(f"Every save failed without a kill: {results}")


@pytest.mark.sampled
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("overwrites", [False, True])
def test_either_of_two_ranks_may_die_at_any_step(tmp_path, victim, overwrites):
    seen = []
    for calls in itertools.count():
        path, results = outcomes_of_a_kill(tmp_path, victim, overwrites, calls)
        loaded = lightning_ckpt.load(path) if path.exists() else None
        seen.append(loaded and set(torch.cat([loaded["state_dict"]["weight"], loaded["moment"]]).tolist()))
        survived, message = results[1 - victim]
        assert survived
        if results[victim] != (False, "died"):
            break
        assert message is not None or seen[-1] == {2}
        assert message is None or (str(path) in message and ("rank 0", "Ranks [1]")[victim] in message)
    assert [step for step, _ in itertools.groupby(seen)] == [{1} if overwrites else None, {2}]
