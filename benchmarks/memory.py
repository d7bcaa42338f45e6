"""The memory that each subject's saves take."""

from pathlib import Path

import torch.distributed as dist

from benchmarks.harness import DEVICE, attempt, can_run_on, extra_memory, on_ranks, print_table, remove
from benchmarks.states import local_tensors, make_state
from benchmarks.subjects import subjects


def measure(key: str, path: Path) -> float:
    state, subject = make_state("State A", DEVICE), subjects(dist.get_world_size() > 1)[key]()

    def save_twice() -> None:
        for _ in range(2):
            subject.save(state, path)
            subject.finish(path)
            remove(path)

    return extra_memory(save_twice) / sum(tensor.nbytes for tensor in local_tensors(state))


def run(directory: Path) -> None:
    has_two_ranks, rows = can_run_on(2), []
    for number, key in enumerate(subjects(sharded=False)):
        # To save time, two ranks run only for ours and for one peer.
        sizes = (1, 2) if has_two_ranks and key.startswith(("ours, shards", "dcp.async_save, thread")) else (1,)
        figures = [attempt(key, on_ranks, n, measure, key, directory / f"{number}-{n}.ckpt") for n in sizes]
        rows.append([key, *("failed" if figure is None else figure for figure in figures)])
    title = "Peak extra memory over two saves of state A, against the rank's share."
    print_table(title, ["", "1 rank", "2 ranks"], rows)
