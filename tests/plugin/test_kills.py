"""SIGKILL of a rank or a writer, at every step of a commit and at random. `make test-kills` runs 500 of the latter."""

import itertools
import os
import random
import signal
import threading
import time

import lightning as L
import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from tests.engine.test_ranks import spread
from tests.support.faults import listening
from tests.support.files import names, save
from tests.support.ranks import outcomes
from tests.support.training import Net, make_trainer

KILLS = int(os.environ.get("KILLS", 8))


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


class Stamped(Net):
    """Large enough that a kill is likely to land in a write. All its stamps equal the step."""

    def __init__(self):
        super().__init__()
        self.stamps = torch.nn.ParameterList(torch.zeros(200_000) for _ in range(4))

    def training_step(self, batch):
        return super().training_step(batch) + 0 * sum(stamp[0] for stamp in self.stamps)

    def on_before_zero_grad(self, optimizer):
        for stamp in self.stamps:
            stamp.data.fill_(self.global_step + 1)  # Adam leaves them, since their gradient is zero


def train_until_killed(root, layout, mode, naming, victim, delay):
    class Journal(L.pytorch.loggers.logger.DummyLogger):
        def after_save_checkpoint(self, callback):
            with open(root / "committed", "a") as journal:
                print(callback._last_global_step_saved, file=journal)

    def kill():
        while not (root / "committed").exists():
            time.sleep(0.005)
        time.sleep(delay)
        while victim == "writer":  # an idle one is simply restarted
            for child in psutil.Process().children():
                child.kill()
            time.sleep(delay / 4 + 0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == (0 if victim == "writer" else victim):
        threading.Thread(target=kill, daemon=True).start()
    checkpoint = ModelCheckpoint(root / "run", every_n_train_steps=1, **naming)
    options = {"plugins": [SafeCheckpointIO(layout=layout, mode=mode, timeout=2)], "logger": Journal()}
    try:
        make_trainer(root, checkpoint, epochs=10_000, strategy="ddp", **options).fit(Stamped())
    except RuntimeError as error:
        return str(error)


@pytest.mark.sampled(at_least=4)
@pytest.mark.parametrize("seed", range(KILLS))
def test_a_random_kill_costs_no_committed_checkpoint(tmp_path, seed):
    rng, layout, ranks = random.Random(seed), ("file", "shards")[seed % 2], 1 + seed // 2 % 2
    mode = rng.choice(["thread", "spawn", "sync"])
    naming = rng.choice([{}, {"filename": "same"}, {"save_last": True}, {"save_last": "link"}])
    victim = rng.choice([*range(ranks), *["writer"] * (mode == "spawn")])
    results = outcomes(
        ranks, train_until_killed, tmp_path, layout, mode, naming, victim, rng.random() * 0.3, patience=30
    )
    assert all((ok and message) or message == "died" for ok, message in results)
    assert victim == "writer" or results[victim] == (False, "died")
    steps = []
    for name in (name for name in names(tmp_path / "run") if not name.startswith(".tmp-")):
        loaded = lightning_ckpt.load(tmp_path / "run" / name)
        steps.append(loaded["global_step"])
        assert all(loaded["state_dict"][f"stamps.{index}"].eq(steps[-1]).all() for index in range(4))
    assert max(steps) >= max(map(int, (tmp_path / "committed").read_text().split()), default=1)
    save({}, tmp_path / "run/next.ckpt")
    assert not [name for name in names(tmp_path / "run") if name.startswith(".")]
