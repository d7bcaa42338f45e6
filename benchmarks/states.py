"""The states that are saved."""

import math
import os
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

TINY = os.environ.get("TINY_BENCHMARK") == "1"  # It shows quickly that a part runs. The figures then mean nothing.
WIDTH, VOCABULARY, EXPERTS = (16, 100, 40) if TINY else (768, 50257, 20_000)
_BLOCK = [(1,), (1,), (1, 3), (3,), (1, 1), (1,), (1,), (1,), (1, 4), (4,), (4, 1), (1,)]
SIX_BLOCKS = [tuple(WIDTH * n for n in shape) for shape in _BLOCK * 6]  # A third of state A, for what is slow.
GPT2_SHAPES = [(VOCABULARY, WIDTH), (1024, WIDTH), *SIX_BLOCKS * 2, (WIDTH,), (WIDTH,)]
GPT2_BYTES = 4 * sum(map(math.prod, GPT2_SHAPES))  # These are the weights alone.


def random(shape: tuple[int, ...], device: str, mesh: DeviceMesh | None) -> torch.Tensor:
    tensor = torch.rand(shape, device=device)
    return tensor if mesh is None else distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None).clone()


def weights_of(shapes: list[tuple[int, ...]], device: str = "cpu", mesh: DeviceMesh | None = None) -> dict:
    return {f"layer{index}.weight": random(shape, device, mesh) for index, shape in enumerate(shapes)}


def gpt2_with_adam(device: str = "cpu", mesh: DeviceMesh | None = None, shapes: list = GPT2_SHAPES) -> dict:
    """State A. With a mesh it is sharded as FSDP2 would."""
    weights = weights_of(shapes, device, mesh)
    moments = {
        name: {"step": torch.tensor(1.0), "exp_avg": weight * 0.1, "exp_avg_sq": weight * weight}
        for name, weight in weights.items()
    }
    return {"state_dict": weights, "optimizer_states": [{"state": moments}]}


def many_experts(device: str = "cpu", mesh: DeviceMesh | None = None, count: int = EXPERTS) -> dict:
    """State B."""
    return {"state_dict": {f"experts.{index}.weight": random((64, 64), device, mesh) for index in range(count)}}


STATES = {
    "State A": gpt2_with_adam,
    "State B": many_experts,
    "Six blocks of state A": partial(gpt2_with_adam, shapes=SIX_BLOCKS),
    "A quarter of state B": partial(many_experts, count=EXPERTS // 4),
}


def make_state(name: str, device: str) -> dict:
    """Returns this rank's share. All ranks call this together."""
    size = dist.get_world_size()
    return STATES[name](device, init_device_mesh(device, (size,)) if size > 1 else None)


def flattened(value: object, path: str = "") -> dict[str, torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return {path: value}
    steps = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: tensor for step, child in steps for key, tensor in flattened(child, f"{path}.{step}").items()}


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def local_tensors(state: dict) -> list[torch.Tensor]:
    return list(map(local_tensor, flattened(state).values()))
