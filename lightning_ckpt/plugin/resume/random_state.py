"""Captures and restores a rank's random streams, in a form that loads under `weights_only`.

The streams are the global generators of Python, NumPy, torch and the current CUDA device. Everything here is
rank-local. It belongs in the training thread, because those generators are shared by the whole process.
"""

import hashlib
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy
import torch

# Each generator's state, under "python", "numpy", "torch" and, if CUDA is in use, "cuda".
Streams = dict[str, Any]


def capture() -> Streams:
    """Returns the present state of every stream. It is cheap enough to call for each batch."""
    algorithm, keys, *rest = numpy.random.get_state()
    # `weights_only` refuses NumPy arrays, so NumPy's keys are kept as a tensor with the same bits.
    numpy_state = (algorithm, torch.from_numpy(keys).view(torch.int32), *rest)
    streams = {"python": random.getstate(), "numpy": numpy_state, "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        streams["cuda"] = torch.cuda.get_rng_state()
    return streams


def restore(streams: Streams) -> None:
    """Sets the streams to what `capture` returned. A CUDA stream is ignored on a machine without CUDA."""
    random.setstate(streams["python"])
    algorithm, keys, *rest = streams["numpy"]
    numpy.random.set_state((algorithm, keys.numpy().view(numpy.uint32), *rest))
    torch.set_rng_state(streams["torch"])
    if "cuda" in streams and torch.cuda.is_available():
        torch.cuda.set_rng_state(streams["cuda"])


@contextmanager
def borrowed(streams: Streams | None = None) -> Iterator[None]:
    """Puts the streams back when the context ends, so that draws within it do not affect the run.

    Args:
        streams: The state to draw from within the context, by default the present one.
    """
    before = capture()
    if streams is not None:
        restore(streams)
    try:
        yield
    finally:
        restore(before)


def digests(streams: Streams) -> dict[str, str]:
    """Returns a hash of each stream's state, so that ranks can compare their streams cheaply."""
    return {name: hashlib.sha256(repr(_as_lists(state)).encode()).hexdigest() for name, state in streams.items()}


def _as_lists(state: Any) -> object:
    """Turns the tensors and tuples in a state into lists, because a long tensor's `repr` leaves values out."""
    if isinstance(state, torch.Tensor):
        return state.tolist()
    if type(state) is tuple:
        return [_as_lists(item) for item in state]
    return state


def reseed(salts: Mapping[str, object]) -> None:
    """Seeds each stream anew from its present state and its salt, for a resume on other ranks than were saved.

    Two ranks come to share a stream only if they share both its present state and its salt.

    Args:
        salts: A value for each stream's name, whose text goes into the seed.
    """
    seeders: dict[str, Any] = {
        "python": random.seed,
        "numpy": numpy.random.seed,
        "torch": torch.default_generator.manual_seed,  # `torch.manual_seed` would seed CUDA's stream as well.
        "cuda": torch.cuda.manual_seed,
    }
    for name, digest in digests(capture()).items():
        seed = hashlib.sha256(f"{digest} {salts.get(name)}".encode()).digest()
        seeders[name](int.from_bytes(seed[:4], "little"))
