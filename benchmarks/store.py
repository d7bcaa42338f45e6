"""The time and the memory of an upload and a download, with moto's S3 server on loopback."""

import os
from pathlib import Path

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from benchmarks import s3_server
from benchmarks.harness import Clock, extra_memory, on_ranks, print_table
from benchmarks.states import GPT2_BYTES, GPT2_SHAPES, weights_of
from lightning_ckpt import SafeCheckpointIO
from tests.support.s3 import Bucket

SUBJECTS = {
    "ours, file": {"layout": "file"},
    "ours, shards": {"layout": "shards"},
    "ours, file, streamed": {"layout": "file", "max_host_memory": 0},
    "TorchCheckpointIO": None,
}
LATENCY, RATE = 0.02, 100e6  # Each request waits so many seconds, and each connection carries so many bytes a second.
ROUNDS = 2


def connect(subject: str, url: str) -> object:
    io = TorchCheckpointIO() if SUBJECTS[subject] is None else SafeCheckpointIO(**SUBJECTS[subject])
    io.save_checkpoint({}, url)
    io.remove_checkpoint(url)
    return io


def upload(io: object, state: dict, url: str) -> None:
    if isinstance(io, SafeCheckpointIO):
        io.save_checkpoint(state, url, {"background": True})
        io.wait()
    else:
        io.save_checkpoint(state, url)


def measure(subject: str, bucket: Bucket, environment: dict[str, str]) -> dict[str, float]:
    """Returns the fastest seconds of each transfer, and the memory of a first upload, whose sampling would slow it."""
    os.environ.update(environment)
    state, url, clock = {"state_dict": weights_of(GPT2_SHAPES)}, bucket / "a.ckpt", Clock()
    io = connect(subject, url)
    memory = extra_memory(lambda: upload(io, state, url))
    io.remove_checkpoint(url)
    for _ in range(ROUNDS):
        with bucket.requests([LATENCY, RATE]):
            with clock.timing("upload"):
                upload(io, state, url)
            with clock.timing("download"):
                loaded = io.load_checkpoint(url)
        assert all(torch.equal(loaded["state_dict"][key], value) for key, value in state["state_dict"].items())
        del loaded
        io.remove_checkpoint(url)
    return {"memory": memory} | {name: min(seconds) for name, seconds in clock.seconds.items()}


def run(directory: Path) -> None:
    if not s3_server.can_serve():
        return
    with s3_server.serving(directory) as bucket:
        results = {subject: on_ranks(1, measure, subject, bucket, s3_server.environment()) for subject in SUBJECTS}
    stock = results["TorchCheckpointIO"]
    print_table(
        f"State A's weights, {GPT2_BYTES / 1e9:.2f} GB, to and from S3. Stock took {stock['upload']:.1f} s to upload "
        f"them, and {stock['download']:.1f} s to download them.",
        ["", "Upload / stock's", "Download / stock's", "An upload's extra memory / state"],
        (
            [key, own["upload"] / stock["upload"], own["download"] / stock["download"], own["memory"] / GPT2_BYTES]
            for key, own in results.items()
        ),
    )
