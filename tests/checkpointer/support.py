"""A small plain loop, under each kind of parallelism that torch offers."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.support.compare import whole
from tests.support.training import gathering, world_size

WIDTH = 32


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def network(seed=0, width=WIDTH):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Dropout(0.2))


def parallelized(model, kind):
    """The model under a kind of parallelism. "plain" leaves each rank a model of its own."""
    if "fp8" in kind:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
        model = convert_to_float8_training(model, config=config)
    if "tp" in kind:
        mesh = init_device_mesh("cpu", (world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return fully_shard(model, mesh=mesh["data"]) if "fsdp2" in kind else model
    if "fsdp2" in kind:
        return fully_shard(model, mesh=init_device_mesh("cpu", (world_size(),)))
    if "fsdp1" in kind:
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params="flat" not in kind)
    if "ddp" in kind:
        model = DistributedDataParallel(model)
    return torch.compile(model, backend="eager") if "compiled" in kind else model


class Loop:
    """Its data and its dropout come from torch's default generator, which differs between data-parallel ranks."""

    def __init__(self, kind="plain", seed=0, width=WIDTH):
        self.kind, self.width, self.model = kind, width, parallelized(network(seed, width), kind)
        if "zero" in kind:
            self.optimizer = ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.Adam, lr=0.01)
        else:
            self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.9)
        torch.manual_seed(100 * seed + (rank() // 2 if "tp" in kind else rank()))
        self.state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler, "step": 0}

    @property
    def with_rng(self):
        self.state["rng"] = torch.default_generator
        return self.state

    def train(self, steps):
        losses = []
        for _ in range(steps):
            (loss := self.model(torch.randn(16, self.width)).square().mean()).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            self.state["step"] += 1
            losses.append(loss.item())
        return losses

    def weights(self):
        """Whole weights under their plain names, as torch itself gathers them."""
        if "fsdp1" in self.kind:
            with gathering(self.model, rank0_only=False):
                return whole(self.model.state_dict())
        weights = whole(self.model.state_dict())
        return {name.removeprefix("_orig_mod.").removeprefix("module."): value for name, value in weights.items()}

    def moments(self):
        """Each parameter's whole optimizer state, in the model's order."""
        if "fsdp1" in self.kind:
            with gathering(self.model, rank0_only=False):
                by_name = FullyShardedDataParallel.optim_state_dict(self.model, self.optimizer)["state"]
            return [whole(by_name[name]) for name in self.weights()]
        return [whole(self.optimizer.state[parameter]) for parameter in self.model.parameters()]
