"""Ranks, clocks, memory readings and tables."""

import logging
import mmap
import multiprocessing
import os
import shutil
import socket
import statistics
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_CONTEXT = multiprocessing.get_context("forkserver")


def on_ranks(size: int, function: Callable[..., object], *arguments: object) -> object:
    """Rank 0's result, from fresh processes that share out the cores."""
    _CONTEXT.set_forkserver_preload(["benchmarks.subjects"])  # not on import, which would undo the tests' list
    port, results = free_port(), _CONTEXT.SimpleQueue()
    ranks = [_CONTEXT.Process(target=_main, args=(r, size, port, results, function, arguments)) for r in range(size)]
    for rank in ranks:
        rank.start()
    while results.empty():
        if any(rank.exitcode for rank in ranks):
            for rank in ranks:
                rank.kill()
            raise RuntimeError(f"a rank of {function.__name__} has failed")
        time.sleep(0.1)
    result = results.get()
    for rank in ranks:
        rank.join()
    return result


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _main(rank: int, size: int, port: int, results: object, function: Callable[..., object], arguments: tuple) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", DCP_USE_PREFIX_STORE="1")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // size))
    if DEVICE == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo")
    result = function(*arguments)
    together()
    if rank == 0:
        results.put(result)
    for child in psutil.Process().children():  # DCP's writer process outlives its use
        child.kill()
    os._exit(0)


def together() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    dist.all_reduce(torch.zeros(1))


class Clock:
    """Seconds by name. Of several ranks, the slowest counts."""

    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def timing(self, name: str) -> Iterator[Callable[[str], None]]:
        """What it yields takes a split time."""
        together()
        start, splits = time.perf_counter(), {}
        yield lambda split: splits.update({split: time.perf_counter() - start})
        for key, seconds in {**splits, name: time.perf_counter() - start}.items():
            dist.all_reduce(slowest := torch.tensor(seconds), dist.ReduceOp.MAX)
            self.seconds[key].append(slowest.item())

    def medians(self) -> dict[str, float]:
        """Of all rounds but the first, which goes under "first ..."."""
        firsts = {f"first {name}": values[0] for name, values in self.seconds.items()}
        return {name: statistics.median(values[1:] or values) for name, values in self.seconds.items()} | firsts


def _memory_in_use() -> int:
    """Of this process and its children, with shared pages counted once and without the page cache."""
    private, shared = 0, 0
    for process in (psutil.Process(), *psutil.Process().children()):
        with suppress(OSError):
            lines = map(str.split, Path(f"/proc/{process.pid}/status").read_text().splitlines())
            sizes = {words[0]: 1024 * int(words[1]) for words in lines if words[0].startswith("Rss")}
            private, shared = private + sizes.get("RssAnon:", 0), max(shared, sizes.get("RssShmem:", 0))
    return private + shared


def extra_memory(work: Callable[[], None]) -> int:
    """The peak, as far as sampling finds it."""
    done, samples = threading.Event(), [_memory_in_use()]

    def sample() -> None:
        while not done.wait(0.01):
            samples.append(_memory_in_use())

    sampler = threading.Thread(target=sample)
    sampler.start()
    work()
    done.set()
    sampler.join()
    return max(*samples, _memory_in_use()) - samples[0]


def warm_free_memory() -> None:
    """A virtual machine hands idle pages back to its host, and their next use then costs up to ten times as much."""
    with mmap.mmap(-1, (4 << 30) // dist.get_world_size(), flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        torch.frombuffer(memory, dtype=torch.uint8)[::4096] = 1


def remove(path: Path) -> None:
    together()
    if dist.get_rank() == 0:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        os.sync()
    together()


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    def cell(value: object) -> str:
        return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)

    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *(f"| {' | '.join(map(cell, line))} |" for line in lines), sep="\n", flush=True)
