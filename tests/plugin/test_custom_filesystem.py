"""A filesystem that the user has registered with fsspec, and that can do no more than stock Lightning needs."""

import logging
from unittest import mock

import fsspec
import pytest

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from lightning_ckpt.storage import Url
from tests.storage.test_stores import state
from tests.support.bare_filesystem import BareFile, BareFileSystem
from tests.support.compare import assert_same
from tests.support.faults import logged
from tests.support.files import save
from tests.support.s3 import three_quick_attempts
from tests.support.training import Net, every_epoch, make_trainer

RUN = "bare://bucket/run"


@pytest.fixture(autouse=True)
def empty_filesystem():
    fsspec.register_implementation("bare", BareFileSystem)
    with mock.patch.dict(BareFileSystem.objects), three_quick_attempts():
        yield


def fit(root, layout, epochs, save_top_k, resume=None):
    saver = every_epoch(RUN, save_top_k=save_top_k, save_last=True)
    trainer = make_trainer(root, saver, epochs=epochs, plugins=layout and [SafeCheckpointIO(layout=layout)])
    trainer.fit(Net(), ckpt_path=resume)
    return trainer


def test_last_is_found_without_modification_times(tmp_path, layout):
    fit(tmp_path, layout, epochs=2, save_top_k=1)
    assert fit(tmp_path, layout, epochs=3, save_top_k=1, resume="last").ckpt_path == f"{RUN}/last.ckpt"
    assert [url.name for url in Url(RUN).iterdir()] == ["2.ckpt", "last.ckpt"]


def test_a_claim_of_unknown_age_is_not_swept():
    BareFileSystem.objects[claim := f"bucket/run/.tmp-{'0' * 16}.lightning-ckpt-claim"] = b"live.ckpt"
    save(state(1), f"{RUN}/a.ckpt")
    assert claim in BareFileSystem.objects


@pytest.mark.parametrize("layout", ["file", "shards", pytest.param(None, id="stock")])
def test_a_fit_saves_where_nothing_can_be_deleted(tmp_path, layout):
    with mock.patch.object(BareFileSystem, "_rm", side_effect=PermissionError), logged(logging.WARNING) as warnings:
        fit(tmp_path, layout, epochs=2, save_top_k=-1)
    assert [lightning_ckpt.load(f"{RUN}/{name}.ckpt")["epoch"] for name in ("0", "1", "last")] == [0, 1, 1]
    assert ["refuses a deletion" in warning for warning in warnings] == ([True] if layout else [])


def test_a_copy_into_place_that_fails_halfway_keeps_the_old_checkpoint():
    path = save(state(1), f"{RUN}/last.ckpt")
    with mock.patch.object(BareFile, "_fetch_range", side_effect=ConnectionError), pytest.raises(CheckpointError):
        save(state(2), path)
    assert_same(lightning_ckpt.load(path), state(1))
