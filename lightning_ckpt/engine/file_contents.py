"""Finds out which tensor lies in which record of a single file, before any is read and without running its pickle."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning_ckpt.engine.requests import LoadRequest
from lightning_ckpt.engine.split import key_of
from lightning_ckpt.formats.keys import OVERLAYS, WRAPPED
from lightning_ckpt.formats.reader import CheckpointReader, PartlyReadFile
from lightning_ckpt.shard import Address, StoredTensor, TensorInfo


class Use(NamedTuple):
    """One place at which a state holds a tensor, and whether its record starts with it, in row-major order."""

    info: TensorInfo
    starts_record: bool


def uses_by_record(reader: CheckpointReader, file: PartlyReadFile, request: LoadRequest) -> dict[str, list[Use]] | None:
    """Returns the tensors in the state's dicts and lists, or None if a load is going to need all of their values."""
    try:
        state = reader.inert_skeleton({})
        request.name_parameters(state, reader.written_by_us)
    except Exception:  # The ordinary load either copes with such a state, or says what is wrong with it.
        return None
    # Wrapper tensors, and the overlays of a file that may have been edited, are compared with the stored values.
    if not isinstance(state, dict) or WRAPPED in state or (OVERLAYS in state and not reader.written_by_us):
        return None
    uses = defaultdict(list)
    for address, holder in leaves_of(state):
        if isinstance(tensor := holder[address[-1]], StoredTensor):
            record, starts_record = file.record_of(tensor)
            if record in file.sizes:
                info = TensorInfo(key_of(address), address, tensor.dtype, tensor.shape)
                uses[record].append(Use(info, starts_record))
    return uses


def leaves_of(holder: Any, address: Address = (), outer: tuple[int, ...] = ()) -> Iterator[tuple[Address, Any]]:
    """Yields the address of each value in nested dicts and lists, and the dict or list that holds it.

    `outer` has the ids of the holders around this one, since they may form a loop.
    """
    for step, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if type(step) not in (str, int) or id(value) in outer:
            continue
        if isinstance(value, dict | list):
            yield from leaves_of(value, (*address, step), (*outer, id(holder)))
        else:
            yield (*address, step), holder
