"""Keeps what each rank's entries hold besides tensors, such as a data loader's position.

The checkpoint itself is rank 0's state, and the engine adds whichever tensors differ by rank. So a rank's record has
those of its entries that differ from rank 0's, with a mark in the place of each tensor. If no rank has such an entry,
the checkpoint has no records. Only the training thread uses this module.
"""

import io
import pickle
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.rank_local.fingerprints import plain_parts
from lightning_ckpt.engine.rank_local.sections import MISSING, edited, leaves_of, value_at
from lightning_ckpt.errors import some_of
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.formats.keys import OWN_VALUES
from lightning_ckpt.formats.opening import open_checkpoint
from lightning_ckpt.shard import Address, ScatteredTensor
from lightning_ckpt.storage import StoragePath

_TENSOR = "lightning_ckpt: a tensor"
_PLAIN = (type(None), bool, int, float, str, bytes, dict, list, tuple)
_HEAD = 256  # A record's first key lies within this many bytes of its start.


class OwnValues:
    """Finds out, for one save, which entries of this rank's differ from rank 0's.

    Args:
        entries: The entries of this rank's checkpoint that it is to get back.
        layout: The parallel layout, or None if the state does not show it.
        yields_to_rank_zero: Whether a dict that has None or nothing where rank 0's has a value is left to rank 0.

    Attributes:
        summary: What rank 0 sends to the others: for each entry a fingerprint, and the fields that have a value.
    """

    def __init__(self, entries: Mapping[Any, Any], *, layout: str | None, yields_to_rank_zero: bool) -> None:
        self._layout = layout
        # Looking for leaves is many times faster than editing, and an entry may be a list of a million numbers.
        self._entries = {
            key: edited(value, (), _marked) if leaves_of(value, ()) else value for key, value in entries.items()
        }
        self.summary = {
            repr(key): (_fingerprint(value), _fields_of(value) if yields_to_rank_zero else [])
            for key, value in self._entries.items()
        }

    def compare(self, of_rank_zero: Mapping[str, Any], channel: Channel) -> Callable[[], bytes] | None:
        """Returns what encodes this rank's record, or None if no rank needs one. All ranks call this together."""
        own = {key: value for key, value in self._entries.items() if self._differs(repr(key), of_rank_zero)}

        def encode() -> bytes:
            torch.save({OWN_VALUES: own, "layout": self._layout}, stream := io.BytesIO())
            return stream.getvalue()

        has_any = channel.agree("values", lambda: channel.add_to_total(len(own)), lambda _: channel.take_total() > 0)
        return encode if has_any else None

    def _differs(self, name: str, of_rank_zero: Mapping[str, Any]) -> bool:
        if name not in of_rank_zero:
            return True
        (fingerprint, fields), (expected, expected_fields) = self.summary[name], of_rank_zero[name]
        # Under Fabric, a rank that lacks one of rank 0's fields counts on getting rank 0's state.
        return fingerprint != expected and set(fields) >= set(expected_fields)


def are_among(records: list[bytes | None] | None) -> bool:
    """Returns whether the ranks' records in a checkpoint are this module's, and not a Trainer's."""
    return any(record and OWN_VALUES.encode() in record[:_HEAD] for record in records or ())


def restore(
    checkpoint: dict[Any, Any],
    records: list[bytes | None],
    wanted: Collection[Any],
    *,
    rank: int,
    world_size: int,
    layout: str | None,
    path: StoragePath,
    weights_only: bool | None,
) -> None:
    """Gives a loaded checkpoint this rank's own values. It involves no other rank.

    On another layout every rank keeps rank 0's, and rank 0 warns if any of the `wanted` entries has differed.
    """

    def decode(record: bytes | None) -> Any:
        return torch.load(io.BytesIO(record or b""), "cpu", weights_only=weights_only)

    if len(records) == world_size:
        own = decode(records[rank])
        if layout == own["layout"] or None in (layout, own["layout"]):
            for key, value in own[OWN_VALUES].items():
                checkpoint[key] = _with_tensors(value, checkpoint.get(key))
            return
    if rank:
        return
    if not all(records):  # Of a shard directory, each rank has read only one.
        with open_checkpoint(path) as reader:
            records = reader.rank_state(None)
    if differing := {str(key) for record in records for key in decode(record)[OWN_VALUES] if key in wanted}:
        warnings.warn(
            f"lightning_ckpt: in {path}, {some_of(sorted(differing))} differed by rank, and every rank now gets rank "
            f"0's. To give each its own, load it on {len(records)} ranks with the layout that saved it.",
            stacklevel=1,
        )


def _marked(_: Address, value: Any) -> Any:
    is_tensor = isinstance(value, torch.Tensor | ScatteredTensor)
    return _TENSOR if is_tensor or (not isinstance(value, _PLAIN) and plain_parts(value)) else value


def _with_tensors(marked: Any, loaded: Any) -> Any:
    def unmarked(address: Address, value: Any) -> Any:
        return value_at(loaded, address) if isinstance(value, str) and value == _TENSOR else value

    filled = edited(marked, (), unmarked)
    return loaded if filled is MISSING else filled


def _fingerprint(value: object) -> int | None:
    try:
        return crc32(pickle.dumps(value))
    except Exception:  # The save itself explains why it cannot be pickled.
        return None


def _fields_of(value: object) -> list[str]:
    return [repr(field) for field, item in value.items() if item is not None] if isinstance(value, dict) else []
