"""The interface between a running model and its state dicts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from torch.optim import Optimizer

from lightning_ckpt.adapters import dtensor
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.engine import Engine
from lightning_ckpt.engine.requests import LiveWeight, LoadTarget, RankRole
from lightning_ckpt.formats.keys import plain_name
from lightning_ckpt.state import buffer_size
from lightning_ckpt.state.live_tensors import data_pointers_of, trained_parameters, with_optimizer_state
from lightning_ckpt.state.load_targets import ShardLikeLive
from lightning_ckpt.state.model import LiveModel, Source

StateDict = dict[str, Any]


class StateBackend(ABC):
    """Collects one model's state for a save, names the targets for a load, and puts loaded state in place.

    A backend is cheap to make, and is made anew for each use, since models and optimizers come and go. Only the
    training thread calls it. If it `is_sharded`, all ranks must call its methods together.

    Some methods take a `default` function, which does the same job the way the caller's framework would. A backend
    calls it for state that every rank holds whole, so that the framework's customizations stay in force.

    Attributes:
        is_sharded: Whether no single rank holds the whole state.
    """

    is_sharded: bool
    _holds_plain_shards: ClassVar[bool] = False  # Whether the live tensors are shards that look like plain tensors.

    def __init__(self, model: LiveModel, engine: Engine) -> None:
        self.model, self.engine = model, engine

    @abstractmethod
    def collect_weights(self, default: Callable[[], StateDict]) -> StateDict:
        """Returns the weights to save. They may be views of the live weights."""

    @abstractmethod
    def collect_optimizer(
        self, optimizer: Optimizer, default: Callable[[], StateDict], coordinator: Coordinator
    ) -> StateDict:
        """Returns one optimizer's state to save. `coordinator` has the ranks that are known to make this call."""

    @abstractmethod
    def load_weights(self, saved: Mapping[str, Any], source: Source, default: Callable[[], object]) -> None:
        """Copies loaded weights into the model."""

    @abstractmethod
    def load_optimizers(
        self, saved: Sequence[StateDict], weights: Mapping[str, Any], source: Source, default: Callable[[], object]
    ) -> None:
        """Gives each optimizer its loaded state. The `weights` that were saved with it show which dtypes changed."""

    def load_target(self, *, with_optimizers: bool, is_unseen: bool = False) -> LoadTarget:
        """Returns the `LoadTarget` for one load, which says how to read every tensor of a Trainer's checkpoint.

        `is_unseen` says that no user code will see the state, so that tensors that were saved whole may be loaded
        sharded.
        """
        return ShardLikeLive(self.model.topology, live=None, optimizer_count=len(self.model.optimizers))

    def live_weights(self) -> StateDict:
        """Returns the model's state dict without a gather. All ranks call this together if it `is_sharded`."""
        return self.model.module.state_dict()

    def fillable_weights(self) -> list[LiveWeight]:
        """Returns the weights that a load may write into directly, before `load_weights` is handed the same tensors."""
        return []

    def settled_weights(self) -> AbstractContextManager[None]:
        """Returns a context within which the live weights are up to date, and stay so."""
        return nullcontext()

    def finish_training(self) -> None:  # noqa: B027
        """Brings the live weights up to date a final time, before the framework moves the model to the CPU."""

    def sample_weights(self) -> StateDict:
        """Returns the weights in the form that a save will see, as far as that is possible without a gather or copy."""
        module = self.model.module
        return dict((*module.named_parameters(), *module.named_buffers()))

    def ungathered_weights(self) -> StateDict | None:
        """Returns this rank's part of the weights if `collect_weights` gathers them on rank 0, and otherwise None."""
        return None

    def ungathered_optimizer(self, optimizer: Optimizer, coordinator: Coordinator) -> StateDict | None:
        """Returns this rank's part of an optimizer's state if `collect_optimizer` gathers it, and otherwise None.

        All ranks of the coordinator call this together.
        """
        return None

    def replicated_addresses(self) -> set[int]:
        """Returns the data pointers of the trained parameters and their optimizer state, which any rank may write.

        A rank writes a plain tensor among them only if it has found that tensor equal to rank 0's.
        """
        ignored = set(getattr(self.model.module, "_ddp_params_and_buffers_to_ignore", ()))
        return data_pointers_of(with_optimizer_state(self.model, trained_parameters(self.model.module, ignored)))

    def meshes(self) -> list[Any]:
        """Returns the device meshes of the model's DTensors and of the strategy."""
        module, root = self.model.module, self.model.topology.mesh
        tensors: list[Any] = [*module.parameters(), *module.buffers()]
        meshes = {tensor.device_mesh: None for tensor in tensors if dtensor.is_dtensor(tensor)}
        return [*meshes, *(root[name] for name in root.mesh_dim_names or ())] if root else list(meshes)

    def role(self, *, resumes_training: bool) -> RankRole:
        """Returns what a load must know to restore this rank's rank-local tensors."""
        topology = self.model.topology
        return RankRole(
            rank=topology.rank,
            world_size=topology.world_size,
            layout=topology.parallel_layout,
            meshes=self.meshes,
            resumes_training=resumes_training,
        )

    def estimate_snapshot(self, layout: str, *, with_optimizers: bool, left_out: Set[str] = frozenset()) -> int:
        """Returns about how many bytes this rank's snapshot will take, without collecting the state if it can.

        `left_out` has the plain names of the parameters that are not going to be saved.
        """
        optimizers = self.model.optimizers if with_optimizers else []
        module = self.model.module
        weights = {name: value for name, value in module.named_parameters() if plain_name(name) not in left_out}
        # Parameters must not be dict keys here. They would be formatted as text, which takes longer than a save's
        # stall.
        others = [dict(module.named_buffers()), [list(optimizer.state.values()) for optimizer in optimizers]]
        size = buffer_size.estimate(weights, others, layout=layout, topology=self.model.topology)
        return size * self.model.topology.world_size if self._holds_plain_shards else size
