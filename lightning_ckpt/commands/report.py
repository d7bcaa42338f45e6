"""What the subcommands share: their report, their progress bar, and helpers to format and to scan tensors."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from lightning_ckpt.commands.main import printable
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.blocks import Progress
from lightning_ckpt.shard import StoredTensor
from lightning_ckpt.storage import StoragePath, size_of

_VALUES_PER_CHUNK = 1 << 20


@dataclass
class Report:
    """The result of a subcommand that has run to its end.

    Attributes:
        data: What --json prints.
        lines: What is printed otherwise.
        complaint: One line for stderr about a fault that was found, such as a damaged checkpoint in a list. It makes
            the exit code 1.
        fails: Whether the exit code is 1 even without a complaint.
    """

    data: dict[str, Any]
    lines: list[str]
    complaint: str = ""
    fails: bool = False


@contextmanager
def progress(label: str, *places: StoragePath) -> Iterator[Progress | None]:
    """Shows a progress bar for reading these checkpoints once, and yields the function that advances it.

    If stderr is not a terminal, it shows nothing and yields None.
    """
    if not sys.stderr.isatty():
        yield None
        return
    total = None
    with suppress(CheckpointError, OSError):  # Opening the checkpoint will give the better error.
        total = sum(map(size_of, places))
    with tqdm(desc=printable(label), total=total, unit="B", unit_scale=True, leave=False, file=sys.stderr) as bar:
        yield bar.update


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Returns the lines of a table with left-aligned columns. The header may be empty, and None is shown as "-"."""
    all_rows = [header, *rows] if header else rows
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in all_rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return lines


def in_units(size: float) -> str:
    """Formats a size in bytes with three significant digits and a decimal unit, such as "1.23 GB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:  # Anything larger would be rounded to 1e+03.
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def dtype_name(dtype: torch.dtype) -> str:
    """Returns a dtype's name without "torch.", such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def chunks(tensor: StoredTensor) -> Sequence[torch.Tensor]:
    """Reads a whole tensor, and returns it as flat chunks, so that arithmetic on a chunk takes little memory."""
    return tuple(tensor.whole().view(-1).split(_VALUES_PER_CHUNK))


def widened(values: torch.Tensor) -> torch.Tensor:
    """Converts values to float64 or complex128, since many of torch's operators do not take dtypes such as FP8."""
    try:
        return values.to(torch.complex128 if values.is_complex() else torch.float64)
    except RuntimeError:  # A packed dtype, such as two 4-bit numbers in a byte, does not convert. Its bytes are used.
        return values.view(torch.uint8).double()
