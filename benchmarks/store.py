"""One save to moto's S3 server on loopback."""

import os
import time
from pathlib import Path

from lightning.pytorch.plugins import TorchCheckpointIO

from benchmarks.harness import extra_memory, on_ranks, print_table
from benchmarks.states import flattened, gpt2_with_adam
from lightning_ckpt import SafeCheckpointIO
from tests.support import s3

SUBJECTS = {
    "TorchCheckpointIO": None,
    "ours, file": {"layout": "file"},
    "ours, shards": {"layout": "shards"},
    "ours, file, streamed": {"layout": "file", "max_host_memory": 0},
}


def measure(subject: str, url: str, environment: dict[str, str]) -> tuple[float, float, float]:
    os.environ.clear()
    os.environ.update(environment)
    state, options, times = gpt2_with_adam(), SUBJECTS[subject], []
    io = TorchCheckpointIO() if options is None else SafeCheckpointIO(**options)
    io.save_checkpoint({}, url)  # connects

    def save() -> None:
        start = time.perf_counter()
        io.save_checkpoint(state, url, None if options is None else {"background": True})
        times.append(time.perf_counter() - start)
        io.teardown()
        times.append(time.perf_counter() - start)

    memory = extra_memory(save)
    io.remove_checkpoint(url)
    return memory / sum(tensor.nbytes for tensor in flattened(state).values()), *times


def run(directory: Path) -> None:
    s3.point_clients_at_loopback()
    with s3.serving(directory):
        url = s3.Bucket.make(directory) / "a.ckpt"
        results = {subject: on_ranks(1, measure, subject, url, dict(os.environ)) for subject in SUBJECTS}
    stock = results["TorchCheckpointIO"][2]
    rows = [[subject, memory, stall / stock, durable / stock] for subject, (memory, stall, durable) in results.items()]
    header = ["", "Extra memory / state", "Stall / Lightning's", "Durable / Lightning's"]
    print_table(f"A first save of state A to S3. Lightning's own took {stock:.1f} s.", header, rows)
