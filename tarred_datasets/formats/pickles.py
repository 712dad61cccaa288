"""An unpickler that builds only plain containers and numeric arrays.

No name in a pickle is ever imported or called, not even NumPy's: its own state setters can be made to build object
arrays over raw bytes. Each allowed name stands for a function here that checks its arguments.
"""

import collections
import contextlib
import io
import math
import pickle
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tarred_datasets.errors import DecodeError
from tarred_datasets.formats.pickle_limits import WeighingUnpickler, has_few_tuples, screen
from tarred_datasets.storage.member import Member

_NUMERIC = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")
_PLAIN = frozenset((int, float, bool, str, bytes, bytearray, type(None)))
_PADDING = re.compile(rb"[\0\s]*+")
_TRUST = "If you trust its source, pass trust_pickle=True."


def unpickle(member: Member, trust: bool = False) -> Any:
    """The member's first value, as `pickle.loads` gives it."""
    data = member.read()
    with reporting(member, "pickle"):
        value, end = _value_at(data, 0, trust)
    if not _PADDING.fullmatch(data, end):
        warn_of_rest(member, "pickle")
    return value


def values(data: bytes, trust: bool, names: Mapping[tuple[str, str], object]) -> Iterator[Any]:
    """The value of each pickle in a row."""
    at = 0
    while at < len(data):
        value, at = _value_at(data, at, trust, names)
        yield value


def warn_of_rest(member: Member, kind: str) -> None:
    """It names only the file, so that Python shows it once for each tar."""
    warnings.warn(
        f"In {member.file.location}, a member goes on after its first {kind}, and the rest is not read. Store one in "
        "each member.",
        stacklevel=1,
    )


def _value_at(
    data: bytes, start: int, trust: bool, names: Mapping[tuple[str, str], object] | None = None
) -> tuple[Any, int]:
    """The finished value, and where its pickle ends."""
    if not trust:
        value, end = read(data, start, names)
        return resolve(value), end
    file = io.BufferedReader(io.BytesIO(data))  # Unless it can peek, the unpickler makes a call for every opcode.
    file.seek(start)
    return _Trusting(file).load(), file.tell()


def read(
    data: bytes,
    start: int = 0,
    names: Mapping[tuple[str, str], object] | None = None,
    persistent_load: Callable[[Any], object] | None = None,
) -> tuple[Any, int]:
    """The pickle at `start`, still to be resolved, and where it ends. `names` are further globals that it may use."""
    file = io.BytesIO(data)
    file.seek(start)
    kind = _Restricted if has_few_tuples(screen(data, start)) else _Weighing
    unpickler = kind(file, encoding="latin1")
    unpickler.names, unpickler.refer = names or {}, persistent_load
    return unpickler.load(), file.tell()


def resolve(value: Any) -> Any:
    """Build what `read` has left for later."""
    return _resolve(value, {})


@contextlib.contextmanager
def reporting(member: Member, kind: str) -> Iterator[None]:
    try:
        yield
    except Forbidden as error:
        raise DecodeError(f"{member} is refused: it holds {error}, and nothing was run. {_TRUST}") from None
    except _NotImportable as error:
        raise DecodeError(f"{member} needs {error}. Install or define it, or save only plain data.") from None
    except Exception as error:  # A damaged pickle fails in any way at all.
        raise DecodeError(
            f"{member} is not a sound {kind} ({type(error).__name__}: {error}). It may be damaged or cut; copy or save "
            "it again."
        ) from None


class _NotImportable(Exception):
    pass


class _Trusting(pickle.Unpickler):
    def find_class(self, module: str, name: str, /) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            raise _NotImportable(f"{module}.{name}, which cannot be imported ({error})") from None


class Forbidden(Exception):
    """What a pickle holds that is not built without trust."""


class Name:
    """An allowed global. Having no attributes to set, it cannot be changed by a pickle."""

    __slots__ = ("_build",)

    def __init__(self, build: Any) -> None:
        self._build = build

    def __call__(self, *args: Any) -> Any:
        return self._build(*args)

    def __setstate__(self, state: object) -> None:
        raise Forbidden("a change to a function")


class Postponed:
    """A call that is made when the pickle has ended, which thus cannot touch the result."""

    __slots__ = ("arguments", "build")

    def __init__(self, build: Callable[..., Any], *arguments: Any) -> None:
        self.build = build
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        raise Forbidden("a change to a finished object")


class Ordered(dict[Any, Any]):
    """Stands for an OrderedDict. That of a module's state has the versions of its layers as an attribute."""

    versions: Any = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if list(state) != ["_metadata"]:
            raise Forbidden("an OrderedDict with attributes")
        self.versions = state["_metadata"]


class Wrapped(dict[Any, Any]):
    """Stands for an object that keeps a dict as its `data`, and becomes that dict. Any other state is dropped."""

    __slots__ = ()

    def __setstate__(self, state: object) -> None:
        if type(state) is dict:
            self.update(state["data"])


class _Objects:
    """Stands for NumPy's type of objects. An array of them is never built: it becomes a list."""

    __slots__ = ()

    def __setstate__(self, state: object) -> None:
        pass


def type_or_objects(code: object, *flags: object) -> object:
    """In place of `numpy.dtype`, for a reader that takes ragged arrays."""
    return _Objects() if code in ("O4", "O8") else _Type(code, *flags)


class _Type:
    __slots__ = ("dtype",)

    def __init__(self, code: object, align: object = False, copy: object = False) -> None:
        if not isinstance(code, str) or not _NUMERIC.fullmatch(code):
            raise Forbidden(f"an array of type {code!r:.40}, which is not numeric")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """An array whose content is still to come."""

    __slots__ = ("array",)

    def __init__(self, *_: object) -> None:
        self.array: Any = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, kind, fortran, data = state[-4:]
        if type(kind) is not _Objects:
            self.array = _from_buffer(data, kind, shape, "F" if fortran else "C").array
        else:
            self.array = _nested(data, shape)


def _nested(objects: list[Any], shape: tuple[int, ...]) -> Any:
    """What `tolist` gives for an array of objects. Ragged rows that happen to be equally long make a matrix."""
    if len(shape) > 2:
        raise Forbidden("an array of objects with over two axes")
    if type(objects) is not list or math.prod(map(int, shape)) != len(objects) or min(shape, default=0) < 0:
        raise ValueError("an array's shape does not match its data")
    if len(shape) < 2:
        return objects if shape else objects[0]
    rows = [objects[at : at + shape[1]] for at in range(0, len(objects), shape[1] or 1)]
    objects.clear()  # Or else a small pickle could have one list copied any number of times.
    return rows


def _from_buffer(data: Any, kind: _Type, shape: Any, order: Any, axes: Any = None) -> _Array:
    built = _Array()
    flat = np.frombuffer(_latin1(data) if isinstance(data, str) else data, kind.dtype)
    if math.prod(map(int, shape)) != len(flat):
        raise ValueError("an array's shape does not match its data")
    built.array = flat.reshape(shape).transpose(axes) if order == "K" else flat.reshape(shape, order=order)
    return built


def _latin1(text: str = "", encoding: str = "latin1") -> bytes:
    if encoding not in ("latin1", "latin-1"):
        raise Forbidden(f"text in the codec {encoding!r:.40}")
    return text.encode("latin1")


_NUMPY = {
    "_reconstruct": _Array,
    "_frombuffer": _from_buffer,
    "scalar": lambda kind, data: _from_buffer(data, kind, (), "C").array.item(),
}
_BUILTINS = {
    "set": set,
    "frozenset": frozenset,
    "bytes": _latin1,
    "bytearray": lambda data=b"": bytearray(memoryview(data)),
}
_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _Type,
    ("numpy", "ndarray"): None,  # It is only ever an argument.
    ("_codecs", "encode"): _latin1,
    ("collections", "OrderedDict"): dict,
    **{
        (f"numpy.{core}.{module}", name): build
        for name, build in _NUMPY.items()
        for core in ("core", "_core")
        for module in ("multiarray", "numeric")
    },
    **{(module, name): build for name, build in _BUILTINS.items() for module in ("builtins", "__builtin__")},
}


class _Names:
    names: Mapping[tuple[str, str], object]
    refer: Callable[[Any], object] | None

    def persistent_load(self, reference: Any, /) -> object:
        if self.refer is None:
            raise Forbidden("a reference to data outside it")
        return self.refer(reference)

    def find_class(self, module: str, name: str, /) -> object:
        if (module, name) in self.names:
            return self.names[module, name]
        if (module, name) not in _ALLOWED:
            raise Forbidden(f"{f'{module}.{name}'!r:.80}")
        return Name(_ALLOWED[module, name])


class _Restricted(_Names, pickle.Unpickler):
    pass


class _Weighing(_Names, WeighingUnpickler):
    pass


def _resolve(value: Any, done: dict[int, Any]) -> Any:
    """Put the arrays in their places. A container that is referred to twice is walked once."""
    kind = type(value)
    if kind is _Array:
        return value.array if type(value.array) is np.ndarray else _resolve(value.array, done)
    if kind in _PLAIN:
        return value
    if id(value) not in done:
        if kind is dict or kind is Wrapped:
            done[id(value)] = {_resolve(key, done): _resolve(item, done) for key, item in value.items()}
        elif kind is Ordered:
            ordered = collections.OrderedDict(
                (_resolve(key, done), _resolve(item, done)) for key, item in value.items()
            )
            if value.versions is not None:
                vars(ordered)["_metadata"] = _resolve(value.versions, done)
            done[id(value)] = ordered
        elif kind is Postponed:
            done[id(value)] = value.build(*(_resolve(argument, done) for argument in value.arguments))
        elif kind in (list, tuple, set, frozenset):
            plain = _PLAIN.issuperset(map(type, value))
            done[id(value)] = value if plain else kind(_resolve(item, done) for item in value)
        else:
            raise Forbidden("a class or a function")
    return done[id(value)]
