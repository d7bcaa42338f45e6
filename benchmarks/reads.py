"""The bytes that two ranks read when they resume from a single file, on a cold disk and in a store."""

import os
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import disk, s3_server
from benchmarks.harness import on_ranks, print_table, together
from benchmarks.models import Gpt2Shaped, make_trainer, plugins_for, save_after_one_step
from benchmarks.states import SIX_BLOCKS

STRATEGIES = {"DDP": "ddp", "FSDP2": "fsdp2"}


def resume(layout: str | None, strategy: str, path: Path | str, environment: dict[str, str]) -> int | str:
    """Returns the bytes that all ranks have had the disk read, or why stock cannot resume. All ranks call this."""
    os.environ.update(environment)
    module = Gpt2Shaped(SIX_BLOCKS)
    trainer = make_trainer(strategy, plugins=plugins_for(layout), max_steps=1)  # The fit has no step left.
    if isinstance(path, Path):
        disk.evict(path)
    together()
    before = disk.bytes_from_disk()
    try:
        trainer.fit(module, [0], ckpt_path=path)
    except Exception as error:
        if layout is not None:
            raise
        return f"fails with {type(error).__name__}"
    dist.all_reduce(total := torch.tensor(disk.bytes_from_disk() - before))
    return total.item()


def run(directory: Path) -> None:
    rows = []
    with s3_server.serving(directory) if s3_server.can_serve() else nullcontext() as bucket:
        for name, layout in (("ours", "auto"), ("stock", None)):
            on_ranks(1, save_after_one_step, path := directory / f"{name}.ckpt", layout, "auto", SIX_BLOCKS)
            counts = [on_ranks(2, resume, layout, strategy, path, {}) for strategy in STRATEGIES.values()]
            if bucket:
                bucket.client.upload_file(path, bucket.name, path.name)
                for strategy in STRATEGIES.values():
                    with bucket.requests() as log:
                        outcome = on_ranks(2, resume, layout, strategy, bucket / path.name, s3_server.environment())
                    counts.append(outcome if isinstance(outcome, str) else sum(request["sent"] for request in log))
            size = disk.size_of(path)
            rows.append([name, *(count if isinstance(count, str) else count / size for count in counts)])
    header = ["", *(f"{strategy}, {place}" for place in ("cold disk", "S3") for strategy in STRATEGIES)]
    print_table(f"Bytes that two ranks read together, against the file's {size / 1e9:.2f} GB.", header, rows)
