"""The states that are saved."""

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

WIDTH = 768
_BLOCK = [(1,), (1,), (1, 3), (3,), (1, 1), (1,), (1,), (1,), (1, 4), (4,), (4, 1), (1,)]
GPT2_SHAPES = [(50257, WIDTH), (1024, WIDTH), *(tuple(WIDTH * n for n in s) for s in _BLOCK * 12), (WIDTH,), (WIDTH,)]


def random(shape: tuple[int, ...], device: str, mesh: DeviceMesh | None) -> torch.Tensor:
    tensor = torch.rand(shape, device=device)
    return tensor if mesh is None else distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None).clone()


def gpt2_with_adam(device: str = "cpu", mesh: DeviceMesh | None = None) -> dict:
    """State A. With a mesh it is sharded as FSDP2 would."""
    weights = {f"layer{index}.weight": random(shape, device, mesh) for index, shape in enumerate(GPT2_SHAPES)}
    moments = {
        name: {"step": torch.tensor(1.0), "exp_avg": torch.rand_like(weight), "exp_avg_sq": torch.rand_like(weight)}
        for name, weight in weights.items()
    }
    return {"state_dict": weights, "optimizer_states": [{"state": moments}]}


def many_experts(device: str = "cpu", mesh: DeviceMesh | None = None, count: int = 20_000) -> dict:
    """State B."""
    return {"state_dict": {f"experts.{index}.weight": random((64, 64), device, mesh) for index in range(count)}}


STATES = {"A": gpt2_with_adam, "B": many_experts}


def flattened(value: object, path: str = "") -> dict[str, torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return {path: value}
    steps = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: tensor for step, child in steps for key, tensor in flattened(child, f"{path}.{step}").items()}


def local_tensors(state: dict) -> list[torch.Tensor]:
    return [getattr(tensor, "_local_tensor", tensor) for tensor in flattened(state).values()]
