"""Ten times the bytes, streamed, and ten times the tensors."""

from pathlib import Path

import torch

from benchmarks.harness import Clock, extra_memory, on_ranks, print_table, remove
from benchmarks.states import EXPERTS, GPT2_SHAPES, many_experts
from lightning_ckpt import SafeCheckpointIO


def measure(streams: bool, times: int, layout: str, directory: Path) -> tuple[float, int]:
    if streams:
        state = {"state_dict": {str(index): torch.ones(s) for index, s in enumerate(GPT2_SHAPES * times)}}
    else:
        state = many_experts(count=EXPERTS // 2 * times)
    io = SafeCheckpointIO(layout=layout, mode="thread", max_host_memory=0 if streams else None)
    clock, path = Clock(), directory / "a.ckpt"

    def save() -> None:
        with clock.timing("save"):
            io.save_checkpoint(state, path)
        remove(path)

    memory = extra_memory(save)
    for _ in range(1 if times > 1 else 3):
        save()
    return clock.medians()["save"], memory


def run(directory: Path) -> None:
    rows = []
    for streams, title in ((True, "State A's weights, streamed"), (False, "Half of state B's tensors")):
        for layout in ("file", "shards"):
            (short, small), (long, large) = (on_ranks(1, measure, streams, n, layout, directory) for n in (1, 10))
            rows.append([f"{title}, {layout}", long / short, f"{small / 1e6:.0f} MB", f"{large / 1e6:.0f} MB"])
    print_table("Ten times the job.", ["", "Time, 10x / 1x", "Extra memory at 1x", "At 10x"], rows)
