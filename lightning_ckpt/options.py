"""Options as people type them, and errors that name what is valid."""

import inspect
import math
import re
from collections.abc import Mapping
from datetime import timedelta

_NUMBER = r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d+)?)"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])(i?))?(?:b|bytes?)?", re.IGNORECASE)
_SPAN = re.compile(rf"{_NUMBER}\s*([a-z]*)[\s,]*")
_SECONDS = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}


def parse_size(size: object) -> int | None:
    """Bytes, from a number or a text such as "8GB" or "1.5 GiB". None if it is neither."""
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().replace("_", ""))):
        size = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower())
    return int(size) if isinstance(size, int | float) and not isinstance(size, bool) and 0 <= size < math.inf else None


def parse_duration(duration: object) -> float | None:
    """Seconds, from a number, a timedelta, or a text such as "10m", "1h 30min" or "1:30:00". None for anything else."""
    if isinstance(duration, str):
        duration = _seconds(duration.strip().lower())
    elif isinstance(duration, timedelta):
        duration = duration.total_seconds()
    is_number = isinstance(duration, int | float) and not isinstance(duration, bool)
    return float(duration) if is_number and 0 < duration < math.inf else None  # type: ignore[arg-type, operator]


def _seconds(text: str) -> float | None:
    if re.fullmatch(r"\d+(:[0-5]\d){1,2}", text):  # as yaml and SLURM read it
        return sum(int(part) * 60**power for power, part in enumerate(reversed(text.split(":"))))
    if re.fullmatch(_NUMBER, text):
        return float(text)
    spans = _SPAN.findall(text)
    if _SPAN.sub("", text) or any(unit not in _SECONDS for _, unit in spans):
        return None
    return sum(float(number) * _SECONDS[unit] for number, unit in spans)


def refuse_unknown(kind: type, unknown: Mapping[str, object]) -> None:
    if unknown:
        raise TypeError(f"{kind.__name__} has no option {min(unknown)!r}. Its options are {options_of(kind)}.")


def options_of(kind: type) -> str:
    return ", ".join(name for name, own in inspect.signature(kind).parameters.items() if own.kind is own.KEYWORD_ONLY)
