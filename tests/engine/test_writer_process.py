"""mode="spawn", and that no mode forks."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import lightning_ckpt
from lightning_ckpt import CheckpointError, SafeCheckpointIO
from tests.support.compare import assert_same
from tests.support.files import ROOT, names, run_python
from tests.support.no_fork import forbid_fork, needs_seccomp
from tests.support.ranks import run_ranks
from tests.support.training import Net, Record, every_epoch, make_strategy, make_trainer

BACKGROUND = {"background": True}


def writers():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            found += [child] * ("writer_process" in " ".join(child.cmdline()))
    return found


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def io(layout):
    io = SafeCheckpointIO(mode="spawn", layout=layout)
    yield io
    io.teardown()
    eventually(lambda: not writers())


def save_step(io, path, step, size=1000):
    io.save_checkpoint(
        {"state_dict": {"weight": torch.full((size,), step)}, "step": torch.tensor(step)}, path, BACKGROUND
    )


@pytest.mark.sampled(at_least=1)
def test_one_process_without_torch_writes_save_after_save_from_the_trainers_own_buffer(tmp_path, io):
    seen = set()
    for step, size in enumerate((1000, 20_000_000, 7)):
        save_step(io, tmp_path / "a.ckpt", step, size)
        assert_same(io.load_checkpoint(tmp_path / "a.ckpt")["state_dict"], {"weight": torch.full((size,), step)})
        (writer,) = writers()
        seen.add(writer.pid)
    assert len(seen) == 1
    assert writer.io_counters().write_chars > 160_000_000
    assert writer.io_counters().read_chars < 16_000_000  # so the tensors came through no pipe
    assert not [m.path for m in writer.memory_maps() if "torch" in m.path or "cuda" in m.path or "snapshot" in m.path]
    assert writer.environ()["CUDA_VISIBLE_DEVICES"] == ""


def test_its_death_in_a_save_is_an_error_and_the_next_save_restarts_it(tmp_path, io):
    save_step(io, tmp_path / "a.ckpt", 1)
    io.wait()
    (writer,) = writers()
    writer.suspend()
    save_step(io, tmp_path / "a.ckpt", 2)
    time.sleep(0.5)
    writer.kill()
    with pytest.raises(CheckpointError, match=r"a\.ckpt: the writer process was killed by signal 9"):
        io.wait()
    assert (names(tmp_path), lightning_ckpt.load(tmp_path / "a.ckpt")["step"]) == (["a.ckpt"], 1)
    save_step(io, tmp_path / "a.ckpt", 3)
    assert io.load_checkpoint(tmp_path / "a.ckpt")["step"] == 3


@pytest.mark.sampled
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_between_saves_costs_no_save_and_only_sigkill_ends_it(tmp_path, io, number):
    save_step(io, tmp_path / "a.ckpt", 1)
    io.wait()
    (writer,) = writers()
    writer.send_signal(number)
    time.sleep(0.2)
    save_step(io, tmp_path / "a.ckpt", 2)
    assert io.load_checkpoint(tmp_path / "a.ckpt")["step"] == 2
    assert (writers() == [writer]) == (number != signal.SIGKILL)


def test_a_writer_that_stalls_is_an_error_and_is_replaced(tmp_path):
    io = SafeCheckpointIO(mode="spawn", timeout=2)
    save_step(io, tmp_path / "a.ckpt", 1)
    io.wait()
    writers()[0].suspend()
    save_step(io, tmp_path / "a.ckpt", 2)
    with pytest.raises(CheckpointError, match="has not finished after 2 seconds"):
        io.wait()
    save_step(io, tmp_path / "a.ckpt", 3)
    io.teardown()
    assert (names(tmp_path), lightning_ckpt.load(tmp_path / "a.ckpt")["step"]) == (["a.ckpt"], 3)
    eventually(lambda: not writers())


@pytest.mark.parametrize(("count", "spawns"), [(15_999, False), (16_000, True)])
def test_auto_spawns_for_very_many_tensors(tmp_path, count, spawns):
    io = SafeCheckpointIO()
    io.save_checkpoint({index: torch.ones(1) for index in range(count)}, tmp_path / "a.ckpt", BACKGROUND)
    io.wait()
    assert len(writers()) == spawns
    io.teardown()
    eventually(lambda: not writers())


UNGUARDED = """
import os, signal, socket, sys, psutil, torch, lightning_ckpt
socket.setdefaulttimeout(60)
print("ran", flush=True)
io = lightning_ckpt.SafeCheckpointIO(mode="spawn")
io.save_checkpoint({"weight": torch.ones(25_000_000)}, sys.argv[1], {"background": True})
io.wait()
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
import shutil, sys, torch, lightning_ckpt
assert shutil.disk_usage("/dev/shm").total == 64 << 20
io = lightning_ckpt.SafeCheckpointIO(mode="spawn")
io.save_checkpoint({"weight": torch.ones(25_000_000)}, sys.argv[1], {"background": True})
assert io._saver.snapshot.buffer.shared  # the script ends with the save in flight
"""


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


def fit_without_forking(root, strategy, mode):
    forbid_fork()
    multiprocessing.current_process().daemon = True  # as in a Ray or Pool worker, where multiprocessing has no children
    records = Record(), Record()
    for record, resume in zip(records, (None, root / "0.ckpt"), strict=True):
        options = {"strategy": make_strategy(strategy), "plugins": [SafeCheckpointIO(mode=mode)]}
        make_trainer(root, record, every_epoch(root), **options).fit(Net(), ckpt_path=resume)
    assert records[1].losses == records[0].losses[2:]
    eventually(lambda: not writers())


@pytest.mark.sampled
@needs_seccomp
@pytest.mark.parametrize("mode", ["thread", "spawn", "sync"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_every_mode_works_in_a_daemonic_process_that_cannot_fork(tmp_path, strategy, mode):
    run_ranks(2, fit_without_forking, tmp_path, strategy, mode)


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
    io = SafeCheckpointIO(mode=mode)
    save_step(io, root / "a.ckpt", 1, 30_000_000)
    io.wait()
    dataset = Inheritance(torch.frombuffer(io._saver.snapshot.buffer.view, dtype=torch.uint8).data_ptr())
    (in_worker,) = DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="fork")
    return list(dataset[0]), in_worker


@pytest.mark.parametrize("mode", ["thread", "spawn"])
def test_forked_workers_do_not_inherit_the_buffer(tmp_path, mode):
    assert run_ranks(1, look_from_a_worker, tmp_path, mode) == [([True, mode == "spawn"], [False, False])]
