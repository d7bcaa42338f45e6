"""The staging buffer: page-aligned host memory that forked processes, such as DataLoader workers, do not inherit.

A child that inherited the buffer would keep its memory in use, and the next save would have to copy every page that it
writes to.
"""

import ctypes
import errno
import logging
import mmap
import os
import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass

import numpy
import torch

from lightning_ckpt.engine.graph_capture import beside_captures

# These have Linux's values. Not every build of Python defines them.
_MADV_DONTFORK = 10
_MADV_HUGEPAGE = 14
_MADV_POPULATE_WRITE = 23
_MADV_COLLAPSE = 25
_MFD_CLOEXEC = 1

_PORTABLE = 1  # cudaHostRegisterPortable, with which the memory counts as pinned for every GPU.

HUGE_PAGE = 2 << 20
_POPULATE_STEP = 4 * HUGE_PAGE  # How many bytes are faulted in at a time.

# The C library is called directly. Python's mmap would keep a descriptor open in forked children, and would unmap
# there an address that they may have reused.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

# Whether a writer process can be used, which takes shared memory and an interpreter to start. This asks the C library,
# since Conda's Pythons lack os.memfd_create.
CAN_SHARE = hasattr(_libc, "memfd_create") and bool(sys.executable) and not getattr(sys, "frozen", False)


@dataclass(eq=False)
class _Mapping:
    """What the operating system and CUDA hold for a buffer. It outlives the `Buffer` for as long as any view does."""

    size: int
    address: int = 0
    descriptor: int = -1
    pinned_for: torch.device | None = None

    def unpin(self) -> None:
        """Unregisters the memory from CUDA, if it is registered."""
        gpu, self.pinned_for = self.pinned_for, None
        if gpu is not None:
            with beside_captures(gpu):
                torch.cuda.cudart().cudaHostUnregister(self.address)

    def free(self) -> None:
        """Gives the memory back. It runs on whichever thread drops the last view."""
        self.unpin()
        if self.address:
            _libc.munmap(self.address, self.size)
        if self.descriptor >= 0:
            os.ftruncate(self.descriptor, 0)  # The writer process keeps its mapping, which must not keep the memory.
        self.forget()

    def forget(self) -> None:
        """Closes the descriptor, and leaves `free` nothing to do. It does not touch the memory."""
        if self.descriptor >= 0:
            os.close(self.descriptor)
        self.address = 0
        self.descriptor = -1
        self.pinned_for = None


_mappings: weakref.WeakSet[_Mapping] = weakref.WeakSet()


def _forget_in_child() -> None:
    """Keeps a forked child from freeing memory that it has not inherited, and from holding on to a memfd."""
    for mapping in _mappings:
        mapping.forget()


os.register_at_fork(after_in_child=_forget_in_child)


def _checked(result: int) -> int:
    """Returns the result of a call to the C library, or raises its error."""
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _huge_page_boundary(size: int) -> int:
    """Returns an address at which a huge page could start, and from which this many bytes are probably unmapped."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address = _checked(_libc.mmap(None, size + HUGE_PAGE, 0, flags, -1, 0))
    _libc.munmap(address, size + HUGE_PAGE)
    return address + -address % HUGE_PAGE


class Buffer:
    """A block of host memory into which saves copy their tensors.

    It takes up no memory until its pages are first touched, and is freed once the last view of it is gone.

    Args:
        size: Its size in bytes.
        shared: Whether the writer process must be able to map it. It is then a memfd, which the size of /dev/shm does
            not limit.

    Attributes:
        view: All of its bytes.
        shared: Whether it is shared.
    """

    def __init__(self, size: int, shared: bool) -> None:
        self.shared = shared
        self._is_populated = self._has_warned = False
        self._mapping = mapping = _Mapping(size)
        _mappings.add(mapping)
        try:
            if shared:
                mapping.descriptor = _checked(_libc.memfd_create(b"lightning_ckpt-snapshot", _MFD_CLOEXEC))
                os.ftruncate(mapping.descriptor, size)
            flags = mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            hint = _huge_page_boundary(size) if shared else None
            address = _checked(_libc.mmap(hint, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, mapping.descriptor, 0))
        except OSError:
            mapping.forget()
            raise
        mapping.address = address
        if sys.platform == "linux":
            _libc.madvise(address, size, _MADV_DONTFORK)
            _libc.madvise(address, size, _MADV_HUGEPAGE)

        # Every view keeps this array alive, so the memory is freed only after the last of them.
        array = (ctypes.c_ubyte * size).from_address(address)
        finalizer = weakref.finalize(array, mapping.free)
        finalizer.atexit = False  # A write that hangs may still be using the memory when the interpreter exits.
        self.view = memoryview(array).cast("B")

    @property
    def address(self) -> int:
        """The address of its first byte."""
        return self._mapping.address

    @property
    def descriptor(self) -> int:
        """The file descriptor with which the writer process maps a shared buffer. It is -1 for any other."""
        return self._mapping.descriptor

    def populate(self) -> None:
        """Faults the pages in without changing them, so that the first save does not have to.

        It usually runs off the training thread, ahead of that save, and nothing may write to the buffer meanwhile. It
        works in steps, since each call holds up the process's other page faults.
        """
        if sys.platform != "linux" or self._is_populated:
            return
        size = len(self.view)
        for start in range(0, size, _POPULATE_STEP):
            length = min(_POPULATE_STEP, size - start)
            if self.shared:
                self._ask_for_huge_pages(start, length)
            failed = _libc.madvise(self._mapping.address + start, length, _MADV_POPULATE_WRITE)
            if failed and ctypes.get_errno() == errno.EINVAL:  # Before Linux 5.14, each page has to be written to.
                numpy.frombuffer(self.view, numpy.uint8, length, start)[:: mmap.PAGESIZE] |= 0
        self._is_populated = True

    def _ask_for_huge_pages(self, start: int, length: int) -> None:
        """Asks for huge pages in shared memory, where most systems use none by default.

        They make direct writes a third faster. Linux can do this from 6.1 on, and only where at least one small page is
        present. A refusal does no harm.
        """
        for address in range(self.address + start, self.address + start + length, HUGE_PAGE):
            _libc.madvise(address, mmap.PAGESIZE, _MADV_POPULATE_WRITE)
        _libc.madvise(self.address + start, length, _MADV_COLLAPSE)

    @property
    def is_pinned(self) -> bool:
        """Whether a GPU can copy into the buffer without the CPU's help."""
        return self._mapping.pinned_for is not None

    def pin(self, gpu: torch.device) -> None:
        """Registers the memory with CUDA, so that copies from a GPU are fast and asynchronous.

        Only the training thread may call it, since any other could break the capture of a CUDA graph. If CUDA refuses,
        the buffer stays usable, and the next call tries again. Torch's own pinned allocator is no alternative, since it
        rounds up to a power of two and never gives the memory back.
        """
        if self.is_pinned:
            return
        self.populate()  # The driver would take the page faults under its lock, which stops all other CUDA calls.
        with torch.cuda.device(gpu):
            try:
                result = torch.cuda.cudart().cudaHostRegister(self._mapping.address, len(self.view), _PORTABLE)
                torch.cuda.check_error(result)
                self._mapping.pinned_for = gpu
            except RuntimeError as error:
                if not self._has_warned:
                    self._has_warned = True
                    logging.getLogger("lightning_ckpt").warning(
                        "lightning_ckpt: could not pin the buffer (%s). Saves stall for longer until that succeeds.",
                        error,
                    )
                # CUDA reports the failure once more at the next kernel launch. This launch takes that error, so that
                # training does not get it.
                with suppress(RuntimeError):
                    torch.ones(1, device=gpu)

    def unpin(self) -> None:
        """Undoes `pin`, without waiting for the last view to go."""
        self._mapping.unpin()


class Scratch:
    """Pinned host memory in which a save keeps a temporary copy of device memory. It is reused by the next save."""

    def __init__(self) -> None:
        self._buffer: Buffer | None = None

    def take(self, size: int, device: torch.device) -> torch.Tensor:
        """Returns at least this many bytes, which stay valid until the next call. Only the training thread calls it."""
        if device.type != "cuda":
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        if self._buffer is None or len(self._buffer.view) < size:
            self.release()
            self._buffer = Buffer(size, shared=False)
        self._buffer.pin(device)
        return torch.frombuffer(self._buffer.view, dtype=torch.uint8)

    def release(self) -> None:
        """Gives the memory back."""
        buffer, self._buffer = self._buffer, None
        if buffer is not None:
            buffer.unpin()
