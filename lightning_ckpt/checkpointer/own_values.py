"""Keeps what each rank's stateful objects hold besides tensors, such as a data loader's position.

The checkpoint itself is rank 0's state, and the engine adds whichever tensors differ by rank. So a rank's record is its
entries with a mark in the place of each tensor. Only the training thread calls these functions.
"""

import io
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch

from lightning_ckpt.engine.channel import Channel
from lightning_ckpt.engine.rank_local.fingerprints import plain_parts
from lightning_ckpt.engine.rank_local.sections import MISSING, edited, value_at
from lightning_ckpt.errors import some_of
from lightning_ckpt.formats.checksum import crc32
from lightning_ckpt.shard import Address, ScatteredTensor
from lightning_ckpt.state.model import Topology

_TENSOR = "lightning_ckpt: a tensor"
_PLAIN = (type(None), bool, int, float, str, bytes, dict, list, tuple)


def encode(entries: Mapping[Any, Any], parallel_layout: str) -> bytes:
    """Returns this rank's record of these entries of a checkpoint."""

    def marked(_: Address, value: Any) -> Any:
        holds_tensor = isinstance(value, torch.Tensor | ScatteredTensor) or (
            not isinstance(value, _PLAIN) and plain_parts(value)
        )
        return _TENSOR if holds_tensor else value

    return _pickled(
        {"layout": parallel_layout, "values": {key: edited(value, (), marked) for key, value in entries.items()}}
    )


def restore(
    checkpoint: dict[Any, Any],
    records: list[bytes | None],
    keys: Collection[Any],
    *,
    topology: Topology,
    weights_only: bool | None,
    channel: Channel,
    path: object,
) -> None:
    """Gives these entries of a loaded checkpoint this rank's own values. All ranks of the channel call it together.

    On another layout every rank keeps rank 0's, with a warning if the ranks' values are seen to have differed.
    """
    read: list[dict[str, Any]] = []

    def digests() -> list[tuple[str, int]]:
        own = [records[topology.rank % len(records)]] if topology.world_size > 1 else records
        read.extend(torch.load(io.BytesIO(record), "cpu", weights_only=weights_only) for record in own if record)
        entries = (entry for record in read for entry in record.get("values", {}).items())
        return [(str(key), crc32(_pickled(value))) for key, value in entries if key in keys]

    def differing(reports: list[list[tuple[str, int]]]) -> list[str]:
        counts = Counter(key for key, _ in {(key, number) for report in reports for key, number in report})
        return sorted(key for key, count in counts.items() if count > 1)

    different = channel.agree("own values", digests, differing)
    if len(records) == topology.world_size and read and read[0].get("layout") == topology.parallel_layout:
        for key, value in read[0].get("values", {}).items():
            if key in keys and key in checkpoint:
                checkpoint[key] = _with_tensors(value, checkpoint[key])
    elif different and topology.rank == 0:
        warnings.warn(
            f"lightning_ckpt: in {path}, {some_of(different)} differed by rank, "
            f"and every rank now gets rank 0's. To give each its own, load it on the {len(records)} ranks' layout.",
            stacklevel=1,
        )


def _with_tensors(marked: Any, loaded: Any) -> Any:
    filled = edited(
        marked,
        (),
        lambda address, value: value_at(loaded, address) if isinstance(value, str) and value == _TENSOR else value,
    )
    return loaded if filled is MISSING else filled


def _pickled(value: object) -> bytes:
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()
