"""What a later save of a Megatron model with many small parameters costs the training thread, apart from copying."""

import time
from collections.abc import Iterator
from pathlib import Path

import lightning as L
import torch.distributed as dist

from benchmarks.harness import DEVICE, Clock, can_run_on, has, on_ranks, print_table
from lightning_ckpt import SafeCheckpointIO
from lightning_ckpt.plugin.io import engine_of

LAYERS, EXPERTS, ROUNDS = 24, 16, 15  # That makes 941 parameters.


class TimesSaves(L.Callback):
    """After the first step, it takes turns between a save and a call of the model's own `sharded_state_dict`."""

    def __init__(self, io: SafeCheckpointIO, path: Path) -> None:
        self.io, self.path, self.clock = io, path, Clock()

    def on_train_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        stager = engine_of(self.io).resources.stager
        stage, copying = stager.stage, []

        def timed_stage(*arguments: object) -> Iterator[int]:
            start = time.perf_counter()
            yield from stage(*arguments)
            copying.append(time.perf_counter() - start)

        stager.stage = timed_stage
        for _ in range(ROUNDS + 1):
            with self.clock.timing("describe"):
                module.chunks[0].module.sharded_state_dict()
            with self.clock.timing("stall"):
                trainer.save_checkpoint(self.path, storage_options={"background": True})
            self.io.wait()
            self.clock.seconds["copying"].append(copying[-1])
            self.clock.seconds["python"].append(self.clock.seconds["stall"][-1] - copying[-1])


def measure(stacked: bool, directory: Path) -> dict[str, float]:
    from examples.megatron_gpt import GPT, MegatronStrategy

    class ManyExperts(GPT):
        def transformer_options(self) -> dict:
            return {**super().transformer_options(), "num_layers": LAYERS, "hetereogenous_dist_checkpoint": not stacked}

    io, module = SafeCheckpointIO(mode="thread"), ManyExperts(experts=EXPERTS, bucket_size=40_000_000)
    timer = TimesSaves(io, directory / "a.ckpt")
    L.Trainer(
        accelerator=DEVICE,
        devices=dist.get_world_size(),
        strategy=MegatronStrategy(),
        plugins=[io],
        callbacks=[timer],
        max_steps=1,
        default_root_dir=directory,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module)
    return {**timer.clock.medians(), "parameters": len(list(module.parameters()))}


def run(directory: Path) -> None:
    if not has("megatron", "Megatron's saves"):
        return
    rows = []
    for ranks, stacked in ((1, True), (1, False), (2, True)):
        if can_run_on(ranks):
            seconds = on_ranks(ranks, measure, stacked, directory)
            describe = seconds["describe"]
            ratios = [seconds[name] / describe for name in ("python", "first python", "copying")]
            rows.append([f"{ranks}, {'stacked' if stacked else 'by layer'}", f"{describe * 1e3:.0f} ms", *ratios])
    print_table(
        f"Saves of a Megatron model with {seconds['parameters']} parameters, against its sharded_state_dict.",
        ["Ranks, keys", "sharded_state_dict", "A later save", "The first save", "Copying"],
        rows,
    )
