"""What a command has to say, to people and to programs, and how far it has got."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.blocks import Progress
from lightning_ckpt.shard import StoredTensor
from lightning_ckpt.storage import StoragePath, size_of

_CHUNK = 1 << 20  # values


@dataclass
class Report:
    data: dict[str, Any]
    lines: list[str]
    complaint: str = ""  # the one line for a fault that leaves something to report
    fails: bool = False


@contextmanager
def progress(label: str, *places: StoragePath) -> Iterator[Progress | None]:
    """A bar for reading these checkpoints once, if there is a terminal to show it."""
    if not sys.stderr.isatty():
        yield None
        return
    total = None
    with suppress(CheckpointError, OSError):
        total = sum(map(size_of, places))
    with tqdm(desc=label, total=total, unit="B", unit_scale=True, leave=False, file=sys.stderr) as bar:
        yield bar.update


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in ([header] if header else []) + [*rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def in_units(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def chunks(tensor: StoredTensor) -> Sequence[torch.Tensor]:
    """Its values, flattened and cut so that arithmetic on one part takes little memory."""
    return tuple(tensor.whole().view(-1).split(_CHUNK))


def widened(values: torch.Tensor) -> torch.Tensor:
    """In a dtype that holds them, and that all of torch's operators take."""
    try:
        return values.to(torch.complex128 if values.is_complex() else torch.float64)
    except RuntimeError:  # packed, such as two 4-bit numbers in a byte
        return values.view(torch.uint8).double()
