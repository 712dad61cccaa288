"""The public interface. Programs depend on every line of fixtures/api.txt, so lines may only be added or extended.

Run this file as a script to write it anew.
"""

import importlib.util
import inspect
import typing

from helpers import ROOT

import tarred_datasets as td
from tarred_datasets.cli import main

LISTED = ROOT / "tests/fixtures/api.txt"


def signature(function):
    shown = []
    for parameter in inspect.signature(function).parameters.values():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            keys = typing.get_args(parameter.annotation)[0].__annotations__
            shown += [inspect.Parameter(key, parameter.KEYWORD_ONLY, default=...) for key in sorted(keys)]
        elif parameter.name != "self":
            default = (
                parameter.default.__name__
                if callable(parameter.default) and parameter.default is not parameter.empty
                else parameter.default
            )
            shown.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def members(kind):
    ours = (base for base in kind.__mro__ if base.__module__.startswith("tarred_datasets"))
    for name in sorted({name for base in ours for name in vars(base) if not name.startswith("_")}):
        yield name + (signature(value) if inspect.isroutine(value := getattr(kind, name)) and callable(value) else "")


def interface(names):
    for name in sorted(names):
        value = getattr(td, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
        else:
            yield name + signature(value)
            yield from (f"{name}.{member}" for member in (members(value) if inspect.isclass(value) else ()))
    for name, command in sorted(main.commands.items()):
        yield f"tarred {name} {' '.join(spelling for parameter in command.params for spelling in parameter.opts)}"


def test_the_public_names_signatures_and_flags_are_the_listed_ones():
    names = td._HOMES if importlib.util.find_spec("lightning") else td.__all__
    absent = tuple(td._HOMES.keys() - set(names))
    assert list(interface(names)) == [line for line in LISTED.read_text().splitlines() if not line.startswith(absent)]


if __name__ == "__main__":
    LISTED.write_text("".join(f"{line}\n" for line in interface(td._HOMES)))
