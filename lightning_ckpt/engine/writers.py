"""What each layout puts in the snapshot, writes from it, and publishes."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from pathlib import Path
from typing import Any, Protocol

import torch

from lightning_ckpt.engine.plan import Plan, outline
from lightning_ckpt.engine.snapshot import File
from lightning_ckpt.engine.split import Found, HeldTensor, split_for_file, split_for_shards
from lightning_ckpt.engine.team import Team
from lightning_ckpt.errors import CheckpointError, unshared
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.formats.dcp_directory import stock_files
from lightning_ckpt.formats.directory import INDEX, SKELETON, checksums_file
from lightning_ckpt.formats.index import Entry, StoredBox, encode_index, location
from lightning_ckpt.formats.manifest import MANIFEST, SAVE_ID, Files, Manifest, is_our_manifest
from lightning_ckpt.formats.safetensors_writer import SafetensorsImage
from lightning_ckpt.formats.zip_writer import ZipImage
from lightning_ckpt.storage import publish
from lightning_ckpt.storage.local import sync_directory, write_file

Checksums = dict[str, Sequence[int]]  # by file


class Writer(Protocol):
    """One rank's part in one save."""

    def lay_out(self) -> list[File]:
        """The files of tensors that this rank writes."""

    def skeleton(self) -> bytes:
        """The pickled state as a torch.save file, without its tensors."""

    def forget_tensors(self) -> None:
        """Let go of the live state, which may hold large temporary copies."""

    def finish(self, data: Path, checksums: Checksums) -> Any:
        """Once those are in the data directory, write the rest. Returns a report of fixed size."""

    def publish(self, data: Path, target: Path, reports: list[Any]) -> None:
        """On rank 0, once every rank has written."""


class FileWriter:
    """Rank 0 writes everything. The other ranks only wait for its word."""

    _NAME = "archive"

    def __init__(self, state: object, found: Found, team: Team) -> None:
        self._writes = team.rank == 0
        self._pickled, self._storages = split_for_file(state, found) if self._writes else (b"", {})

    def lay_out(self) -> list[File]:
        image = ZipImage([(key, storage.nbytes) for key, storage in self._storages.items()], self._pickled)
        return [File(self._NAME, image, list(self._storages.values()))] if self._writes else []

    def skeleton(self) -> bytes:
        return ZipImage([], self._pickled).seal([]).tail

    def forget_tensors(self) -> None:
        self._storages = {}

    def finish(self, data: Path, checksums: Checksums) -> None:
        pass

    def publish(self, data: Path, target: Path, reports: list[None]) -> None:
        publish.replace(data / self._NAME, target)


class ShardsWriter:
    """The ranks share out distributed and replicated tensors. All others are rank 0's, as they are in Lightning."""

    plan: Plan

    def __init__(self, state: object, found: Found, team: Team, replicated: Set[int]) -> None:
        self._team = team
        step = state.get("global_step") if isinstance(state, dict) else None
        self._step = step if isinstance(step, int) else None
        self._skeleton, tensors = split_for_shards(state, found)
        # Rank 0's own tensors stay out of the plan: some, like ModelCheckpoint's scores, change keys at every save.
        self.shared: list[HeldTensor] = []
        self.own: list[HeldTensor] = []
        for tensor in tensors:
            if tensor.info.distributed or any(shard.values.data_ptr() in replicated for shard in tensor.shards):
                self.shared.append(tensor)
            elif team.rank == 0:
                self.own.append(tensor)

    def adopt(self, plan: Plan | None) -> bool:
        """Take an earlier plan, if it was made for the same tensors."""
        if plan is None or plan.outline != outline(self.shared, self._team):
            return False
        self.plan = plan
        return True

    def lay_out(self) -> list[File]:
        shared, own = self.shared, self.own
        mine = [(shared[position].info.key, shared[position].shards[nth]) for position, nth in self.plan.mine]
        mine += [(tensor.info.key, shard) for tensor in own for shard in tensor.shards]
        self._own_entries = [Entry(t.info, [StoredBox(0, shard.box) for shard in t.shards]) for t in own]
        files: dict[str, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        seen: Counter[str] = Counter()
        for key, shard in mine:
            file, name = location(key, self._team.rank, seen[key])
            files[file].append((name, shard.values))
            seen[key] += 1
        laid_out = [File(file, SafetensorsImage(named), [t for _, t in named]) for file, named in files.items()]
        self._sizes = {file.name: file.image.size for file in laid_out}
        return laid_out

    def skeleton(self) -> bytes:
        return self._skeleton

    def forget_tensors(self) -> None:
        self.shared, self.own = [], []

    def finish(self, data: Path, checksums: Checksums) -> Files:
        files: Files = {file: {"size": size} for file, size in self._sizes.items()}
        small = {checksums_file(self._team.rank): json.dumps(checksums).encode()} if checksums else {}
        if self._team.rank == 0:
            small |= {SKELETON: self._skeleton, INDEX: self.plan.encoded_index + encode_index(self._own_entries)}
        for file, content in small.items():
            write_file(data / file, tail=content)
            files[file] = {"size": len(content), "crc32": crc32(content)}
        return files

    def publish(self, data: Path, target: Path, reports: list[Files]) -> None:
        staging, save_id = data.parent, data.name
        for rank, report in enumerate(reports):
            if report and not (data / min(report)).exists():
                raise unshared(f"rank 0 cannot see the files that rank {rank} wrote")
        files = {file: facts for report in reports for file, facts in report.items()}
        write_file(staging / MANIFEST, tail=Manifest(save_id, self._step, len(reports), files).encode())
        sync_directory(data)
        sync_directory(staging)
        if publish.is_real_directory(target):
            publish.merge(staging, target, data=save_id, commit_point=MANIFEST, outdated=_data_in(target))
        else:
            publish.replace(staging, target)


def check_replaceable(target: Path, layout: str) -> None:
    """Refuse to put a checkpoint in place of anything that is not one."""
    if not publish.is_real_directory(target):
        return
    data = _data_in(target)
    ours = {*data, *([MANIFEST] if any(map(SAVE_ID.fullmatch, data)) or is_our_manifest(target) else [])}
    foreign = sorted(set(os.listdir(target)) - ours)
    spared = layout == "shards" and ours and MANIFEST not in foreign  # a directory is overwritten in place
    if foreign and not spared:
        raise CheckpointError(
            f"it is a directory that holds {foreign[0]!r}, which is no part of a checkpoint. "
            "Give the checkpoint's own path, such as <directory>/last.ckpt."
        )


def _data_in(directory: Path) -> list[str]:
    """What earlier saves, ours or Lightning's, have put beside the manifest."""
    names = os.listdir(directory)
    ours = [name for name in names if SAVE_ID.fullmatch(name) and _holds_our_files(directory / name)]
    return ours + stock_files(names)


def _holds_our_files(data: Path) -> bool:
    """A damaged checkpoint, which may lack any of them, must be replaceable too."""
    is_empty = data.is_dir() and not os.listdir(data)
    return is_empty or any(
        any(data.glob(name)) for name in (INDEX, SKELETON, "*-[0-9]*.safetensors", "checksums-*.json")
    )
