"""Writes a checkpoint in another format, one tensor at a time, and without the model's code.

An export runs in a single process and involves no other rank. Any thread may call the functions in this package, except
where a docstring says otherwise.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from lightning_ckpt.engine.contents import open_contents
from lightning_ckpt.engine.rank_local.overlay import some_names
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.export import adapter, ckpt, dcp, hf
from lightning_ckpt.export.base import LeftOutWeights
from lightning_ckpt.export.output import Output, new_output
from lightning_ckpt.formats.blocks import Progress
from lightning_ckpt.storage import StoragePath


class _Format(NamedTuple):
    """A format that --to can name.

    Attributes:
        prepare: Takes the checkpoint's contents, the frozen weights that the checkpoint leaves out, and the options. It
            raises if the checkpoint cannot be written in this format.
        options: The names of the options that `prepare` takes.
    """

    prepare: Callable[..., Output]
    options: Sequence[str]


_WEIGHT_OPTIONS = ("key", "strip_prefix", "dtype")
_FORMATS = {
    "hf": _Format(hf.prepare, (*_WEIGHT_OPTIONS, "max_shard_size")),
    "peft": _Format(adapter.prepare, _WEIGHT_OPTIONS),
    "ckpt": _Format(ckpt.prepare, ("weights_only",)),
    "dcp": _Format(dcp.prepare, ()),
    "megatron": _Format(dcp.prepare_megatron, _WEIGHT_OPTIONS),
}


def export(
    source: StoragePath,
    target: StoragePath,
    to: str,
    *,
    base: StoragePath | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> list[str]:
    """Exports a checkpoint, and returns notes for the user.

    Args:
        source: The checkpoint.
        target: The path to create.
        to: The name of the format.
        base: The pretrained weights, if the checkpoint has left out frozen ones.
        overwrite: Whether an earlier export at the target may be replaced.
        progress: Is called with the number of bytes after each read.
        **options: The options of `lightning-ckpt export`. An option that this format does not take is an error.
    """
    output_format = _FORMATS[to]
    if unknown := sorted(options.keys() - set(output_format.options)):
        raise CheckpointError(f"--{unknown[0].replace('_', '-')} has no meaning for --to {to}. Leave it out.")
    with ExitStack() as stack:
        contents = stack.enter_context(open_contents(source, progress))
        left_out = LeftOutWeights(contents, stack.enter_context(open_contents(base, progress)) if base else None)
        output = output_format.prepare(contents, left_out, **options)
        with new_output(target, [source, *filter(None, [base])], overwrite, output.files) as staging_path:
            output.write(staging_path)
    notes = list(output.notes)
    if unplaced := contents.unplaced if to in ("ckpt", "dcp") else contents.unplaced_weights:
        notes.append(f"Some tensors differ by rank, and only the lowest rank's were exported: {some_names(unplaced)}.")
    return notes
