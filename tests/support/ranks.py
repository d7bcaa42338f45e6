"""Run a function on real ranks: processes with a gloo process group on loopback.

`run_ranks` and `outcomes` start fresh processes. `reuse_ranks` is several times cheaper, because its processes stay
for the next call, so prefer it for any function that leaves its process as it found it.
"""

import gc
import multiprocessing
import os
import pickle
import random
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from contextlib import chdir, contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import wait
from unittest import mock

import numpy
import torch
import torch.distributed as dist

from benchmarks import ports

# Importing these costs seconds, so a server does it once and forks the ranks. It skips what is not installed.
CONTEXT = multiprocessing.get_context("forkserver")
PRELOAD = [
    "tests.support.hide_gpus",
    "pytest",
    "omegaconf",
    "psutil",
    "s3fs",
    "torchao.optim",
    "torchdata.stateful_dataloader",
    "torch.testing._internal.two_tensor",
    "tests.adapters.test_torchao",
    "examples.fp8_qwen3",
    "torchao.float8.float8_tensor_parallel",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.algorithms.ddp_comm_hooks",
    "tests.support.training",
    "tests.fine_tuning.support",
    "tests.support.preload",
]
CONTEXT.set_forkserver_preload(PRELOAD)
_DEADLINE = 120
_PATIENCE = 5

# Each device mesh leaves process groups behind, whose threads keep polling. Ranks with more than this are replaced.
_MOST_THREADS = 150
_idle_ranks = {}  # It maps a number of ranks to the group of that size that waits for its next call.


def run_ranks(size, function, *args, **kwargs):
    """Each rank's result, from fresh processes. A rank that raises, dies or hangs fails the test."""
    return _values(outcomes(size, function, *args, **kwargs))


def outcomes(size, function, *args, patience=_PATIENCE, **kwargs):
    """For each rank, (True, its result) or (False, what went wrong). After a failure, others get `patience` seconds."""
    ranks = _Ranks(size, joined=not getattr(function, "makes_its_own_group", False))
    try:
        return ranks.call(function, args, kwargs, patience)
    finally:
        ranks.kill()


def reuse_ranks(size, function, *args, **kwargs):
    """Like `run_ranks`, but on processes that earlier calls have used and that later ones will use.

    The environment, the working directory, `sys.argv`, the warning filters and the random generators are put back after
    the call. The function must undo anything else itself, such as a patch, a limit or a signal handler, and must leave
    no rank out of step. Ranks are never used again after a failure or a hang, or if they have left a process behind.
    To rule out that one test disturbs another, set FRESH_RANKS=1 in the environment, which turns all reuse off.
    """
    if os.environ.get("FRESH_RANKS") == "1":
        return run_ranks(size, function, *args, **kwargs)
    ranks = _idle_ranks.pop(size, None) or _Ranks(size)
    try:
        values = _values(ranks.call(function, args, kwargs, _PATIENCE))
        if ranks.can_serve_again():
            _idle_ranks[size] = ranks
        return values
    finally:
        if size not in _idle_ranks:
            ranks.kill()


@contextmanager
def spawned_ranks(size):
    """Yields `call(function, *args, **kwargs)` for ranks that start from a new interpreter, and have no process group.

    CUDA needs those, since it does not survive a fork. The ranks serve one call after another, as for `reuse_ranks`,
    and new ones take over after a failure.
    """
    running = []

    def call(function, *args, **kwargs):
        running[:] = running or [_Ranks(size, joined=False, context=multiprocessing.get_context("spawn"))]
        try:
            values = _values(running[0].call(function, args, kwargs, _PATIENCE))
        except BaseException:
            running.pop().kill()
            raise
        if len(os.listdir(f"/proc/{running[0].processes[0].pid}/task")) > _MOST_THREADS:
            running.pop().kill()
        return values

    try:
        yield call
    finally:
        for ranks in running:
            ranks.kill()


def end_idle_ranks(keep=()):
    """Kills the processes that `reuse_ranks` has kept, except the groups whose size is in `keep`."""
    for size in set(_idle_ranks) - set(keep):
        _idle_ranks.pop(size).kill()


def _values(results):
    failures = [f"rank {rank}: {value}" for rank, (ok, value) in enumerate(results) if not ok]
    assert not failures, "\n".join(failures)
    return [value for _, value in results]


class _Ranks:
    """Processes that run one function after another until they are killed."""

    def __init__(self, size, joined=True, context=CONTEXT):
        port, self.pipes, self.processes = free_port(), [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(rank, size, port, joined, theirs)))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def call(self, function, args, kwargs, patience):
        request, results = pickle.dumps((function, args, kwargs, os.getcwd())), {}
        for pipe in self.pipes:
            pipe.send_bytes(request)
        while len(results) < len(self.pipes):
            failed = any(not ok for ok, _ in results.values())
            ready = wait([pipe for pipe in self.pipes if pipe not in results], patience if failed else _DEADLINE)
            if not ready:
                break
            for pipe in ready:
                try:
                    results[pipe] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    results[pipe] = (False, "died")
        return [results.get(pipe, (False, "hung")) for pipe in self.pipes]

    def can_serve_again(self):
        try:
            import psutil  # here, since tests/gpu must run without it
        except ImportError:
            return False

        try:
            processes = [psutil.Process(process.pid) for process in self.processes]
            return all(process.num_threads() <= _MOST_THREADS and not process.children() for process in processes)
        except psutil.NoSuchProcess:
            return False

    def kill(self):
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        for process in self.processes:
            process.join()


def free_port():
    """Each of pytest's workers has its own hundred ports, so that no two tests pick the same one."""
    first = 20000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw99")[2:]) % 100 * 100
    return ports.free_port(range(first, first + 100))


def _serve(rank, size, port, joined, pipe):
    os.setpgid(0, 0)  # so that whatever it starts ends with it
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    gc.freeze()  # or each collection would walk, and so copy, all that the server has imported
    gc.set_threshold(700)  # This is Python's default, which startup/sitecustomize.py has raised for the imports.
    while True:  # no rank leaves by itself: rank 0 hosts the store, which the others may still need
        request = pipe.recv_bytes()
        try:
            function, args, kwargs, directory = pickle.loads(request)
            if joined and not dist.is_initialized():
                _join_the_others(rank, port)
            with chdir(directory), _settings_put_back():
                result = pickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            result = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(result)


def _join_the_others(rank, port):
    # A rank that finds rank 0's store closed would sleep for about half a second before its next attempt.
    while rank > 0:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.005)
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))


@contextmanager
def _settings_put_back():
    states = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
    with mock.patch.dict(os.environ), mock.patch("sys.argv", [*sys.argv]), warnings.catch_warnings():
        yield
    for restore, state in zip((random.setstate, numpy.random.set_state, torch.set_rng_state), states, strict=True):
        restore(state)


def _end_with_parent():
    wait([multiprocessing.parent_process().sentinel])
    os.killpg(os.getpid(), signal.SIGKILL)
