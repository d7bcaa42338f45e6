"""Run a function on real ranks: fresh processes with a gloo process group on loopback."""

import gc
import multiprocessing
import os
import pickle
import random
import signal
import socket
import threading
import traceback
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

# Importing these costs seconds, so a server does it once and forks the ranks. It skips what is not installed.
_CONTEXT = multiprocessing.get_context("forkserver")
PRELOAD = [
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
    "lightning_ckpt.plugin.attach",
]
_CONTEXT.set_forkserver_preload(PRELOAD)
_DEADLINE = 120


def run_ranks(size, function, *args, **kwargs):
    """Each rank's result. A rank that raises, dies or hangs fails the test."""
    results = outcomes(size, function, *args, **kwargs)
    failures = [f"rank {rank}: {value}" for rank, (ok, value) in enumerate(results) if not ok]
    assert not failures, "\n".join(failures)
    return [value for _, value in results]


def outcomes(size, function, *args, patience=5, **kwargs):
    """For each rank, (True, its result) or (False, what went wrong). After a failure, others get `patience` seconds."""
    port, pipes, processes = free_port(), [], []
    for rank in range(size):
        receiver, sender = _CONTEXT.Pipe(duplex=False)
        processes.append(_CONTEXT.Process(target=_main, args=(rank, size, port, sender, function, args, kwargs)))
        processes[-1].start()
        sender.close()
        pipes.append(receiver)
    results = {}
    try:
        while len(results) < size:
            failed = any(not ok for ok, _ in results.values())
            ready = wait([pipe for pipe in pipes if pipe not in results], patience if failed else _DEADLINE)
            if not ready:
                break
            for pipe in ready:
                try:
                    results[pipe] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    results[pipe] = (False, "died")
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
    return [results.get(pipe, (False, "hung")) for pipe in pipes]


def free_port():
    """Below the range that the kernel hands out, so that no other test's connection takes it before it is used."""
    first = 20000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw99")[2:]) % 100 * 100
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", port := first + random.SystemRandom().randrange(100)))
            return port


def _main(rank, size, port, sender, function, args, kwargs):
    os.setpgid(0, 0)  # so that whatever it starts ends with it
    watchdog = threading.Thread(target=_end_with_parent, daemon=True)
    watchdog.start()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    gc.freeze()  # or each collection would walk, and so copy, all that the server has imported
    try:
        if not getattr(function, "makes_its_own_group", False):
            dist.init_process_group("gloo", timeout=timedelta(seconds=60))
        result = pickle.dumps((True, function(*args, **kwargs)))
    except BaseException:
        result = pickle.dumps((False, traceback.format_exc()))
    sender.send_bytes(result)
    watchdog.join()  # rank 0 hosts the store, which the others may still need


def _end_with_parent():
    wait([multiprocessing.parent_process().sentinel])
    os.killpg(os.getpid(), signal.SIGKILL)
