"""The fast unpickler gives what `torch.load` gives, and leaves to torch whatever it does not know."""

import argparse
import io
import pickle
import pickletools
from collections import Counter, OrderedDict
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import lightning_ckpt
from lightning_ckpt.formats.torch_zip.plain_pickle import NotPlainError, load_plain
from tests.support.compare import assert_same


def load_and_note_the_way(path, **options):
    """Returns the state, and whether torch has had to unpickle it."""
    with mock.patch.object(torch.serialization, "_load", wraps=torch.serialization._load) as torchs:
        return lightning_ckpt.load(path, **options), torchs.called


def test_ordinary_values_never_reach_torch(tmp_path):
    base = torch.rand(6, 4)
    state = {
        "state_dict": torch.nn.BatchNorm1d(3).state_dict(),
        "views": [base, base[2:], base.t(), torch.empty(0, 3), torch.rand(3).to(torch.float8_e4m3fn)],
        "trained": (torch.nn.Parameter(torch.rand(2)), torch.rand(2, requires_grad=True)),
        "values": [b"\xff", {1, 2}, torch.Size([2]), torch.device("cpu"), torch.bfloat16, OrderedDict, 2**70],
    }
    torch.save(state, path := tmp_path / "a.ckpt")
    loaded, by_torch = load_and_note_the_way(path)
    assert not by_torch
    assert_same(loaded, torch.load(path))
    assert loaded["state_dict"]._metadata == state["state_dict"]._metadata
    assert [type(tensor) for tensor in loaded["trained"]] == [torch.nn.Parameter, torch.Tensor]
    assert all(tensor.requires_grad for tensor in loaded["trained"])
    assert loaded["views"][1].data_ptr() == loaded["views"][0][2].data_ptr()
    assert loaded["views"][2].stride() == (1, 4)


@pytest.mark.parametrize(
    "value",
    [
        Counter(a=1),
        torch.rand(2, dtype=torch.complex64).conj(),
        torch.eye(2).to_sparse(),
        torch.ones(2).untyped_storage(),
        torch.FloatStorage,
    ],
    ids=["counter", "conjugate", "sparse", "storage", "storage class"],
)
@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_anything_else_does(tmp_path, value):
    torch.save({"value": value}, path := tmp_path / "a.ckpt")
    loaded, by_torch = load_and_note_the_way(path)
    assert by_torch
    assert repr(loaded) == repr(torch.load(path))


def test_a_pickle_cannot_change_the_functions_that_it_names():
    function = torch._utils._rebuild_parameter
    state = pickletools.optimize(pickle.dumps((None, {"__doc__": "changed"}), protocol=2))[2:-1]
    pickled = pickle.dumps(function, protocol=2)[:-1] + state + pickle.BUILD + pickle.STOP
    with mock.patch.object(function, "__doc__", "as it was"):
        load_plain(pickled, {})
        assert function.__doc__ == "as it was"
        pickle.load(io.BytesIO(pickled))
        assert function.__doc__ == "changed"


def test_nor_name_any_other():
    with pytest.raises(NotPlainError):
        load_plain(pickle.dumps(print, protocol=2), {})


@pytest.mark.parametrize("variable", ["TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"])
@pytest.mark.parametrize("weights_only", [None, False, True])
@pytest.mark.filterwarnings("ignore:Environment variable")
def test_torchs_variables_override_weights_only_as_they_do_for_torch(tmp_path, monkeypatch, variable, weights_only):
    torch.save({"value": argparse.Namespace(a=1)}, path := tmp_path / "a.ckpt")
    monkeypatch.setenv(variable, "True")
    is_refused = weights_only or "_NO_" not in variable
    for load in (torch.load, lightning_ckpt.load):
        with pytest.raises(pickle.UnpicklingError, match="Weights only load failed") if is_refused else nullcontext():
            assert load(path, weights_only=weights_only)["value"].a == 1
