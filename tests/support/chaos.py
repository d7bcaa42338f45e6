"""Runs a job under torchrun, strikes it at random until it ends, and compares it with a run that was never touched.

Torchrun and its ranks are forked from a process that has imported everything, so a restart takes about a second.
"""

import faulthandler
import json
import multiprocessing.synchronize
import os
import random
import resource
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import lightning_ckpt
from tests.support import ranks
from tests.support.compare import assert_same
from tests.support.files import names
from tests.support.mounts import mounted

FAULTS = int(os.environ.get("FAULTS", 6))  # That is for each strategy and mode.
_JOB = Path(__file__).with_name("chaos_job.py")
_HANGS_AFTER = 60  # No step, no restart and no exit for so many seconds is a hang.


def _torchrun(settings, port, log):
    from torch.distributed import run

    os.setpgid(0, 0)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    faulthandler.register(signal.SIGQUIT)  # The ranks inherit it, so a hang can show where each process stands.
    # A forked rank that has finished waits on an event, and torchrun hangs in setting it if that rank is killed there.
    multiprocessing.synchronize.Event.wait = lambda self, timeout=None: True
    # Otherwise a restarted gloo group finds the addresses of the dead one in torchrun's store.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    launch = ["--nproc-per-node=2", "--max-restarts=1000", "--start-method=fork", "--run-path"]
    run.main([*rendezvous, "--rdzv-conf=is_host=1", *launch, str(_JOB), json.dumps(settings, default=str)])


class Job:
    """A scheduler's view of a job: it starts torchrun again whenever that has ended before the work has."""

    def __init__(self, directory, **settings):
        directory.mkdir()
        self.directory, self.settings = directory, {"directory": directory, **settings}
        self._agent, self._seen = None, {}
        self._progress, self._progress_at = None, time.monotonic()

    def is_running(self):
        """Keeps it going, and fails the test if it hangs."""
        if self._agent is None or not self._agent.is_alive():
            if all((self.directory / f"end-{rank}").exists() for rank in (0, 1)):
                return False
            arguments = self.settings, ranks.free_port(), self.directory / "log"
            self._agent = ranks.CONTEXT.Process(target=_torchrun, args=arguments)
            self._agent.start()
        self._seen.update((process.pid, process) for process in self._descendants())
        if (progress := self._steps()) != self._progress:
            self._progress, self._progress_at = progress, time.monotonic()
        assert time.monotonic() < self._progress_at + _HANGS_AFTER, f"It hangs:\n{self._log_with_stacks()[-12000:]}"
        return True

    def wait(self, seconds):
        deadline = time.monotonic() + seconds
        while self.is_running() and time.monotonic() < deadline:
            time.sleep(0.02)

    def wait_for_a_step(self):
        before = self._steps()
        while self.is_running() and self._steps() == before:
            time.sleep(0.02)

    def ranks(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self._agent.pid).children()
        return []

    def writers(self):
        return [process for process in self._descendants() if process not in self.ranks()]

    def weights(self):
        return [torch.load(self.directory / f"end-{rank}") for rank in (0, 1)]

    def kill(self):
        self._agent.kill()
        for process in self._seen.values():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def _log_with_stacks(self):
        for process in (psutil.Process(self._agent.pid), *self.ranks()):
            process.send_signal(signal.SIGQUIT)
            time.sleep(1)
        return (self.directory / "log").read_text(errors="replace")

    def _descendants(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self._agent.pid).children(recursive=True)
        return []

    def _steps(self):
        return [file.stat().st_mtime_ns for file in sorted(self.directory.glob("step-*"))]


def _strike(job, kind, rng, disk):
    """Returns whether the fault has found a target."""
    if kind == "full disk":
        free = os.statvfs(disk)
        with open(ballast := disk / "ballast", "wb") as file, suppress(OSError):
            os.posix_fallocate(file.fileno(), 0, free.f_bavail * free.f_frsize - rng.randrange(0, 200_000, 4096))
        job.wait(rng.uniform(0.2, 1.0))
        ballast.unlink()
        return True
    action, _, whom = kind.partition(" of ")
    targets = job.writers() if whom == "a writer" else job.ranks()
    if not targets:
        return False
    try:
        for target in targets if whom == "all ranks" else [rng.choice(targets)]:
            if action == "failing write":
                target.rlimit(resource.RLIMIT_FSIZE, (rng.choice([4096, 40_000]), resource.RLIM_INFINITY))
            else:
                target.send_signal(getattr(signal, action))
    except psutil.NoSuchProcess:
        return False
    if action in ("SIGSTOP", "failing write"):
        job.wait(rng.choice([0.2, 0.5, 1.0, 1.0, 7.0]) if action == "SIGSTOP" else 0.5)  # 7 outlasts the IO's timeout.
        with suppress(psutil.NoSuchProcess):
            target.resume()
            target.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    return True


def _kinds(mode):
    on_one = [f"{action} of a rank" for action in ("SIGKILL", "SIGTERM", "SIGSTOP", "failing write")]
    on_writers = [kind.replace("a rank", "a writer") for kind in on_one if mode == "spawn"]
    return [*on_one, *on_writers, "SIGTERM of all ranks", "full disk"]


def _finished(job, on_the_way=lambda: None):
    try:
        while job.is_running():
            on_the_way()
            time.sleep(0.02)
    finally:
        job.kill()
    return job.weights()


def _verify_all(directory):
    """Lightning starts last-v1.ckpt if it resumes a run's first checkpoint, and leaves the earlier link to dangle."""
    paths = [directory / name for name in names(directory) if not name.startswith(".")]
    links = sorted(filter(Path.is_symlink, paths), key=lambda link: link.lstat().st_mtime_ns)
    for path in set(paths) - set(links[:-1]):
        lightning_ckpt.verify(path)


def run_with_faults(root, strategy, mode, steps):
    """Runs jobs until they have met `FAULTS` faults together, and returns how many there were of each kind."""
    expected, struck = _finished(Job(root / "reference", strategy=strategy, steps=steps)), Counter()
    number = 0
    while struck.total() < FAULTS:
        number += 1
        rng = random.Random(f"{os.environ.get('SAMPLE_SEED', 0)} {strategy} {mode} {number}")
        saving = {"save_last": rng.choice([True, "link"]), "save_on_exception": rng.random() < 0.5}
        with mounted(root / "disk", "-t", "tmpfs", "-o", "size=96m", "tmpfs") as disk:
            job = Job(
                root / f"job-{number}", strategy=strategy, steps=steps, mode=mode, checkpoints=disk / "run", **saving
            )

            def strike(job=job, rng=rng, disk=disk):
                if struck.total() < FAULTS:
                    if rng.random() < 0.85:  # Otherwise it may strike during a restart.
                        job.wait_for_a_step()
                    job.wait(rng.uniform(0, 0.4))
                    kind = rng.choice(_kinds(mode))
                    struck[kind] += job.is_running() and _strike(job, kind, rng, disk)

            assert_same(_finished(job, strike), expected, f"{job.directory} with {saving}")
            assert "is not exact" not in (job.directory / "log").read_text(errors="replace")
            _verify_all(disk / "run")
    print(f"\n{strategy}, {mode}: {struck.total()} faults in {number} jobs: {dict(struck)}")
    return struck
