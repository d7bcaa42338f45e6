"""A rank's random streams, in a form that loads under `weights_only`."""

import hashlib
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy
import torch

Streams = dict[str, Any]


def capture() -> Streams:
    """Cheap enough for every batch."""
    kind, keys, *rest = numpy.random.get_state()
    streams = {"python": random.getstate(), "numpy": (kind, torch.from_numpy(keys).view(torch.int32), *rest)}
    cuda = {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}
    return {**streams, "torch": torch.get_rng_state(), **cuda}


def restore(streams: Streams) -> None:
    random.setstate(streams["python"])
    kind, keys, *rest = streams["numpy"]
    numpy.random.set_state((kind, keys.numpy().view(numpy.uint32), *rest))
    torch.set_rng_state(streams["torch"])
    if "cuda" in streams and torch.cuda.is_available():
        torch.cuda.set_rng_state(streams["cuda"])


@contextmanager
def borrowed(streams: Streams | None = None) -> Iterator[None]:
    """Draws within it leave no trace."""
    before = capture()
    if streams is not None:
        restore(streams)
    try:
        yield
    finally:
        restore(before)


def digests(streams: Streams) -> dict[str, str]:
    def flat(value: Any) -> object:
        return (
            value.tolist()
            if isinstance(value, torch.Tensor)
            else [*map(flat, value)]
            if type(value) is tuple
            else value
        )

    return {name: hashlib.sha256(repr(flat(state)).encode()).hexdigest() for name, state in streams.items()}


def reseed(salts: Mapping[str, object]) -> None:
    """New streams, which are equal on two ranks only if both the present ones and the salts are."""
    seeders: dict[str, Any] = {"python": random.seed, "numpy": numpy.random.seed, "cuda": torch.cuda.manual_seed}
    for name, digest in digests(capture()).items():
        seed = hashlib.sha256(f"{digest} {salts.get(name)}".encode()).digest()
        seeders.get(name, torch.default_generator.manual_seed)(int.from_bytes(seed[:4], "little"))
