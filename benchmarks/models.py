"""The module that is trained and resumed, and its Trainer."""

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import FSDPModule, fully_shard

from benchmarks.states import GPT2_SHAPES


class Weights(torch.nn.Module):
    """FSDP2 refuses a bare `ParameterList`."""

    def __init__(self, shapes: list[tuple[int, ...]]) -> None:
        super().__init__()
        self.values = torch.nn.ParameterList(torch.rand(shape) for shape in shapes)


class Gpt2Shaped(L.LightningModule):
    """Has state A's weights, which Adam really steps. It has no forward or backward pass, and constant gradients."""

    def __init__(self, shapes: list[tuple[int, ...]] = GPT2_SHAPES) -> None:
        super().__init__()
        self.weights = Weights(shapes)

    def configure_model(self) -> None:
        if self.device_mesh is not None and not isinstance(self.weights, FSDPModule):
            fully_shard(self.weights, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: int) -> torch.Tensor:
        return torch.zeros(())

    def validation_step(self, batch: int) -> None:
        pass

    def backward(self, loss: torch.Tensor) -> None:
        for weight in self.parameters():
            weight.grad = torch.ones_like(weight) if weight.grad is None else weight.grad

    def optimizer_zero_grad(self, *_: object) -> None:
        pass

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), fused=True)


def make_trainer(strategy: object = "auto", **options: object) -> L.Trainer:
    """Returns a quiet Trainer. Every strategy but "auto" gets two ranks, and "fsdp2" is one of the names."""
    if strategy == "fsdp2":
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    defaults = {
        "accelerator": "cpu",
        "devices": 1 if strategy == "auto" else 2,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "logger": False,
        "use_distributed_sampler": False,
    }
    return L.Trainer(strategy=strategy, **defaults | options)


def plugins_for(layout: str | None) -> list:
    """Returns our plugin with that layout. None stands for stock Lightning, which then imports nothing of ours."""
    if layout is None:
        return []
    from lightning_ckpt import SafeCheckpointIO

    return [SafeCheckpointIO(layout=layout)]


def save_after_one_step(
    path: object, layout: str | None, strategy: str = "auto", shapes: list[tuple[int, ...]] = GPT2_SHAPES
) -> None:
    """All ranks call this together."""
    trainer = make_trainer(strategy, plugins=plugins_for(layout), max_steps=1)
    trainer.fit(Gpt2Shaped(shapes), [0])
    trainer.save_checkpoint(path)
