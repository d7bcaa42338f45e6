"""A save writes while it is still copying, and never a byte that has yet to be copied."""

import itertools
import os
import random
from contextlib import contextmanager, suppress
from unittest import mock

import pytest
import torch

import lightning_ckpt
from lightning_ckpt import CheckpointError
from lightning_ckpt.engine import gpu_copies, staging
from lightning_ckpt.engine.staging import LateCopy
from lightning_ckpt.formats import pipeline
from lightning_ckpt.formats.watermark import Watermark
from lightning_ckpt.storage.local import files
from tests.support.compare import assert_same
from tests.support.engine import buffer_of, new_engine, save
from tests.support.files import data_directory, names
from tests.support.processes import eventually

LARGE = 9_000_000  # As float32, this is more than one batch.
LAST = 5


def state_at(step):
    return {
        "state_dict": {"large": torch.full((LARGE,), float(step)), "small": torch.full((3,), float(step))},
        "last": torch.full((LAST,), float(step)),
    }


@contextmanager
def before_the_last_copy(action):
    """Takes the last tensor, and no other, for one whose values have yet to be computed, and runs the action then."""

    def is_last(tensor):
        return tensor.nbytes == 4 * LAST

    def computed(tensor):
        if is_last(tensor):
            action()
        return tensor

    with mock.patch.multiple(staging, computed=computed, _is_raw=lambda tensor: not is_last(tensor)):
        yield


def wait_for_bytes_on_disk(directory):
    def has_bytes():
        with suppress(FileNotFoundError):
            return any(path.stat().st_size > LARGE for path in directory.glob(".tmp-*/*/*"))

    eventually(has_bytes)


@pytest.fixture
def engine(layout, mode):
    yield (engine := new_engine(layout=layout, mode=mode))
    engine.close()


@pytest.mark.parametrize("mode", ["thread", "spawn", "sync"])
def test_the_disk_gets_bytes_before_the_copy_ends_and_a_failure_then_leaves_the_old_checkpoint(tmp_path, engine):
    def save_step(step, error):
        def wait_and_raise():
            wait_for_bytes_on_disk(tmp_path)
            if error is not None:
                raise error

        with before_the_last_copy(wait_and_raise):
            save(engine, state_at(step), tmp_path / "a.ckpt", background=True).wait()

    save_step(1, error=None)
    with pytest.raises(CheckpointError, match=r"a\.ckpt: RuntimeError: the copy broke"):
        save_step(2, RuntimeError("the copy broke"))
    with pytest.raises(KeyboardInterrupt):
        save_step(3, KeyboardInterrupt())
    assert names(tmp_path) == ["a.ckpt"]
    assert_same(lightning_ckpt.load(tmp_path / "a.ckpt"), state_at(1))
    save_step(4, error=None)
    assert_same(lightning_ckpt.load(tmp_path / "a.ckpt"), state_at(4))


def test_headers_that_went_out_early_would_be_wrong_if_they_were_not_written_again(tmp_path):
    with mock.patch.object(files.DirectFile, "rewrite"):
        save(new_engine(layout="file"), state_at(1), tmp_path / "a.ckpt")
    with pytest.raises(CheckpointError):
        lightning_ckpt.verify(tmp_path / "a.ckpt")


def test_no_checksum_is_computed_during_the_stall(tmp_path, layout):
    engine, counts = new_engine(layout=layout, mode="thread"), []

    def count():
        wait_for_bytes_on_disk(tmp_path)
        counts.append(crc32.call_count)

    with mock.patch.object(pipeline, "crc32", side_effect=pipeline.crc32) as crc32, before_the_last_copy(count):
        save(engine, state_at(1), tmp_path / "a.ckpt", background=True).wait()
    assert (counts, crc32.called) == ([0], True)


@pytest.mark.parametrize(("last_write_seconds", "is_held_back"), [(None, True), (10.0, True), (2.0, False)])
def test_only_a_fast_disk_gets_more_than_its_first_batch_while_the_cpu_copies(
    tmp_path, layout, last_write_seconds, is_held_back
):
    engine, offered = new_engine(layout=layout, mode="thread"), []
    state = {**{f"large{number}": torch.full((LARGE,), float(number)) for number in range(3)}, "last": torch.ones(LAST)}
    if last_write_seconds is not None:
        engine.resources.head_start.learn(stall_seconds=1.0, write_seconds=last_write_seconds)

    def note_offer():
        wait_for_bytes_on_disk(tmp_path)
        offered.append(max(call.args[1] for call in advance.call_args_list))

    spy = mock.patch.object(Watermark, "advance", autospec=True, side_effect=Watermark.advance)
    with spy as advance, before_the_last_copy(note_offer):
        save(engine, state, tmp_path / "a.ckpt", background=True).wait()
    assert [position < 2 * 4 * LARGE for position in offered] == [is_held_back]
    assert_same(lightning_ckpt.load(tmp_path / "a.ckpt"), state)


def test_each_background_save_tells_the_next_how_fast_the_disk_is(tmp_path):
    engine = new_engine(layout="file", mode="thread")
    with mock.patch.object(engine.resources.head_start, "learn") as learn:
        (handle := save(engine, state_at(1), tmp_path / "a.ckpt", background=True)).wait()
    learn.assert_called_once_with(stall_seconds=mock.ANY, write_seconds=handle.write_seconds)


@pytest.fixture
def small_batches(monkeypatch):
    for module, name in ((staging, "BATCH_SIZE"), (gpu_copies, "BATCH_SIZE"), (pipeline, "_BATCH_SIZE")):
        monkeypatch.setattr(module, name, 16384)
    monkeypatch.setattr(staging, "_PARALLEL_COPY_SIZE", 8192)
    monkeypatch.setattr(files, "_SMALL_FILE", 0)


def content(path):
    return (
        {file.name: file.read_bytes() for file in data_directory(path).iterdir()}
        if path.is_dir()
        else path.read_bytes()
    )


@pytest.mark.parametrize("torch_threads", [1, 2])
def test_any_mix_of_sizes_and_late_tensors_gives_the_bytes_of_a_streamed_save(
    tmp_path, layout, small_batches, torch_threads
):
    rng = random.Random(0)
    engine, streaming = new_engine(layout=layout, write_threads=2), new_engine(layout=layout, max_host_memory=0)
    for background in (True, False) * 4:  # Each finds another snapshot's bytes in the buffer.
        sizes = [rng.choice((0, 1, 5, 900, 1024, 4096, 4097, 30_000)) for _ in range(30)]
        sizes[10:10] = [2] * rng.choice((0, 100))
        tensors = {str(index): torch.rand(size) for index, size in enumerate(sizes)}
        state = {"state_dict": dict(itertools.islice(tensors.items(), 20)), "moments": list(tensors.values())[20:]}
        late = LateCopy({t.data_ptr(): t.nbytes for t in state["moments"] if t.nbytes and rng.random() < 0.5})
        with mock.patch("torch.get_num_threads", return_value=torch_threads):
            save(engine, state, tmp_path / "a.ckpt", background=background, late_copy=late).wait()
        save(streaming, state, tmp_path / "b.ckpt")
        assert content(tmp_path / "a.ckpt") == content(tmp_path / "b.ckpt")


def test_the_writer_follows_a_late_copy_and_its_failure_leaves_the_old_checkpoint(tmp_path, layout):
    def report_and_fail(late, report):
        def check(address):
            report(address)
            wait_for_bytes_on_disk(tmp_path)
            assert late.moves
            raise RuntimeError("the late copy broke")

        complete(late, check)

    engine, state, complete = new_engine(layout=layout), state_at(2), LateCopy.complete
    save(engine, {"step": 1}, tmp_path / "a.ckpt")
    large = state["state_dict"]["large"]
    late = LateCopy({large.data_ptr(): large.nbytes})
    with mock.patch.object(LateCopy, "complete", report_and_fail), pytest.raises(CheckpointError, match="copy broke"):
        save(engine, state, tmp_path / "a.ckpt", background=True, late_copy=late).wait()
    assert (names(tmp_path), lightning_ckpt.load(tmp_path / "a.ckpt")) == (["a.ckpt"], {"step": 1})


def test_a_buffer_that_is_given_up_keeps_no_memory_in_a_process_that_still_has_it(tmp_path):
    engine = new_engine(mode="spawn")
    save(engine, {"weight": torch.ones(100_000)}, tmp_path / "a.ckpt")
    with open(os.dup(buffer_of(engine).descriptor), "rb") as kept:
        assert os.fstat(kept.fileno()).st_blocks
        engine.close()
        assert not os.fstat(kept.fileno()).st_blocks
