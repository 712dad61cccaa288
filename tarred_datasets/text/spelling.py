"""Numbers as English words, in the style of the `inflect` package.

That package takes over two seconds to import, which every fresh worker would pay. The tests compare the two.
"""

import re

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "  # noqa: SIM905
    "seventeen eighteen nineteen".split()
)
_TENS = ["", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_SCALES = ["", " thousand", *(f" {stem}illion" for stem in "m b tr quadr quint sext sept oct non dec".split())]  # noqa: SIM905
_IRREGULAR = {
    "one": "first",
    "two": "second",
    "three": "third",
    "five": "fifth",
    "eight": "eighth",
    "nine": "ninth",
    "twelve": "twelfth",
}
_SIGNS = {"-": "minus ", "+": "plus "}
_NOT_DIGITS = re.compile(r"[^0-9]")
_LAST_WORD = re.compile(r"[a-z]+$")


def spell(text: str, decimals: str = "") -> str:
    """Spell the digits in `text`, heeding only a sign before them and an ordinal's ending after them."""
    words = _cardinal(_NOT_DIGITS.sub("", text).lstrip("0"))
    if decimals:
        whole = f"{words} " if text else ""
        words = f"{whole}point {' '.join(_SMALL[int(digit)] for digit in decimals)}"
    elif text.endswith(("st", "nd", "rd", "th")):
        words = _LAST_WORD.sub(lambda last: _IRREGULAR.get(last[0]) or re.sub("y$", "ie", last[0]) + "th", words)
    return _SIGNS.get(text[:1], "") + words


def _cardinal(digits: str) -> str:
    if len(digits) > 3 * len(_SCALES):
        raise ValueError(f"a number of {len(digits)} digits has no name")
    groups = [int(group) for group in f"{int(digits or 0):,}".split(",")]
    words = ""
    for scale, group in zip(reversed(_SCALES[: len(groups)]), groups, strict=True):
        if group:
            joint = "" if not words else " and " if not scale and group < 100 else ", "
            words += joint + _below_thousand(group) + scale
    return words or _SMALL[0]


def _below_thousand(number: int) -> str:
    if number >= 100:
        return f"{_SMALL[number // 100]} hundred" + (f" and {_below_thousand(number % 100)}" if number % 100 else "")
    if number >= 20:
        return _TENS[number // 10] + (f"-{_SMALL[number % 10]}" if number % 10 else "")
    return _SMALL[number]
