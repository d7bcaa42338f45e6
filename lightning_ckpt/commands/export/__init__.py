"""Implements `lightning-ckpt export`, which writes a checkpoint in another format, one tensor at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_ckpt.commands.export import ckpt, dcp, hf
from lightning_ckpt.commands.export.output import new_output
from lightning_ckpt.commands.report import Report, in_units, progress
from lightning_ckpt.engine.contents import open_contents
from lightning_ckpt.engine.rank_local.overlay import some_names
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.storage import locate, size_of


class _Format(NamedTuple):
    """A format that --to can name.

    Attributes:
        write: Takes the contents, the path to write at and the options, and returns notes for the user.
        options: The names of the options that it takes.
        files: Glob patterns for the files of its directory. It is empty for a format that is a single file.
    """

    write: Callable[..., list[str]]
    options: tuple[str, ...]
    files: tuple[str, ...]


_WEIGHT_OPTIONS = ("key", "strip_prefix", "dtype")
_FORMATS = {
    "hf": _Format(hf.write, options=(*_WEIGHT_OPTIONS, "max_shard_size"), files=hf.FILES),
    "ckpt": _Format(ckpt.write, options=(), files=()),
    "dcp": _Format(dcp.write, options=(), files=dcp.FILES),
    "megatron": _Format(dcp.write_megatron, options=_WEIGHT_OPTIONS, files=dcp.FILES),
}


def run(path: str, out: str, to: str, overwrite: bool, **options: Any) -> Report:
    """Exports a checkpoint.

    Args:
        path: The checkpoint's path or URL.
        out: The path or URL to make.
        to: The name of the format.
        overwrite: Whether an earlier export at `out` may be replaced.
        **options: The options of all the formats, with None for those not given. Giving one that this format does not
            take is an error.
    """
    output_format = _FORMATS[to]
    for name, value in options.items():
        if value is not None and name not in output_format.options:
            raise CheckpointError(f"--{name.replace('_', '-')} has no meaning for --to {to}. Leave it out.")
    source, target = locate(path), locate(out)
    with (
        progress("exporting", source) as advance,
        open_contents(source, advance) as contents,
        new_output(target, source, overwrite, output_format.files) as staging_path,
    ):
        notes = output_format.write(contents, staging_path, **{name: options[name] for name in output_format.options})
        if unplaced := contents.unplaced if to in ("ckpt", "dcp") else contents.unplaced_weights:
            notes.append(f"Took only the lowest rank's of the tensors that differ by rank: {some_names(unplaced)}.")
    size = size_of(target)
    return Report(
        data={"path": out, "format": to, "bytes": size, "notes": notes},
        lines=[*notes, f"Wrote {out}: {in_units(size)}."],
    )
