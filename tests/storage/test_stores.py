"""The IO against a real S3 server, whose listings come in pages of two, and against fsspec's other stores."""

import functools
import http.server
import io
import random
import re
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import lightning_ckpt
from lightning_ckpt import Checkpointer, CheckpointError, CorruptCheckpointError, SafeCheckpointIO
from lightning_ckpt.engine import commit
from lightning_ckpt.plugin.io import engine_of
from lightning_ckpt.storage.remote import claims, transaction, upload
from lightning_ckpt.storage.remote import url as remote
from lightning_ckpt.storage.remote.clients import s3
from tests.support.compare import assert_same
from tests.support.files import names, run_python, save
from tests.support.processes import eventually
from tests.support.ranks import run_ranks
from tests.support.s3 import three_quick_attempts

PART = 5 << 20  # the least that S3 takes


@pytest.fixture(autouse=True)
def small_parts_and_short_pauses(monkeypatch):
    monkeypatch.setattr(upload, "PART_SIZE", PART)
    with three_quick_attempts():
        yield


def state(step, size=1000):
    values = torch.arange(size // 4, dtype=torch.int32) + step
    return {"global_step": step, "state_dict": {"big": values, "small": torch.ones(3) * step, "empty": torch.ones(0)}}


def let_a_day_pass(monkeypatch):
    for module in (claims, transaction):
        monkeypatch.setattr(module, "SURELY_DEAD", -5)


def matching(log, pattern):
    return [entry for entry in log if re.search(pattern, entry["request"])]


@pytest.mark.sampled
@pytest.mark.parametrize("options", [{}, {"max_host_memory": 0}, {"mode": "spawn"}], ids=str)
def test_parts_go_up_in_parallel_and_come_back_by_ranges(bucket, layout, options):
    saved, saver = state(1, 3 * PART), SafeCheckpointIO(layout=layout, **options)
    with bucket.requests("slow", "partNumber") as log:
        saver.save_checkpoint(saved, bucket / "run/a.ckpt", {"background": True})
        saver.teardown()
    parts = sorted(matching(log, "partNumber"), key=lambda entry: entry["start"])
    assert len(parts) == 4
    assert parts[1]["start"] < parts[0]["end"]
    assert (bucket.names("run/"), bucket.unfinished_uploads()) == (["a.ckpt"], [])
    with bucket.requests() as log:
        assert_same(lightning_ckpt.load(bucket / "run/a.ckpt"), saved)
    assert all(entry["range"] for entry in matching(log, r"GET .*(a\.ckpt|safetensors)\?"))
    assert sum(entry["sent"] for entry in log) < 3.1 * PART
    if layout == "file":
        assert_same(torch.load(io.BytesIO(bucket.read("run/a.ckpt"))), saved)


def test_an_upload_reads_the_snapshot_itself(bucket, layout, monkeypatch):
    sources, read = set(), s3._Body.__init__

    def note(body, views):
        sources.update(id(view.obj) for view in views if len(view) > PART // 2)
        read(body, views)

    monkeypatch.setattr(s3._Body, "__init__", note)
    saver = SafeCheckpointIO(layout=layout)
    saver.save_checkpoint(state(1, 2 * PART), bucket / "a.ckpt")
    assert sources == {id(engine_of(saver).resources.stager.buffer.view.obj)}


def read_my_quarter(url):
    from torch.distributed.tensor import Shard, init_device_mesh, zeros

    from tests.support.engine import load_like

    template = zeros(4 << 20, dtype=torch.int32, device_mesh=init_device_mesh("cpu", (2,)), placements=[Shard(0)])
    return load_like({"state_dict.big": template}, url)["state_dict"]["big"].to_local()[0]


def test_a_rank_fetches_only_its_own_part(bucket):
    save(state(0, 16 << 20), bucket / "a.ckpt", layout="shards")
    with bucket.requests() as log:
        assert run_ranks(2, read_my_quarter, bucket / "a.ckpt") == [0, 2 << 20]
    assert sum(entry["sent"] for entry in log) < 17 << 20


@pytest.mark.parametrize(("first", "second"), [("file", "shards"), ("shards", "file"), ("shards", "shards")])
def test_overwriting_and_removing_leave_nothing_behind(bucket, first, second):
    save(state(1), bucket / "a.ckpt.bak", layout=first)
    save(state(1), bucket / "a.ckpt", layout=first)
    save(state(2), bucket / "a.ckpt", layout=second)
    assert_same(lightning_ckpt.load(bucket / "a.ckpt"), state(2))
    assert ("a.ckpt" in bucket.objects(), len(bucket.names("a.ckpt/"))) == (
        (True, 0) if second == "file" else (False, 2)
    )
    SafeCheckpointIO().remove_checkpoint(bucket / "a.ckpt")
    assert bucket.names() == ["a.ckpt.bak"]
    lightning_ckpt.verify(bucket / "a.ckpt.bak")


@pytest.mark.sampled
@pytest.mark.parametrize("fault", ["busy", "lose answer"])
@pytest.mark.parametrize("match", ["partNumber=2", "POST .*uploadId"])
def test_a_passing_fault_is_retried_and_draws_no_random_number(bucket, layout, fault, match):
    before = random.getstate()
    with bucket.requests(fault, match, times=1) as log:
        save(state(1, 2 * PART), bucket / "a.ckpt", layout=layout)
    assert len(matching(log, match)) >= 2
    assert random.getstate() == before
    assert_same(lightning_ckpt.load(bucket / "a.ckpt"), state(1, 2 * PART))


@pytest.mark.sampled
@pytest.mark.parametrize(("fault", "attempts"), [("busy", 3), ("deny", 1)])
def test_retries_are_bounded_and_a_failed_upload_is_taken_back(bucket, layout, fault, attempts):
    with bucket.requests(fault, "partNumber=2") as log, pytest.raises(CheckpointError, match=r"a\.ckpt.*credentials"):
        save(state(1, 2 * PART), bucket / "a.ckpt", layout=layout)
    assert len(matching(log, "partNumber=2")) == attempts
    assert (bucket.objects(), bucket.unfinished_uploads()) == ([], [])


@pytest.mark.sampled
@pytest.mark.parametrize("moment", ["claim", "partNumber=2", "POST .*uploadId", r"PUT .*(manifest\.json|a\.ckpt)\?$"])
def test_a_store_that_vanishes_costs_no_older_checkpoint(bucket, layout, moment):
    saver = SafeCheckpointIO(layout=layout)
    for name in ("a.ckpt", "older.ckpt"):
        saver.save_checkpoint(state(1), bucket / name)
    with bucket.requests("vanish", moment):
        size = 1000 if "manifest" in moment else 2 * PART
        saver.save_checkpoint(state(2, size), bucket / "a.ckpt", {"background": True})
        saver.remove_checkpoint(bucket / "older.ckpt")
        with pytest.raises(CheckpointError, match=rf"Could not save {bucket / 'a.ckpt'}: The store .* in 3 attempts"):
            saver.wait()
    for name in ("a.ckpt", "older.ckpt"):
        assert_same(lightning_ckpt.load(bucket / name), state(1))
    saver.save_checkpoint(state(3), bucket / "a.ckpt")
    assert_same(lightning_ckpt.load(bucket / "a.ckpt"), state(3))


def test_a_commit_whose_answers_are_all_lost_keeps_the_data_that_it_may_have_published(bucket):
    with bucket.requests("lose answer", r"PUT .*manifest"), pytest.raises(CheckpointError):
        save(state(1), bucket / "a.ckpt", layout="shards")
    assert_same(lightning_ckpt.load(bucket / "a.ckpt"), state(1))


def test_what_a_dead_save_left_is_no_checkpoint_and_is_swept_after_a_day(bucket, monkeypatch):
    for name, match in (("dead.ckpt", "PUT .*skeleton"), ("done.ckpt", "DELETE .*claim")):
        with bucket.requests("vanish", match), pytest.raises(CheckpointError) if "dead" in name else io.StringIO():
            save(state(1), bucket / name, layout="shards")
    with pytest.raises(CorruptCheckpointError, match=r"never finished.*intact checkpoint beside it is .*done\.ckpt"):
        lightning_ckpt.load(bucket / "dead.ckpt")
    save({}, bucket / "next.ckpt")
    assert len(bucket.names()) == 5
    let_a_day_pass(monkeypatch)
    save({}, bucket / "next.ckpt")
    assert bucket.names() == ["done.ckpt", "next.ckpt"]
    lightning_ckpt.verify(bucket / "done.ckpt")


def test_damage_is_found_and_an_outage_is_not_taken_for_it(bucket, layout):
    save(state(1, PART), bucket / "a.ckpt", layout=layout)
    for match in (r"GET .*(a\.ckpt|safetensors)\?", "HEAD"):
        with bucket.requests("vanish", match), pytest.raises(CheckpointError, match="The store failed") as caught:
            lightning_ckpt.load(bucket / "a.ckpt")
        assert not isinstance(caught.value, CorruptCheckpointError | FileNotFoundError)
    bucket.damage("a.ckpt")
    with pytest.raises(CorruptCheckpointError, match="cut short"):
        lightning_ckpt.verify(bucket / "a.ckpt")


def test_wrong_urls_are_named(bucket, layout):
    with pytest.raises(FileNotFoundError, match=bucket / "none.ckpt"):
        lightning_ckpt.load(bucket / "none.ckpt")
    with pytest.raises(CheckpointError, match=r"s3://no-such-bucket/a\.ckpt.*bucket's name"):
        save({}, "s3://no-such-bucket/a.ckpt", layout=layout)
    with pytest.raises(CheckpointError, match=r"s4://b/a\.ckpt cannot be opened.*install"):
        save({}, "s4://b/a.ckpt")
    bucket.write("mine/notes.txt", b"mine")
    with pytest.raises(CheckpointError, match=r"holds 'notes\.txt', which is no part of a checkpoint"):
        save(state(1), bucket / "mine", layout=layout)
    assert bucket.objects() == ["mine/notes.txt"]


def test_an_unfinished_upload_under_the_name_is_not_taken_for_somebodys_file(bucket, layout):
    # SFTP and GCS keep an upload under such a name, where a killed job leaves it, and where rank 0 may see rank 1's.
    bucket.write("a.ckpt/0123456789abcdef/.tmp-fedcba9876543210", b"half")
    save(state(1), bucket / "a.ckpt", layout=layout)
    assert_same(lightning_ckpt.load(bucket / "a.ckpt"), state(1))


@pytest.mark.parametrize(
    "look_alike", [".tmp-editor", ".tmp-fedcba9876543210", "model-00001-of-00002.safetensors", "rank-all.bin"]
)
def test_an_experiment_that_is_named_by_a_hash_is_not_taken_for_a_save(bucket, tmp_path, look_alike):
    files = sorted(f"runs/0123456789abcdef/{name}" for name in (look_alike, "results.csv"))
    (tmp_path / files[0]).parent.mkdir(parents=True)
    for file in files:
        (tmp_path / file).write_bytes(b"mine")
        bucket.write(file, b"mine")
    for root in (tmp_path, bucket):
        with pytest.raises(CheckpointError, match="holds '0123456789abcdef', which is no part of a checkpoint"):
            save(state(1), root / "runs", layout="shards")
    assert all((tmp_path / file).read_bytes() == b"mine" for file in files)
    assert bucket.objects() == files


def save_after_rank_one_has_uploaded(path):
    check_replaceable = commit.check_replaceable

    def check_late(target, *args, **kwargs):
        eventually(lambda: any(name.endswith(".safetensors") for name in target.tree()))
        check_replaceable(target, *args, **kwargs)

    weight = distribute_tensor(torch.ones(4, 4), init_device_mesh("cpu", (2,)), [Shard(0)])
    refusal = pytest.raises(CheckpointError, match=r"holds 'notes\.txt', which is no part of a checkpoint")
    with mock.patch.object(commit, "check_replaceable", check_late), refusal:
        Checkpointer(layout="shards").save(path, {"weight": weight}).wait()


def test_another_ranks_early_upload_does_not_make_a_directory_pass_for_a_checkpoint(bucket):
    bucket.write("mine/notes.txt", b"mine")
    run_ranks(2, save_after_rank_one_has_uploaded, bucket / "mine")
    assert bucket.objects() == ["mine/notes.txt"]


def test_a_refused_listing_stops_shards_and_costs_nobody_a_directory(bucket):
    bucket.write("mine/notes.txt", b"mine")
    with bucket.requests("deny", "list-type"), pytest.raises(CheckpointError, match="allow listing"):
        save(state(1), bucket / "mine", layout="shards")
    with bucket.requests("deny", "list-type", times=1):
        save(state(1), bucket / "mine", layout="file")
    assert bucket.objects() == ["mine", "mine/notes.txt"]


@pytest.mark.slow
def test_a_program_that_ends_without_waiting_still_gets_its_upload(bucket):
    program = """
import sys, torch, lightning_ckpt
lightning_ckpt.SafeCheckpointIO().save_checkpoint({"a": torch.ones(9 << 20)}, sys.argv[1], {"background": True})
"""
    run_python("-c", program, bucket / "a.ckpt")
    lightning_ckpt.verify(bucket / "a.ckpt")


@pytest.mark.parametrize("options", [{}, {"max_host_memory": 0}], ids=str)
@pytest.mark.parametrize("protocol", ["memory", "local"])
def test_other_stores(tmp_path, layout, protocol, options):
    url = f"{protocol}://{tmp_path}/run/loss=[1].ckpt"
    for step in (1, 2):
        save(state(step), url, layout=layout, **options)
    assert_same(lightning_ckpt.load(url), state(2))
    assert [entry.name for entry in remote.Url(url).parent.iterdir()] == ["loss=[1].ckpt"]
    SafeCheckpointIO().remove_checkpoint(url)
    assert remote.Url(url).parent.iterdir() == []


def test_another_store_keeps_a_directory_that_it_cannot_replace_by_a_file(tmp_path):
    url = save(state(1), f"memory://{tmp_path}/a.ckpt", layout="shards")
    with pytest.raises(CheckpointError, match="cannot put a file in place of a directory"):
        save(state(2), url, layout="file")
    assert_same(lightning_ckpt.load(url), state(1))
    assert len(remote.Url(url).parent.iterdir()) == 1


def test_a_url_that_has_been_through_pathlib_is_still_one(bucket):
    save(state(1), Path(bucket / "run") / "a.ckpt")
    assert bucket.objects() == ["run/a.ckpt"]


def test_parts_that_a_save_has_left_are_aborted(bucket, monkeypatch):
    with bucket.requests("busy", "POST .*uploadId"), pytest.raises(CheckpointError):
        save(state(1, 2 * PART), bucket / "a.ckpt")
    assert bucket.unfinished_uploads() == []
    with bucket.requests("vanish", "partNumber=2"), pytest.raises(CheckpointError):
        save(state(1, 2 * PART), bucket / "a.ckpt")
    assert len(bucket.unfinished_uploads()) == 1
    let_a_day_pass(monkeypatch)
    save({}, bucket / "b.ckpt")
    assert (bucket.unfinished_uploads(), bucket.names()) == ([], ["b.ckpt"])


class LabelsAllAsHtml(http.server.SimpleHTTPRequestHandler):
    def guess_type(self, path):
        return "text/html"


class WantsASignature(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        return super().send_head() if self.path.endswith("?signature=a/b") else self.send_error(403)


@pytest.mark.parametrize(
    ("kind", "query"),
    [(http.server.SimpleHTTPRequestHandler, ""), (LabelsAllAsHtml, ""), (WantsASignature, "?signature=a/b")],
)
def test_a_web_server_that_knows_no_ranges_serves_either_layout(tmp_path, layout, kind, query):
    save(state(1), tmp_path / "a.ckpt", layout=layout)
    handler = functools.partial(kind, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            assert_same(lightning_ckpt.load(f"http://127.0.0.1:{server.server_port}/a.ckpt{query}"), state(1))
        finally:
            server.shutdown()
    assert names(tmp_path) == ["a.ckpt"]


def test_the_version_of_an_object_changes_when_it_is_replaced(bucket, tmp_path):
    for place in (bucket / "run", f"memory://{tmp_path}"):
        url = remote.Url(f"{place}/a.ckpt")
        assert url.version() is None
        save(state(1), url.text)
        first = url.version()
        assert (first is not None, url.version(), url.parent.version()) == (True, first, None)
        save(state(2), url.text)
        assert url.version() not in (first, None)
