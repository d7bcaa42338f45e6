"""The frozen requests that describe one save or one load, and the result of a load."""

import enum
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import torch

from lightning_ckpt.engine.coordinator import LOCAL, Coordinator
from lightning_ckpt.engine.staging import LateCopy
from lightning_ckpt.formats.keys import WEIGHTS
from lightning_ckpt.shard import Address, TensorInfo
from lightning_ckpt.storage import StoragePath


class LiveState:
    """What the running models can tell about a state, for the comparison across ranks in `rank_local/`.

    This base class gives the answers for a state without models. `state/live_tensors.py` has the real subclass.

    Attributes:
        parallel_layout: A text that is equal for two runs whose ranks have the same roles.
        averaged_state: The data pointers of the optimizer state that is computed from averaged gradients. While the
            ranks' weights are equal, only a sample of its bytes is compared.
        broadcast: The data pointers of the buffers that will be overwritten with rank 0's, and so need no comparison.
        ungathered: For each root key whose value has been gathered on rank 0, this rank's value before the gather.
        sections_before_hooks: The sections that the state had before the user's hooks could drop any.
    """

    parallel_layout: str | None = None
    averaged_state: Set[int] = frozenset()
    broadcast: Set[int] = frozenset()
    ungathered: Mapping[Any, Any] = MappingProxyType({})
    sections_before_hooks: Set[Address] = frozenset()

    def is_compared(self, section: Address) -> bool:
        """Returns False for a section that all ranks get from rank 0 on a load, whatever they held."""
        return True

    def weight_names(self, section: Address) -> Set[str] | None:
        """Returns the names of the weights of the module that is saved as this section, or None if none is."""
        return None

    def plain_weights(self, section: Address) -> Mapping[str, torch.Tensor]:
        """Returns the live parameters and buffers of this section's module by name, except distributed ones."""
        return {}


@dataclass(frozen=True, kw_only=True)
class SaveRequest:
    """One save. The engine keeps no reference to it, or to its state, once `Engine.save` has returned.

    Attributes:
        state: What to save. Its tensors may be live ones.
        path: Where to save it. If the ranks name different paths, rank 0's path is used.
        coordinator: The ranks that all make this call. None stands for all ranks if the state holds a distributed
            tensor, and for this process alone otherwise.
        background: Whether the call may return as soon as it has a snapshot.
        weight_keys: The keys at the state's root that hold a model's weights.
        replicated: Returns the data pointers of the plain tensors that any rank may write, provided that its copy
            equals rank 0's. Rank 0 writes every other plain tensor. It is called only when a new plan is needed.
        live: Helps to tell the tensors that differ by rank from copies of rank 0's tensors.
        late_copy: The memory that a background save may copy after the call has returned.
        rank_state: Returns what this rank keeps apart from the others, such as its random state. It must return
            None on all ranks or on none.
        varying_text: The key path of a string in the state that `SaveHandle.save_also` replaces. A save that names none
            cannot be repeated.
    """

    state: object
    path: StoragePath
    coordinator: Coordinator | None = None
    background: bool = False
    weight_keys: Address = ("state_dict",)
    replicated: Callable[[], Set[int]] = frozenset
    live: LiveState = field(default_factory=LiveState)
    late_copy: LateCopy | None = None
    rank_state: Callable[[], bytes | None] | None = None
    varying_text: Address | None = None


class Read(enum.Enum):
    """How to load a stored tensor that is not to be sharded like a live one."""

    WHOLE = enum.auto()  # This rank reads all of it.
    LAZY = enum.auto()  # It stays on disk, and the state holds a `StoredTensor` in its place.
    SKIP = enum.auto()  # It is not read, and the state holds a meta tensor in its place.


# Says how to load one stored tensor. If it returns a distributed tensor, each rank reads the matching shard.
LoadTarget = Callable[[TensorInfo], torch.Tensor | Read]


def read_whole(info: TensorInfo) -> Read:
    """The load target that reads every tensor whole."""
    return Read.WHOLE


@dataclass(frozen=True, kw_only=True)
class RankRole:
    """The rank that a load is for. If the checkpoint was saved on the same layout, the rank gets its overlay back.

    Attributes:
        layout: As `LiveState.parallel_layout`. With None, any layout of this many ranks counts as the same.
        meshes: Returns the device meshes that the rank's model uses.
        resumes_training: Whether the state of callbacks and optimizers matters too, and not only the weights.
    """

    rank: int
    world_size: int
    layout: str | None = None
    meshes: Callable[[], Sequence[Any]] = list
    resumes_training: bool = True


@dataclass(frozen=True, kw_only=True)
class LiveWeight:
    """A weight of a running model, and its names there, without those of wrappers. A tied weight has several."""

    names: Sequence[str]
    tensor: torch.Tensor


@dataclass(frozen=True, kw_only=True)
class LoadRequest:
    """One load.

    Attributes:
        path: The checkpoint, in any layout.
        coordinator: The ranks that all make this call, and fail together.
        role: The rank whose state is wanted. With None, the load gives rank 0's state, plus the weights that only other
            ranks held.
        map_location: As for `torch.load`. The tensors of a shard directory count as saved on the CPU.
        weights_only: As for `torch.load`.
        target: How to load each tensor of a shard directory, and each wrapper tensor of a single file. All ranks ask it
            about the same tensors in the same order, so it may call collectives.
        memory_map: Whether a single file is checked by the ranks together and then memory-mapped, so that each rank can
            copy out just its part. `target` is not asked then. The caller must copy what it keeps, since the file may
            be deleted.
        cuts_file: With `memory_map`, whether to try reading only this rank's part of a single file, as `target` says.
            That takes all ranks setting it, and a state that allows it. Otherwise the file is mapped.
        name_parameters: Is called with a single file's state, and with whether this package wrote the file. It may
            replace the parameter indices in the optimizers' states by names, before `target` sees them.
        dequantize: Whether quantized weights come as plain float32.
        lenient: Whether a wrapper that cannot be put together comes as a dict of its pieces, with a warning.
        weights_key: The key at the state's root under which the weights for `live_weights` lie.
        live_weights: The load may overwrite these with the saved weights of the same name, dtype and shape, once all
            ranks have checked all that they need. The state then holds the live tensors themselves.
        defers_optimizers: Whether the optimizers' state may stay on disk until something looks at it.
        reads_own_shards: Whether each rank reads different bytes, so that the ranks gain nothing from the page cache.
    """

    path: StoragePath
    coordinator: Coordinator = LOCAL
    role: RankRole | None = None
    map_location: Any = "cpu"
    weights_only: bool | None = None
    target: LoadTarget = read_whole
    memory_map: bool = False
    cuts_file: bool = False
    name_parameters: Callable[[dict[str, Any], bool], None] = lambda state, written_by_us: None
    dequantize: bool = False
    lenient: bool = False
    weights_key: str = WEIGHTS
    live_weights: Sequence[LiveWeight] = ()
    defers_optimizers: bool = False
    reads_own_shards: bool = False


@dataclass(frozen=True, kw_only=True)
class LoadResult:
    """What a load found.

    Attributes:
        state: The saved state.
        is_single_file: Whether it came from one file. Its tensors are then whole, and mapped if that was requested.
        written_by_us: Whether this package wrote the checkpoint, and not `torch.save`.
        has_stages: Whether the state holds the weights of all pipeline stages, because it was saved on another layout.
    """

    state: dict[str, Any]
    is_single_file: bool
    written_by_us: bool
    has_stages: bool
