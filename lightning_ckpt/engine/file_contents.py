"""Finds out which tensor lies in which record of a single file, without reading a tensor or running the pickle.

It runs in the thread that loads, and involves no other rank.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning_ckpt.engine.requests import LoadRequest
from lightning_ckpt.engine.split import key_of
from lightning_ckpt.formats.keys import OVERLAYS, WRAPPED
from lightning_ckpt.formats.reader import CheckpointReader, PartlyReadFile
from lightning_ckpt.shard import Address, StoredTensor, TensorInfo


class Use(NamedTuple):
    """One place at which a state holds a tensor.

    `starts_record` says whether the tensor is row-major and begins at the first byte of its record.
    """

    info: TensorInfo
    starts_record: bool


def uses_by_record(reader: CheckpointReader, file: PartlyReadFile, request: LoadRequest) -> dict[str, list[Use]] | None:
    """Returns the tensors in the state's dicts and lists, by the name of the record that holds their bytes.

    It returns None if the load is going to need all of their values in any case.
    """
    try:
        state = reader.inert_skeleton({})
        request.name_parameters(state, reader.written_by_us)
    except Exception:  # The ordinary load either copes with such a state, or says what is wrong with it.
        return None
    # Wrapper tensors, and the overlays of a file that may have been edited, are compared with the stored values.
    if not isinstance(state, dict) or WRAPPED in state or (OVERLAYS in state and not reader.written_by_us):
        return None
    uses = defaultdict(list)
    for address, holder in leaf_holders(state):
        if isinstance(tensor := holder[address[-1]], StoredTensor):
            record, starts_record = file.record_of(tensor)
            if record in file.sizes:
                info = TensorInfo(key_of(address), address, tensor.dtype, tensor.shape)
                uses[record].append(Use(info, starts_record))
    return uses


def leaf_holders(holder: Any, address: Address = (), outer: tuple[int, ...] = ()) -> Iterator[tuple[Address, Any]]:
    """Yields the address of each value in nested dicts and lists, and the dict or list that holds it.

    `outer` has the ids of the holders around this one, since they may form a loop.
    """
    for step, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if type(step) not in (str, int) or id(value) in outer:
            continue
        if isinstance(value, dict | list):
            yield from leaf_holders(value, (*address, step), (*outer, id(holder)))
        else:
            yield (*address, step), holder
