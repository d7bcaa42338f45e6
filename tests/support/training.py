"""Small real Lightning programs."""

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
    fully_shard,
)
from torch.utils.data import DataLoader, DistributedSampler

from tests.support.compare import whole


class Net(L.LightningModule):
    """Two steps an epoch. Its batch norm makes the ranks' buffers differ."""

    def __init__(self, width=6, seed=0, extra=False):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        linear, norm = torch.nn.Linear, torch.nn.BatchNorm1d
        self.layers = torch.nn.Sequential(linear(5, width), norm(width), linear(width, width), linear(width, 3))
        if extra:
            self.layers.add_module("extra", linear(3, 3))

    def configure_model(self):
        if self.device_mesh is not None and not isinstance(self.layers, torch.distributed.fsdp.FSDPModule):
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        self.log("score", float((self.global_step * 7) % 5))
        return self.layers(batch).square().mean()

    def test_step(self, batch):
        self.log("test_loss", self.layers(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    def train_dataloader(self):
        size, rank = self.trainer.world_size, self.global_rank
        rows = torch.randn(8 * size, 5, generator=torch.Generator().manual_seed(0))
        return DataLoader(rows, batch_size=4, sampler=DistributedSampler(rows, size, rank, shuffle=False))

    test_dataloader = train_dataloader


class Record(L.Callback):
    """Keeps the losses, and the whole weights and optimizer state at the start and end of training."""

    def __init__(self):
        self.losses = []

    def on_train_start(self, trainer, module):
        self.start = training_state(trainer)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(outputs["loss"].item())

    def on_train_end(self, trainer, module):
        self.end = training_state(trainer)

    def __getstate__(self):
        """Lightning adds the module's `log` methods, which would drag the module along."""
        return {name: value for name, value in vars(self).items() if not callable(value)}


def training_state(trainer):
    module = trainer.lightning_module
    weights = whole(module.state_dict())
    state = trainer.optimizers[0].state
    moments = {name: whole(state[value]) for name, value in module.named_parameters() if value in state}
    return {"weights": weights, "moments": moments, "lr": trainer.optimizers[0].param_groups[0]["lr"]}


def world_size():
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def make_trainer(root, *callbacks, epochs=2, **options):
    defaults = {
        "accelerator": "cpu",
        "devices": world_size(),
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return L.Trainer(default_root_dir=root, callbacks=list(callbacks), max_epochs=epochs, **defaults | options)


def every_epoch(root, **options):
    """Keeps 0.ckpt, 1.ckpt and so on."""
    return ModelCheckpoint(
        root, **{"filename": "{epoch}", "auto_insert_metric_name": False, "save_top_k": -1} | options
    )


def gathering(module, world_size=None, rank0_only=True):
    configs = (
        kind(offload_to_cpu=False, rank0_only=rank0_only) for kind in (FullStateDictConfig, FullOptimStateDictConfig)
    )
    return FullyShardedDataParallel.state_dict_type(module, StateDictType.FULL_STATE_DICT, *configs)


class FSDPOnCPU(L.pytorch.strategies.FSDPStrategy):
    def _setup_model(self, model):
        # Offloading from the CPU to itself copies nothing, and FSDP then frees or reuses the memory.
        L.pytorch.strategies.fsdp._get_full_state_dict_context = gathering
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


def make_strategy(name):
    """Lightning's own names, "fsdp2", "gathered" for its single files, and "fsdp1 sharded" or "fsdp1 full"."""
    if name.startswith("fsdp1"):
        return FSDPOnCPU(state_dict_type=name.split()[1], auto_wrap_policy={torch.nn.Linear})
    if name not in ("fsdp2", "gathered"):
        return name
    return L.pytorch.strategies.ModelParallelStrategy(world_size(), 1, save_distributed_checkpoint=name == "fsdp2")
