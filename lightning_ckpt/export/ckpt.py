"""Exports a checkpoint as one ordinary file, which Lightning loads without this package."""

from lightning_ckpt.engine.contents import Contents
from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.export.base import LeftOutWeights
from lightning_ckpt.export.output import Output
from lightning_ckpt.export.weights import notes_on_quantized
from lightning_ckpt.formats.keys import BY_RANK, OPTIMIZERS, OTHER_STATE, RANK_LOCAL, RANKS
from lightning_ckpt.formats.torch_zip.inert_archive import write_archive

# Lightning's `save_weights_only` leaves these keys out.
_FOR_TRAINING = (OPTIMIZERS, "lr_schedulers", "callbacks")


def prepare(contents: Contents, left_out: LeftOutWeights, weights_only: bool = False) -> Output:
    """Prepares the whole state as a torch.save file. With `weights_only`, what only training needs is dropped."""
    notes = []
    if weights_only and isinstance(contents.state, dict):
        for key in (*_FOR_TRAINING, *(address[0] for address in contents.optimizers())):
            contents.state.pop(key, None)
    if left_out.base is not None:
        left_out.put_back()
        left_out.find(item.tensor for item in contents.items().values())
    elif left_out.names:
        notes.append(f"It still leaves out {len(left_out.names)} frozen weights, so it needs the plugin. Give --base.")
    notes += make_ordinary(contents, "ckpt")
    # Lightning ignores the ranks' records, but with them the plugin can still resume from this file exactly.
    if not weights_only and (rank_records := contents.rank_records()):
        contents.state[RANKS] = rank_records
    return Output(write=lambda out: write_archive(out, contents.state), files=(), notes=notes)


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
                "Left out some optimizer state that differs by rank and is not shaped like its parameter's shard."
            )
        for fields in optimizer["state"].values():
            if isinstance(fields, dict):
                fields.pop(RANK_LOCAL, None)
        optimizer["state"].update(optimizer.pop(OTHER_STATE, {}))

    items = contents.items().values()
    if to == "ckpt":
        # A wrapper that torch.save has pickled with its class can be copied into the new file as it is. A wrapper that
        # the plugin has stored as separate parts cannot.
        contents.refuse_parts([item for item in items if item.part_of in contents.opaque])
    else:
        contents.refuse_parts(items)
    return notes + notes_on_quantized(items)
