"""`hf://` through huggingface_hub's own client, against a stand-in for the Hub."""

from contextlib import closing

import fsspec
import pytest
import torch

import lightning_ckpt
from lightning_ckpt.storage import Url, open_file
from tests.support import hub as stand_in
from tests.support.compare import assert_same
from tests.support.files import save
from tests.support.s3 import three_quick_attempts

ROOT = f"hf://{stand_in.REPOSITORY}"


@pytest.fixture
def hub():
    with stand_in.serving() as hub, three_quick_attempts():
        yield hub


def test_a_load_fetches_each_byte_about_once(tmp_path, hub, layout):
    state = {"state_dict": {f"layer{index}": torch.full((1 << 17,), float(index)) for index in range(8)}}
    save(state, tmp_path / "a.ckpt", layout=layout)
    hub.commit(tmp_path)
    assert_same(lightning_ckpt.load(f"{ROOT}/a.ckpt"), state)
    assert 4 << 20 <= sum(hub.downloads) < 1.1 * (4 << 20)


def test_the_client_by_itself_reads_far_ahead_of_a_range(tmp_path, hub):
    (tmp_path / "a").write_bytes(bytes(1 << 20))
    hub.commit(tmp_path)
    fsspec.filesystem("hf").cat_file(f"{ROOT}/a", start=0, end=4)
    assert hub.downloads == [1 << 20]


def test_a_reader_stays_with_the_commit_that_it_has_opened(tmp_path, hub):
    (tmp_path / "a").write_bytes(b"old." * 2)
    hub.commit(tmp_path)
    with closing(open_file(url := Url(f"{ROOT}/a"))) as reader:
        version = url.version()
        (tmp_path / "a").write_bytes(b"new!" * 2)
        hub.commit(tmp_path)
        assert (reader.read(4, 4), url.read_bytes()) == (b"old.", b"new!" * 2)
        assert url.version() != version


def test_a_missing_checkpoint_is_named(tmp_path, hub):
    (tmp_path / "README.md").touch()
    hub.commit(tmp_path)
    with pytest.raises(FileNotFoundError, match=f"{ROOT}/a.ckpt"):
        lightning_ckpt.load(f"{ROOT}/a.ckpt")
