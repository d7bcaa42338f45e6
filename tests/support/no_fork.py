"""Make every fork of this process and its children fail with ENOMEM, as that of a huge process does."""

import ctypes
import errno
import os
import platform
import struct

import pytest

needs_seccomp = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="the filter is written for Linux on x86-64"
)

_CLONE, _FORK, _SECCOMP, _CLONE3 = 56, 57, 317, 435
_SHARES_MEMORY = 0x100  # threads and vfork do, and so stay allowed


def _instruction(code, operand, otherwise_skip=0):
    return struct.pack("HBBI", code, 0, otherwise_skip, operand)


def _load(offset):
    return _instruction(0x20, offset)


def _if_equal(value, *body):
    return _instruction(0x15, value, len(b"".join(body)) // 8) + b"".join(body)


def _answer(error=0):
    return _instruction(0x06, 0x50000 | error if error else 0x7FFF0000)


def forbid_fork():
    """For good, so call it in a rank of its own."""
    first_argument_masked = _load(16) + _instruction(0x54, _SHARES_MEMORY)
    program = (
        _load(0)
        + _if_equal(_FORK, _answer(errno.ENOMEM))
        + _if_equal(_CLONE3, _answer(errno.ENOSYS))  # a filter cannot see its flags, and libc falls back to clone
        + _if_equal(_CLONE, first_argument_masked, _if_equal(0, _answer(errno.ENOMEM)))
        + _answer()
    )
    libc, memory = ctypes.CDLL(None), ctypes.create_string_buffer(program)
    assert libc.prctl(*map(ctypes.c_long, (38, 1, 0, 0, 0))) == 0  # no new privileges, which a filter requires
    description = struct.pack("HP", len(program) // 8, ctypes.addressof(memory))
    assert libc.syscall(*map(ctypes.c_long, (_SECCOMP, 1, 1)), description) == 0  # on all threads
    with pytest.raises(OSError, match="Cannot allocate memory"):
        os.fork() or os._exit(0)
