"""How each tensor of a checkpoint is to be sharded in this run."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_warn

from lightning_ckpt import adapters
from lightning_ckpt.adapters import dtensor
from lightning_ckpt.formats.keys import plain_name
from lightning_ckpt.plugin.trainee import Trainee, rank_key
from lightning_ckpt.shard import Shape, TensorInfo


class Placement:
    """As it stands, it serves the strategies that keep weights and optimizer state whole."""

    def __init__(self, trainee: Trainee, weights: Mapping[str, Any] | None = None) -> None:
        self.trainee, self._strategy = trainee, trainee.strategy
        self._weights = {plain_name(name): value for name, value in (weights or {}).items()}
        self._root = getattr(trainee.strategy, "_device_mesh", None)
        self._meshes = [] if self._root is None else [self._root]
        self._saved_weights: dict[tuple[Shape, str | None], list[str]] = {}  # an index lists them first

    def parameter(self, optimizer: int, owner: str | int, shape: Shape) -> torch.Tensor | None:
        """The distributed tensor that an optimizer's state of this shape is sharded like."""
        return None

    def template(self, name: str, shape: Shape) -> torch.Tensor | None:
        live = self._weights.get(plain_name(name))
        return (
            live if isinstance(live, torch.Tensor) and adapters.is_distributed(live) and live.shape == shape else None
        )

    def place(self, info: TensorInfo) -> torch.Tensor | None:
        twins = self._saved_weights.setdefault((info.shape, info.sharding), [])
        match info.address:
            case ("state_dict", str(name)):
                twins.append(name)
                return self.template(name, info.shape)
            case ("optimizer_states", *_) if not self.trainee.fitting and self._weights:
                return torch.empty(info.shape, dtype=info.dtype, device="meta")
            case ("optimizer_states", _, "by_rank", str(rank)) if rank != (own := rank_key(self._strategy)):
                is_same_mesh = rank.partition(" of ")[2] == own.partition(" of ")[2]
                return torch.empty(info.shape, dtype=info.dtype, device="meta") if is_same_mesh else None
            case ("optimizer_states", int(index), "state", owner, *_) if info.sharding:
                parameter = self.parameter(index, owner, info.shape) if index < len(self.trainee.optimizers) else None
                # Factored and replicated state keeps placements of its own, as long as the mesh stays.
                has_own = parameter is not None and not twins and dtensor.is_on(info.sharding, self._root)
                return self._as_saved(info) if has_own else parameter
        twins = [name for name in twins if plain_name(name) in self._weights or not self._weights]  # hooks may rename
        if info.sharding and twins:  # such as an average of a weight, which follows it onto any mesh
            path = ".".join(map(str, info.address))
            return self.template(max(twins, key=lambda name: len(name) * path.endswith(name)), info.shape)
        return self._as_saved(info) if info.sharding else None

    def _as_saved(self, info: TensorInfo) -> torch.Tensor | None:
        if not (dist.is_initialized() and dist.get_world_size() == self._strategy.world_size):
            return None
        template = dtensor.template_for(info.sharding or "", info.shape, self._strategy.root_device.type, self._meshes)
        if template is None:
            rank_zero_warn(f"{info.key!r} was sharded in a way that these ranks do not allow, so it comes back whole.")
        return template
