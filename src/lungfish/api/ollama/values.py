"""How Ollama spells names, times and durations."""

import math
import re
from datetime import datetime

from lungfish.models import TAG

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_TERM = re.compile(rf"({_NUMBER})({'|'.join(_SECONDS)})")
_DURATION = re.compile(rf"[-+]?(?:{_NUMBER}|(?:{_TERM.pattern})+)")
_LONGEST_DURATION = 64  # Characters.
_CENTURY = 100 * 365 * 86400


def tagged(name: str) -> str:
    return name if ":" in name else name + TAG


def answering_name(asked: str | None, model: str) -> str:
    """Clients look for their own spelling. One that got another model than it named is told so."""
    return asked if asked and tagged(asked).casefold() == tagged(model).casefold() else model


def timestamp(seconds: float) -> str:
    """A time that never comes is given as one that is far off."""
    seconds = min(seconds, datetime.now().timestamp() + _CENTURY)
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="milliseconds")


def nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(1, round(seconds * 1e9))


def duration(value: object) -> float:
    """Seconds, from a number of them or from Go's notation. A negative duration is for ever."""
    if isinstance(value, str) and len(value) <= _LONGEST_DURATION and _DURATION.fullmatch(value):
        terms = [float(number) * _SECONDS[unit] for number, unit in _TERM.findall(value)]
        value = math.copysign(sum(terms), -1 if value.startswith("-") else 1) if terms else float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError('must be a number of seconds, or a duration such as "10m" or "1h30m".')
    return float(value) if 0 <= value < _CENTURY else math.inf
