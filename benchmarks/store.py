"""The memory of one save to moto's S3 server on loopback."""

import os
from pathlib import Path

from lightning.pytorch.plugins import TorchCheckpointIO

from benchmarks.harness import extra_memory, has, on_ranks, print_table
from benchmarks.states import flattened, gpt2_with_adam
from lightning_ckpt import SafeCheckpointIO
from tests.support import s3

SUBJECTS = {
    "TorchCheckpointIO": None,
    "ours, file": {"layout": "file"},
    "ours, shards": {"layout": "shards"},
    "ours, file, streamed": {"layout": "file", "max_host_memory": 0},
}


def measure(subject: str, url: str, environment: dict[str, str]) -> float:
    os.environ.clear()
    os.environ.update(environment)
    state, options = {"state_dict": gpt2_with_adam()["state_dict"]}, SUBJECTS[subject]
    io = TorchCheckpointIO() if options is None else SafeCheckpointIO(**options)
    io.save_checkpoint({}, url)  # connects

    def save() -> None:
        io.save_checkpoint(state, url, None if options is None else {"background": True})
        io.teardown()

    memory = extra_memory(save)
    io.remove_checkpoint(url)
    return memory / sum(tensor.nbytes for tensor in flattened(state).values())


def run(directory: Path) -> None:
    if not all(has(library, "the saves to S3") for library in ("s3fs", "boto3", "moto", "flask", "flask_cors")):
        return
    s3.point_clients_at_loopback()
    with s3.serving(directory):
        url = s3.Bucket.make(directory) / "a.ckpt"
        rows = [[subject, on_ranks(1, measure, subject, url, dict(os.environ))] for subject in SUBJECTS]
    print_table("A save of state A's weights to S3.", ["", "Extra memory / state"], rows)
