"""Text from a file or a member, in any compression that shards may have, and in UTF-8, UTF-16 or UTF-32."""

import codecs
import io
import itertools
import json
from collections.abc import Iterator
from functools import partial

from tarred_datasets.errors import ManifestError, ShardError, TarredError
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.fetch.compression import PiecesAsFile, Undecodable, plain
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member

MOST_LINE_BYTES = 64 << 20

_PIECE = 1 << 20
_BUFFER = 1 << 16
_NEWLINE_SAMPLE = 1 << 16


def read_text(source: File | str, storage: Storage | None = None, error: type[TarredError] = ManifestError) -> str:
    """A whole file, with its line ends as they are. Any fault is raised as `error`.

    `source` is a file that a storage has found, a local path, or a URL if `storage` is given. It is never a pattern
    or a command, so it may come from a data file.
    """
    return decode_text(b"".join(_plain_pieces(source, storage, error)), _name(source), error)


def read_utf8(source: File | str, storage: Storage | None = None, error: type[TarredError] = ManifestError) -> bytes:
    """Like `read_text`, for parsers of bytes. Bytes that are not UTF-8 stay, so that a bad line can fail alone."""
    return b"".join(_utf8_pieces(source, storage, error))


def utf8_blocks(file: File, size: int) -> Iterator[bytes]:
    """`read_utf8` in blocks of about that size, which end with a line feed."""
    held = bytearray()
    for piece in _utf8_pieces(file, None, ManifestError):
        held += piece
        if len(held) >= size and (end := held.rfind(b"\n", len(held) - len(piece)) + 1):
            yield bytes(memoryview(held)[:end])
            held = held[end:]
    if held:
        yield bytes(held)


def universal_lines(file: File) -> Iterator[str]:
    """The lines of `read_text`, one at a time and with a line feed for any line end."""
    pieces = _plain_pieces(file, None, ManifestError)
    yield from _lines(next(pieces, b""), pieces, file.location, newline=None)


def decode_text(data: bytes, name: object, error: type[TarredError] = ManifestError) -> str:
    """The text of bytes that are at hand and not compressed. `name` says in a message where they are from."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as fault:
        raise error(_not_text(name, 0, fault)) from None


def stream_lines(member: Member, lines_before: int = 0) -> Iterator[str]:
    """Each line without its end, holding no more than a line and a piece of the file.

    Only a line feed ends a line (or a carriage return, in a file without any), so parallel files stay in step.
    """
    done = lines_before
    try:
        pieces = plain(member.pieces(), str(member), limited=False)
        head = next(pieces, b"")
        newline = _newline_of(head[:_NEWLINE_SAMPLE].decode(json.detect_encoding(head), "ignore"))
        for line in _lines(head, pieces, member, newline, lines_before, longest=MOST_LINE_BYTES + 2):
            done += 1
            if len(line) > MOST_LINE_BYTES:
                raise ManifestError(f"{member}, line {done} is longer than {MOST_LINE_BYTES >> 20} MiB. Split it.")
            yield line.rstrip("\r\n")
    except Undecodable as fault:
        raise ManifestError(f"{member} cannot be read past line {done}: {fault}") from None


def _lines(
    head: bytes,
    rest: Iterator[bytes],
    name: object,
    newline: str | None,
    done: int = 0,
    longest: int = -1,
    error: type[TarredError] = ManifestError,
) -> Iterator[str]:
    """`newline` is as for `open`, and `done` lines came before. A line of over `longest` characters comes in parts."""
    stream = io.BufferedReader(PiecesAsFile(itertools.chain([head], rest)), _BUFFER)
    with io.TextIOWrapper(stream, json.detect_encoding(head), newline=newline) as text:
        try:
            while line := text.readline(longest):
                yield line.removeprefix("\ufeff")  # `cat` leaves each part's byte-order mark in place.
                done += 1
        except UnicodeDecodeError as fault:
            raise error(_not_text(name, done, fault)) from None


def _utf8_pieces(source: File | str, storage: Storage | None, error: type[TarredError]) -> Iterator[bytes]:
    pieces = _plain_pieces(source, storage, error)
    head = next(pieces, b"")
    if json.detect_encoding(head).startswith("utf-8"):
        return itertools.chain([head.removeprefix(codecs.BOM_UTF8)], pieces)
    return map(str.encode, _lines(head, pieces, _name(source), newline="", error=error))


def _plain_pieces(source: File | str, storage: Storage | None, error: type[TarredError]) -> Iterator[bytes]:
    try:
        yield from plain(_pieces(source, storage), _name(source))
    except ShardError as fault:
        raise error(str(fault)) from None
    except (OSError, ValueError) as fault:
        raise error(f"{_name(source)} cannot be read: {urls.shown(fault)}. Check the path.") from None


def _pieces(source: File | str, storage: Storage | None) -> Iterator[bytes]:
    if isinstance(source, File):
        with OpenFiles() as files:
            yield from Member.whole(source, files).pieces()
    elif storage is not None and urls.is_url(source):
        yield from storage.client(source).stream(source, None)
    else:
        with open(source, "rb") as file:
            yield from iter(partial(file.read, _PIECE), b"")


def _name(source: File | str) -> str:
    return source.location if isinstance(source, File) else urls.shown(source)


def _newline_of(text: str) -> str:
    return "\r" if "\r" in text and "\n" not in text else "\n"


def _not_text(name: object, done: int, fault: UnicodeDecodeError) -> str:
    """`done` lines ended before the bytes that the decoder was given."""
    before = fault.object[: fault.start].decode(fault.encoding, "ignore")
    line = done + before.count(_newline_of(before)) + 1
    return f"{name}, line {line} is not {fault.encoding.upper()}. Save the file as UTF-8."
