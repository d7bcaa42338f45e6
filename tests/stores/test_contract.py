"""What every store must do, against real servers and with the real clients. `make test-stores` runs it."""

import io
import logging
import random
import re
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
import torch

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from lightning_ckpt.commands.main import main
from lightning_ckpt.errors import ReplacedError, StoreError
from lightning_ckpt.storage import Url, open_file, write_file
from lightning_ckpt.storage.remote import claims, transaction, upload
from lightning_ckpt.storage.remote.clients import gcs
from tests.plugin.test_stores import Losses
from tests.storage.test_store_races import delete_during_a_save, overwrite_together, read_during_an_overwrite
from tests.storage.test_stores import matching, state
from tests.stores.conftest import PART
from tests.support.compare import assert_same
from tests.support.faults import logged
from tests.support.files import save
from tests.support.ranks import reuse_ranks
from tests.support.store_servers import CLOUDS
from tests.support.training import Net, every_epoch, make_strategy, make_trainer

on_clouds = pytest.mark.parametrize("store", CLOUDS, indirect=True)
A_PART = r"partNumber=|comp=block&|name=.*\.tmp-\w+/\d+$"
THE_JOINING = r"POST .*uploadId|PUT .*comp=blocklist|/compose"
WIDTH = 800  # The model and Adam's state then take two parts.


def only_on(protocol):
    return pytest.mark.parametrize("store", [protocol], indirect=True)


def fit(root, store, directory, strategy, epochs, resume, options):
    record, plugins = Losses(), [SafeCheckpointIO(timeout=60, **options)]
    with store.configured(), mock.patch.object(upload, "PART_SIZE", PART), logged(logging.WARNING) as warnings:
        saver = every_epoch(directory, filename="[{epoch}]", save_top_k=1, save_last=True)
        trainer = make_trainer(root, record, saver, epochs=epochs, strategy=make_strategy(strategy), plugins=plugins)
        trainer.fit(Net(WIDTH, seed=1 if resume else 0), ckpt_path=resume)
    return record.losses, [warning for warning in warnings if "saves stream" not in warning]


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("auto", {"layout": "file"}),
        ("auto", {"layout": "shards"}),
        ("auto", {"layout": "file", "max_host_memory": 0}),
        ("auto", {"layout": "shards", "max_host_memory": 0}),
        ("fsdp2", {}),
    ],
    ids=str,
)
def test_a_trainer_keeps_its_top_k_and_resumes_from_the_last(tmp_path, store, strategy, options):
    runs = (tmp_path, 3, None), (store / "run", 2, None), (store / "run", 3, "last")
    ranks = 1 if strategy == "auto" else 2
    reference, first, resumed = (
        reuse_ranks(ranks, fit, tmp_path, store, directory, strategy, epochs, resume, options)[0]
        for directory, epochs, resume in runs
    )
    assert first[0] + resumed[0] == reference[0]
    assert (first[1], resumed[1]) == ([], [])
    assert store.names() == ["run"]
    assert store.names("run/") == ["[2].ckpt", "last.ckpt"]
    for name in ("[2].ckpt", "last.ckpt"):
        ours, local = (lightning_ckpt.load(f"{place}/{name}") for place in (store / "run", tmp_path))
        for key in ("state_dict", "optimizer_states", "global_step"):
            assert_same(ours[key], local[key])


def test_the_default_model_checkpoint_deletes_under_a_root_that_is_a_url(store, layout):
    make_trainer(store / "root", epochs=3, plugins=[SafeCheckpointIO(layout=layout)]).fit(Net())
    assert store.names("root/checkpoints/") == ["epoch=2-step=6.ckpt"]


@pytest.mark.parametrize("to", ["hf", "ckpt", "dcp", "megatron"])
def test_an_export_has_the_bytes_of_a_local_one(tmp_path, store, to):
    source = save(state(1, PART + 1000), store / "a.ckpt", layout="shards")
    for out in (store / "out", tmp_path / "out"):
        assert main(["export", source, str(out), "--to", to]) == 0
    files = [tmp_path / "out"] if to == "ckpt" else sorted((tmp_path / "out").iterdir())
    assert [f"out{path}" for path in store.objects("out")] == [str(file.relative_to(tmp_path)) for file in files]
    assert [store.read(file.relative_to(tmp_path)) == file.read_bytes() for file in files] == [True] * len(files)
    assert store.names() == ["a.ckpt", "out"]


def test_a_name_is_never_a_glob(store, layout):
    names = sorted(["1.ckpt", "[1].ckpt", "*.ckpt", "?.ckpt", "a?b#c %20+é{0}.ckpt"])
    for step, name in enumerate(names):
        for _ in range(2):
            save(state(step), store / f"run[0]/{name}", layout=layout)
    for step, name in reversed(list(enumerate(names))):
        assert [url.name for url in Url(store / "run[0]").iterdir()] == names[: step + 1]
        assert_same(lightning_ckpt.load(store / f"run[0]/{name}"), state(step))
        SafeCheckpointIO().remove_checkpoint(store / f"run[0]/{name}")
    assert store.objects() == []


@pytest.mark.parametrize("store", ["abfs", "gs"], indirect=True)  # tests/storage has this for moto's S3.
@pytest.mark.parametrize(("first", "second"), [("file", "shards"), ("shards", "file")])
def test_either_layout_replaces_the_other(store, first, second):
    for step, layout in enumerate((first, second)):
        save(state(step), store / "a.ckpt", layout=layout)
    assert_same(lightning_ckpt.load(store / "a.ckpt"), state(1))
    assert (len(store.objects()) == 1) == (second == "file")
    SafeCheckpointIO().remove_checkpoint(store / "a.ckpt")
    assert store.objects() == []


@pytest.mark.parametrize(
    ("store", "first", "second", "error"),
    [
        ("sftp", "file", "shards", "cannot put a directory in place of a file. Use another name"),
        ("sftp", "shards", "file", "cannot put a file in place of a directory. Use another name"),
        ("s3", "shards", "file", "The store failed to write"),
    ],
    indirect=["store"],
)
def test_a_server_with_real_directories_keeps_a_checkpoint_of_the_other_layout(store, first, second, error):
    save(state(1), store / "a.ckpt", layout=first)
    with pytest.raises(CheckpointError, match=error):
        save(state(2), store / "a.ckpt", layout=second)
    assert_same(lightning_ckpt.load(store / "a.ckpt"), state(1))
    assert store.names() == ["a.ckpt"]


def test_sizes_are_fresh_and_spare_the_neighbours(store):
    data = Url(store / "data")
    assert data.sizes() == {}
    write_file(Url(store / "data2/a"), b"")
    for size in (3, 0, PART + 1):
        write_file(data / "a", bytes(size))
        write_file(data / "b", b"b")
        with store.requests() as log:
            assert data.sizes() == {data / "a": size, data / "b": 1}
        assert len(log) <= 1
        assert (data / "a").sizes() == {data / "a": size}


@on_clouds
def test_parts_go_up_in_parallel_and_a_load_fetches_each_byte_once(store, layout):
    saved = state(1, 3 * PART)
    with store.requests("slow", A_PART) as log:
        save(saved, store / "a.ckpt", layout=layout)
    parts = sorted(matching(log, A_PART), key=lambda entry: entry["start"])
    parts = [part for part in parts if part["received"]]
    assert len(parts) == 4
    assert parts[1]["start"] < parts[0]["end"]
    assert store.names() == ["a.ckpt"]
    assert not any(".tmp-" in path for path in store.objects())
    with store.requests() as log:
        assert_same(lightning_ckpt.load(store / "a.ckpt"), saved)
    assert sum(entry["sent"] for entry in log) < 3.1 * PART
    if layout == "file":
        assert_same(torch.load(io.BytesIO(store.read("a.ckpt"))), saved)


@only_on("gs")
@pytest.mark.parametrize("most_sources", [gcs._MOST_SOURCES, 3])
def test_more_parts_than_one_request_composes(store, monkeypatch, most_sources):
    monkeypatch.setattr(upload, "PART_SIZE", 3)
    monkeypatch.setattr(gcs, "_MOST_SOURCES", most_sources)
    content = random.Random(0).randbytes(3 * 33 + 1)
    write_file(Url(store / "a"), content)
    assert (store.objects(), store.read("a")) == (["a"], content)


@on_clouds
@pytest.mark.parametrize("fault", ["busy", "lose answer"])
@pytest.mark.parametrize("match", [A_PART, THE_JOINING, "DELETE", "GET|HEAD"])
def test_a_passing_fault_is_retried_and_draws_no_random_number(store, fault, match):
    save(state(0), store / "a.ckpt")
    before = random.getstate()
    with store.requests(fault, match, times=2) as log:
        save(state(1, PART), store / "a.ckpt")
    assert len(matching(log, match)) >= 2
    assert random.getstate() == before
    with store.requests(fault, "GET", times=2):
        assert_same(lightning_ckpt.load(store / "a.ckpt"), state(1, PART))
    assert store.objects() == ["a.ckpt"]


@only_on("sftp")
def test_a_broken_connection_is_opened_again(store):
    with store.requests("busy", f"PUT {PART}$", times=1) as log:
        save(state(1, 2 * PART), store / "a.ckpt")
    with store.requests("busy", "GET", times=1) as more:
        assert_same(lightning_ckpt.load(store / "a.ckpt"), state(1, 2 * PART))
    assert (len(log), len(more), store.objects()) == (1, 1, ["a.ckpt"])


def test_a_refused_part_is_final_and_costs_no_older_checkpoint(store, layout):
    save(state(1), store / "a.ckpt", layout=layout)
    before, match = store.objects(), f"PUT {PART}$" if store.protocol == "sftp" else f"^(PUT|POST) .*({A_PART})"
    with store.requests("deny", match, times=1), pytest.raises(StoreError, match=r"a\.ckpt.*credentials"):
        save(state(2, 2 * PART), store / "a.ckpt", layout=layout)
    assert_same(lightning_ckpt.load(store / "a.ckpt"), state(1))
    assert store.objects() == before


@pytest.mark.parametrize(
    ("store", "refused"), [("s3", "^(GET|HEAD)"), ("abfs", "^(GET|HEAD)"), ("gs", r"^GET .*/o/?\?")], indirect=["store"]
)
@pytest.mark.parametrize("size", [1000, PART])
def test_a_file_is_saved_without_the_right_to_look_around(store, refused, size):
    with store.requests("deny", refused):
        for step in (1, 2):
            save(state(step, size), store / "a.ckpt")
    assert_same(lightning_ckpt.load(store / "a.ckpt"), state(2, size))
    assert store.objects() == ["a.ckpt"]


@pytest.mark.parametrize("mishap", ["missing", "short"])
def test_a_file_is_not_completed_without_all_its_parts(store, mishap):
    save(state(1), store / "a.ckpt")
    send = upload._Multipart._send_part

    def lose_the_last(self, request):
        number, offset, views = request.args
        if number < 3:
            send(self, request)
        else:
            send(self, partial(request.func, number, offset, [views[0][:1]]) if mishap == "short" else list)

    with (
        mock.patch.object(upload._Multipart, "_send_part", lose_the_last),
        pytest.raises(StoreError, match=r"part \d of \d (is missing|has \d+ bytes)"),
    ):
        save(state(2, 2 * PART), store / "a.ckpt")
    assert_same(lightning_ckpt.load(store / "a.ckpt"), state(1))
    assert store.objects() == ["a.ckpt"]


def test_a_refused_deletion_raises_and_can_be_made_again(store, layout):
    save(state(1), store / "a.ckpt", layout=layout)
    with store.requests("deny", r"DELETE .*(a\.ckpt|safetensors)(\?|$)"), pytest.raises(StoreError, match="delete"):
        SafeCheckpointIO().remove_checkpoint(store / "a.ckpt")
    SafeCheckpointIO().remove_checkpoint(store / "a.ckpt")
    assert store.objects() == []


def test_deleting_a_directory_spares_a_file_of_that_name_and_a_directory_in_use(store):
    for name in ("a", "b/c"):
        write_file(Url(store / name), b"kept")
    for name in ("a", "b"):
        Url(store / name).delete_empty_directory()
    assert store.objects() == ["a", "b/c"]


@pytest.mark.parametrize("successor", [b"new!" * 25, b"n", None])
def test_a_reader_never_mixes_versions(store, successor):
    write_file(url := Url(store / "a"), b"old." * 25)
    reader, version = open_file(url), url.version()
    assert reader.read(0, 4) == b"old."
    url.unlink() if successor is None else write_file(url, successor)
    assert url.version() != version
    if store.protocol == "sftp":  # The server keeps an open file.
        with closing(reader):
            assert reader.read(40, 4) == b"old."
        return
    for use in (partial(reader.read, 40, 4), reader.close):
        with pytest.raises(ReplacedError, match=re.escape(str(url))):
            use()


def test_of_two_jobs_that_overwrite_one_checkpoint_one_wins(store, layout):
    size = PART if layout == "file" else 1000
    assert overwrite_together(store / "run", layout, lambda count: zip(range(count + 1)), size) == {1, 2}


def test_a_load_gets_the_old_checkpoint_or_the_new_one(store, layout):
    assert read_during_an_overwrite(store / "run", layout, lambda reads, _: zip(range(reads + 1))) == {1, 2}


def test_a_deletion_spares_a_save_under_the_same_name(store):
    assert delete_during_a_save(store / "run", lambda count: range(0, count, 2))


@on_clouds
def test_what_a_dead_save_left_is_swept_after_a_day(store, layout, monkeypatch):
    dies = mock.patch.object(transaction.RemoteTransaction, "_complete", side_effect=OSError)
    with dies, mock.patch.object(transaction.RemoteTransaction, "close"), pytest.raises(CheckpointError):
        save(state(1, PART), store / "dead.ckpt", layout=layout)
    save({}, store / "next.ckpt")
    assert len(store.names()) > 1
    for module in (claims, transaction):
        monkeypatch.setattr(module, "SURELY_DEAD", -5)
    save({}, store / "next.ckpt")
    assert store.objects() == ["next.ckpt"]


@only_on("abfs")
def test_a_copy_is_waited_for(store):
    write_file(source := Url(store / "a"), b"a")
    with store.requests("pending", "/b$", times=3) as log:
        source.client.copy(source.key, (source.parent / "b").key)
    assert [entry["request"].split()[0] for entry in log] == ["PUT", "HEAD", "HEAD", "HEAD"]
    assert store.read("b") == b"a"


@only_on("abfs")
def test_the_blobs_that_mark_directories_are_no_files_and_are_deleted(store):
    save(state(1), store / "a.ckpt", layout="shards")
    url, save_id = Url(store / "a.ckpt"), min(store.names("a.ckpt/"))
    sizes = url.sizes()
    for directory in (url, url / save_id):  # An account with a hierarchical namespace has these.
        url.client.call("upload_blob", directory.key, b"", metadata={"hdi_isfolder": "true"})
    assert (url.is_dir(), url.sizes()) == (True, sizes)
    assert_same(lightning_ckpt.load(str(url)), state(1))
    SafeCheckpointIO().remove_checkpoint(str(url))
    assert url.parent.tree() == {}


@pytest.mark.parametrize("size", [1, PART + 1])
@only_on("s3")
def test_the_options_that_a_user_has_given_s3fs_reach_the_store(store, size):
    with store.configured(s3_additional_kwargs={"Metadata": {"team": "vision"}, "ChecksumAlgorithm": "SHA256"}):
        write_file(Url(store / "a"), bytes(size))
    assert store.fs.metadata(f"{store.root}/a")["team"] == "vision"


@only_on("gs")
def test_the_consistency_check_that_a_user_has_asked_gcsfs_for_is_made(store):
    with store.configured(consistency="md5"):
        write_file(Url(store / "a"), bytes(PART + 1))
        with mock.patch("gcsfs.checkers.MD5Checker.update"), pytest.raises(StoreError, match="MD5"):
            write_file(Url(store / "b"), b"b")


@only_on("sftp")
def test_a_wrong_password_is_named(store):
    with store.configured(password="wrong"), pytest.raises(CheckpointError, match=r"cannot be opened.*credentials"):
        save({}, store / "a.ckpt")
