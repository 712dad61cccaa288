"""An unpickler that builds only plain containers and numeric arrays.

No name in a pickle is ever imported or called, not even NumPy's: its own state setters can be made to build object
arrays over raw bytes. Each allowed name stands for a function here that checks its arguments.
"""

import collections
import contextlib
import io
import math
import pickle
import pickletools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tarred_datasets.errors import DecodeError
from tarred_datasets.storage.member import Member

_NUMERIC = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")
_PLAIN = frozenset((int, float, bool, str, bytes, bytearray, type(None)))
_TRUST = "If you trust its source, pass trust_pickle=True."


def unpickle(member: Member, trust: bool = False) -> Any:
    data = member.read()
    with reporting(member, "pickle"):
        return pickle.loads(data) if trust else resolve(read(data)[0])


def read(
    data: bytes,
    start: int = 0,
    names: Mapping[tuple[str, str], object] | None = None,
    persistent_load: Callable[[Any], object] | None = None,
) -> tuple[Any, int]:
    """The pickle at `start`, still to be resolved, and where it ends. `names` are further globals that it may use."""
    file = io.BytesIO(data)
    file.seek(start)
    kind = _Restricted if _has_few_tuples(_screen(data, start)) else _Weighing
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
    except Exception as error:  # A damaged pickle fails in any way at all.
        raise DecodeError(f"{member} is not a sound {kind} ({type(error).__name__}: {error}). Pack it again.") from None


_TUPLES = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
_REFERENCES = pickle.GET + pickle.BINGET + pickle.LONG_BINGET + pickle.DUP
_FEW_TUPLES = 64
_FEW_REFERENCES = 20
_DEEPEST = 100


def _opcodes(size: int) -> bytes:
    """The opcodes whose argument has so many bytes, or one of pickletools' negative codes."""
    return b"".join(
        op.code.encode("latin1")
        for op in pickletools.opcodes
        if (op.arg.n if op.arg else 0) == size and op.code not in ".cpr\x95"
    )


_LENGTH_BYTES = {code: width for size, width in ((-2, 1), (-3, 4), (-4, 4), (-5, 8)) for code in _opcodes(size)}


def _run_without(left_out: bytes) -> re.Pattern[bytes]:
    """Matches a run of opcodes that claim nothing: of fixed size, those that end with a line, and short strings."""
    fixed = (b"[%s].{%d}" % (re.escape(_opcodes(size).translate(None, left_out)), size) for size in (0, 1, 2, 4, 8))
    short = b"|".join(b"\\x%02x.{%d}" % (size, size) for size in range(32))
    lines = rb"c[^\n]*\n[^\n]*\n|[FILPSVg][^\n]*\n|p\d{1,3}\n"
    pattern = b"(?:%s|[%s](?:%s)|%s)*+" % (b"|".join(fixed), re.escape(_opcodes(-2)), short, lines)
    return re.compile(pattern, re.DOTALL)


_HARMLESS, _WITHOUT_TUPLES = _run_without(b""), _run_without(_TUPLES)
_TEXT_PUT = re.compile(rb"p(\d{1,18})\n")


def _screen(data: bytes, at: int) -> bytes:
    """The unpickler allocates whatever a length or a memo index claims, so those are checked first.

    Return the opcodes that claim nothing, with their arguments.
    """
    end = len(data)
    runs = []
    while run := _HARMLESS.match(data, at, end):
        runs.append(run[0])
        if (at := run.end()) == end < len(data):
            end = len(data)
        elif data[at] == pickle.STOP[0]:
            break
        else:
            at, end = _past_claim(data, at, end)
    return b"".join(runs)


def _has_few_tuples(opcodes: bytes) -> bool:
    """Hashing a deep tuple overflows the stack, and each reference to an earlier one can double the time it takes."""
    # Arguments are counted along with opcodes, which is quick and errs on the safe side, unless they are many.
    tuples, references = (len(opcodes) - len(opcodes.translate(None, codes)) for codes in (_TUPLES, _REFERENCES))
    return (tuples <= _FEW_TUPLES and references <= _FEW_REFERENCES) or bool(_WITHOUT_TUPLES.fullmatch(opcodes))


def _past_claim(data: bytes, at: int, end: int) -> tuple[int, int]:
    """Where the next opcode is, and where its frame ends. Across that end, the unpickler would lose step with us."""
    if put := _TEXT_PUT.match(data, at, end):
        if int(put[1]) > len(data):
            raise ValueError(f"byte {at} claims a length or memo index of {int(put[1])}")
        return put.end(), end
    code = data[at : at + 1]
    width = 4 if code == pickle.LONG_BINPUT else 8 if code == pickle.FRAME else _LENGTH_BYTES.get(code[0])
    if width is None:
        raise ValueError(f"byte {at} is no opcode of protocols 0 to 5")
    start = at + 1 + width
    claimed = int.from_bytes(data[at + 1 : start], "little")
    following = start if code == pickle.LONG_BINPUT else start + claimed  # A memo index has no bytes after it.
    if claimed > len(data) or following > end or (code == pickle.FRAME and end < len(data)):
        raise ValueError(f"byte {at} claims a length or memo index of {claimed}")
    return (start, following) if code == pickle.FRAME else (following, end)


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


def _weighed(code: int) -> Callable[[Any], None]:
    def load(self: Any) -> None:
        pickle._Unpickler.dispatch[code](self)
        built = self.stack[-1]
        known = vars(self).setdefault("weights", {})
        inner = [known.get(id(item), (0, 1, item)) for item in built]
        depth = 1 + max((own[0] for own in inner), default=0)
        weight = 1 + sum(own[1] for own in inner)
        if depth > _DEEPEST or weight > len(built) + (1 << 20):
            raise ValueError("its tuples are nested past all measure")
        known[id(built)] = depth, weight, built

    return load


class _Weighing(_Names, pickle._Unpickler):
    """Python's slow unpickler, whose steps can be watched."""

    dispatch = pickle._Unpickler.dispatch | {code: _weighed(code) for code in _TUPLES}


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
