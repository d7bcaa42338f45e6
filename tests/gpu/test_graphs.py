"""Programs that capture CUDA graphs. On the CPU, the same calls simply run each time."""

import threading
import time
from unittest import mock

import torch

from lightning_ckpt.engine.staging import LateCopy
from lightning_ckpt.plugin.binding import binding_of
from tests.gpu.programs import Program, Stack, fit


def captured(has_gpu, work, meanwhile=lambda: None):
    """Returns what does the work. It is captured in the "global" mode, as by Megatron and Transformer Engine."""
    if not has_gpu:
        meanwhile()
        return work
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="global"):
        work()
        meanwhile()
    return graph.replay


class CapturesEveryStep(Stack):
    """Each capture stays open until the plugin's threads have prepared the buffer, or have finished a save."""

    def on_train_start(self):
        self.count, self.is_capturing = torch.zeros((), device=self.device), threading.Event()

    def training_step(self, batch):
        def let_the_threads_work():
            engine = binding_of(self.trainer.strategy).engine
            self.is_capturing.set()
            engine.resources.stager.wait_until_warm()
            while engine.is_busy:
                time.sleep(0.01)
            self.is_capturing.clear()

        captured(self.has_gpu, lambda: self.count.add_(1), let_the_threads_work)()
        return super().training_step(batch)


def capture_during_saves(device, root):
    module, complete, waits = CapturesEveryStep(Program("auto"), device), LateCopy.complete, []

    def complete_during_a_capture(late_copy, report):
        waits.append(module.is_capturing.wait(30))
        complete(late_copy, report)

    with mock.patch.object(LateCopy, "complete", complete_during_a_capture):
        losses = fit(device, module, root, steps=7)
    resumed = fit(device, Stack(Program("auto"), device, seed=1), root, steps=7, every=0, resume=root / "3.ckpt")
    return int(module.count), waits, resumed == losses[3:]


def test_no_thread_of_the_plugins_breaks_a_capture(tmp_path, on_ranks):
    assert on_ranks(1, capture_during_saves, tmp_path) == [(7, [True, True], True)]


class ReplaysItsOptimizer(Stack):
    """As in Megatron, the second step is captured. The graph reads the learning rate from the device."""

    def configure_optimizers(self):
        self.steps_taken = 0
        rate = torch.tensor(1e-3, device=self.trainer.strategy.root_device)
        optimizer = torch.optim.AdamW(self.parameters(), lr=rate, capturable=self.has_gpu, fused=True)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}]

    def optimizer_zero_grad(self, _epoch, _batch, optimizer):
        optimizer.zero_grad(set_to_none=False)

    def optimizer_step(self, _epoch, _batch, optimizer, closure):
        closure()
        assert optimizer.param_groups[0]["lr"].device == self.device
        self.steps_taken += 1
        if self.steps_taken == 2:
            self.replay = captured(self.has_gpu, optimizer.optimizer.step)
        (optimizer.optimizer.step if self.steps_taken == 1 else self.replay)()


def replay_and_resume(device, root):
    def run(seed=0, **options):
        return fit(device, ReplaysItsOptimizer(Program("auto"), device, seed), root, steps=8, **options)

    return run(plugin=False, every=0), run(), run(seed=1, every=0, resume=root / "3.ckpt")


def test_an_optimizer_whose_step_is_replayed_resumes_exactly(tmp_path, on_ranks):
    ((stock, saving, resumed),) = on_ranks(1, replay_and_resume, tmp_path)
    assert stock[-1] < stock[0]
    assert (saving, resumed) == (stock, stock[3:])
