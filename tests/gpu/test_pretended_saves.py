"""What a save asks of CUDA, with the CPU playing the GPU."""

import ctypes
import errno
import threading
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import lightning_ckpt
from lightning_ckpt import SafeCheckpointIO
from lightning_ckpt.engine import buffer, gpu_copies, staging
from lightning_ckpt.engine.staging import LateCopy, Stager
from lightning_ckpt.formats.safetensors_layout import SafetensorsLayout
from tests.support.compare import assert_same
from tests.support.engine import buffer_of, new_engine, save
from tests.support.pretend_gpu import pretend_gpu, to_gpu
from tests.support.training import Net, every_epoch, make_trainer


@pytest.fixture
def gpu():
    with pretend_gpu() as gpu:
        yield gpu
        for mapping in list(buffer._mappings):  # The garbage collector would later ask the real CUDA to unpin them.
            if mapping.address in gpu.pinned:
                mapping.unpin()


def test_the_training_thread_pins_pages_that_are_faulted_in_and_no_capture_meets_it(tmp_path, gpu):
    def capture_the_second_step(trainer, module, *_):
        gpu.capturing = trainer.global_step == 1
        list(map(to_gpu, module.parameters()))

    def end_the_capture(*_):
        lightning_ckpt.plugin.io.engine_of(io).resources.stager.wait_until_warm()
        gpu.capturing = False

    io = SafeCheckpointIO(layout="shards", mode="thread")
    hooks = LambdaCallback(on_train_batch_start=capture_the_second_step, on_train_batch_end=end_the_capture)
    make_trainer(tmp_path, hooks, every_epoch(tmp_path), plugins=[io]).fit(module := Net())
    assert [(pin.thread, pin.was_faulted_in) for pin in gpu.pins] == [(threading.current_thread(), True)]
    assert (gpu.violations, gpu.pageable_bytes, gpu.pinned) == ([], 0, {})
    assert_same(dict(lightning_ckpt.load(tmp_path / "1.ckpt")["state_dict"]), dict(module.state_dict()))


@pytest.mark.parametrize("can_relax", [True, False])
def test_waiting_for_a_late_copy_breaks_no_capture(tmp_path, gpu, can_relax):
    moment, may_write = to_gpu(torch.rand(1000)), threading.Event()
    engine, late, complete = new_engine(layout="shards"), LateCopy({moment.data_ptr(): 4000}), LateCopy.complete
    gpu.can_relax = can_relax
    with mock.patch.object(LateCopy, "complete", lambda *arguments: may_write.wait() and complete(*arguments)):
        save(engine, {"moment": moment}, tmp_path / "a.ckpt", background=True, late_copy=late)
        gpu.capturing = True
        may_write.set()
        engine.wait()
        late.fence()
    assert (gpu.violations, len(late.events)) == ([], can_relax)
    assert_same(lightning_ckpt.load(tmp_path / "a.ckpt")["moment"], moment)


def test_a_failed_pin_is_tried_again_at_the_next_save_with_one_warning(tmp_path, gpu, caplog):
    engine, state, pageable = new_engine(layout="shards"), {"weight": to_gpu(torch.rand(1000))}, []
    gpu.refuses_pins = 2
    for _ in range(4):
        save(engine, state, tmp_path / "a.ckpt")
        assert_same(lightning_ckpt.load(tmp_path / "a.ckpt"), state)
        pageable.append(gpu.pageable_bytes)
    assert (pageable, len(gpu.pins)) == ([4000, 8000, 8000, 8000], 3)
    assert caplog.text.count("could not pin") == 1


def test_pages_are_faulted_in_on_a_kernel_that_cannot_populate_them(tmp_path, gpu):
    def refuse(*_):
        ctypes.set_errno(errno.EINVAL)
        return -1

    engine, state = new_engine(layout="shards"), {"step": torch.rand(9), "weight": to_gpu(torch.rand(1000))}
    with mock.patch.object(buffer._libc, "madvise", refuse):
        save(engine, state, tmp_path / "a.ckpt")
    assert gpu.pins[0].was_faulted_in
    assert list(gpu.pinned.values()) == [len(buffer_of(engine).view)]
    assert_same(lightning_ckpt.load(tmp_path / "a.ckpt"), state)


@pytest.mark.parametrize("background", [True, False])
def test_the_watermark_passes_only_copies_that_have_been_waited_for(tmp_path, gpu, monkeypatch, background):
    def check(position):
        """The pretended GPU makes a copy only once something waits for it."""
        memory = torch.frombuffer(buffer_of(engine).view, dtype=torch.float32)
        start = len(SafetensorsLayout(list(state.items())).headers(0, [])[0][1]) // 4
        copied = memory[start : min(position // 4, start + len(values))]
        assert torch.equal(copied, values[: len(copied)])
        lengths.add(len(copied))

    def checked_stage(*arguments):
        for position in stage(*arguments):
            check(position)
            yield position

    def checked_complete(late, report):
        complete(late, lambda address: check(address - buffer_of(engine).address) or report(address))

    for module in (staging, gpu_copies):
        monkeypatch.setattr(module, "BATCH_SIZE", 4096)
    stage, complete, lengths = Stager.stage, LateCopy.complete, set()
    monkeypatch.setattr(Stager, "stage", checked_stage)
    monkeypatch.setattr(LateCopy, "complete", checked_complete)
    state = {name: torch.rand(3000) + 1 for name in ("host", "gpu", "host again", "late gpu", "gpu again", "late host")}
    values = torch.cat(list(state.values()))
    list(map(to_gpu, (tensor for name, tensor in state.items() if "gpu" in name)))
    late = LateCopy({tensor.data_ptr(): tensor.nbytes for name, tensor in state.items() if "late" in name})
    engine = new_engine(layout="shards", mode="thread")
    save(engine, state, tmp_path / "a.ckpt", background=background, late_copy=late).wait()
    assert_same(lightning_ckpt.load(tmp_path / "a.ckpt"), state)
    assert {3000 + 1024, 9000 + 1024} <= lengths  # It has stopped within a tensor of each kind on the GPU.
