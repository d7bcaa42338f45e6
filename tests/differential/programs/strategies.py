"""Programs with each strategy that runs on the CPU, on two ranks, and with the plugin's own modes and layouts."""

from functools import partial

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.differential.classifier import CLASSES, Classifier
from tests.differential.program import Program
from tests.differential.programs import callbacks, optimizers


class TensorParallel(Classifier):
    def configure_model(self):
        if not isinstance(self.head[0].weight, DTensor):
            plan = {"0": ColwiseParallel(), "3": RowwiseParallel()}
            parallelize_module(self.head, self.device_mesh["tensor_parallel"], plan)


class HasAnExpertOnEachRank(Classifier):
    """Beside the sharded layers, each rank trains a layer of its own under the same name."""

    def configure_model(self):
        super().configure_model()
        if not hasattr(self, "expert"):
            with torch.random.fork_rng():
                torch.manual_seed(self.global_rank)
                self.expert = nn.Linear(CLASSES, CLASSES)

    def forward(self, points):
        return self.expert(super().forward(points))


def fsdp2(name, **fields):
    return Program(f"FSDP2 with {name}", strategy="fsdp2", combines=False, **fields)


PROGRAMS = [
    Program("One device, in the shards layout", io_options={"layout": "shards"}),
    Program("One device, with a writer process", io_options={"mode": "spawn"}, combines=False),
    Program("One device, with blocking saves", io_options={"mode": "sync"}),
    Program("DDP", strategy="ddp"),
    Program("DDP in the shards layout", strategy="ddp", io_options={"layout": "shards"}),
    Program("DDP that finds unused parameters", strategy="ddp_find_unused_parameters_true"),
    # Each of its runs imports torch anew, so it saves less often.
    Program("ddp_spawn", strategy="ddp_spawn", save_intervals=(8,), combines=False),
    Program("FSDP2", strategy="fsdp2"),
    Program("FSDP2, gathered into one file", strategy="gathered"),
    fsdp2("an expert on each rank", module=HasAnExpertOnEachRank),
    fsdp2("an empty parameter group", module=optimizers.HasAnEmptyGroup),
    fsdp2("a parameter group that is added late", module=optimizers.AddsAGroupLate),
    fsdp2("two optimizers", module=optimizers.TwoOptimizers, save_intervals=(8, 20)),
    fsdp2("BaseFinetuning", callbacks=(callbacks.ThawBackbone,)),
    Program("Tensor parallelism", module=TensorParallel, strategy=partial(ModelParallelStrategy, 1, 2), combines=False),
    Program("FSDP1, sharded", strategy="fsdp1 sharded", combines=False),
    Program("FSDP1, gathered into one file", strategy="fsdp1 full", combines=False),
]
