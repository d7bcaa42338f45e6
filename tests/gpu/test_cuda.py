"""What only CUDA can show, in this process. The test_pretended files are these tests' counterparts on the CPU."""

from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import lightning_ckpt
from lightning_ckpt import SafeCheckpointIO
from lightning_ckpt.engine.rank_local.fingerprints import fingerprints
from lightning_ckpt.plugin.io import engine_of
from tests.engine.test_fingerprints import CHANGES, SIZE
from tests.support.compare import assert_same
from tests.support.engine import buffer_of, load, new_engine, save
from tests.support.ranks import spawned_ranks
from tests.support.training import Net, every_epoch, make_trainer

pytestmark = pytest.mark.gpu


def test_cuda_tensors_pass_through_the_pinned_buffer(tmp_path, layout):
    engine = new_engine(layout=layout)
    for size in (10, 3000, 3000):
        state = {"a": torch.rand(size, size, device="cuda").t(), "b": torch.rand(3, device="cuda"), "c": torch.rand(3)}
        expected = {key: tensor.cpu().clone() for key, tensor in state.items()}
        save(engine, state, tmp_path / "a.ckpt", background=True)
        state["a"].zero_()
        assert_same(load(engine, tmp_path / "a.ckpt"), expected)
    assert torch.frombuffer(buffer_of(engine).view, dtype=torch.uint8).is_pinned()
    engine.close()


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
        waiting.append("state" in vars(torch.optim.Optimizer))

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


def test_a_pin_that_cuda_refuses_harms_no_kernel_and_is_tried_again(tmp_path, caplog):
    engine, state = new_engine(layout="shards", mode="thread"), {"weight": torch.rand(1 << 20, device="cuda")}
    save(engine, {"weight": state["weight"].cpu()}, tmp_path / "a.ckpt")
    memory, runtime = torch.frombuffer(buffer_of(engine).view, dtype=torch.uint8), torch.cuda.cudart()
    last_page = memory[-4096:].data_ptr()  # CUDA refuses a range of which some is pinned already.
    torch.cuda.check_error(runtime.cudaHostRegister(last_page, 4096, 0))
    save(engine, state, tmp_path / "a.ckpt")
    assert ("could not pin" in caplog.text, memory.is_pinned()) == (True, False)
    assert_same(lightning_ckpt.load(tmp_path / "a.ckpt")["weight"], (state["weight"] + 0).cpu())
    torch.cuda.check_error(runtime.cudaHostUnregister(last_page))
    save(engine, state, tmp_path / "a.ckpt")
    assert memory.is_pinned()
    engine.close()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", CHANGES)
def test_a_fingerprint_shows_any_change_and_no_copy(dtype, change):
    def take(values):
        return fingerprints([values.cuda(), values.cuda()[1:]], [False, True])

    values = torch.randn(SIZE, generator=torch.Generator().manual_seed(0)).to(dtype)
    before = take(values)
    assert take(values.clone()) == before
    CHANGES[change](values)
    assert take(values) != before


def test_cudas_stream_resumes_from_every_third_save(tmp_path):
    pytest.importorskip("torchdata")
    from tests.plugin.test_exact_resume import every_third, resume_everywhere

    with spawned_ranks(1) as call:
        assert call(resume_everywhere, tmp_path, "shuffled", every_third, accelerator="cuda") == [([], 13)]
