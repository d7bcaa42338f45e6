"""One model under each of torch's strategies, on a GPU or on the CPU."""

from dataclasses import dataclass

import lightning as L
import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ckpt import SafeCheckpointIO
from tests.support.training import FSDPOnCPU, every_epoch, make_trainer


class LeavesShardsOffloaded(ModelParallelStrategy):
    def model_to_device(self):
        pass  # FSDP2 refuses an offloaded shard that has been moved to the GPU.


@dataclass(frozen=True)
class Program:
    strategy: str  # "auto", "ddp", "fsdp1" or "fsdp2"
    gathered: bool = False
    fused: bool = False
    offloaded: bool = False
    fp8: bool = False
    frozen: bool = False  # Only the last layer is trained.

    def __str__(self):
        return " ".join([self.strategy, *(name for name, value in vars(self).items() if value is True)])

    def make_strategy(self, device):
        if self.strategy == "fsdp1":
            kind = FSDPStrategy if device.is_gpu else FSDPOnCPU
            return kind(state_dict_type="full" if self.gathered else "sharded", auto_wrap_policy={torch.nn.Linear})
        if self.strategy == "fsdp2":
            kind = LeavesShardsOffloaded if self.offloaded else ModelParallelStrategy
            return kind(device.ranks, 1, save_distributed_checkpoint=not self.gathered)
        return self.strategy


class Stack(L.LightningModule):
    """Eight steps an epoch, with dropout and shuffling. Its matrices are large enough to be copied late."""

    def __init__(self, program, device, seed=0, width=256, depth=3):
        super().__init__()
        self.program, self.has_gpu, self.width, self.is_sharded = program, device.is_gpu, width, False
        torch.manual_seed(seed)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(depth))
        self.layers[:-1].requires_grad_(not program.frozen)
        if program.fp8:
            from torchao.float8 import Float8LinearConfig, convert_to_float8_training

            config = Float8LinearConfig(emulate=not device.is_gpu, enable_fsdp_float8_all_gather=True)
            convert_to_float8_training(self.layers, config=config)

    def configure_model(self):
        if self.program.strategy == "fsdp2" and not self.is_sharded:
            self.is_sharded = True
            policy = CPUOffloadPolicy(pin_memory=self.has_gpu) if self.program.offloaded else OffloadPolicy()
            for layer in self.layers:
                fully_shard(layer, mesh=self.device_mesh["data_parallel"], offload_policy=policy)

    def training_step(self, batch):
        for layer in self.layers:
            batch = torch.nn.functional.dropout(layer(batch).tanh(), 0.1)
        loss = (batch - 0.5).square().mean()
        self.log("score", loss)
        return loss

    def configure_optimizers(self):
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=1e-3, fused=self.program.fused or None)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9), "interval": "step"}]

    def train_dataloader(self):
        ranks = self.trainer.world_size
        rows = torch.randn(8 * 16 * ranks, self.width, generator=torch.Generator().manual_seed(0))
        return DataLoader(rows, batch_size=16, sampler=DistributedSampler(rows, ranks, self.global_rank))


class Losses(L.Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.values.append(outputs["loss"].item())


class Peaks(L.Callback):
    """The most memory that is added until training starts, until its third step ends, and by a save after that."""

    def __init__(self, device, path):
        self.device, self.path, self.at_first, self.bytes = device, path, device.reset_peak(), {}

    def on_train_start(self, trainer, module):
        self.bytes["start"] = self.device.peak() - self.at_first

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            self.bytes["training"], before = self.device.peak() - self.at_first, self.device.reset_peak()
            trainer.save_checkpoint(self.path)
            self.bytes["save"] = self.device.peak() - before


def fit(device, module, root, *callbacks, steps=6, every=3, plugin=True, resume=None, **saving):
    """Returns this rank's losses. It saves 3.ckpt, 6.ckpt and so on."""
    losses = Losses()
    checkpoints = [every_epoch(root, filename="{step}", every_n_train_steps=every, **saving)] if every else []
    make_trainer(
        root,
        losses,
        *callbacks,
        *checkpoints,
        max_steps=steps,
        strategy=module.program.make_strategy(device),
        plugins=[SafeCheckpointIO()] if plugin else None,
        enable_checkpointing=bool(every),
        **device.trainer_options,
    ).fit(module, ckpt_path=resume)
    return losses.values
