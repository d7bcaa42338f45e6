"""One ordinary Lightning file."""

from lightning_ckpt.commands.export.weights import dequantized, refuse_parts
from lightning_ckpt.engine.contents import Contents
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.formats.keys import BY_RANK, OTHER_STATE, RANK_LOCAL, RANKS
from lightning_ckpt.formats.torch_zip.inert_archive import write_archive
from lightning_ckpt.storage import StoragePath


def write(contents: Contents, out: StoragePath) -> list[str]:
    notes = make_ordinary(contents, "ckpt")
    if records := contents.rank_records():  # with which the plugin still resumes it exactly
        contents.state[RANKS] = records
    write_archive(out, contents.state)
    return notes


def make_ordinary(contents: Contents, to: str) -> list[str]:
    """Take out what only the plugin would understand."""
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
            fields.pop(RANK_LOCAL, None) if isinstance(fields, dict) else None
        optimizer["state"].update(optimizer.pop(OTHER_STATE, {}))
    items = contents.items().values()
    # In a file, what torch.save has pickled with its class can stay that way.
    refuse_parts(contents, [item for item in items if item.part_of in contents.opaque or to != "ckpt"])
    return notes + dequantized(items)
