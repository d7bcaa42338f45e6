"""Work out what a rank writes in a save. While its tensors stay where they are, the last answer is used again."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_ckpt.adapters import dtensor, wrappers
from lightning_ckpt.engine.assignment import Plan, make_plan, outline
from lightning_ckpt.engine.coordinator import Coordinator
from lightning_ckpt.engine.split import FoundTensors, HeldTensor, ShardsSplit, file_pickler
from lightning_ckpt.engine.staging import File, raw_addresses
from lightning_ckpt.formats.file_layout import FileLayout
from lightning_ckpt.formats.safetensors_layout import SafetensorsLayout
from lightning_ckpt.formats.sharded.index import Entry, StoredBox, encode_index, location
from lightning_ckpt.formats.skeleton import Skeleton, StatePickler, is_tiny
from lightning_ckpt.formats.torch_zip.layout import ZipLayout
from lightning_ckpt.storage import StoragePath

_TRAITS = operator.attrgetter("dtype", "shape", "is_cpu", "requires_grad")  # an address tells GPUs apart


@dataclass
class Draft:
    layout: str
    files: list[File] = field(default_factory=list)
    skeleton: Skeleton = field(default_factory=Skeleton)  # this and the rest matter on rank 0 only
    index: bytes = b""
    size: int = 0  # of all ranks' tensors
    own: bytes | None = None  # every rank's: what it has of its own


class _Blueprint(NamedTuple):
    """A draft without its tensors, each of which is a position in the survey."""

    signature: object
    head: bytes
    files: list[tuple[str, FileLayout, list[int], list[int]]]
    encoded_index: bytes
    size: int


class _UnlistedError(Exception):
    pass


class _Survey:
    """A state's tensors, and all that a draft depends on. There is no signature if any tensor is unusual."""

    def __init__(self, state: object, found: FoundTensors, layout: str, coordinator: Coordinator) -> None:
        self.signature: object = None
        self.tensors: list[Any] = []
        if type(state) is not dict or type(next(iter(state), None)) is not str:
            return
        # ModelCheckpoint's scores come and go with every save, so they stay in the skeleton.
        listed = [item for item in found.values() if item[0][0] != "callbacks" or not is_tiny(item[1])]
        addresses, tensors = [address for address, _ in listed], [tensor for _, tensor in listed]
        self.locals = tensors if set(map(type, tensors)) <= {torch.Tensor} else list(map(wrappers.local_of, tensors))
        if not set(map(type, self.locals)) <= {torch.Tensor, torch.nn.Parameter} or any(map(vars, self.locals)):
            return
        probes: list[Any] = [
            type,
            _TRAITS,
            *(getattr(torch.Tensor, p) for p in ("data_ptr", "stride", "is_conj", "is_neg")),
        ]
        try:
            traits = [list(map(probe, self.locals)) for probe in probes]
            if layout == "file":
                traits.append([tensor.untyped_storage().nbytes() for tensor in self.locals])
        except RuntimeError:  # it is sparse or nested
            return
        if self.locals is not tensors:
            traits.append([(t.requires_grad, type(t), dtensor.is_dtensor(t) and dtensor.spec_of(t)) for t in tensors])
        if not any(map(operator.attrgetter("is_quantized"), self.locals)):  # whose scales would be in the head
            self.tensors, self.signature = tensors, (layout, coordinator, addresses, traits)


class Drafting:
    """One save's. `draft` is None while it needs a new plan."""

    draft: Draft | None = None

    def __init__(
        self,
        last: "Drafter",
        state: Any,
        found: FoundTensors,
        layout: str,
        coordinator: Coordinator,
        replicated: Callable[[], Set[int]],
    ) -> None:
        self._last, self._state, self._found, self._team, self._replicated = last, state, found, coordinator, replicated
        self._split: ShardsSplit | None = None
        if layout == "file" and coordinator.rank:
            self.draft = Draft(layout)
            return
        self._survey = _Survey(state, found, layout, coordinator)
        if self._follows_blueprint(layout):
            return
        last.blueprint = None
        if layout == "file":
            self._draft_file()
        elif last.plan is not None and last.plan.outline == outline(self._split_shards()[0], coordinator):
            self.draft_shards()

    def plan(self, target: StoragePath) -> None:
        """All ranks call this together, and then `draft_shards`."""
        self._last.plan = self._last.blueprint = None
        self._last.plan = make_plan(self._split_shards, self._team, target)

    def _follows_blueprint(self, layout: str) -> bool:
        survey, blueprint = self._survey, self._last.blueprint
        if blueprint is None or blueprint.signature != survey.signature:
            return False
        skeleton = Skeleton()
        if self._team.rank == 0:
            pickler = StatePickler(_refuse, keeps_storages=layout == "shards")
            try:
                skeleton = pickler.skeleton(self._state, blueprint.head, survey.tensors)
            except _UnlistedError:
                return False
            if pickler.storages:
                return False
        files = [
            File(name, file_layout, [survey.locals[at] for at in places], known)
            for name, file_layout, places, known in blueprint.files
        ]
        self.draft = Draft(layout, files, skeleton, blueprint.encoded_index, blueprint.size)
        return True

    def _pickle(self, pickler: StatePickler, count: Callable[[], int]) -> None:
        tensors = self._survey.tensors
        self._head = pickler.head(tensors) if tensors else b""
        listed = count()
        self._skeleton = pickler.skeleton(self._state, self._head, tensors)
        self._is_all_listed = bool(tensors) and count() == listed

    def _draft_file(self) -> None:
        pickler = file_pickler(self._found)
        self._pickle(pickler, lambda: len(pickler.storages))
        file_layout = ZipLayout([(key, storage.nbytes) for key, storage in pickler.storages.items()])
        self._settle(
            Draft(
                "file",
                [File("archive", file_layout, list(pickler.storages.values()))],
                self._skeleton,
                size=file_layout.size,
            )
        )

    def _split_shards(self) -> tuple[list[HeldTensor], list[HeldTensor]]:
        """The tensors that the ranks share out, and those that are rank 0's own, as they are in Lightning."""
        if self._split is None:
            self._split = split = ShardsSplit(self._found)
            self._pickle(split.pickler(), lambda: len(split.held))
            replicated, self._shared, self._own = self._replicated(), [], []
            for tensor in split.held.values():
                if tensor.info.distributed or any(shard.values.data_ptr() in replicated for shard in tensor.shards):
                    self._shared.append(tensor)
                elif self._team.rank == 0:
                    self._own.append(tensor)
        return self._shared, self._own

    def draft_shards(self) -> None:
        (shared, own), plan = self._split_shards(), self._last.plan
        assert plan is not None
        mine = [(shared[position].info.key, shared[position].shards[nth]) for position, nth in plan.mine]
        mine += [(tensor.info.key, shard) for tensor in own for shard in tensor.shards]
        named: dict[str, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        seen: Counter[str] = Counter()
        for key, shard in mine:
            file, name = location(key, self._team.rank, seen[key])
            named[file].append((name, shard.values))
            seen[key] += 1
        for tensors in named.values():  # the format allows no holes, so only the widest-first order aligns every tensor
            tensors.sort(key=lambda item: -item[1].itemsize)
        files = [File(file, SafetensorsLayout(tensors), [t for _, t in tensors]) for file, tensors in named.items()]
        index = encode_index(Entry(t.info, [StoredBox(0, shard.box) for shard in t.shards]) for t in own)
        size = plan.size + sum(shard.values.nbytes for tensor in own for shard in tensor.shards)
        self._settle(Draft("shards", files, self._skeleton, plan.encoded_index + index, size))

    def _settle(self, draft: Draft) -> None:
        self.draft = draft
        if not self._is_all_listed:
            return
        places = {_memory_of(tensor, draft.layout): at for at, tensor in enumerate(self._survey.locals)}
        files = [
            (
                f.name,
                f.file_layout,
                [places.get(_memory_of(t, draft.layout), -1) for t in f.tensors],
                raw_addresses(f.tensors),
            )
            for f in draft.files
        ]
        if all(-1 not in positions for _, _, positions, _ in files):  # else something is written that is only a part
            self._last.blueprint = _Blueprint(self._survey.signature, self._head, files, draft.index, draft.size)


@dataclass
class Drafter:
    """What one save leaves for the next. It holds no tensor."""

    plan: Plan | None = None
    blueprint: _Blueprint | None = None


def _memory_of(tensor: torch.Tensor, layout: str) -> object:
    """Equal for tensors that are written as the same bytes. The file layout writes a storage as it lies in memory."""
    is_raw = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    how = None if is_raw else (layout, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.data_ptr(), tensor.nbytes, how


def _refuse(pickler: StatePickler, tensor: object) -> None:
    raise _UnlistedError
