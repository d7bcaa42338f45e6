"""Refuses input that would take absurd time or memory to parse. docs/other_formats.md states these limits to users."""

import math
import pickle
import pickletools
import re
from collections.abc import Sequence

from lightning_ckpt.errors import CheckpointError
from lightning_ckpt.shard import Shape

# The size in bytes of DCP's `.metadata`. A save from thousands of ranks comes near this limit.
MAX_LISTING_SIZE = 1 << 30
MAX_DEPTH = 200  # How deeply the containers of a state may be nested.
MAX_VALUES = 50_000_000  # How many values a state may have. A value that occurs in several places counts each time.
_MAX_DIMENSIONS = 64
MAX_COUNT = 1 << 58  # With fewer values than this, any size in bytes fits torch's 64 bits.

_LENGTH_SIZES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
# For each opcode that is followed by a length and then as many bytes, the size of that length.
_LENGTH_SIZE_OF = {
    opcode.code.encode("latin1"): _LENGTH_SIZES[opcode.arg.n]
    for opcode in pickletools.opcodes
    if opcode.arg is not None and opcode.arg.n in _LENGTH_SIZES
}


def past_limit(path: object, detail: str) -> CheckpointError:
    """Builds the error for input that is past a limit, from a clause that names the limit."""
    return CheckpointError(f"{path} is past what lightning_ckpt reads: {detail}. If you trust it, use its own library.")


def checked_shape(sizes: Sequence[int]) -> Shape:
    """Returns the sizes as a shape, or raises a ValueError if no tensor can have it."""
    shape = tuple(sizes)
    is_valid = len(shape) <= _MAX_DIMENSIONS and all(type(size) is int and size >= 0 for size in shape)
    # Zeros are left out of the product, since the strides of an empty tensor can overflow too.
    if not is_valid or math.prod(filter(None, shape)) >= MAX_COUNT:
        raise ValueError(f"no tensor has the shape {shape}")
    return shape


def _harmless_opcodes() -> re.Pattern[bytes]:
    """Returns a pattern for a run of opcodes, except for long strings, absurd memo slots and the closing STOP."""
    codes_by_size: dict[int, bytes] = {}
    for opcode in pickletools.opcodes:
        if opcode.name not in ("STOP", "PUT", "LONG_BINPUT", "GLOBAL", "INST"):
            size = opcode.arg.n if opcode.arg else 0
            codes_by_size[size] = codes_by_size.get(size, b"") + re.escape(opcode.code.encode("latin1"))
    short_strings = b"|".join(rb"\x%02x\0\0\0.{%d}" % (length, length) for length in range(128))
    choices = [
        pickle.LONG_BINPUT + rb"...[\0\x01]",
        *(b"[%s].{%d}" % (codes, size) for size, codes in sorted(codes_by_size.items()) if size >= 0),
        pickle.BINUNICODE + b"(?:%s)" % short_strings,
        pickle.PUT + rb"\d{1,7}\n",
        rb"[%s][^\n]*\n" % codes_by_size[pickletools.UP_TO_NEWLINE],
        rb"[%s][^\n]*\n[^\n]*\n" % (pickle.GLOBAL + pickle.INST),
    ]
    return re.compile(b"(?:%s)*+" % b"|".join(choices), re.DOTALL)


_HARMLESS_OPCODES = _harmless_opcodes()


def check_opcodes(pickled: bytes) -> None:
    """Raises an `UnpicklingError` if a pickle names an absurd memo slot, or a string longer than the pickle.

    Python's unpickler would trust either number and allocate memory for it, up to 64 GB for five bytes of input. This
    function walks the opcodes with a regular expression, since `pickletools.genops` would take longer than the
    unpickling.
    """
    position = 0
    while run := _HARMLESS_OPCODES.match(pickled, position):
        opcode, position = pickled[run.end() : run.end() + 1], run.end() + 1
        if opcode == pickle.STOP:
            return
        if opcode not in _LENGTH_SIZE_OF:
            break
        length_end = position + _LENGTH_SIZE_OF[opcode]
        position = min(len(pickled), length_end + int.from_bytes(pickled[position:length_end], "little"))
    raise pickle.UnpicklingError("an opcode is unknown, cut short or absurd")
