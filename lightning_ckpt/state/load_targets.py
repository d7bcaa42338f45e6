"""Decides how the tensors of a checkpoint are sharded in this run."""

import warnings
from typing import Protocol

import torch
import torch.distributed as dist

from lightning_ckpt.adapters import dtensor
from lightning_ckpt.engine.requests import Read
from lightning_ckpt.shard import Shape, TensorInfo
from lightning_ckpt.state.model import Topology


class LiveShards(Protocol):
    """The distributed tensors of a running model."""

    def has_weight(self, name: str) -> bool:
        """Returns whether the model has a weight of this name."""

    def weight_template(self, name: str, shape: Shape) -> torch.Tensor | None:
        """Returns the live weight of this name, if it is distributed and has this shape."""

    def weight_destination(self, name: str, shape: Shape) -> torch.Tensor | None:
        """Returns a template that is sharded like this weight, on the device that holds its values during the load."""

    def optimizer_template(self, optimizer: int, parameter: str | int, shape: Shape) -> torch.Tensor | None:
        """Returns the distributed tensor that an optimizer's state for this parameter is sharded like, if any."""


class ShardLikeLive:
    """The `LoadTarget` that shards each stored tensor like its live counterpart. It serves one load.

    It knows the addresses of a Trainer's checkpoint. All ranks call it together, since it may make a device mesh.

    Args:
        live: The running model, or None if that is not sharded.
        skips_optimizers: Whether the optimizers' state is left unread.
        cuts_whole_state: Whether optimizer state that was saved whole is sharded as it is read, and not afterwards.
    """

    def __init__(
        self,
        topology: Topology,
        *,
        live: LiveShards | None,
        optimizer_count: int,
        skips_optimizers: bool = False,
        cuts_whole_state: bool = False,
    ) -> None:
        self._topology, self._live, self._cuts_whole_state = topology, live, cuts_whole_state
        self._optimizer_count, self._skips_optimizers = optimizer_count, skips_optimizers
        self._meshes = [] if topology.mesh is None else [topology.mesh]
        # The names of the saved weights, by their shape and sharding. An index lists the weights first.
        self._saved_weights: dict[tuple[Shape, str | None], list[str]] = {}

    def __call__(self, info: TensorInfo) -> torch.Tensor | Read:
        """Returns the distributed tensor that a stored tensor should be sharded like, or else how to read it."""
        target = self._target_for(info)
        return Read.WHOLE if target is None else target

    def _target_for(self, info: TensorInfo) -> torch.Tensor | Read | None:
        alike_weights = self._saved_weights.setdefault((info.shape, info.sharding), [])
        match info.address:
            case ("state_dict", str(name)):
                alike_weights.append(name)
                return self._live.weight_destination(name, info.shape) if self._live else None
            case ("optimizer_states", *_) if self._skips_optimizers:
                return Read.SKIP
            case ("optimizer_states", _, "by_rank", str(rank_key)) if rank_key != self._topology.rank_key:
                # On another mesh, every rank's entry is needed to see whether they are all alike.
                return Read.SKIP if rank_key.partition(" of ")[2] == self._topology.shape else None
            case ("optimizer_states", int(optimizer), "state", parameter, *_) if info.sharding:
                if self._live is None or optimizer >= self._optimizer_count:
                    return None
                template = self._live.optimizer_template(optimizer, parameter, info.shape)
                # Factored and replicated state keeps the placements that it was saved with, if the mesh is unchanged.
                if template is not None and not alike_weights and dtensor.is_on(info.sharding, self._topology.mesh):
                    return self._as_saved(info)
                return template
            case ("optimizer_states", int(optimizer), "state", parameter, field) if self._cuts_whole_state:
                if self._live is None or optimizer >= self._optimizer_count or field == "step" or info.quantized:
                    return None
                template = self._live.optimizer_template(optimizer, parameter, info.shape)
                return template if template is not None and template.shape == info.shape else None
        return self._like_a_weight(info, alike_weights) if info.sharding else None

    def _like_a_weight(self, info: TensorInfo, alike_weights: list[str]) -> torch.Tensor | None:
        """Returns the template for a tensor that was sharded like a weight, such as that weight's moving average.

        The tensor then follows the weight onto any mesh.
        """
        if self._live is None:
            return None if alike_weights else self._as_saved(info)
        names = [name for name in alike_weights if self._live.has_weight(name)]  # A hook may rename the others.
        if not names:
            return self._as_saved(info)
        path = ".".join(map(str, info.address))
        best_match = max(names, key=lambda name: len(name) if path.endswith(name) else 0)
        return self._live.weight_template(best_match, info.shape)

    def _as_saved(self, info: TensorInfo) -> torch.Tensor | None:
        topology = self._topology
        if not (dist.is_initialized() and dist.get_world_size() == topology.world_size):
            return None
        template = dtensor.template_for(info.sharding or "", info.shape, topology.device_type, self._meshes)
        if template is None and topology.rank == 0:
            message = f"{info.key!r} was sharded in a way that these ranks do not allow, so it comes back whole."
            warnings.warn(message, stacklevel=1)
        return template
