"""mode="spawn", and what forked processes inherit."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import lightning_ckpt
from lightning_ckpt import CheckpointError
from lightning_ckpt.engine.task import within
from lightning_ckpt.engine.writer_process import WriterProcess
from lightning_ckpt.formats.file_layout import WriteItem
from lightning_ckpt.formats.watermark import WHOLE, Watermark
from tests.support.awkward_errors import ERRORS, FailingLayout
from tests.support.compare import assert_same
from tests.support.engine import buffer_of, load, new_engine, save
from tests.support.files import ROOT, names, run_python
from tests.support.processes import eventually, writers
from tests.support.ranks import run_ranks


@pytest.fixture
def engine(layout):
    engine = new_engine(mode="spawn", layout=layout)
    yield engine
    engine.close()
    eventually(lambda: not writers())


def save_step(engine, path, step, size=1000):
    save(
        engine, {"state_dict": {"weight": torch.full((size,), step)}, "step": torch.tensor(step)}, path, background=True
    )


@pytest.mark.sampled(at_least=1)
def test_one_process_without_torch_writes_save_after_save_from_the_trainers_own_buffer(tmp_path, engine):
    seen = set()
    for step, size in enumerate((1000, 20_000_000, 7)):
        save_step(engine, tmp_path / "a.ckpt", step, size)
        assert_same(load(engine, tmp_path / "a.ckpt")["state_dict"], {"weight": torch.full((size,), step)})
        (writer,) = writers()
        seen.add(writer.pid)
    assert len(seen) == 1
    assert writer.io_counters().write_chars > 160_000_000
    assert writer.io_counters().read_chars < 16_000_000  # so the tensors came through no pipe
    assert not [m.path for m in writer.memory_maps() if "torch" in m.path or "cuda" in m.path]
    # It still maps the buffer for the next save. Of the first buffer, which the second save outgrew, nothing is left.
    assert sum("snapshot" in m.path for m in writer.memory_maps(grouped=False)) == 1
    assert writer.environ()["CUDA_VISIBLE_DEVICES"] == ""


def test_its_death_in_a_save_is_an_error_and_the_next_save_restarts_it(tmp_path, engine):
    save_step(engine, tmp_path / "a.ckpt", 1)
    engine.wait()
    (writer,) = writers()
    writer.suspend()
    save_step(engine, tmp_path / "a.ckpt", 2)
    time.sleep(0.5)
    writer.kill()
    with pytest.raises(CheckpointError, match=r"a\.ckpt: the writer process was killed by signal 9"):
        engine.wait()
    assert (names(tmp_path), lightning_ckpt.load(tmp_path / "a.ckpt")["step"]) == (["a.ckpt"], 1)
    save_step(engine, tmp_path / "a.ckpt", 3)
    assert load(engine, tmp_path / "a.ckpt")["step"] == 3


@pytest.mark.sampled
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_between_saves_costs_no_save_and_only_sigkill_ends_it(tmp_path, engine, number):
    save_step(engine, tmp_path / "a.ckpt", 1)
    engine.wait()
    (writer,) = writers()
    writer.send_signal(number)
    time.sleep(0.2)
    save_step(engine, tmp_path / "a.ckpt", 2)
    assert load(engine, tmp_path / "a.ckpt")["step"] == 2
    assert (writers() == [writer]) == (number != signal.SIGKILL)


def test_a_writer_that_stalls_is_an_error_and_is_replaced(tmp_path):
    engine = new_engine(mode="spawn", timeout=2)
    save_step(engine, tmp_path / "a.ckpt", 1)
    engine.wait()
    writers()[0].suspend()
    save_step(engine, tmp_path / "a.ckpt", 2)
    with pytest.raises(CheckpointError, match="has not finished after 2 seconds"):
        engine.wait()
    save_step(engine, tmp_path / "a.ckpt", 3)
    engine.close()
    assert (names(tmp_path), lightning_ckpt.load(tmp_path / "a.ckpt")["step"]) == (["a.ckpt"], 3)
    eventually(lambda: not writers())


@pytest.mark.parametrize("kind", ERRORS)
def test_an_error_that_does_not_survive_a_pickle_still_arrives_with_its_message(tmp_path, kind):
    (tmp_path / "buffer").write_bytes(b"0")
    process, items = WriterProcess(), [WriteItem(tmp_path / "file", FailingLayout(kind), 0)]
    watermark = Watermark(is_stalling=False)
    watermark.advance(WHOLE, is_stalling=False)
    with (tmp_path / "buffer").open("r+b") as buffer, pytest.raises(CheckpointError, match=r"raised \w+: the cause"):
        within(20, "The write", lambda: process.write(buffer.fileno(), items, threads=1, watermark=watermark))
    process.stop()
    eventually(lambda: not writers())


@pytest.mark.parametrize(("count", "spawns"), [(15_999, False), (16_000, True)])
def test_auto_spawns_for_very_many_tensors(tmp_path, count, spawns):
    engine = new_engine()
    save(engine, {index: torch.ones(1) for index in range(count)}, tmp_path / "a.ckpt", background=True)
    engine.wait()
    assert len(writers()) == spawns
    engine.close()
    eventually(lambda: not writers())


UNGUARDED = """
import os, signal, socket, sys, psutil, torch
from tests.support.engine import new_engine, save
socket.setdefaulttimeout(60)
print("ran", flush=True)
engine = new_engine(mode="spawn")
save(engine, {"weight": torch.ones(25_000_000)}, sys.argv[1], background=True)
engine.wait()
print(*[child.pid for child in psutil.Process().children()], flush=True)
if os.fork() == 0:  # a worker that outlives the trainer, and lasts until the test closes its input
    os.close(1)
    sys.stdin.read()
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_it_serves_an_unguarded_script_and_ends_with_it(tmp_path):
    (tmp_path / "train.py").write_text(UNGUARDED)
    command = [sys.executable, tmp_path / "train.py", tmp_path / "a.ckpt"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT, text=True) as script:
        ran, writer = script.stdout.read().split()
        stat = Path(f"/proc/{writer}/stat")
        eventually(lambda: not stat.exists() or ") Z" in stat.read_text())
    assert ran == "ran"
    lightning_ckpt.verify(tmp_path / "a.ckpt")


SMALL_SHM = """
import shutil, sys, torch
from tests.support.engine import buffer_of, new_engine, save
assert shutil.disk_usage("/dev/shm").total == 64 << 20
engine = new_engine(mode="spawn")
save(engine, {"weight": torch.ones(25_000_000)}, sys.argv[1], background=True)
assert buffer_of(engine).shared  # the script ends with the save in flight
"""


@pytest.mark.slow
def test_a_snapshot_may_be_larger_than_dev_shm(tmp_path):
    shrink = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m tmpfs /dev/shm && "$@"',
        "-",
    ]
    if subprocess.run([*shrink, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace of its own")
    run_python("-c", SMALL_SHM, tmp_path / "a.ckpt", under=shrink)
    lightning_ckpt.verify(tmp_path / "a.ckpt")


class Inheritance(Dataset):
    def __init__(self, address):
        self.address = address

    def __len__(self):
        return 1

    def __getitem__(self, index):
        spans = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
        files = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        return any(int(start, 16) <= self.address < int(end, 16) for start, end in spans), "snapshot" in str(files)


def look_from_a_worker(root, mode):
    engine = new_engine(mode=mode)
    save_step(engine, root / "a.ckpt", 1, 30_000_000)
    engine.wait()
    dataset = Inheritance(torch.frombuffer(buffer_of(engine).view, dtype=torch.uint8).data_ptr())
    (in_worker,) = DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="fork")
    return list(dataset[0]), in_worker


@pytest.mark.parametrize("mode", ["thread", "spawn"])
def test_forked_workers_do_not_inherit_the_buffer(tmp_path, mode):
    assert run_ranks(1, look_from_a_worker, tmp_path, mode) == [([True, mode == "spawn"], [False, False])]
