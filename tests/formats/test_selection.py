"""`load(keys=...)` returns what matches, and reads no other tensor."""

from fractions import Fraction

import pytest
import torch

from lightning_ckpt import CheckpointError, CorruptCheckpointError, load
from tests.plugin.test_partial_reads import counted_bytes
from tests.support.compare import assert_same
from tests.support.files import data_directory, flip_bit_in, save

HEAD = torch.arange(12.0).view(3, 4)
STATE = {
    "state_dict": {"body.weight": torch.rand(2_000_000), "head.weight": HEAD, "head.tied": HEAD, "a[0]": HEAD + 1},
    "optimizer_states": [{"state": {0: {"step": torch.tensor(3.0)}}}, {"state": {}}],
    "epoch": 4,
    "ratio": Fraction(1, 3),
}


@pytest.fixture
def path(tmp_path, layout):
    return save(STATE, tmp_path / "a.ckpt", layout=layout)


def test_only_the_matches_are_read(path):
    with counted_bytes() as sizes:
        loaded = load(path, keys=["state_dict.head.*", "epoch"])
    assert_same(loaded, {"state_dict": {"head.weight": HEAD, "head.tied": HEAD}, "epoch": 4})
    assert len({tensor.data_ptr() for tensor in loaded["state_dict"].values()}) == 1
    assert sum(sizes) < STATE["state_dict"]["body.weight"].nbytes / 10


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("optimizer_states", {"optimizer_states": STATE["optimizer_states"]}),
        (["*.step"], {"optimizer_states": [STATE["optimizer_states"][0], None]}),
        (["state_dict.a[0]"], {"state_dict": {"a[0]": HEAD + 1}}),
        (["ratio"], {"ratio": Fraction(1, 3)}),
    ],
)
def test_a_pattern_may_name_a_container_a_position_or_an_object(path, keys, expected):
    assert_same(load(path, keys=keys, weights_only=False), expected)


def test_what_is_read_is_checked(path):
    flip_bit_in(path if path.is_file() else data_directory(path) / "weights-00000.safetensors", HEAD)
    with pytest.raises(CorruptCheckpointError):
        load(path, keys=["*.head.weight"])


def test_a_pattern_that_matches_nothing_is_an_error(path):
    with pytest.raises(CheckpointError, match=r"matches 'head\.\*'\. Its keys are such as 'state_dict\."):
        load(path, keys=["epoch", "head.*"])
    with pytest.raises(TypeError, match="one or more patterns"):
        load(path, keys=[])
