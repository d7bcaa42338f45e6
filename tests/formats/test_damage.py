"""No damage loads in silence."""

import json
import os
import shutil
import zipfile
import zlib
from contextlib import closing

import pytest
import torch

import lightning_ckpt
from lightning_ckpt import CheckpointError, CorruptCheckpointError
from lightning_ckpt.formats.blocks import BlockReader
from lightning_ckpt.formats.sharded.directory import ShardDirectory
from lightning_ckpt.shard import Shard
from tests.support.compare import assert_same
from tests.support.files import data_directory, flip_bit, flip_bit_in, save

STATE = {"state_dict": {"first": torch.arange(4.0), "second": torch.arange(4.0) + 9}, "moment": torch.ones(2), "n": 3}
READERS = [lightning_ckpt.load, lightning_ckpt.verify]


def files_of(checkpoint):
    return [path for path in checkpoint.rglob("*") if path.is_file()] if checkpoint.is_dir() else [checkpoint]


def test_every_flipped_bit_of_a_shard_directory_is_found(tmp_path, sweep):
    path = save(STATE, tmp_path / "a.ckpt", layout="shards")
    for file in files_of(path):
        for position in sweep(range(file.stat().st_size), 60):
            flip_bit(file, position, position % 8)
            for read in READERS:
                with pytest.raises(CorruptCheckpointError, match=file.name):
                    read(path)
            flip_bit(file, position, position % 8)


@pytest.mark.parametrize("write", [save, torch.save], ids=["ours", "stock"])
def test_every_flipped_bit_of_a_file_is_found_or_harmless(tmp_path, sweep, write):
    """A zip has padding and dates that no checksum covers and no reader uses."""
    path, found = tmp_path / "a.ckpt", 0
    write(STATE, path)
    positions = sweep(range(size := path.stat().st_size), 40)
    for position in positions:
        for bit in range(8):
            flip_bit(path, position, bit)
            try:
                assert_same(lightning_ckpt.load(path), STATE, f"byte {position}, bit {bit}")
            except CorruptCheckpointError:
                found += 1
                with pytest.raises(CorruptCheckpointError):
                    lightning_ckpt.verify(path)
            flip_bit(path, position, bit)
    assert found > 0
    if len(positions) == size:
        assert found > 8 * sum(record.file_size for record in zipfile.ZipFile(path).infolist())


def test_every_cut_and_missing_file_is_found(tmp_path, sweep, layout):
    path = save(STATE, tmp_path / "a.ckpt", layout=layout)
    for file in files_of(path):
        content = file.read_bytes()
        for size in [*sweep(range(len(content) - 1, 0, -1), 60), 0, *([None] if layout == "shards" else [])]:
            file.unlink() if size is None else os.truncate(file, size)
            for read in READERS:
                with pytest.raises(CorruptCheckpointError, match=file.name):
                    read(path)
        file.write_bytes(content)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_the_error_names_the_tensor_and_an_intact_checkpoint(tmp_path, layout, damage, read):
    paths = [save(STATE, tmp_path / f"{step}.ckpt", layout=layout) for step in range(4)]
    for age, path in enumerate(paths):
        os.utime(path, (age, age))
    for path in paths[2:]:
        file = path if layout == "file" else data_directory(path) / "weights-00000.safetensors"
        if damage == "flip":
            flip_bit_in(file, STATE["state_dict"]["second"])
        else:
            os.truncate(file, file.read_bytes().index(STATE["state_dict"]["second"].numpy().tobytes()) + 2)
    with pytest.raises(CorruptCheckpointError, match=r"3\.ckpt is damaged: .*'second'.* beside it is .*/1\.ckpt"):
        read(paths[3])


def test_a_partial_read_checks_the_blocks_that_it_needs(tmp_path):
    tensor = torch.arange(1_000_000.0)
    path = save({"a": tensor}, tmp_path / "a.ckpt", layout="shards")
    flip_bit_in(data_directory(path) / "state-00000.safetensors", tensor[-4:])
    with closing(ShardDirectory(path, BlockReader())) as directory:
        directory.read("a", [Shard((250_000,), part := torch.empty(400_000))])
        assert_same(part, tensor[250_000:650_000])
        with pytest.raises(CorruptCheckpointError, match="checksum mismatch in 'a'"):
            directory.read("a", [Shard((900_000,), torch.empty(10))])


def rewrite_manifest(path, change):
    """Follows docs/format.md, so that only the intended fault remains."""
    fields = json.loads((path / "manifest.json").read_text())
    del fields["crc32"]
    change(fields)
    fields["crc32"] = zlib.crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
    (path / "manifest.json").write_text(json.dumps(fields))


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    "boxes",
    [[], [[0, [0], [3]]], [[0, [0], [2]], [0, [1], [2]]], [[0, [1], [4]]]],
    ids=["none", "gap", "overlap", "out"],
)
def test_shards_must_cover_each_tensor_exactly(tmp_path, read, boxes):
    path = save({"a": torch.ones(4)}, tmp_path / "a.ckpt", layout="shards")
    index = data_directory(path) / "index.jsonl"
    index.write_text(json.dumps({**json.loads(index.read_text()), "boxes": boxes}))
    facts = {"size": index.stat().st_size, "crc32": zlib.crc32(index.read_bytes())}
    rewrite_manifest(path, lambda fields: fields["files"].update({index.name: facts}))
    with pytest.raises(CorruptCheckpointError, match="do not cover 'a' exactly once"):
        read(path)


def test_a_manifest_cannot_point_outside_its_directory(tmp_path):
    path = save(STATE, tmp_path / "a.ckpt", layout="shards")
    shutil.move(data_directory(path), tmp_path / "elsewhere")
    rewrite_manifest(path, lambda fields: fields.update(save_id="../elsewhere"))
    with pytest.raises(CorruptCheckpointError, match="points outside"):
        lightning_ckpt.load(path)


def rezip(path, replace=None, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()} | (replace or {})
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in records.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("read", READERS)
def test_a_newer_format_version_is_refused_by_name(tmp_path, layout, read):
    path = save(STATE, tmp_path / "a.ckpt", layout=layout)
    if layout == "file":
        rezip(path, {"archive/.lightning_ckpt_version": b"99"})
    else:
        rewrite_manifest(path, lambda fields: fields.update(version=99, files="something new"))
    with pytest.raises(CheckpointError, match=r"a\.ckpt has format version 99.*Upgrade") as raised:
        read(path)
    assert raised.type is CheckpointError


def test_a_file_that_was_compressed_afterwards_still_loads(tmp_path):
    rezip(path := save(STATE, tmp_path / "a.ckpt"), compression=zipfile.ZIP_DEFLATED)
    assert_same(lightning_ckpt.load(path), STATE)


@pytest.mark.parametrize("kind", ["before zip", "checksums off"])
def test_files_without_checksums_load_with_a_warning(tmp_path, kind):
    path = tmp_path / "a.ckpt"
    with torch.utils.serialization.config.patch("save.compute_crc32", kind != "checksums off"):
        torch.save(STATE, path, _use_new_zipfile_serialization=kind != "before zip")
    with pytest.warns(UserWarning, match="without checksums"):
        assert_same(lightning_ckpt.load(path), STATE)
    with pytest.raises(CheckpointError, match="without checksums"):
        lightning_ckpt.verify(path)


def test_wrong_paths_say_what_to_do(tmp_path):
    path = save(STATE, tmp_path / "a.ckpt", layout="shards")
    (tmp_path / "last.ckpt").symlink_to("gone.ckpt")
    for wrong, remedy in (
        (tmp_path, "Name one, such as"),
        (tmp_path / "last.ckpt", "links to gone.ckpt, which is gone"),
        (data_directory(path) / "skeleton.pt", "Pass the checkpoint's directory"),
    ):
        with pytest.raises(CheckpointError, match=remedy):
            lightning_ckpt.load(wrong)
