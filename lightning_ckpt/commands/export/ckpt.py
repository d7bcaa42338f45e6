"""Exports a checkpoint as one ordinary file, which Lightning loads without this package."""

from lightning_ckpt.commands.export.weights import dequantized, refuse_parts
from lightning_ckpt.engine.contents import Contents
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.keys import BY_RANK, OTHER_STATE, RANK_LOCAL, RANKS
from lightning_ckpt.formats.torch_zip.inert_archive import write_archive
from lightning_ckpt.storage import StoragePath


def write(contents: Contents, out: StoragePath) -> list[str]:
    """Writes the whole state as a torch.save file at `out`, and returns notes for the user."""
    notes = make_ordinary(contents, "ckpt")
    rank_records = contents.rank_records()
    if rank_records:  # Lightning ignores them, and they let the plugin still resume from this file exactly.
        contents.state[RANKS] = rank_records
    write_archive(out, contents.state)
    return notes


def make_ordinary(contents: Contents, to: str) -> list[str]:
    """Takes out of `contents.state` what only the plugin would understand, and returns notes for the user.

    Args:
        contents: The checkpoint, whose state is changed in place.
        to: The format of the export, "ckpt" or "dcp". A state that cannot be given that format is refused.
    """
    if contents.scattered and to == "ckpt":
        raise CheckpointError(
            f"{contents.path} holds Megatron's state, which Lightning cannot load by itself. Use --to megatron."
        )
    notes = []
    for optimizer in contents.optimizers().values():
        if optimizer.pop(BY_RANK, None):
            notes.append(
                "Left out the optimizer state that each rank kept to itself, in another shape than its shard's."
            )
        for fields in optimizer["state"].values():
            if isinstance(fields, dict):
                fields.pop(RANK_LOCAL, None)
        optimizer["state"].update(optimizer.pop(OTHER_STATE, {}))

    items = contents.items().values()
    if to == "ckpt":
        # A wrapper that torch.save has pickled with its class can stay that way in a file. One from our table cannot.
        refuse_parts(contents, [item for item in items if item.part_of in contents.opaque])
    else:
        refuse_parts(contents, items)
    return notes + dequantized(items)
