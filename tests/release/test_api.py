"""The public interface. Each list in fixtures/api holds for ever, so a later one cannot hide a removal.

Run this file as a script to add what is new to `unreleased.txt`. At a release, that list takes the version's name.
"""

import ast
import hashlib
import importlib.util
import inspect
import typing

import pytest
from helpers import ROOT

import tarred_datasets as td
from tarred_datasets.cli import main

LISTS = ROOT / "tests/fixtures/api"
NEEDS = {"lightning": ("DataModule", "ResumeCallback", "attach_to_nemo"), "transformers": ("attach_to_trainer",)}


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


def interface():
    for name in sorted(filter(is_importable, td._HOMES)):
        value = getattr(td, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
        else:
            yield name + signature(value)
            yield from (f"{name}.{member}" for member in (members(value) if inspect.isclass(value) else ()))
    for name, command in sorted(main.commands.items()):
        yield f"tarred {name} {' '.join(spelling for parameter in command.params for spelling in parameter.opts)}"


def is_importable(line):
    return all(importlib.util.find_spec(package) for package, names in NEEDS.items() if line.startswith(names))


def listed():
    return [line for path in sorted(LISTS.glob("*.txt")) for line in path.read_text().splitlines()]


def name_of(line):
    return " ".join(line.split()[:2]) if line.startswith("tarred ") else line.partition("(")[0].partition(":")[0]


def parameters(line):
    """Those that may be given by position, in order; the default of each, or None; and whether it takes any keyword."""
    found = ast.parse(f"def function{line[line.index('(') :]}: ...").body[0].args
    defaults = [None] * (len(found.args) - len(found.defaults)) + found.defaults + found.kw_defaults
    named = zip(found.args + found.kwonlyargs, defaults, strict=True)
    return [own.arg for own in found.args], {own.arg: value and ast.unparse(value) for own, value in named}, found.kwarg


def honours(today, promised):
    """Whether every use that the promised line allowed still works, and means the same."""
    if "(" not in promised:
        return "(" not in today and set(promised.replace(",", "").split()) <= set(today.replace(",", "").split())
    if "(" not in today:
        return False
    order, defaults, any_keyword = parameters(today)
    old_order, old_defaults, old_any_keyword = parameters(promised)
    return (
        order[: len(old_order)] == old_order
        and all(name in defaults and old in (None, defaults[name]) for name, old in old_defaults.items())
        and all(default is not None for name, default in defaults.items() if name not in old_defaults)
        and bool(any_keyword or not old_any_keyword)
    )


def test_every_name_argument_and_flag_that_was_ever_listed_still_works():
    today = {name_of(line): line for line in interface()}
    promised = filter(is_importable, listed())
    assert [line for line in promised if name_of(line) not in today or not honours(today[name_of(line)], line)] == []


def test_nothing_is_public_without_being_listed():
    assert sorted(set(interface()) - set(listed())) == []


@pytest.mark.parametrize(("release", "digest"), [("0.1.0", "b16a2089b77ff490"), ("0.2.0", "7412c1cafa143a89")])
def test_a_released_list_is_as_it_was_released(release, digest):
    assert hashlib.sha256((LISTS / f"{release}.txt").read_bytes()).hexdigest()[:16] == digest


@pytest.mark.parametrize(
    ("today", "promised", "expected"),
    [
        ("f(a, b=1, c=2, *, d=3)", "f(a, b=1)", True),
        ("f(a=0, b=1)", "f(a, *, b=1)", True),
        ("f(a)", "f(a, b=1)", False),
        ("f(a, b=2)", "f(a, b=1)", False),
        ("f(a, b)", "f(a)", False),
        ("f(b, a)", "f(a, b)", False),
        ("f(a, *, b=1)", "f(a, b=1)", False),
        ("f(a)", "f(a, **options)", False),
        ("A.f()", "A.f", False),
        ("tarred get dataset -o --new", "tarred get dataset -o", True),
        ("tarred get dataset", "tarred get dataset -o", False),
        ("E: TarredError", "E: TarredError, ValueError", False),
    ],
)
def test_a_break_is_told_from_an_addition(today, promised, expected):
    assert honours(today, promised) is expected


if __name__ == "__main__":
    known = set(listed())
    with open(LISTS / "unreleased.txt", "a") as unreleased:
        unreleased.writelines(f"{line}\n" for line in interface() if line not in known)
