"""States come back as they went in, from both layouts."""

import argparse
import collections
import pickle
import shutil
import zipfile

import pytest
import torch

import lightning_ckpt
from tests.support.compare import assert_same
from tests.support.engine import new_engine, save
from tests.support.files import stored_tensors

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float16, torch.bfloat16),
    *(torch.float32, torch.float64, torch.complex64, torch.complex128),
]


@pytest.fixture
def round_trip(tmp_path, layout):
    def run(state, **options):
        path = save(new_engine(layout=layout), state, tmp_path / "a.ckpt").path
        lightning_ckpt.verify(path)
        if layout == "shards":
            stored_tensors(path)  # the safetensors library must open whatever we write
        return lightning_ckpt.load(path, **options)

    return run


def test_every_dtype_keeps_every_bit(round_trip):
    generator = torch.Generator().manual_seed(0)

    def noise(dtype):
        high = 2 if dtype == torch.bool else 256
        return torch.randint(high, (3, 5 * dtype.itemsize), dtype=torch.uint8, generator=generator).view(dtype)

    state = {str(dtype): noise(dtype) for dtype in DTYPES}
    assert_same(round_trip(state), state)


def test_shapes_views_and_keys(round_trip):
    grid = torch.arange(24.0).view(4, 6)
    state = {
        "shapes": [torch.tensor(1.5), torch.empty(0, 3), torch.rand(700, 800)],
        "views": (grid.t(), grid[1:3, ::2], grid[0].expand(3, 6), torch.tensor([1 + 2j]).conj()),
        "keys": {1: grid + 1, "1": grid + 2, None: grid + 3, (1, 2): grid + 4, "é/\n": grid + 5, "k" * 999: grid + 6},
        "a": {"b": grid + 7},
        "a.b": grid + 8,
        "A.B": grid + 9,
        "__metadata__": grid + 10,
        "state_dict": {"__metadata__": grid + 11},
        "other": [{}, None, b"bytes", {1, 2}, grid.to_sparse()],
    }
    assert_same(round_trip(state), state)


def test_a_state_without_tensors(round_trip):
    assert round_trip({}) == {}


def test_memory_format_parameters_and_module_versions_survive(round_trip):
    weights = torch.nn.BatchNorm1d(2).state_dict()
    image = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    state = {"state_dict": weights, "image": image, "p": torch.nn.Parameter(torch.ones(2)), "g": torch.ones(2)}
    state["g"].requires_grad_()
    loaded = round_trip(state)
    assert_same(loaded, state)
    assert loaded["state_dict"]._metadata == weights._metadata
    assert loaded["image"].stride() == image.stride()
    assert [loaded[key].requires_grad for key in ("image", "p", "g")] == [False, True, True]


def test_tied_tensors_are_written_once_and_stay_tied(round_trip, tmp_path):
    weight = torch.rand(100_000)
    loaded = round_trip({"a": weight.detach(), "b": weight.detach()})
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr()
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 1.1 * weight.nbytes


def test_objects_obey_weights_only(round_trip):
    state = {"options": argparse.Namespace(mean=torch.ones(3)), "queue": collections.deque([torch.zeros(2)])}
    for weights_only in (None, True):
        with pytest.raises(pickle.UnpicklingError, match="Namespace"):
            round_trip(state, weights_only=weights_only)
    loaded = round_trip(state, weights_only=False)
    assert_same([loaded["options"].mean, loaded["queue"][0]], [torch.ones(3), torch.zeros(2)])


@pytest.mark.parametrize(
    ("map_location", "device"),
    [("meta", "meta"), (torch.device("meta"), "meta"), ({"cpu": "meta"}, "meta"), (lambda storage, _: storage, "cpu")],
)
def test_map_location(round_trip, map_location, device):
    loaded = round_trip({"a": torch.ones(2, 3)}, map_location=map_location)["a"]
    assert (loaded.device.type, loaded.shape) == (device, (2, 3))


@pytest.mark.slow
def test_a_file_beyond_four_gigabytes_is_an_ordinary_checkpoint(tmp_path):
    if shutil.disk_usage(tmp_path).free < 5 << 30:
        pytest.skip("needs 5 GiB of free disk space")
    state = {"huge": torch.arange((1 << 29) + 1000), "after": torch.arange(5.0)}  # a size and an offset past 2**32
    path = save(new_engine(), state, tmp_path / "a.ckpt").path
    try:
        assert path.stat().st_size > 1 << 32
        for read in (torch.load, lambda path: torch.load(path, mmap=True), lightning_ckpt.load):
            assert all(torch.equal(tensor, state[key]) for key, tensor in read(path).items())
        assert zipfile.ZipFile(path).testzip() is None
    finally:
        path.unlink()


@pytest.mark.slow
def test_more_records_than_a_classic_zip_can_count(tmp_path):
    path = save(new_engine(), {"all": [torch.tensor(index) for index in range(66_000)]}, tmp_path / "a.ckpt").path
    assert torch.stack(torch.load(path)["all"]).tolist() == list(range(66_000))
