"""Implements `lightning-ckpt export`, which writes a checkpoint in another format."""

from typing import Any

from lightning_ckpt.commands.report import Report, in_units, progress
from lightning_ckpt.export import export
from lightning_ckpt.storage import locate, size_of


def run(path: str, out: str, to: str, overwrite: bool, base: str | None = None, **options: Any) -> Report:
    """Exports a checkpoint. `options` has the options of all the formats, with None for each that was not given."""
    source, target = locate(path), locate(out)
    given = {name: value for name, value in options.items() if value is not None}
    with progress("exporting", source) as advance:
        notes = export(
            source, target, to, base=locate(base) if base else None, overwrite=overwrite, progress=advance, **given
        )
    size = size_of(target)
    return Report(
        data={"path": out, "format": to, "bytes": size, "notes": notes},
        lines=[*notes, f"Wrote {out}: {in_units(size)}."],
    )
