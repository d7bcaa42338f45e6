"""A whole restart from a cold checkpoint, from the start of the process to the end of its first step.

The ranks are programs of their own, since the interpreter's start and the imports are part of that time.
"""

import json
import logging
import os
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

import lightning as L
import torch.distributed as dist

from benchmarks import disk
from benchmarks.harness import free_port, on_ranks, print_table, warm_free_memory
from benchmarks.models import Gpt2Shaped, make_trainer, plugins_for, save_after_one_step
from benchmarks.states import GPT2_BYTES

ROUNDS = 3
SET_UPS = {"One device": ("auto", 1), "Two FSDP2 ranks": ("fsdp2", 2)}  # Each has a strategy, and so many ranks.
LAYOUTS = {"ours": "auto", "stock": None}


class EndsAfterOneStep(L.Callback):
    def __init__(self) -> None:
        self.times = {}

    def on_train_batch_end(self, trainer: L.Trainer, *_: object) -> None:
        if trainer.global_step != 2:
            raise RuntimeError("the job has not resumed")
        print(json.dumps({**self.times, "stepped": time.monotonic()}), flush=True)
        if dist.is_initialized():
            dist.barrier()
        os._exit(0)


def one_rank(subject: str, strategy: str, path: str) -> None:
    """Prints when `fit` was called, and when the first step ended."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    module, callback = Gpt2Shaped(), EndsAfterOneStep()
    trainer = make_trainer(strategy, plugins=plugins_for(LAYOUTS[subject]), callbacks=callback, max_steps=2)
    callback.times["called"] = time.monotonic()
    trainer.fit(module, [0], ckpt_path=path)


def one_job(subject: str, strategy: str, size: int, path: Path) -> tuple[float, float]:
    """Returns the seconds until `fit` is called, and those from there until the step has ended, by the slower rank."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": str(size), "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // size))}
    disk.evict(path)
    warm_free_memory(8 * GPT2_BYTES)  # The job that has just died would have left its memory so.
    start = time.monotonic()
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", __spec__.name, subject, strategy, path],
            env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank in range(size)
    ]
    try:
        outputs = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    if not all(outputs):
        raise RuntimeError(f"the restart has failed: {subject}, {strategy}")
    times = [json.loads(output.splitlines()[-1]) for output in outputs]
    called, stepped = (max(own[key] for own in times) for key in ("called", "stepped"))
    return called - start, stepped - called


def run(directory: Path) -> None:
    rows = []
    for name, (strategy, size) in SET_UPS.items():
        paths = {subject: directory / f"{subject}-{strategy}.ckpt" for subject in LAYOUTS}
        for subject, path in paths.items():
            on_ranks(size, save_after_one_step, path, LAYOUTS[subject], strategy)
            disk.read_once(path)
        jobs = {subject: [] for subject in LAYOUTS}
        for _ in range(ROUNDS):  # The subjects take turns, since the machine's speed drifts.
            for subject, path in paths.items():
                before, resuming = one_job(subject, strategy, size, path)
                jobs[subject].append((before, resuming, before + resuming))
        medians = {subject: list(map(statistics.median, zip(*own, strict=True))) for subject, own in jobs.items()}
        _, stock_resuming, stock_whole = medians["stock"]
        for subject, (before, resuming, whole) in medians.items():
            seconds = [f"{value:.2f} s" for value in (before, resuming, whole)]
            rows.append([f"{name}, {subject}", *seconds, resuming / stock_resuming, whole / stock_whole])
    header = ["", "Until `fit`", "From there", "Whole", "From `fit` / stock's", "Whole / stock's"]
    print_table(f"A cold restart of state A, until the end of the first step. Medians of {ROUNDS}.", header, rows)


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
