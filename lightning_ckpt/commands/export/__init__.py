"""`lightning-ckpt export`."""

from typing import Any

from lightning_ckpt.commands.export import ckpt, dcp, hf
from lightning_ckpt.commands.export.output import new_output
from lightning_ckpt.commands.report import Report, in_units, progress
from lightning_ckpt.engine.contents import open_contents
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.storage import locate, size_of

_WEIGHT_OPTIONS = ("key", "strip_prefix", "dtype")
# What writes each format, the options that it takes, and the files of its directory.
_FORMATS: dict[str, tuple[Any, tuple[str, ...], tuple[str, ...]]] = {
    "hf": (hf.write, (*_WEIGHT_OPTIONS, "max_shard_size"), hf.FILES),
    "ckpt": (ckpt.write, (), ()),
    "dcp": (dcp.write, (), dcp.FILES),
    "megatron": (dcp.write_megatron, _WEIGHT_OPTIONS, dcp.FILES),
}


def run(path: str, out: str, to: str, overwrite: bool, **options: Any) -> Report:
    write, valid, files = _FORMATS[to]
    for name in (name for name, value in options.items() if value is not None and name not in valid):
        raise CheckpointError(f"--{name.replace('_', '-')} has no meaning for --to {to}. Leave it out.")
    source, target = locate(path), locate(out)
    with (
        progress("exporting", source) as advance,
        open_contents(source, advance) as contents,
        new_output(target, source, overwrite, files) as place,
    ):
        notes = write(contents, place, **{name: options[name] for name in valid})
    size = size_of(target)
    return Report(
        {"path": out, "format": to, "bytes": size, "notes": notes}, [*notes, f"Wrote {out}: {in_units(size)}."]
    )
