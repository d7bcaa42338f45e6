"""Programs with each strategy that runs on the CPU, on two ranks, and with the plugin's own modes and layouts."""

from dataclasses import replace
from functools import partial

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.differential.classifier import CLASSES, Classifier
from tests.differential.program import Program
from tests.differential.programs import callbacks, loaders, loops, optimizers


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


class PipelineStage(Classifier):
    """Each rank holds layers under names that no other rank has."""

    def configure_model(self):
        if not hasattr(self, "stages"):
            self.stages = nn.ModuleDict({str(self.global_rank): nn.Sequential(self.backbone, self.head)})
            del self.backbone, self.head

    def forward(self, points):
        return self.stages[str(self.global_rank)](points)


def under(strategy, name):
    """Returns a program of another group, moved from one device to "DDP" or "FSDP2"."""
    others = [*callbacks.PROGRAMS, *loaders.PROGRAMS, *loops.LOOPS, *optimizers.OPTIMIZERS, *optimizers.ARRANGEMENTS]
    (program,) = (program for program in others if program.name == name)
    return replace(program, name=f"{name}, under {strategy}", strategy=strategy.lower(), combines=False)


tensor_parallel = partial(ModelParallelStrategy, data_parallel_size=1, tensor_parallel_size=2)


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
    Program("FSDP2 beside an expert on each rank", module=HasAnExpertOnEachRank, strategy="fsdp2", combines=False),
    Program("Layers that only one rank has", module=PipelineStage, strategy=tensor_parallel, combines=False),
    Program("Tensor parallelism", module=TensorParallel, strategy=tensor_parallel, combines=False),
    Program("FSDP1, sharded", strategy="fsdp1 sharded", combines=False),
    Program("FSDP1, gathered into one file", strategy="fsdp1 full", combines=False),
    under("DDP", "EarlyStopping"),
    under("DDP", "Gradient accumulation, saved between two steps"),
    under("DDP", "Gradient accumulation over two validations"),
    under("DDP", "ModelPruning"),
    under("DDP", "StatefulDataLoader over a stream with state"),
    under("DDP", "StochasticWeightAveraging"),
    under("DDP", "WeightAveraging"),
    under("DDP", "WeightedRandomSampler"),
    under("FSDP2", "A parameter group that is added late"),
    under("FSDP2", "An empty parameter group"),
    under("FSDP2", "BaseFinetuning"),
    under("FSDP2", "Gradient accumulation, saved between two steps"),
    under("FSDP2", "ModelCheckpoint with top-k and last"),
    under("FSDP2", "Two optimizers"),
]
