"""Ranks, clocks, memory readings and tables."""

import logging
import mmap
import multiprocessing
import os
import shutil
import signal
import statistics
import threading
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from benchmarks.ports import free_port

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_CONTEXT = multiprocessing.get_context("spawn" if DEVICE == "cuda" else "forkserver")  # CUDA does not survive a fork.
_DEADLINE_SECONDS = 600  # Ranks that take longer count as hung.


def can_run_on(ranks: int) -> bool:
    """Says so if not. Ranks that share a GPU would also share its bus, and the copy would be no fair measure."""
    if DEVICE == "cuda" and torch.cuda.device_count() < ranks:
        print(f"\nSkipping the runs on {ranks} ranks, which need as many GPUs.")
        return False
    return True


def has(library: str, needed_for: str) -> bool:
    """Says so if not."""
    if find_spec(library) is None:
        print(f"\nSkipping {needed_for}, since {library} is not installed.")
    return find_spec(library) is not None


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def on_ranks(size: int, function: Callable[..., object], *arguments: object) -> object:
    """Rank 0's result, from fresh processes that share out the cores."""
    multiprocessing.set_forkserver_preload(["benchmarks.preload"])  # not on import, which would undo the tests' list
    port, results = free_port(), _CONTEXT.SimpleQueue()
    ranks = [_CONTEXT.Process(target=_main, args=(r, size, port, results, function, arguments)) for r in range(size)]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + _DEADLINE_SECONDS
    try:
        while results.empty():
            if any(rank.exitcode for rank in ranks) or time.monotonic() > deadline:
                raise RuntimeError(f"a rank of {function.__name__} has failed or hung")
            time.sleep(0.1)
    except BaseException:
        for rank in filter(multiprocessing.process.BaseProcess.is_alive, ranks):
            _kill_children(rank.pid)
            rank.kill()
        raise
    result = results.get()
    for rank in ranks:
        rank.join()
    return result


@contextmanager
def tolerating(subject: str, failed: set[str]) -> Iterator[None]:
    """Prints a peer's failure and adds its name to `failed`, so that the others go on. Ours fails the whole part."""
    try:
        yield
    except (Exception, CheckpointException) as error:
        if subject.startswith("ours"):
            raise
        failed.add(subject)
        print(f"\n{subject} has FAILED with {type(error).__name__}: {str(error)[-500:]}", flush=True)


def attempt(subject: str, function: Callable[..., object], *arguments: object) -> object:
    """Returns the function's result, or None if the subject is a peer and has failed."""
    with tolerating(subject, set()):
        return function(*arguments)
    return None


def _main(rank: int, size: int, port: int, results: object, function: Callable[..., object], arguments: tuple) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", DCP_USE_PREFIX_STORE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // size))
    if DEVICE == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    status = 1
    try:
        dist.init_process_group("cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo", timeout=timedelta(minutes=3))
        result = function(*arguments)
        together()
        if rank == 0:
            results.put(result)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        _kill_children(os.getpid())  # The peers' writer processes outlive their use.
        os._exit(status)


def _kill_children(parent: int) -> None:
    for child in _children(parent):
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)


def _children(parent: int) -> list[int]:
    """The ids of a process's children. It does without psutil, which a bare environment lacks."""
    children = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            _state, its_parent, *_ = stat.read_text().rpartition(")")[2].split()
            if int(its_parent) == parent:
                children.append(int(stat.parent.name))
    return children


def together() -> None:
    synchronize()
    dist.all_reduce(torch.zeros(1))


class Clock:
    """Seconds by name. Of several ranks, the slowest counts, and so does all work that a GPU has yet to finish."""

    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def timing(self, name: str) -> Iterator[Callable[[str], None]]:
        """What it yields takes a split time. All ranks enter this together, and all raise if one does."""

        def split(key: str) -> None:
            synchronize()
            splits[key] = time.perf_counter() - start

        together()
        start, splits = time.perf_counter(), {}
        try:
            yield split
        except BaseException:
            dist.all_reduce(torch.ones(1))
            raise
        split(name)
        dist.all_reduce(failures := torch.zeros(1))
        if failures:
            raise RuntimeError(f"another rank has failed in {name}")
        for key, seconds in splits.items():
            dist.all_reduce(slowest := torch.tensor(seconds), dist.ReduceOp.MAX)
            self.seconds[key].append(slowest.item())

    def later_seconds(self, name: str) -> float:
        """Returns the sum of all rounds except the first."""
        return sum(self.seconds.get(name, [])[1:])

    def medians(self) -> dict[str, float]:
        """Of all rounds except the first, which goes under "first ..."."""
        firsts = {f"first {name}": values[0] for name, values in self.seconds.items()}
        return {name: statistics.median(values[1:] or values) for name, values in self.seconds.items()} | firsts


def _memory_in_use() -> int:
    """Of this process and its children, with shared pages counted once and without the page cache."""
    private, shared = 0, 0
    for process in (os.getpid(), *_children(os.getpid())):
        with suppress(OSError):
            lines = map(str.split, Path(f"/proc/{process}/status").read_text().splitlines())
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


def warm_free_memory(size: int) -> None:
    """A virtual machine hands idle pages back to its host, and their next use then costs up to ten times as much."""
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        with suppress(OSError):  # Not every kernel has huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        torch.frombuffer(memory, dtype=torch.uint8)[::4096] = 1


def on_first_rank(function: Callable[..., object], *arguments: object) -> None:
    """All ranks call this together, and wait while rank 0 calls the function."""
    together()
    if dist.get_rank() == 0:
        function(*arguments)
    together()


def remove(path: Path) -> None:
    together()
    if dist.get_rank() == 0:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        os.sync()
    together()


def count_of_ranks(ranks: int) -> str:
    return "one rank" if ranks == 1 else f"{ranks} ranks"


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    def cell(value: object) -> str:
        return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)

    header = list(header)
    lines = [header, ["---"] * len(header), *([*row, *[None] * len(header)][: len(header)] for row in rows)]
    print(f"\n{title}\n", *(f"| {' | '.join(map(cell, line))} |" for line in lines), sep="\n", flush=True)
