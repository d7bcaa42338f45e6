"""Page-aligned host memory that forked processes do not inherit."""

import ctypes
import logging
import mmap
import os
import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass

import torch

_MADV_DONTFORK, _MADV_HUGEPAGE, _MADV_POPULATE_WRITE = 10, 14, 23
_MFD_CLOEXEC = 1
_STEP = 8 << 20

# Python's mmap would keep a descriptor open in forked children, and unmap there an address that they may have reused.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

# Conda's Pythons lack os.memfd_create.
CAN_SHARE = hasattr(_libc, "memfd_create") and bool(sys.executable) and not getattr(sys, "frozen", False)


@dataclass(eq=False)
class _Mapping:
    size: int
    address: int = 0
    descriptor: int = -1
    pinned: bool = False

    def unpin(self) -> None:
        if self.pinned:
            self.pinned = False
            torch.cuda.cudart().cudaHostUnregister(self.address)

    def free(self) -> None:
        self.unpin()
        if self.address:
            _libc.munmap(self.address, self.size)
        self.forget()

    def forget(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
        self.address, self.descriptor, self.pinned = 0, -1, False


_mappings: weakref.WeakSet[_Mapping] = weakref.WeakSet()


def _forget_in_child() -> None:
    for mapping in _mappings:
        mapping.forget()


os.register_at_fork(after_in_child=_forget_in_child)


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Buffer:
    """The memory lasts as long as any view of it. A `shared` one is a memfd, which /dev/shm's size does not limit."""

    def __init__(self, size: int, shared: bool) -> None:
        self.shared, self._cannot_pin = shared, False
        self._mapping = mapping = _Mapping(size)
        _mappings.add(mapping)
        try:
            if shared:
                mapping.descriptor = _checked(_libc.memfd_create(b"lightning_ckpt-snapshot", _MFD_CLOEXEC))
                os.ftruncate(mapping.descriptor, size)
            flags = mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            address = _checked(_libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, mapping.descriptor, 0))
        except OSError:
            mapping.forget()
            raise
        mapping.address = address
        for advice in (_MADV_DONTFORK, _MADV_HUGEPAGE) if sys.platform == "linux" else ():
            _libc.madvise(address, size, advice)
        array = (ctypes.c_ubyte * size).from_address(address)
        weakref.finalize(array, mapping.free).atexit = False
        self.view = memoryview(array).cast("B")

    @property
    def descriptor(self) -> int:
        return self._mapping.descriptor

    def populate(self) -> None:
        """Fault it in without changing it. In steps, since each holds up the process's other page faults."""
        for start in range(0, len(self.view), _STEP) if sys.platform == "linux" else ():
            _libc.madvise(self._mapping.address + start, min(_STEP, len(self.view) - start), _MADV_POPULATE_WRITE)

    def pin(self, gpu: torch.device) -> None:
        """torch's own pinned allocator rounds up to a power of two, and never gives the memory back."""
        if self._mapping.pinned or self._cannot_pin:
            return
        with torch.cuda.device(gpu):  # or another thread would make a context on the first GPU
            try:
                torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self._mapping.address, len(self.view), 0))
                self._mapping.pinned = True
            except RuntimeError as error:
                self._cannot_pin = True
                logging.getLogger("lightning_ckpt").warning("lightning_ckpt: could not pin the buffer: %s", error)
                with suppress(RuntimeError):  # CUDA reports the failure once more, at the next kernel
                    torch.ones(1, device=gpu)

    def unpin(self) -> None:
        self._mapping.unpin()
