"""The time from SIGTERM to the exit of both ranks of a DDP job, which saves the step that it has reached.

The ranks are programs of their own, since the interpreter's exit is part of that time. Their steps sleep.
"""

import json
import logging
import os
import signal
import statistics
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from benchmarks.harness import print_table
from benchmarks.ports import free_port
from lightning_ckpt import SafeCheckpointIO

STEP_SECONDS, STRUCK_STEP, ROUNDS = 2.0, 1, 2
CASES = {  # Whether it has the plugin, the ranks that get the signal, and whether a step lets handlers run.
    "ours, one rank signalled": (True, [1], True),
    "ours, and it notices only as its step ends": (True, [1], False),
    "stock, both ranks signalled": (False, [0, 1], True),
}


class Model(L.LightningModule):
    """Is sent the signal as a step begins. The step sleeps after its collectives, so that either rank may end first."""

    def __init__(self, signalled: list[int], is_interruptible: bool) -> None:
        super().__init__()
        self.layer, self.times = torch.nn.Linear(1024, 1024), {}
        self.signalled, self.is_interruptible = signalled, is_interruptible

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.layer(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())

    def optimizer_step(self, *arguments: object) -> None:
        is_struck = self.global_step == STRUCK_STEP and self.global_rank in self.signalled
        super().optimizer_step(*arguments)
        # With the signal blocked, the sleep is like a long kernel, during which Python runs no handler.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [] if self.is_interruptible else [signal.SIGTERM])
        if is_struck:
            self.times["signal"] = time.monotonic()
            signal.raise_signal(signal.SIGTERM)
        time.sleep(STEP_SECONDS + 0.02 * is_struck)  # The other rank is thus the first to end this step.
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def on_train_batch_end(self, *_: object) -> None:
        self.times["trained"] = time.monotonic()


def one_rank(case: str, directory: str) -> None:
    """Prints when the signal came, and when training and the fit ended."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    has_plugin, signalled, is_interruptible = CASES[case]
    model = Model(signalled, is_interruptible)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        callbacks=ModelCheckpoint(directory, save_last=True, save_on_exception=True),
        plugins=[SafeCheckpointIO()] if has_plugin else None,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with suppress(SIGTERMException):
        trainer.fit(model, DataLoader(torch.ones(20, 1024)))
    print(json.dumps({**model.times, "saved": time.monotonic(), "cpu": time.process_time()}), flush=True)


def cpu_seconds_of_children() -> float:
    return os.times().children_user + os.times().children_system


def one_job(case: str, directory: Path) -> list[float]:
    """The seconds of training after the signal, of the saves, and of the exit. The slower rank counts.

    The last figure is a rank's mean CPU time in the exit, which other programs on the machine do not lengthen.
    """
    cpu_before = cpu_seconds_of_children()
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", __spec__.name, case, directory],
            env=os.environ | shared | {"WORLD_SIZE": "2", "RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
        )
        for rank in "01"
    ]
    outputs = [rank.communicate()[0] for rank in ranks]
    exited = time.monotonic()
    if any(rank.returncode for rank in ranks) or not (directory / "last.ckpt").exists():
        raise RuntimeError(f"the job has not stopped cleanly: {case}")
    times = [json.loads(output.splitlines()[-1]) for output in outputs]
    signalled, trained, saved = (max(own.get(key, 0) for own in times) for key in ("signal", "trained", "saved"))
    cpu_in_exit = (cpu_seconds_of_children() - cpu_before - sum(own["cpu"] for own in times)) / len(ranks)
    return [trained - signalled, saved - trained, exited - saved, cpu_in_exit]


def run(directory: Path) -> None:
    jobs = {case: [] for case in CASES}
    for turn in range(ROUNDS):  # The cases take turns, since the machine's speed drifts.
        for number, case in enumerate(CASES):
            jobs[case].append(one_job(case, directory / f"{turn}-{number}"))
    rows = []
    for case, seconds in jobs.items():
        training, saves, exiting, cpu = map(statistics.mean, zip(*seconds, strict=True))
        rows.append([case, training / STEP_SECONDS, saves, exiting, cpu, training + exiting - 2 * STEP_SECONDS])
    header = ["", "Steps after the signal", "Saves, s", "Python's exit, s", "Its CPU time, s"]
    header.append("Beyond two steps and the saves, s")
    print_table(f"From SIGTERM to the exit, with steps of {STEP_SECONDS:.0f} s. Means of {ROUNDS}.", header, rows)


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
