"""The docstrings stand alone in `help()`, and the reference is made from them.

They are read from the source, so that names which need an extra are checked without it.
"""

import ast
import functools
import re
import textwrap

import pytest
from helpers import ROOT

import tarred_datasets as td

PACKAGE = ROOT / "tarred_datasets"
EXAMPLE = re.compile(r"^ *```python\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
EVERY_NAME = pytest.mark.parametrize("name", sorted(td._HOMES))


@functools.cache
def parsed(module):
    return ast.parse((PACKAGE / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8"))


def definition(module, name):
    """The module and the node that define what `module` calls `name`, or None if it is not ours."""
    for node in parsed(module).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return module, node
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tarred_datasets."):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return definition(node.module.removeprefix("tarred_datasets."), alias.name)
    return None


def lineage(module, node):
    """A class and then its bases, as far as they are ours."""
    yield node
    for base in getattr(node, "bases", []):
        if isinstance(base, ast.Name) and (found := definition(module, base.id)):
            yield from lineage(*found)


def public(name):
    return definition(td._HOMES[name], name)


def methods(name):
    """The definitions of each method and property of a public class, the nearest first."""
    found = {}
    for node in lineage(*public(name)):
        for member in node.body if isinstance(node, ast.ClassDef) else []:
            if isinstance(member, ast.FunctionDef):
                found.setdefault(member.name, []).append(member)
    return found


def documented(name):
    """The name and its public members, each with its docstring, which may be inherited, and its function."""
    _, node = public(name)
    members = methods(name)
    yield name, ast.get_docstring(node), members.get("__init__", [node])[0]
    for member, definitions in members.items():
        if not member.startswith("_"):
            yield f"{name}.{member}", next(filter(None, map(ast.get_docstring, definitions)), None), definitions[0]


def arguments(function):
    if not isinstance(function, ast.FunctionDef):
        return set()
    own = function.args
    every = [*own.posonlyargs, *own.args, own.vararg, *own.kwonlyargs, own.kwarg]
    return {argument.arg for argument in every if argument} - {"self", "cls"}


def described(docstring):
    sections = re.findall(r"^(?:Keyword )?Args:\n((?: .*\n?|\n)*)", docstring or "", re.MULTILINE)
    return set(re.findall(r"^    \**(\w+)(?: \(.*?\))?:\s", "".join(sections), re.MULTILINE))


def described_elsewhere(docstring):
    """The arguments of the classes that are named under `**options` or after "are those of", and so on from there."""
    pointers = re.findall(r"^    \*\*\w*options: .*(?:\n        .*)*|are\s+those\s+of\s+`.*?`", docstring, re.MULTILINE)
    others = [ast.get_docstring(public(name)[1]) for name in re.findall(r"`td\.(\w+)`", " ".join(pointers))]
    return {argument for other in others for argument in described(other) | described_elsewhere(other)} - {"options"}


def shared():
    return described(ast.get_docstring(public("TarredDataset")[1]))


@EVERY_NAME
def test_every_public_name_and_method_has_a_docstring(name):
    assert [title for title, docstring, _ in documented(name) if not docstring] == []


@EVERY_NAME
def test_every_argument_is_described(name):
    missing = []
    for title, docstring, function in documented(name):
        elsewhere = described_elsewhere(docstring or "")
        if "td.TarredDataset" in (docstring or ""):
            elsewhere |= shared() - {"options"}
        missing += [f"{title}: {own}" for own in sorted(arguments(function) - described(docstring) - elsewhere)]
    assert missing == []


def test_the_options_that_all_datasets_share_are_described_on_their_base():
    _, options = definition("engine.catalog_dataset", "Options")
    assert {key.target.id for key in options.body if isinstance(key, ast.AnnAssign)} - shared() == set()


@EVERY_NAME
def test_there_is_an_example_and_every_example_compiles(name):
    assert EXAMPLE.search(ast.get_docstring(public(name)[1]) or "")
    for title, docstring, _ in documented(name):
        for example in EXAMPLE.findall(docstring or ""):
            compile(textwrap.dedent(example), title, "exec")


def test_the_package_has_an_example_that_compiles():
    (example,) = EXAMPLE.findall(td.__doc__)
    assert compile(textwrap.dedent(example), td.__name__, "exec")


def test_the_package_points_to_no_page_that_the_wheel_lacks():
    pointer = re.compile(r"\bdocs/[\w-]+\.md")
    assert [path.name for path in PACKAGE.rglob("*.py") if pointer.search(path.read_text(encoding="utf-8"))] == []
