"""Checks of arguments, so that every wrong one is reported alike: name, rule, actual value."""

import difflib
import math
import numbers
import re
import sys
from collections.abc import Collection

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d\d?)?) ?([KMGT]?)(i?)B?", re.IGNORECASE)
_MOST_LISTED = 60  # Choices in one message.


def whole(name: str, value: object, least: int | None = 0) -> int:
    """Return `value` as an int, or raise unless it is a whole number of at least `least`."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        if least is None or least <= int(value) <= sys.maxsize:
            return int(value)
        if int(value) > least:
            raise ValueError(f"{name} must fit in 63 bits, got {value!r}")
    rule = "a whole number" if least is None else f"a whole number of at least {least}"
    raise ValueError(f"{name} must be {rule}, got {value!r}")


def positive(name: str, value: object) -> float:
    """Return `value` as a float, or raise unless it is finite and above zero."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < float(value) < math.inf:
        return float(value)
    raise ValueError(f"{name} must be a number above 0, got {value!r}")


def seconds_or_none(name: str, value: float | None) -> float | None:
    """Return `value` as it is, or raise unless it is a number or None."""
    if value is None or isinstance(value, numbers.Real):
        return value
    raise ValueError(f"{name} must be a number of seconds or None, got {value!r}")


def size(name: str, value: object) -> int:
    """Return a number of bytes, which may be written as "500MB" or "2 GiB"."""
    match = _SIZE.fullmatch(str(value).strip())
    if match is None or isinstance(value, bool) or not float(match[1]):
        raise ValueError(f'{name} must be a number of bytes above 0, or text such as "500MB", got {value!r}')
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2].upper() or " "))


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value`, or raise unless it is among `choices`."""
    if isinstance(value, str) and value in choices:
        return value
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def rank_in(name: str, rank: object, world_size: int) -> int:
    """Return `rank`, or raise unless a world of that size has it."""
    checked = whole(name, rank)
    if checked >= world_size:
        raise ValueError(f"{name} must be below the world size {world_size}, got {checked}")
    return checked


def nearest(name: object, known: Collection[str]) -> str:
    """A sentence that suggests what a misspelt name may have meant, or else lists the choices."""
    if not known:
        return "There are none to choose from."
    if close := difflib.get_close_matches(str(name), known, n=1):
        return f"Did you mean {close[0]!r}?"
    listed = sorted(difflib.get_close_matches(str(name), known, n=_MOST_LISTED, cutoff=0))
    which = "choices" if len(listed) == len(known) else f"nearest of the {len(known)} choices"
    return f"The {which} are: {', '.join(listed)}."


def share(part: str | None) -> tuple[int, int]:
    """One of several jobs, written "I/N", as its number from 0 and their count."""
    match = re.fullmatch(r"(\d+)/(\d+)", "0/1" if part is None else str(part))
    if match is None or not int(match[2]) or int(match[1]) > int(match[2]):
        raise ValueError(f'part must be "I/N", with I from 0 to N - 1 or from 1 to N, got {part!r}')
    return int(match[1]) % int(match[2]), int(match[2])
