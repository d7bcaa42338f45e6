"""Captures and restores a rank's random state, in a form that loads under `weights_only`.

The *streams* are the global generators of Python, NumPy, torch, and the current CUDA or MPS device. Everything here
is rank-local. It belongs in the training thread, because those generators are shared by the whole process.
"""

import hashlib
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy
import torch

# Each generator's state, under "python", "numpy", "torch" and, where there is such a device, "cuda" or "mps".
Streams = dict[str, Any]

_numpy_random: Any = numpy.random  # NumPy's stubs lack the functions that get and set the global bit generator.
_GENERATOR_TYPES = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator)


def capture() -> Streams:
    """Returns the present state of every stream. It is cheap enough to call for each batch."""
    streams = {
        "python": random.getstate(),
        "numpy": _without_arrays(numpy.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        streams["cuda"] = torch.cuda.get_rng_state()
    if _has_mps():
        streams["mps"] = torch.mps.get_rng_state()
    return streams


def restore(streams: Streams) -> None:
    """Restores the streams that the dict has. The stream of a device that this process lacks is ignored."""
    if "python" in streams:
        random.setstate(streams["python"])
    if "numpy" in streams and can_restore_numpy(streams):
        _restore_numpy(streams["numpy"])
    if "torch" in streams:
        torch.set_rng_state(streams["torch"])
    if "cuda" in streams and torch.cuda.is_available():
        torch.cuda.set_rng_state(streams["cuda"])
    if "mps" in streams and _has_mps():
        torch.mps.set_rng_state(streams["mps"])


def _has_mps() -> bool:
    """Returns whether MPS can be used. Using it in a forked process, such as a DataLoader's worker, would crash."""
    return torch.backends.mps.is_available() and not torch.mps._is_in_bad_fork()


def can_restore_numpy(streams: Streams) -> bool:
    """Returns False if NumPy's stream came from another package's bit generator, which this process has not set."""
    algorithm = _algorithm_of(streams["numpy"])
    return algorithm == _present_algorithm() or hasattr(numpy.random, algorithm)


def _restore_numpy(state: Any) -> None:
    if (algorithm := _algorithm_of(state)) != _present_algorithm():
        _numpy_random.set_bit_generator(getattr(numpy.random, algorithm)(0))
    if isinstance(state, dict):
        numpy.random.set_state(_with_arrays(state))
    else:  # The first release kept the Mersenne Twister's tuple.
        _numpy_random.set_state((algorithm, state[1].numpy().view(numpy.uint32), *state[2:]))


def _algorithm_of(numpy_state: Any) -> str:
    return str(numpy_state["bit_generator"] if isinstance(numpy_state, dict) else numpy_state[0])


def _present_algorithm() -> str:
    return str(_numpy_random.get_bit_generator().state["bit_generator"])


def _without_arrays(state: Any) -> Any:
    """Turns each array in a NumPy state into its dtype and a tensor of its bytes, which `weights_only` accepts."""
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    if isinstance(state, numpy.ndarray):
        return state.dtype.str, torch.from_numpy(state.view(numpy.uint8))
    return state.item() if isinstance(state, numpy.generic) else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(value) for key, value in state.items()}
    return state[1].numpy().view(state[0]) if isinstance(state, tuple) else state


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


def is_generator(value: object) -> bool:
    """Returns whether the value is a generator of Python, NumPy or torch that has a state."""
    kind = type(value)  # `isinstance` would ask a proxy for its `__class__`.
    return issubclass(kind, _GENERATOR_TYPES) and not issubclass(kind, random.SystemRandom)


def state_of(generator: Any) -> tuple[str, Any]:
    """Returns the kind and the state of a generator that some object owns."""
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}", generator.get_state()
    if isinstance(generator, random.Random):
        return "python", generator.getstate()
    is_legacy = isinstance(generator, numpy.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return f"{'RandomState' if is_legacy else 'Generator'} {state['bit_generator']}", _without_arrays(state)


def set_state(generator: Any, saved: tuple[str, Any]) -> bool:
    """Sets a generator to what `state_of` returned. Returns False, and does nothing, if its kind has changed."""
    kind, state = saved
    if kind != state_of(generator)[0]:
        return False
    if isinstance(generator, torch.Generator):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, numpy.random.RandomState):
        generator.set_state(_with_arrays(state))
    else:
        generator.bit_generator.state = _with_arrays(state)
    return True


def digest(state: object) -> str:
    """Returns a hash of random states, which may be nested in containers, so that ranks can compare them cheaply."""
    return hashlib.sha256(repr(_as_lists(state)).encode()).hexdigest()


def _as_lists(state: Any) -> object:
    """Turns the tensors in a state into lists, because a long tensor's `repr` leaves values out."""
    if isinstance(state, torch.Tensor):
        return state.tolist()
    if isinstance(state, Mapping):
        return [(key, _as_lists(value)) for key, value in state.items()]
    if isinstance(state, tuple | list):
        return [_as_lists(item) for item in state]
    return state


def reseed(salt: str) -> None:
    """Seeds each stream anew from its present state and the salt, for a resume on other ranks than were saved.

    Given the same salt, ranks that shared a stream still share it, and ranks that did not still do not.
    """
    seeders: dict[str, Any] = {
        "python": random.seed,
        "numpy": numpy.random.seed,
        "torch": torch.default_generator.manual_seed,  # `torch.manual_seed` would seed CUDA's stream as well.
        "cuda": torch.cuda.manual_seed,
        "mps": torch.mps.manual_seed,
    }
    for name, state in capture().items():
        seeders[name](int(digest([state, salt])[:8], 16))


def share_equal_states(all_streams: Iterable[Streams]) -> None:
    """Replaces equal states in these streams with one shared object, so that a pickle holds it only once."""
    latest: Streams = {}
    for streams in all_streams:
        for name, state in streams.items():
            if name in latest and are_equal(state, latest[name]):
                streams[name] = latest[name]
            latest[name] = streams[name]


def are_equal(left: Any, right: Any) -> bool:
    """Returns whether two results of `capture`, or two parts of them, are equal."""
    if type(left) is not type(right):
        return False
    if isinstance(left, torch.Tensor):
        return torch.equal(left, right)
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(are_equal(left[key], right[key]) for key in left)
    if isinstance(left, tuple) and any(isinstance(item, torch.Tensor) for item in left):
        return len(left) == len(right) and all(map(are_equal, left, right))
    return bool(left == right)
