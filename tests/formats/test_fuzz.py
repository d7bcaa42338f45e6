"""Seeded nonsense in every structure that we parse, with its checksums made right so that it reaches the parser."""

import json
import random
import resource
import shutil
import struct
import zipfile
import zlib

import pytest
import torch

import lightning_ckpt
from lightning_ckpt import CheckpointError, CorruptCheckpointError
from lightning_ckpt.formats.sharded.directory import encode_checksums
from tests.formats.test_damage import READERS, rewrite_manifest, rezip
from tests.support.files import data_directory, save
from tests.support.ranks import run_ranks

WEIGHT = torch.arange(24.0).view(2, 3, 4)
STATE = {
    "state_dict": {"a": WEIGHT, "tied": WEIGHT.detach(), "turned": WEIGHT.clone().permute(2, 0, 1)},
    "n": torch.ones(()),
}
NONSENSE = [None, True, -1, 0, 1, 3, 2**31, 2**40, 2**63, 10**30, 0.5, "", "../x", "/etc", "load", "qint8", "int8"]
NONSENSE += ["state_dict.a", [], {}, [0], [[]], [2**40] * 3, [2] * 40, {"a": 1}]


def mutated(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(NONSENSE)
    value = value.copy()
    step = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[step]
    elif isinstance(value, dict) and rng.random() < 0.15:
        value[rng.choice(["same_as", "stride", "scattered", "../x"])] = rng.choice(NONSENSE)
    else:
        value[step] = mutated(value[step], rng)
    return value


def vouch_for(path, name, content):
    (data_directory(path) / name).write_bytes(content)
    facts = {"size": len(content), "crc32": zlib.crc32(content)}
    rewrite_manifest(path, lambda fields: fields["files"].update({name: facts}))


def read_json(path, name):
    return [json.loads(line) for line in (data_directory(path) / name).read_bytes().splitlines()]


def spoil_manifest(path, rng):
    def change(fields):
        key = rng.choice(list(fields))
        fields[key] = mutated(fields[key], rng)

    rewrite_manifest(path, change)


def spoil_index(path, rng):
    lines = read_json(path, "index.jsonl")
    line = rng.randrange(len(lines))
    lines[line] = mutated(lines[line], rng)
    vouch_for(path, "index.jsonl", "\n".join(map(json.dumps, lines)).encode())


def spoil_checksums(path, rng):
    (checksums,) = read_json(path, "checksums-00000.json")
    (data_directory(path) / "checksums-00000.json").write_bytes(encode_checksums(0, mutated(checksums["files"], rng)))


def spoil_header(path, rng):
    file, (checksums,) = data_directory(path) / "weights-00000.safetensors", read_json(path, "checksums-00000.json")
    content = file.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    text = json.dumps(mutated(json.loads(content[8:end]), rng)).encode()
    header = rng.choice([len(text)] * 9 + [0, 2**40, 2**64 - 1]).to_bytes(8, "little") + text
    file.write_bytes(header + content[end:])
    checksums["files"][file.name][0] = zlib.crc32(header)
    (data_directory(path) / "checksums-00000.json").write_bytes(encode_checksums(0, checksums["files"]))


def spoil_zip(path, rng):
    if rng.random() < 0.3:
        rezip(path, compression=zipfile.ZIP_DEFLATED)
    content = bytearray(path.read_bytes())
    headers = [at for at in range(len(content)) if content[at : at + 2] == b"PK"]
    for _ in range(rng.randint(1, 3)):
        at, width = rng.choice(headers) + rng.randrange(100), rng.choice([2, 4, 8])
        number = rng.choice([0, 1, 2**15, 2**31, 2**32 - 2, 2**40, 2**63, -1]) % 256**width
        content[at : at + width] = struct.pack("<Q", number)[:width]
    path.write_bytes(content)


def fuzz(root, spoil, seeds):
    original = save(STATE, root / "original", layout="file" if spoil is spoil_zip else "shards")
    lightning_ckpt.load(original)
    with open("/proc/self/statm") as statm:  # a large allocation then fails, which is no CheckpointError
        limit = int(statm.read().split()[0]) * resource.getpagesize() + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    refused = 0
    for seed in seeds:
        path = (shutil.copytree if original.is_dir() else shutil.copy)(original, root / str(seed))
        spoil(path, random.Random(seed))
        for read in READERS:
            try:
                read(path)
            except CheckpointError:
                refused += 1
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error
    return refused


@pytest.mark.parametrize("spoil", [spoil_manifest, spoil_index, spoil_checksums, spoil_header, spoil_zip])
def test_nonsense_loads_or_is_refused_without_a_large_allocation(tmp_path, sweep, spoil):
    seeds = sweep(range(400), 80)
    assert run_ranks(1, fuzz, tmp_path, spoil, seeds)[0] > len(seeds) / 2


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("shape", [[2**50], [2] * 50])
def test_an_absurd_but_consistent_shape_is_refused(tmp_path, read, shape):
    path = save({"a": torch.ones(4)}, tmp_path / "a.ckpt", layout="shards")
    (line,) = read_json(path, "index.jsonl")
    line |= {"shape": shape, "boxes": [[0, [0] * len(shape), shape]]}
    vouch_for(path, "index.jsonl", json.dumps(line).encode())
    with pytest.raises(CorruptCheckpointError, match="disagree about 'a'"):
        read(path)
