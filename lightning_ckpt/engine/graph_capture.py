"""Lets another thread call CUDA while the training thread may be capturing a CUDA graph.

Torch, Transformer Engine and Megatron capture in CUDA's "global" mode. While that lasts, a call such as waiting for an
event or unpinning memory fails in every thread of the process, and ruins the capture. A thread can exempt itself, as
NCCL's watchdog does. Torch has no Python binding for that, so the driver is called directly.
"""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@functools.cache
def _driver() -> Any:
    """Returns NVIDIA's driver library, which torch has loaded already, or None if the GPU is of another make."""
    try:
        return None if torch.version.hip else ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _exchange_mode(mode: ctypes.c_int) -> bool:
    """Swaps this thread's capture mode with `mode`, and returns whether that has worked."""
    exchange = getattr(_driver(), "cuThreadExchangeStreamCaptureMode", None)
    return exchange is not None and exchange(ctypes.byref(mode)) == 0


@contextmanager
def beside_captures(gpu: torch.device) -> Iterator[bool]:
    """Within this context, the thread's CUDA calls go to this GPU and disturb no graph capture.

    It yields False if the driver does not let the thread exempt itself, in which case the calls do disturb a capture.
    """
    mode = ctypes.c_int(_RELAXED)
    with torch.cuda.device(gpu):  # A new thread would otherwise create a CUDA context on the first GPU.
        is_relaxed = _exchange_mode(mode)
        try:
            yield is_relaxed
        finally:
            if is_relaxed:
                _exchange_mode(mode)


def can_call_beside_captures(gpu: torch.device) -> bool:
    """Returns whether the driver lets a thread exempt itself. If not, only the training thread may call CUDA."""
    with beside_captures(gpu) as is_relaxed:
        return is_relaxed
