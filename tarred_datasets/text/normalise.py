"""The clean-up that the `en` and `ru` parsers apply. Its quirks are kept, because trained models depend on them."""

import re
import string
from collections.abc import Callable, Iterator, Mapping, Sequence

from text_unidecode import unidecode

from tarred_datasets.text.spelling import spell

Warn = Callable[[str, str], object]

# A full stop is consumed, so "lt.col." depends on this order.
_ABBREVIATIONS = dict(
    pair.split("=")
    for pair in "ms=miss,mrs=misess,mr=mister,messrs=messeurs,dr=doctor,drs=doctors,st=saint,co=company,jr=junior,"  # noqa: SIM905
    "sr=senior,rev=reverend,hon=honorable,sgt=sergeant,capt=captain,maj=major,col=colonel,lt=lieutenant,gen=general,"
    "prof=professor,lb=pounds,rep=representative,ave=avenue,etc=et cetera,jan=january,feb=february,mar=march,"
    "apr=april,jun=june,jul=july,aug=august,sep=september,oct=october,nov=november,dec=december".split(",")
)
_SHORT_FORMS = tuple(_ABBREVIATIONS)
_DIGIT = re.compile(r"[0-9]")
_CLOCK = re.compile(r"(?P<hour>\d\d?):(?P<minute>\d\d)(?P<half>[ap]m)?")
_ORDINAL = re.compile(r"\d+(?:st|nd|rd|th)")
_THOUSANDS_GROUP = re.compile(r"\d{3}(?:[.,]\d\d?)?[!.?]?")
_FRACTION = re.compile(r"(?P<whole>.*)[.,](?P<decimals>\d\d?)")
_DIGIT_RUN = re.compile(r"[\d,]+")
_LOST_POINT = re.compile(r"\d\.\d")


def unheard(topic: str, message: str) -> None:
    """A `Warn` for looking at a text that is not being delivered."""


class Normaliser:
    """Transliterates, lower-cases, spells out numbers, abbreviations and `symbols`, and blanks other punctuation."""

    def __init__(self, labels: Sequence[str], symbols: Mapping[str, str]) -> None:
        self._symbols = {symbol: f" {word} " for symbol, word in symbols.items()}
        blanked = "".join(mark for mark in string.punctuation if mark not in symbols)
        for label in labels:
            blanked = blanked.replace(label, "")
        self._blanks = bytes.maketrans(blanked.encode(), b" " * len(blanked))

    def __call__(self, text: str, warn: Warn) -> str:
        text = (text if text.isascii() else unidecode(text)).lower()
        if _DIGIT.search(text):
            text = " ".join(_spell_numbers(text.split(), warn))
        if "." in text and any(part.endswith(_SHORT_FORMS) for part in text.split(".")[:-1]):
            for short, full in _ABBREVIATIONS.items():
                if f"{short}." in text:
                    text = re.sub(rf"\b{short}\.", full, text)
        for symbol, word in self._symbols.items():
            if symbol in text:
                text = text.replace(symbol, word)
        text = text.encode().translate(self._blanks).decode()
        return text.strip() if text.isprintable() and "  " not in text else " ".join(text.split())


def _spell_numbers(words: list[str], warn: Warn) -> Iterator[str]:
    held, dollars = "", False  # The groups so far of a number such as "12 345", and whether it is a price.
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if not _DIGIT.search(word):
            marks_price = word.endswith("$") and bool(_DIGIT.search(following))
            dollars = marks_price and not (_CLOCK.match(following) or _ORDINAL.match(following))
            yield word[:-1] if marks_price else word
        elif clock := _CLOCK.match(word):
            minute = spell(clock["minute"]) if int(clock["minute"]) else ""
            yield f"{spell(clock['hour'])} {minute} {clock['half'] or ''}"
        elif ordinal := _ORDINAL.match(word):
            yield spell(ordinal[0])
        else:
            held, dollars = held + word, dollars or word.startswith("$")
            if not _THOUSANDS_GROUP.fullmatch(following):
                yield _spell_number(held, dollars, warn)
                held, dollars = "", False


def _spell_number(written: str, dollars: bool, warn: Warn) -> str:
    whole, decimals = match.groups() if (match := _FRACTION.fullmatch(written)) else (written, "")
    if _LOST_POINT.search(whole):
        warn(
            "decimal point",
            f"The parser reads {written!r} as if it had no decimal point, as NeMo's does. Spell such numbers out.",
        )
    whole = whole.replace(".", "")
    if dollars:
        if not whole:
            raise ValueError(f"the price {written!r} has no whole part")
        cents = f" and {spell(decimals)} {'cent' if whole == decimals else 'cents'}" if decimals else ""
        return f"{spell(whole)} dollars{cents}"
    return spell(whole, decimals) if decimals else _DIGIT_RUN.sub(lambda run: f" {spell(run[0])} ", whole)
