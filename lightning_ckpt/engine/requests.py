"""Everything about one call of the engine, as a frozen value."""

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
    """What the running models can tell about a state, for the comparison across ranks. This class knows nothing.

    Attributes:
        parallel_layout: A text that is equal for two runs whose ranks have the same roles.
        averaged_state: The data pointers of the optimizer state that follows from averaged gradients. While the weights
            are equal, a sample of its bytes will do.
        broadcast: The data pointers of the buffers that will be overwritten with rank 0's, and so need no comparison.
        ungathered: What this rank holds of the root's entries that have been gathered on rank 0, by their keys.
        sections_before_hooks: The sections that the state had before the user's hooks could drop any.
    """

    parallel_layout: str | None = None
    averaged_state: Set[int] = frozenset()
    broadcast: Set[int] = frozenset()
    ungathered: Mapping[Any, Any] = MappingProxyType({})
    sections_before_hooks: Set[Address] = frozenset()

    def is_compared(self, section: Address) -> bool:
        """Returns False for a section that all ranks are to get from rank 0, whatever they hold."""
        return True

    def weight_names(self, section: Address) -> Set[str] | None:
        """Returns the names of the weights of the module that is saved as this section, or None if none is."""
        return None

    def plain_weights(self, section: Address) -> Mapping[str, torch.Tensor]:
        """Returns that module's own parameters and buffers by name, except those that are distributed."""
        return {}


@dataclass(frozen=True, kw_only=True)
class SaveRequest:
    """One save. The engine keeps no reference to it, or to its state, once `Engine.save` has returned.

    Attributes:
        state: What to save. Its tensors may be live ones.
        path: Where to save it. If the ranks name different paths, rank 0's counts.
        coordinator: The ranks that all make this call. None stands for all ranks if the state holds a distributed
            tensor, and for this process alone otherwise.
        background: Whether the call may return as soon as it has a snapshot.
        weight_keys: The keys at the state's root that hold a model's weights.
        replicated: Returns the data pointers of the plain tensors whose writing the ranks share, if they turn out
            equal. Rank 0 writes every other plain tensor. It is called only when a new plan is needed.
        live: Helps to tell a rank's own tensors from copies of rank 0's.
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
    """Is the load target that reads every tensor whole."""
    return Read.WHOLE


@dataclass(frozen=True, kw_only=True)
class RankRole:
    """The rank that a load is for. If the checkpoint's ranks had the same layout, it gets its own tensors back.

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
        role: The rank whose state is wanted. With None it is rank 0's, with the weights that only other ranks held.
        map_location: As for `torch.load`. The tensors of a shard directory count as saved on the CPU.
        weights_only: As for `torch.load`.
        target: How to load each tensor of a shard directory, and each wrapper tensor of a single file. All ranks ask it
            about the same tensors in the same order, so it may call collectives.
        memory_map: Whether a single file is to be checked by the ranks together and then mapped, so that each can copy
            out just its part. `target` is not asked then. The caller must copy what it keeps, as the file may go away.
        cuts_file: With `memory_map`, whether `target` is asked about a single file's tensors after all, so that each
            rank reads only its part. The file is still mapped unless all ranks set this, and the state allows it.
        name_parameters: Takes such a file's state, and whether this package wrote it. It may put names in the place of
            the positions in its optimizers' states, before `target` sees them.
        dequantize: Whether quantized weights come as plain float32.
        lenient: Whether a wrapper that cannot be put together comes as a dict of its pieces, with a warning.
        weights_key: The key at the state's root under which the weights for `live_weights` lie.
        live_weights: The load may overwrite these with the saved weights of the same name, dtype and shape, once all
            ranks have checked all that they need. The state then holds the live tensors themselves.
        defers_optimizers: Whether the optimizers' state may stay on disk until something looks at it.
        reads_own_shards: Whether the ranks each read other bytes, so that the page cache would serve none of them.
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
        has_stages: Whether the state holds the weights of all pipeline stages, since they ran on another layout.
    """

    state: dict[str, Any]
    is_single_file: bool
    written_by_us: bool
    has_stages: bool
