"""Tells the package, and no other caller, that some CPU tensors lie on a GPU, and holds it to CUDA's rules.

- A non-blocking copy to or from the GPU happens as late as CUDA allows: when something waits for its stream.
- While `capturing` is set, a call that would ruin the capture of a CUDA graph is noted in `violations`.
- Pinning is noted in `pins`, with its thread and with whether the pages had been faulted in.

This shows what the package asks of CUDA. Only tests/gpu can show what CUDA does with it.
"""

import ctypes
import sys
import threading
from collections import deque
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch

from lightning_ckpt.engine import graph_capture

GPU = torch.device("cuda", 0)


def to_gpu(tensor):
    """From now on, the tensor and all views of its memory lie on the GPU."""
    getattr(tensor, "_local_tensor", tensor).untyped_storage().lies_on_gpu = True
    return tensor


def is_on_gpu(tensor):
    local = getattr(tensor, "_local_tensor", tensor)
    is_plain = type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout == torch.strided
    return is_plain and hasattr(local.untyped_storage(), "lies_on_gpu")


def the_package_asks():
    """Whether the caller's caller is the package."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith("lightning_ckpt.")


def _names_the_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class _Event:
    def __init__(self, gpu):
        self.gpu, self.stream, self.position = gpu, None, 0

    def synchronize(self):
        self.gpu.note_unsafe_call("waiting for an event")
        self.stream.run_until(self.position)


class _Stream:
    def __init__(self, gpu):
        self.gpu, self.queue, self.done, self.lock = gpu, deque(), 0, threading.RLock()

    def record_event(self, event=None):
        event = event or _Event(self.gpu)
        event.stream, event.position = self, self.done + len(self.queue)
        return event

    def wait_event(self, event):
        event.stream.run_until(event.position)  # The real kernels, which run at once, come after it.

    def synchronize(self):
        self.record_event().synchronize()

    def run_until(self, position):
        with self.lock, torch.no_grad():
            while self.done < position:
                self.queue.popleft()()
                self.done += 1


class PretendGpu:
    def __init__(self):
        self.capturing, self.refuses_pins, self.can_relax = False, 0, True
        self.violations, self.pins, self.pinned, self.pageable_bytes = [], [], {}, 0
        self.allocated_bytes = 0  # It counts what the package has ever made on the GPU.
        self.thread, self.default_stream = threading.local(), _Stream(self)
        self._kept = []  # Torch never frees pinned memory either.

    def note_unsafe_call(self, what):
        if self.capturing and getattr(self.thread, "mode", 0) != graph_capture._RELAXED:
            self.violations.append(what)

    def current_stream(self, _device=None):
        return getattr(self.thread, "stream", self.default_stream)

    def cudaHostRegister(self, address, size, _flags):
        self.note_unsafe_call("pinning")
        pages = ctypes.create_string_buffer(size // 4096)
        ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), pages)
        self.pins.append(SimpleNamespace(thread=threading.current_thread(), was_faulted_in=all(pages.raw)))
        if len(self.pins) <= self.refuses_pins:
            raise RuntimeError("out of memory")
        self.pinned[address] = size

    def cudaHostUnregister(self, address):
        self.note_unsafe_call("unpinning")
        del self.pinned[address]

    def cuThreadExchangeStreamCaptureMode(self, reference):
        if self.can_relax:
            reference._obj.value, self.thread.mode = getattr(self.thread, "mode", 0), reference._obj.value
        return 0 if self.can_relax else 801

    def copy(self, real, target, source, non_blocking=False):
        if is_on_gpu(target) != is_on_gpu(source):
            host = source if is_on_gpu(target) else target
            if not any(start <= host.data_ptr() < start + size for start, size in self.pinned.items()):
                self.pageable_bytes += host.nbytes
            elif non_blocking:
                self.current_stream().queue.append(lambda: real(target, source))
                return target
            self.current_stream().synchronize()
        return real(target, source)

    def move(self, real, tensor, *args, **kwargs):
        wanted = next((value for value in (*args, kwargs.get("device")) if isinstance(value, str | torch.device)), None)
        if wanted is None or str(wanted) == "meta":
            moved = real(tensor, *args, **kwargs)
            return to_gpu(moved) if is_on_gpu(tensor) else moved
        kwargs.pop("device", None)
        crosses = _names_the_gpu(wanted) != is_on_gpu(tensor)
        self.pageable_bytes += crosses * tensor.nbytes
        kwargs["copy"] = crosses or kwargs.get("copy", False)
        moved = real(tensor, "cpu", *(value for value in args if value is not wanted), **kwargs)
        return to_gpu(moved) if _names_the_gpu(wanted) else moved

    def allocate(self, real, *args, pin_memory=False, **kwargs):
        if _names_the_gpu(kwargs.get("device")):
            tensor = to_gpu(real(*args, **{**kwargs, "device": "cpu"}))
            self.allocated_bytes += tensor.nbytes
            return tensor
        tensor = real(*args, **kwargs)
        if pin_memory:
            self.pinned[tensor.data_ptr()] = tensor.nbytes
            self._kept.append(tensor)
        return tensor


@contextmanager
def pretend_gpu(gpu=None):
    gpu = gpu or PretendGpu()

    def answer(owner, name, substitute):
        real = getattr(owner, name)

        def dispatch(*args, **kwargs):
            return substitute(real, *args, **kwargs) if the_package_asks() else real(*args, **kwargs)

        patches.enter_context(mock.patch.object(owner, name, dispatch))

    def answer_on_gpu(name, value):
        real = getattr(torch.Tensor, name)
        asked = property(lambda tensor: value if the_package_asks() and is_on_gpu(tensor) else real.__get__(tensor))
        patches.enter_context(mock.patch.object(torch.Tensor, name, asked))

    with ExitStack() as patches:
        for name, value in {"is_cuda": True, "is_cpu": False, "device": GPU}.items():
            answer_on_gpu(name, value)
        answer(torch.Tensor, "copy_", gpu.copy)
        answer(torch.Tensor, "to", gpu.move)
        for name in ("empty", "ones", "tensor"):
            answer(torch, name, gpu.allocate)
        answer(torch.cuda, "cudart", lambda _: gpu)
        answer(torch.cuda, "check_error", lambda *_: None)
        answer(torch.cuda, "device", lambda *_: nullcontext())
        answer(torch.cuda, "current_stream", lambda *_: gpu.current_stream())
        answer(torch.cuda, "stream", lambda _, stream: mock.patch.object(gpu.thread, "stream", stream, create=True))
        answer(torch.cuda, "Stream", lambda *_: _Stream(gpu))
        answer(torch.cuda, "Event", lambda *_, **__: _Event(gpu))
        answer(torch.cuda, "is_current_stream_capturing", lambda _: gpu.capturing)
        patches.enter_context(mock.patch.object(graph_capture, "_driver", return_value=gpu))
        yield gpu
