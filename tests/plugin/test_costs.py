"""What makes saves cheap, and that none of it changes what is saved."""

import ctypes
import os
import pickle
import threading
import time
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from lightning_ckpt.engine.staging import LateCopy, Stager
from lightning_ckpt.plugin.io import engine_of
from lightning_ckpt.state import late_copy
from tests.support.compare import assert_same
from tests.support.faults import held_writer, listening
from tests.support.files import data_directory, names
from tests.support.processes import writers
from tests.support.ranks import reuse_ranks, run_ranks
from tests.support.training import Net, every_epoch, make_strategy, make_trainer

SETUPS = [("auto", 1, "file"), ("ddp", 2, "shards"), ("fsdp2", 2, "auto")]


class Meddles(L.Callback):
    """Changes Adam's state before the next step, by each way that there is to it."""

    def __init__(self, way):
        self.way, self.kept = way, None

    def on_save_checkpoint(self, trainer, module, checkpoint):
        if self.way == "the checkpoint":
            self.kept = max(
                (own["exp_avg"] for own in checkpoint["optimizer_states"][0]["state"].values()), key=torch.numel
            )

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.key = module.layers[2].weight

    def on_train_batch_end(self, trainer, module, *_):
        state = trainer.optimizers[0].state if self.way in KEEPERS else None
        self.kept = KEEPERS[self.way](state, self.key) if state else self.kept

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step and self.way == "the optimizer":
            trainer.optimizers[0].state[self.key]["exp_avg"].data.zero_()
        elif trainer.global_step and self.way == "a pickle":
            pickle.dumps(trainer.optimizers[0].state)
        elif self.kept is not None:
            kept = self.kept[self.key] if self.way == "its dict" else self.kept
            (kept["exp_avg"] if isinstance(kept, dict) else kept).data.zero_()


KEEPERS = {
    "its dict": lambda state, key: state,
    "a parameter's dict": lambda state, key: state[key],
    "a tensor": lambda state, key: state[key]["exp_avg"],
    "a view": lambda state, key: getattr(tensor := state[key]["exp_avg"], "_local_tensor", tensor).data[1:],
}


def fit_with_a_slow_copy(root, strategy, layout, way, mode="thread", fenced=True):
    """How many bytes were still to be copied when the step after a save began."""
    left, copies, complete, fence = [], [], LateCopy.complete, LateCopy.fence

    def slowly(self):
        copies.append(self)
        time.sleep(0.3)
        complete(self)

    def look(*_):
        time.sleep(0.02)
        left.append(sum(size for _, _, size in copies[-1].moves) if copies else 0)

    LateCopy.complete, LateCopy.fence = slowly, fence if fenced else lambda self: None
    callbacks = (
        LambdaCallback(on_train_batch_start=look),
        Meddles(way),
        every_epoch(root / mode, every_n_train_steps=1, filename="{step}"),
    )
    plugins = [SafeCheckpointIO(layout=layout, mode=mode)]
    make_trainer(root, *callbacks, epochs=1, strategy=make_strategy(strategy), plugins=plugins).fit(Net(width=256))
    return left[1]


def moments(path):
    return lightning_ckpt.load(path)["optimizer_states"]


@pytest.mark.sampled("strategy", "way")
@pytest.mark.parametrize(
    ("strategy", "ranks", "layout", "way", "is_late"),
    [
        *((*setup, None, True) for setup in SETUPS),
        *((*SETUPS[0], way, True) for way in ("the optimizer", "a pickle")),
        *((*SETUPS[0], way, False) for way in (*KEEPERS, "the checkpoint")),
        *((*SETUPS[2], way, False) for way in ("a tensor", "a view")),
    ],
)
def test_optimizer_state_is_copied_late_only_where_a_slow_copy_cannot_tear_it(
    tmp_path, strategy, ranks, layout, way, is_late
):
    left = run_ranks(ranks, fit_with_a_slow_copy, tmp_path, strategy, layout, way)
    run_ranks(ranks, fit_with_a_slow_copy, tmp_path, strategy, layout, way, "sync")
    assert sum(left) == is_late * 2 * 256 * 256 * 4
    assert_same(moments(tmp_path / "thread/1.ckpt"), moments(tmp_path / "sync/1.ckpt"))


def test_without_the_fence_it_would_tear(tmp_path):
    for mode in ("thread", "sync"):
        run_ranks(1, fit_with_a_slow_copy, tmp_path, "auto", "file", None, mode, fenced=False)
    with pytest.raises(AssertionError, match="exp_avg"):
        assert_same(moments(tmp_path / "thread/1.ckpt"), moments(tmp_path / "sync/1.ckpt"))


def test_the_writer_waits_for_a_copy_that_the_training_thread_has_taken_on():
    late, source, target, memmove = LateCopy({}), torch.ones(9), torch.zeros(9), ctypes.memmove
    late.moves.append((target.data_ptr(), source.data_ptr(), source.nbytes))
    with mock.patch("ctypes.memmove", lambda *arguments: time.sleep(0.3) or memmove(*arguments)):
        threading.Thread(target=late.fence).start()
        time.sleep(0.1)
        late.complete()
        assert_same(target, source)


class OwnAdam(torch.optim.Adam):
    pass


@pytest.mark.parametrize(("kind", "capturable"), [(OwnAdam, False), (torch.optim.Adam, True)])
def test_optimizers_that_may_keep_raw_pointers_are_copied_at_once(kind, capturable):
    optimizer = kind([weight := torch.ones(1 << 16, requires_grad=True)], capturable=capturable)
    optimizer.state[weight]["exp_avg"] = torch.zeros(1 << 16)
    assert not late_copy.LateOptimizers([optimizer]).copy.sizes


def fit_with_last(root, strategy, layout, mode):
    def hold_the_first_two_saves(trainer, *_):
        """`held_writer` holds up only this process's threads, so a writer process is suspended as well."""
        if trainer.global_step == 1 and mode == "spawn":
            (process,) = writers()
            process.suspend()
        if trainer.global_step == 2:
            assert not [name for name in names(root) if name.endswith(".ckpt")] or mode == "sync"
            trainer.strategy.barrier()
            release.set()
            for process in writers():
                process.resume()

    callbacks = LambdaCallback(on_train_batch_start=hold_the_first_two_saves), every_epoch(root, save_last=True)
    options = {"strategy": make_strategy(strategy), "plugins": [SafeCheckpointIO(layout=layout, mode=mode)]}
    with (
        held_writer() as release,
        mock.patch.object(Stager, "stage", autospec=True, side_effect=Stager.stage) as take,
    ):
        make_trainer(root, *callbacks, **options).fit(Net())
    return take.call_count


@pytest.mark.sampled
@pytest.mark.parametrize("mode", ["thread", "spawn", "sync"])
@pytest.mark.parametrize(("strategy", "ranks", "layout"), [*SETUPS, ("auto", 1, "shards")])
def test_last_shares_the_top_k_snapshot_and_does_not_wait_for_its_write(tmp_path, strategy, ranks, layout, mode):
    assert reuse_ranks(ranks, fit_with_last, tmp_path, strategy, layout, mode) == [2] * ranks
    first, top, last = (lightning_ckpt.load(tmp_path / name) for name in names(tmp_path))
    assert_same(last, top)
    assert [next(iter(own["callbacks"].values()))["last_model_path"] for own in (first, last)] == [
        "",
        str(tmp_path / "last.ckpt"),
    ]
    if layout != "file":
        for file in data_directory(tmp_path / "1.ckpt").glob("*.safetensors"):
            assert file.samefile(data_directory(tmp_path / "last.ckpt") / file.name)


def test_last_is_copied_where_there_are_no_hard_links_and_streamed_where_there_is_no_room(tmp_path, layout):
    with mock.patch("os.link", side_effect=PermissionError):
        plugins = [SafeCheckpointIO(layout=layout, max_host_memory=0)]
        make_trainer(tmp_path, every_epoch(tmp_path, save_last=True), plugins=plugins).fit(Net())
    assert_same(lightning_ckpt.load(tmp_path / "last.ckpt"), lightning_ckpt.load(tmp_path / "1.ckpt"))


def fail_on_last(root):
    def refuse(event, arguments):
        if event == "os.rename" and "last.ckpt" in str(arguments[1]):
            raise OSError("the disk is gone")

    checkpoint = ModelCheckpoint(root, save_last=True)
    trainer = make_trainer(root, checkpoint, strategy="ddp", plugins=[SafeCheckpointIO(layout="shards")])
    with listening(refuse), pytest.raises(CheckpointError, match=r"last\.ckpt: OSError: the disk is gone"):
        trainer.fit(Net())
    return names(root), os.path.basename(checkpoint.best_model_path), checkpoint.last_model_path


def test_a_failure_of_last_alone_reaches_every_rank(tmp_path):
    assert run_ranks(2, fail_on_last, tmp_path) == [(["epoch=0-step=2.ckpt"], "epoch=0-step=2.ckpt", "")] * 2


def buffers_around_the_first_save(root, strategy, layout):
    def look(*_):
        snapshot = engine_of(io).resources.stager
        snapshot.wait_until_warm()
        if snapshot.buffer is not None:
            address, size = (
                torch.frombuffer(snapshot.buffer.view, dtype=torch.uint8).data_ptr(),
                len(snapshot.buffer.view),
            )
            pages = ctypes.create_string_buffer(size // 4096)
            ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), pages)
            seen.append((snapshot.buffer, all(pages.raw), size))

    io, seen = SafeCheckpointIO(layout=layout), []
    callbacks = LambdaCallback(on_train_batch_start=look), every_epoch(root)
    make_trainer(root, *callbacks, strategy=make_strategy(strategy), plugins=[io]).fit(Net(width=2048))
    assert seen[0][0] is seen[-1][0]
    return len(seen), seen[0][1], seen[0][2]


@pytest.mark.parametrize(("strategy", "ranks", "layout"), [SETUPS[0], SETUPS[2]])
def test_the_buffer_is_faulted_in_before_the_first_save(tmp_path, strategy, ranks, layout):
    for steps, is_resident, size in run_ranks(ranks, buffers_around_the_first_save, tmp_path, strategy, layout):
        assert (steps, is_resident) == (3, True)
        assert size < 1.03 * 12 * 2048**2 / ranks + (4 << 20)


def test_each_saves_cost_reaches_the_logger_and_the_log(tmp_path, layout, caplog):
    logger = CSVLogger(tmp_path)
    with mock.patch.object(logger, "log_metrics") as log_metrics:
        make_trainer(tmp_path, every_epoch(tmp_path), logger=logger, plugins=[SafeCheckpointIO(layout=layout)]).fit(
            Net(256)
        )
    ours = {call.kwargs["step"]: call.args[0] for call in log_metrics.call_args_list if call.args}
    assert list(ours) == [2, 4]
    assert all(seconds > 0 for seconds in (ours[4]["checkpoint/stall_seconds"], ours[4]["checkpoint/write_seconds"]))
    assert 1 < ours[4]["checkpoint/bytes"] / (12 * 256 * 256) < 1.1
    assert f"saved {tmp_path}/1.ckpt: 0.0008" in caplog.text


@pytest.mark.sampled
@pytest.mark.parametrize("threads", [1, 3])
def test_write_threads_says_how_many_threads_write(tmp_path, layout, threads):
    state, writing, write = {"weights": [torch.rand(10_000_000) for _ in range(5)]}, set(), os.pwrite

    def slowly(descriptor, data, offset):
        if len(data) > 1 << 20:
            writing.add(threading.current_thread())
            time.sleep(0.1)
        return write(descriptor, data, offset)

    with mock.patch("os.pwrite", slowly):
        SafeCheckpointIO(layout=layout, write_threads=threads).save_checkpoint(state, tmp_path / "a.ckpt")
    assert len(writing) == threads
    assert_same(lightning_ckpt.load(tmp_path / "a.ckpt"), state)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["thread", "spawn"])
def test_a_gpu_copies_late_on_a_side_stream_without_a_device_sync_or_memory(tmp_path, layout, mode):
    class Stalled(torch.cuda.Stream):
        def wait_event(self, event):
            super().wait_event(event)
            with torch.cuda.stream(self):
                torch.cuda._sleep(1 << 30)

    def measure(trainer, *_):
        torch.cuda.reset_peak_memory_stats()
        peaks.append(torch.cuda.memory_allocated())

    def check(trainer, *_):
        assert not peaks or torch.cuda.max_memory_allocated() < peaks[-1] + (1 << 20)
        waiting.append(isinstance(trainer.optimizers[0].state, late_copy._Fence))

    for own in (mode, "sync"):
        io, peaks, waiting = SafeCheckpointIO(layout=layout, mode=own), [], []
        engine_of(io).resources.stager._streams[torch.device("cuda", 0)] = Stalled()
        watch = LambdaCallback(on_train_batch_end=measure, on_train_batch_start=check)
        trainer = make_trainer(tmp_path, watch, every_epoch(tmp_path / own), accelerator="cuda", plugins=[io])
        with mock.patch("torch.cuda.synchronize", side_effect=AssertionError):
            trainer.fit(Net(width=2048))
        assert any(waiting) == (own != "sync")
    assert_same(
        *(
            lightning_ckpt.load(tmp_path / own / "0.ckpt", map_location="cpu")["optimizer_states"]
            for own in (mode, "sync")
        )
    )
