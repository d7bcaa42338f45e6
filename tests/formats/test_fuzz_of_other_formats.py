"""Seeded nonsense in strangers' files, and in the pickles that we parse without running them."""

import json
import pickle
import random
import resource
import shutil
import zipfile

import pytest
import torch

import lightning_ckpt
from lightning_ckpt import CheckpointError
from lightning_ckpt.commands import inspect
from tests.formats.test_fuzz import STATE, mutated
from tests.formats.test_other_formats import SERIES, indexed, plain_dcp
from tests.support.ranks import run_ranks

OPCODES = [*(bytes([code]) for code in b"()]}.0123NRabehqrstu\x81\x85\x86\x87\x94"), b"\xff" * 4, b"\xff\xff\xff\x7f"]


def scrambled(pickled, rng):
    content = bytearray(pickled)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(content))
        content[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.choice([*OPCODES, rng.randbytes(1), b""])
    return bytes(content)


def spoil_header(root, rng):
    content = (root / SERIES[0]).read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    text = json.dumps(mutated(json.loads(content[8:end]), rng)).encode()
    length = rng.choice([len(text)] * 9 + [0, 2**40, 2**64 - 1])
    (root / SERIES[0]).write_bytes(length.to_bytes(8, "little") + text + content[end:])


def spoil_index(root, rng):
    index = root / "model.safetensors.index.json"
    index.write_text(json.dumps(mutated(json.loads(index.read_text()), rng)))


def spoil_metadata(root, rng):
    (root / ".metadata").write_bytes(scrambled((root / ".metadata").read_bytes(), rng))


def pickled_state(root):
    callbacks = {"{'mode': 'max'}": {"monitor": "a", "best_k_models": {"a.ckpt": torch.ones(())}, "dirpath": ""}}
    torch.save(STATE | {"hyper_parameters": {"lr": [0.1, root]}, "callbacks": callbacks}, root / "a.ckpt")
    return root / "a.ckpt"


def replace_pickle(path, change):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in records.items():
            archive.writestr(name, change(content) if name.endswith("data.pkl") else content)


def spoil_pickle(root, rng):
    replace_pickle(root / "a.ckpt", lambda content: scrambled(content, rng))


def describe(path):
    json.dumps(inspect.run(str(path), tensors=True, quick=False).data, allow_nan=False)


def limit_memory():
    """A large allocation then fails, which is no CheckpointError."""
    with open("/proc/self/statm") as statm:
        limit = int(statm.read().split()[0]) * resource.getpagesize() + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def fuzz(root, write, spoil, seeds):
    (original := root / "original").mkdir()
    name = write(original).relative_to(original)
    # Only the commands parse a state's pickle without torch.load, which has errors of its own.
    readers = [describe] if spoil is spoil_pickle else [describe, lightning_ckpt.load]
    describe(original / name)
    limit_memory()
    refused = set()
    for seed in seeds:
        spoil(copy := shutil.copytree(original, root / str(seed)), random.Random(seed))
        for read in readers:
            try:
                read(copy / name)
            except CheckpointError:
                refused.add(seed)
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error
        shutil.rmtree(copy)
    return len(refused)


@pytest.mark.parametrize(
    ("write", "spoil"),
    [(indexed, spoil_header), (indexed, spoil_index), (plain_dcp, spoil_metadata), (pickled_state, spoil_pickle)],
)
def test_nonsense_loads_or_is_refused_without_a_large_allocation(tmp_path, sweep, write, spoil):
    seeds = sweep(range(1500), 60)
    assert run_ranks(1, fuzz, tmp_path, write, spoil, seeds)[0] > len(seeds) / 4


def doubled(times):
    value = []
    for _ in range(times):
        value = [value, value]
    return value


ABSURD_PICKLES = {
    "depth": (b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".", "nested more than 200"),
    "references to references": (pickle.dumps({"a": doubled(100)}, 2), "more than 50,000,000 values"),
    "a memo slot": (b"\x80\x02}r\xff\xff\xff\x7f.", "cannot be"),
    "a string's length": (b"\x80\x04\x8e" + (2**40).to_bytes(8, "little") + b".", "cannot be"),
}


def refusals(root):
    limit_memory()
    messages = {}
    for name, (content, _) in ABSURD_PICKLES.items():
        replace_pickle(path := pickled_state(root), lambda _, content=content: content)
        with pytest.raises(CheckpointError) as caught:
            describe(path)
        messages[name] = str(caught.value)
    return messages


def test_an_absurd_pickle_is_refused_at_a_stated_limit(tmp_path):
    for name, message in run_ranks(1, refusals, tmp_path)[0].items():
        assert ABSURD_PICKLES[name][1] in message


def test_an_absurd_header_or_index_is_refused_at_a_stated_limit(tmp_path):
    for name, start in (("a.safetensors", (10**9).to_bytes(8, "little") + b'{"'), ("a.safetensors.index.json", b"{")):
        with open(tmp_path / name, "wb") as sparse:
            sparse.write(start)
            sparse.truncate(2 * 10**9)
        with pytest.raises(CheckpointError, match="more than 100,000,000 bytes"):
            lightning_ckpt.load(tmp_path)
    (tmp_path / name).write_text("[" * 100_000)
    with pytest.raises(CheckpointError, match=r"index\.json cannot be parsed"):
        lightning_ckpt.load(tmp_path)
