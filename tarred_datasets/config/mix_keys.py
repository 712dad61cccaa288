"""The keys that name a section's sources and steer their Mix."""

import math
from collections.abc import Sequence
from typing import Any

from tarred_datasets import arguments
from tarred_datasets.config.section import Keys, Section, logger, names

STEERING = names("by schedule max_repeats epoch_size")
_MULTIPLES = {"k": "e3", "m": "e6", "b": "e9", "t": "e12"}


def known(training: bool) -> Keys:
    """Outside training every sample is scored once, so only the names matter."""
    return Keys(STEERING | {"source_names"}) if training else Keys({"source_names"}, STEERING)


def source_names(section: Section, count: int) -> list[str] | None:
    given: list[str] | str | None = section.get("source_names")
    if given is None:
        return None
    listed = given if isinstance(given, list) else [given]
    if len(listed) != count:
        raise section.error(f"source_names must have one name for each of the {count} sources, got {given!r}.")
    return checked_names(section, listed, "source_names")


def checked_names(section: Section, given: list[Any], where: str) -> list[str]:
    for name in given:
        if not isinstance(name, str) or not name or "/" in name:
            raise section.error(f"in {where}, each source needs a name of text without a slash, got {name!r}.")
        if given.count(name) > 1:
            raise section.error(f"in {where}, two sources have the name {name!r}. Give each its own.")
    return given


class Steering:
    """The section's keys as arguments of its outermost Mix.

    A config gives values for all of its sources, by name or by place. `kept` has the Mix's name for each place that
    the filters have not left empty.
    """

    def __init__(self, section: Section, named: Sequence[str] | None, count: int, kept: dict[int, str]) -> None:
        self._section = section
        self._names = named
        self._count = count
        self._kept = kept

    def applied_to(self, options: dict[str, Any]) -> dict[str, Any]:
        section = self._section
        options = options | section.given(names("by epoch_size"))
        if (repeats := section.get("max_repeats")) is not None:
            is_for_each = isinstance(repeats, list | dict)
            options["max_repeats"] = self._for_each("max_repeats", repeats, math.inf) if is_for_each else repeats
        if (written := section.get("schedule")) is None:
            return options
        schedule = self._schedule(written)
        if 0 in schedule:
            logger.info("In %s, schedule takes the place of the sources' other weights", section)
        elif options.get("weights"):
            schedule[0] = options["weights"]
        else:
            raise section.error("schedule must say which weights hold at the start. Add an entry for 0.")
        return options | {"schedule": schedule, "weights": None, "temperature": None, "round_robin": False}

    def _schedule(self, written: Any) -> dict[float, Any]:
        if not written:
            raise self._section.error("schedule must map amounts to weights, as in {0: [7, 3], 900e9: [3, 7]}.")
        schedule: dict[float, Any] = {}
        for start, weights in written.items():
            if (amount := self._amount(start)) in schedule:
                raise self._section.error(f"schedule has two entries for the amount {start}. Remove one.")
            schedule[amount] = self._for_each(f"schedule.{start}", weights)
        return schedule

    def _amount(self, written: object) -> float:
        text = str(written).strip().lower().replace(",", "")
        try:
            amount = float(text[:-1].strip() + _MULTIPLES[text[-1]] if text[-1:] in _MULTIPLES else text)
        except ValueError:
            amount = math.nan
        if not 0 <= amount < math.inf:
            raise self._section.error(
                f"each key of schedule must be an amount, such as 0, 5000, 900e9 or 900B, got {written!r}."
            )
        return amount

    def _for_each(self, key: str, values: Any, default: float | None = None) -> dict[str, Any]:
        """Without a `default`, a mapping must have every source."""
        if isinstance(values, dict):
            values = self._in_order(key, {str(name): value for name, value in values.items()}, default)
        if not isinstance(values, list) or len(values) != self._count:
            raise self._section.error(
                f"{key} must have one number for each of the {self._count} sources, got {values!r}."
            )
        return {name: values[place] for place, name in self._kept.items()}

    def _in_order(self, key: str, values: dict[str, Any], default: float | None) -> list[Any]:
        if self._names is None:
            raise self._section.error(
                f"{key} goes by names, but the sources have none. Set source_names, or in input_cfg each source's "
                "source_name, or else give a list."
            )
        for name in values:
            if name not in self._names:
                raise self._section.error(
                    f"{key} names {name!r}, which is no source. {arguments.nearest(name, self._names)}"
                )
        if default is None and (missing := [name for name in self._names if name not in values]):
            raise self._section.error(f"{key} has no weight for {missing[0]!r}. Give it one, which may be 0.")
        return [values.get(name, default) for name in self._names]
