"""What a rank writes once its tensors are out of the live state, and how rank 0 publishes each layout."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from lightning_ckpt.engine.draft import ARCHIVE, Draft
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.formats.dcp_directory import stock_files
from lightning_ckpt.formats.directory import (
    INDEX,
    SKELETON,
    checksums_file,
    encode_checksums,
    encode_rank_file,
    rank_file,
)
from lightning_ckpt.formats.manifest import MANIFEST, SAVE_ID, Manifest, is_our_manifest
from lightning_ckpt.storage import publish
from lightning_ckpt.storage.local import sync_directory, write_file

Checksums = dict[str, Sequence[int]]  # by file


def write_rest(draft: Draft, rank: int, data: Path, checksums: Checksums) -> None:
    """The small files of a shard directory."""
    if draft.layout == "shards" and checksums:
        write_file(data / checksums_file(rank), encode_checksums(rank, checksums))
    if draft.layout == "shards" and draft.own is not None:
        write_file(data / rank_file(rank), encode_rank_file(draft.own))
    if draft.layout == "shards" and rank == 0:
        write_file(data / INDEX, draft.index)


def link_data(source: Path, data: Path) -> None:
    """Give another checkpoint the same tensors. Our files are never changed in place, so they can be shared."""
    for name in set(os.listdir(source)) - {SKELETON}:
        try:
            os.link(source / name, data / name)
        except OSError:  # the filesystem has no hard links
            shutil.copyfile(source / name, data / name)
            with open(data / name, "r+b") as copy:
                os.fsync(copy.fileno())


def publish_draft(draft: Draft, data: Path, target: Path, step: int | None, world_size: int) -> None:
    """On rank 0, once every rank has written."""
    if draft.layout == "file":
        publish.replace(data / ARCHIVE, target)
        return
    staging, save_id, skeleton = data.parent, data.name, draft.skeleton.archive()
    write_file(data / SKELETON, skeleton)
    files = {
        name: {"size": len(own), "crc32": crc32(own)} for name, own in ((SKELETON, skeleton), (INDEX, draft.index))
    }
    write_file(staging / MANIFEST, Manifest(save_id, step, world_size, files, draft.own is not None).encode())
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
