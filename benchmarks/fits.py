"""The training time that saves cost over a whole fit of state A, the first save included."""

import os
import statistics
import time
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

from benchmarks.harness import DEVICE, Clock, on_ranks, print_table, remove
from benchmarks.states import GPT2_SHAPES
from benchmarks.subjects import subjects

EVERY, SAVES = 8, 3
STEPS = EVERY * (SAVES + 1) - 1  # the last interval lacks its last step, which would save
KEYS = [
    *("ours, file, thread", "ours, shards, thread", "ours, file, spawn"),
    *("TorchCheckpointIO", "AsyncCheckpointIO", "dcp.async_save, thread", "dcp.async_save, process"),
]


class Model(L.LightningModule):
    """Adam really steps. The forward and backward pass are matrix products, or a sleep, as while a GPU works."""

    def __init__(self, waits: bool) -> None:
        super().__init__()
        self.weights, self.waits, self.ends = torch.nn.ParameterList(map(torch.rand, GPT2_SHAPES)), waits, []

    def training_step(self, _batch: int) -> torch.Tensor:
        if self.waits:
            time.sleep(0.3)
        else:
            for _ in range(4):
                self.weights[1].detach() @ self.weights[10].detach()
        return torch.zeros(())

    def backward(self, loss: torch.Tensor) -> None:
        for weight in self.weights:
            weight.grad = torch.ones_like(weight) if weight.grad is None else weight.grad

    def optimizer_zero_grad(self, *_: object) -> None:
        pass

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), fused=True)

    def on_train_batch_start(self, *_: object) -> None:
        self.note_the_time()

    def on_train_end(self) -> None:
        self.note_the_time()

    def note_the_time(self) -> None:
        if DEVICE == "cuda":  # A copy on a side stream holds no step up, so it is not waited for.
            torch.cuda.current_stream().synchronize()
        self.ends.append(time.perf_counter())


class Synced(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict, path: str, storage_options: object = None) -> None:
        super().save_checkpoint(checkpoint, path)
        with open(path, "rb") as file:
            os.fsync(file.fileno())


class ThroughDcp(TorchCheckpointIO):
    def __init__(self, subject: object) -> None:
        self._subject, self._path = subject, None

    def save_checkpoint(self, checkpoint: dict, path: str, storage_options: object = None) -> None:
        self.teardown()
        self._subject.save({key: checkpoint[key] for key in ("state_dict", "optimizer_states")}, path)
        self._path = path

    def teardown(self) -> None:
        if self._path:
            self._subject.finish(self._path)


class Stalls(DummyLogger):
    def __init__(self) -> None:
        super().__init__()
        self.seconds = []

    def log_metrics(self, metrics: dict, step: int | None = None) -> None:
        self.seconds += [metrics[key] for key in metrics if key == "checkpoint/stall_seconds"]


def make_io(key: str) -> object:
    if key.endswith("CheckpointIO"):
        return AsyncCheckpointIO(Synced()) if key.startswith("Async") else Synced()
    subject = subjects(sharded=False)[key]()
    return subject.io if key.startswith("ours") else ThroughDcp(subject)


def fit(key: str, waits: bool, directory: Path) -> dict[str, float]:
    """The last steps of each interval say what a step then costs without a save, since the machine's speed drifts."""
    model, stalls, run = Model(waits), Stalls(), directory / "run"
    saving = ModelCheckpoint(run, every_n_train_steps=EVERY, save_top_k=-1, save_on_train_epoch_end=False)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": stalls}
    trainer = L.Trainer(accelerator=DEVICE, devices=1, max_steps=STEPS, callbacks=saving, plugins=make_io(key), **quiet)
    trainer.fit(model, list(range(STEPS + 1)))
    remove(run)
    steps = (
        torch.tensor(model.ends, dtype=torch.float64).diff()[EVERY - 1 :].view(SAVES, EVERY)
    )  # each starts with a save
    usual = steps[:, EVERY // 2 :].quantile(0.5, dim=1, keepdim=True)
    state = [*model.to(DEVICE).parameters()] * 3
    copies, clock = [torch.zeros(tensor.shape, pin_memory=DEVICE == "cuda") for tensor in state], Clock()
    state = [tensor.detach().clone() for tensor in state]
    for _ in range(4):
        with clock.timing("copy"):
            torch._foreach_copy_(copies, state, non_blocking=True)
    stall = stalls.seconds and statistics.median(stalls.seconds[1:]) / clock.medians()["copy"]
    first = stalls.seconds and stalls.seconds[0] / clock.medians()["copy"]
    return {"lost": (steps - usual).sum().item() / SAVES, "step": usual.mean().item(), "stall": stall, "first": first}


def run(directory: Path) -> dict[str, list[float]]:
    results = {key: [on_ranks(1, fit, key, waits, directory) for waits in (False, True)] for key in KEYS}
    best = [min(own[kind]["lost"] for key, own in results.items() if "ours" not in key) for kind in (0, 1)]
    steps = [f"{own['step']:.2f}" for own in results[KEYS[0]]]
    print_table(
        f"A fit with {SAVES} saves. Steps take {' and '.join(steps)} s, and the best peer loses {best[0]:.2f} and "
        f"{best[1]:.2f} s a save.",
        ["", "Lost / best peer, CPU-bound", "Lost / best peer, waiting", "Stall / copy", "First stall / copy"],
        (
            [key, busy["lost"] / best[0], idle["lost"] / best[1], idle["stall"] or None, idle["first"] or None]
            for key, (busy, idle) in results.items()
        ),
    )
    return {key: [own["lost"] for own in kinds] for key, kinds in results.items()}
