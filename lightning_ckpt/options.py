"""Parses sizes and durations as people type them, and reports unknown options.

docs/options.md lists the spellings. Everything here is rank-local and runs in the caller's thread.
"""

import inspect
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

Mode = Literal["auto", "thread", "spawn", "sync"]
Layout = Literal["auto", "file", "shards"]

_NUMBER = r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d+)?)"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])(i?))?(?:b|bytes?)?", re.IGNORECASE)
# This matches one term of a duration, such as the "30min" in "1h 30min".
_DURATION_TERM = re.compile(rf"{_NUMBER}\s*([a-z]*)[\s,]*")
_SECONDS_PER_UNIT = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The options of `SafeCheckpointIO`, which documents them, with the timeout in seconds and the size in bytes."""

    mode: str = "auto"
    layout: str = "auto"
    timeout: float = 1800.0
    max_host_memory: int | None = None
    write_threads: int = 1


def parse_size(size: object) -> int | None:
    """Returns the bytes in a number or a text such as "8GB" or "1.5 GiB", or None if it is not a valid size."""
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().replace("_", ""))):
        number, prefix, binary_marker = match.groups()
        base = 1024 if binary_marker else 1000
        exponent = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = float(number) * base**exponent
    if isinstance(size, bool) or not isinstance(size, int | float):
        return None
    return int(size) if 0 <= size < math.inf else None


def parse_duration(duration: object) -> float | None:
    """Returns the seconds in a number, a timedelta, or a text such as "10m", "1h 30min" or "1:30:00".

    The result is None for anything else, and for a duration that is not positive and finite.
    """
    if isinstance(duration, str):
        duration = _parse_seconds(duration.strip().lower())
    elif isinstance(duration, timedelta):
        duration = duration.total_seconds()
    if isinstance(duration, bool) or not isinstance(duration, int | float):
        return None
    return float(duration) if 0 < duration < math.inf else None


def _parse_seconds(text: str) -> float | None:
    # The last field counts seconds, as in yaml and SLURM, so "10:00" is ten minutes.
    if re.fullmatch(r"\d+(:[0-5]\d){1,2}", text):
        return sum(int(field) * 60**power for power, field in enumerate(reversed(text.split(":"))))
    if re.fullmatch(_NUMBER, text):
        return float(text)
    terms = _DURATION_TERM.findall(text)
    unparsed = _DURATION_TERM.sub("", text)
    if unparsed or any(unit not in _SECONDS_PER_UNIT for _, unit in terms):
        return None
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in terms)


def refuse_unknown(kind: type, unknown: Mapping[str, object]) -> None:
    """Raises a `TypeError` that lists the valid options, if a constructor was given any that it does not know.

    Args:
        kind: The class that is being constructed.
        unknown: The keyword arguments that its constructor had left over.
    """
    if unknown:
        raise TypeError(f"{kind.__name__} has no option {min(unknown)!r}. Its options are {options_of(kind)}.")


def options_of(kind: type) -> str:
    """Returns the names of a class's keyword-only constructor arguments, joined by commas for an error message."""
    parameters = inspect.signature(kind).parameters.values()
    return ", ".join(parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY)
