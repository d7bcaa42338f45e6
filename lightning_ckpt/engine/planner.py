"""Works out what a rank writes in one save."""

from collections import Counter, defaultdict
from collections.abc import Callable, Set
from typing import Any, NamedTuple

import torch

from lightning_ckpt.engine.assignment import assign_together, outline_of
from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.plan import CachedFile, CachedPlan, PlanCache, SavePlan, signature_of
from lightning_ckpt.engine.split import FoundTensors, HeldTensor, ShardsSplit, file_pickler
from lightning_ckpt.engine.staging import PlannedFile, raw_addresses
from lightning_ckpt.formats.safetensors_layout import SafetensorsLayout
from lightning_ckpt.formats.sharded.index import Entry, StoredBox, encode_index, location
from lightning_ckpt.formats.skeleton import Skeleton, StatePickler
from lightning_ckpt.formats.torch_zip.layout import ZipLayout


class _HeldTensors(NamedTuple):
    shared: list[HeldTensor]  # Several ranks hold them, in whole or in part, and share the writing.
    private: list[HeldTensor]  # They are taken from rank 0 alone, as they are in Lightning.


class _NewTensorError(Exception):
    """Pickling has met a tensor that the cached plan does not know."""


class Planner:
    """Builds the plan for one save, in the training thread. It reuses the cached plan if no tensor has moved.

    The constructor plans as far as it can without the other ranks. If `plan` is then None on any rank, all ranks must
    call `assign_shards` together, and after that `plan_shards`.

    Attributes:
        plan: The plan, once it is known.
        files: The files that this rank writes, with views of the state's tensors.
    """

    def __init__(
        self,
        state: Any,
        found: FoundTensors,
        *,
        layout: str,
        coordinator: Coordinator,
        replicated: Callable[[], Set[int]],
        cache: PlanCache,
    ) -> None:
        self._state, self._found, self._layout = state, found, layout
        self._coordinator, self._replicated, self._cache = coordinator, replicated, cache
        self._held_tensors: _HeldTensors | None = None
        self.plan: SavePlan | None = None
        self.files: list[PlannedFile] = []
        if layout == "file" and coordinator.rank:
            self.plan = SavePlan(layout=layout)
            return
        self._signature = signature_of(state, found, layout, coordinator, cache.plan.traits if cache.plan else None)
        if self._reuse_cached_plan():
            return
        cache.plan = None
        if layout == "file":
            self._plan_file()
        elif cache.assignment is not None and cache.assignment.outline == outline_of(self._held.shared, coordinator):
            self.plan_shards()

    def assign_shards(self, channel: Channel) -> None:
        """Agrees on which rank writes which shard. All ranks call this together."""
        self._cache.assignment = self._cache.plan = None
        self._cache.assignment = assign_together(
            channel,
            self._coordinator,
            shared=lambda: self._held.shared,
            private=lambda: self._held.private,
        )

    def plan_shards(self) -> None:
        """Lays out this rank's safetensors files, as the assignment says."""
        (shared, private), assignment = self._held, self._cache.assignment
        assert assignment is not None
        shards = [(shared[position].info.key, shared[position].shards[nth]) for position, nth in assignment.choices]
        shards += [(tensor.info.key, shard) for tensor in private for shard in tensor.shards]
        by_file: dict[str, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        boxes_seen: Counter[str] = Counter()
        for key, shard in shards:
            file_name, tensor_name = location(key, self._coordinator.rank, boxes_seen[key])
            by_file[file_name].append((tensor_name, shard.values))
            boxes_seen[key] += 1
        files = []
        for file_name, named in by_file.items():
            # The format allows no holes, so only the widest-first order aligns every tensor.
            named.sort(key=lambda item: -item[1].itemsize)
            files.append(PlannedFile(file_name, SafetensorsLayout(named), [tensor for _, tensor in named]))
        private_index = encode_index(
            Entry(tensor.info, [StoredBox(0, shard.box) for shard in tensor.shards]) for tensor in private
        )
        private_size = sum(shard.values.nbytes for tensor in private for shard in tensor.shards)
        self._finish(files, index=assignment.encoded_index + private_index, size=assignment.size + private_size)

    def _reuse_cached_plan(self) -> bool:
        cached = self._cache.plan
        if cached is None or cached.signature != self._signature.value:
            return False
        skeleton = Skeleton()
        if self._coordinator.rank == 0:
            pickler = StatePickler(_refuse_new_tensor, keeps_storages=self._layout == "shards")
            try:
                skeleton = pickler.skeleton(self._state, cached.skeleton_head, self._signature.tensors)
            except _NewTensorError:
                return False
            if pickler.storages:
                return False
        self.files = [file.filled(self._signature.local_tensors) for file in cached.files]
        self.plan = SavePlan(layout=self._layout, skeleton=skeleton, index=cached.index, size=cached.size)
        return True

    def _plan_file(self) -> None:
        pickler = file_pickler(self._found)
        self._pickle(pickler, count_tensors=lambda: len(pickler.storages))
        file_layout = ZipLayout([(key, storage.nbytes) for key, storage in pickler.storages.items()])
        file = PlannedFile("archive", file_layout, list(pickler.storages.values()))
        self._finish([file], index=b"", size=file_layout.size)

    @property
    def _held(self) -> _HeldTensors:
        """The tensors of the shards layout. The first use pickles the state, and sorts them into shared and private."""
        if self._held_tensors is not None:
            return self._held_tensors
        split = ShardsSplit(self._found)
        self._pickle(split.pickler(), count_tensors=lambda: len(split.held))
        replicated, held = self._replicated(), _HeldTensors([], [])
        for tensor in split.held.values():
            if tensor.info.distributed or any(shard.values.data_ptr() in replicated for shard in tensor.shards):
                held.shared.append(tensor)
            elif self._coordinator.rank == 0:
                held.private.append(tensor)
        self._held_tensors = held
        return held

    def _pickle(self, pickler: StatePickler, count_tensors: Callable[[], int]) -> None:
        tensors = self._signature.tensors
        self._skeleton_head = pickler.head(tensors) if tensors else b""
        count_in_head = count_tensors()
        self._skeleton = pickler.skeleton(self._state, self._skeleton_head, tensors)
        # A tensor inside another object is not in the signature, so an equal signature would not prove that the plan is
        # still valid.
        self._is_cacheable = bool(tensors) and count_tensors() == count_in_head

    def _finish(self, files: list[PlannedFile], *, index: bytes, size: int) -> None:
        """Sets the plan, and caches it if every tensor that is written is a whole tensor of the signature's."""
        self.files = files
        self.plan = SavePlan(layout=self._layout, skeleton=self._skeleton, index=index, size=size)
        if not self._is_cacheable:
            return
        # Two tensors may share an address in this save and not in the next. Unless the signature covers the addresses,
        # that change would go unnoticed, so such a plan is not cached.
        covers_addresses, local_tensors = self._signature.covers_addresses, self._signature.local_tensors
        position_of = {_bytes_key(tensor): at for at, tensor in enumerate(local_tensors)}
        if not covers_addresses and len(position_of) < len(local_tensors):
            return
        cached_files = []
        for file in files:
            positions = [position_of.get(_bytes_key(tensor), -1) for tensor in file.tensors]
            if -1 in positions:
                return
            addresses = raw_addresses(file.tensors) if covers_addresses else []
            cached_files.append(CachedFile(file.name, file.file_layout, positions, addresses))
        self._cache.plan = CachedPlan(
            signature=self._signature.value,
            traits=self._signature.traits,
            skeleton_head=self._skeleton_head,
            files=cached_files,
            index=index,
            size=size,
        )


def _bytes_key(tensor: torch.Tensor) -> object:
    """Returns a value that is equal for tensors that are written as the same bytes."""
    if tensor.is_meta:  # It stands for values that are yet to be computed.
        return id(tensor)
    is_raw = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    view = None if is_raw else (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.data_ptr(), tensor.nbytes, view


def _refuse_new_tensor(pickler: StatePickler, tensor: object) -> None:
    raise _NewTensorError
