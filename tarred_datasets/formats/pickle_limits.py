"""Keeps a small pickle from taking much memory, time or stack, whatever names it is allowed."""

import pickle
import pickletools
import re
from collections.abc import Callable
from typing import Any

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


def screen(data: bytes, at: int) -> bytes:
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


def has_few_tuples(opcodes: bytes) -> bool:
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


class WeighingUnpickler(pickle._Unpickler):
    """Python's slow unpickler, whose steps can be watched. It refuses tuples that are too deep or too heavy to hash."""

    dispatch = pickle._Unpickler.dispatch | {code: _weighed(code) for code in _TUPLES}
