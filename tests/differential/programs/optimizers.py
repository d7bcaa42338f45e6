"""Programs with each of torch's optimizers, and with the ways to arrange parameters among optimizers."""

from functools import partial

import lightning as L
import torch
from lightning.fabric.utilities.apply_func import move_data_to_device
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils._pytree import tree_map_only

from tests.differential.classifier import CLASSES, FEATURES, Classifier
from tests.differential.program import Program


class OptimizesMatrices(Classifier):
    """Muon takes only matrices."""

    def parameters_to_optimize(self):
        return [parameter for parameter in self.parameters() if parameter.ndim == 2]


class SparseEmbedding(Classifier):
    """It looks up the sign of each feature, since SparseAdam takes only sparse gradients."""

    def __init__(self, program):
        super().__init__(program)
        self.backbone, self.head = nn.EmbeddingBag(2 * FEATURES, CLASSES, sparse=True), nn.Dropout(0.2)

    def forward(self, points):
        return super().forward(2 * torch.arange(FEATURES) + (points > 0))


class DecaysOnlyMatrices(Classifier):
    def parameters_to_optimize(self):
        parameters = super().parameters_to_optimize()
        return [
            {"params": [parameter for parameter in parameters if parameter.ndim == 1], "weight_decay": 0.0},
            {"params": [parameter for parameter in parameters if parameter.ndim > 1], "weight_decay": 0.1},
        ]


class HasAnEmptyGroup(Classifier):
    def parameters_to_optimize(self):
        return [{"params": [], "weight_decay": 0.0}, {"params": super().parameters_to_optimize()}]


class NamesItsParameters(Classifier):
    def parameters_to_optimize(self):
        return list(self.named_parameters())


class FrozenBackbone(Classifier):
    """The optimizer holds the frozen parameters too, and never gets state for them."""

    def __init__(self, program):
        super().__init__(program)
        self.backbone.requires_grad_(False)

    def parameters_to_optimize(self):
        return self.parameters()


class AddsAGroupLate(Classifier):
    """The backbone joins the optimizer in the second epoch. A run that resumes after that must start with its group."""

    trains_backbone = False

    def parameters_to_optimize(self):
        backbone = [{"params": self.backbone.parameters()}] if self.trains_backbone else []
        return [{"params": self.head.parameters()}, *backbone]

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.add_backbone()

    def add_backbone(self):
        self.trains_backbone = True
        self.backbone.zero_grad()
        self.trainer.optimizers[0].add_param_group({"params": self.backbone.parameters()})

    def on_save_checkpoint(self, checkpoint):
        checkpoint["trains_backbone"] = self.trains_backbone

    def on_load_checkpoint(self, checkpoint):
        if checkpoint["trains_backbone"] and self.trainer.optimizers:  # Sharding strategies load after their set-up.
            self.add_backbone()
        self.trains_backbone = checkpoint["trains_backbone"]


class ManualOptimization(Classifier):
    def __init__(self, program):
        super().__init__(program)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(loss := super().training_step(batch))
        self.optimizers().step()
        return loss

    def on_train_epoch_end(self):
        if scheduler := self.lr_schedulers():
            scheduler.step()


class ManualAccumulation(ManualOptimization):
    """It steps on the first, third and fifth batch of an epoch."""

    def training_step(self, batch, batch_idx):
        self.manual_backward(loss := self.loss(batch))
        self.log("loss", loss)
        if batch_idx % 2 == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return loss


class TwoOptimizers(ManualOptimization):
    """They take turns on each batch, as those of a GAN do, so `global_step` runs twice as fast as the logger's step."""

    def training_step(self, batch):
        for index, optimizer in enumerate(self.optimizers()):
            self.zero_grad()
            self.manual_backward(loss := self.loss(batch))
            optimizer.step()
            self.log(f"loss_{index}", loss)
        return loss

    def configure_optimizers(self):
        return [optim.SGD(self.backbone.parameters(), 0.01, 0.9), self.program.optimizer(self.head.parameters())]


class WalkOptimizerState(L.Callback):
    """Uses Lightning's and torch's own helpers on `optimizer.state`. Both expect a real dict."""

    def on_train_batch_start(self, trainer, *_):
        state = trainer.optimizers[0].state
        tree_map_only(torch.Tensor, lambda tensor: tensor.mul_(0.9) if tensor.ndim else tensor, state)
        move_data_to_device(state, torch.device("cpu"))


def using(kind, name=None, module=Classifier, combines=True, **options):
    optimizer = partial(kind, **{"lr": 0.01} | options)
    return Program(name or kind.__name__, module=module, optimizer=optimizer, combines=combines)


zero = partial(ZeroRedundancyOptimizer, optimizer_class=optim.Adam, lr=0.01)

OPTIMIZERS = [
    using(optim.Adadelta),
    using(optim.Adafactor, combines=False),
    using(optim.Adagrad),
    using(optim.Adam),
    using(optim.Adam, "Adam with amsgrad and foreach", amsgrad=True, foreach=True),
    using(optim.Adamax),
    using(optim.AdamW),
    using(optim.AdamW, "AdamW, fused", fused=True, combines=False),
    using(optim.ASGD, t0=3),
    using(optim.LBFGS, max_iter=2, history_size=3, combines=False),
    using(optim.Muon, module=OptimizesMatrices, ns_steps=1, combines=False),
    using(optim.NAdam),
    using(optim.RAdam),
    using(optim.RMSprop, momentum=0.9, centered=True, lr=0.001),
    using(optim.Rprop, combines=False),
    using(optim.SGD),
    using(optim.SGD, "SGD with momentum", momentum=0.9, nesterov=True),
    using(optim.SparseAdam, module=SparseEmbedding, combines=False),
    Program("ZeroRedundancyOptimizer", optimizer=zero, strategy="ddp", combines=False),
    Program(
        "ZeroRedundancyOptimizer in the shards layout",
        optimizer=zero,
        strategy="ddp",
        io_options={"layout": "shards"},
        combines=False,
    ),
]

ARRANGEMENTS = [
    Program("Two parameter groups", module=DecaysOnlyMatrices),
    Program("An empty parameter group", module=HasAnEmptyGroup),
    Program("A parameter group that is added late", module=AddsAGroupLate, combines=False),
    Program("Named parameters", module=NamesItsParameters),
    Program("Frozen parameters", module=FrozenBackbone),
    Program(
        "Manual optimization",
        module=ManualOptimization,
        scheduler=partial(optim.lr_scheduler.StepLR, step_size=1, gamma=0.5),
        combines=False,
    ),
    Program("Manual gradient accumulation", module=ManualAccumulation, combines=False),
    Program("Two optimizers", module=TwoOptimizers, save_intervals=(8, 20), combines=False),
    Program("A callback that walks the optimizer's state", callbacks=(WalkOptimizerState,)),
]
