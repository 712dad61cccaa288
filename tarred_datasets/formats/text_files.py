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
from tarred_datasets.storage.fetch.compression import Undecodable, plain
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member

MOST_LINE_BYTES = 64 << 20

_PIECE = 1 << 20
_NEWLINE_SAMPLE = 1 << 16


def read_text(source: File | str, storage: Storage | None = None, error: type[TarredError] = ManifestError) -> str:
    """A whole file, with its line ends as they are. Any fault is raised as `error`.

    `source` is a file that a storage has found, a local path, or a URL if `storage` is given. It is never a pattern
    or a command, so it may come from a data file.
    """
    return decode_text(_content(source, storage, error), _name(source), error)


def read_utf8(source: File | str, storage: Storage | None = None, error: type[TarredError] = ManifestError) -> bytes:
    """Like `read_text`, for parsers of bytes. Bytes that are not UTF-8 stay, so that a bad line can fail alone."""
    return _as_utf8(_content(source, storage, error), _name(source), error)


def utf8_blocks(file: File, size: int) -> Iterator[bytes]:
    """`read_utf8` in blocks of about that size, which end with a line feed. Other encodings come in one block."""
    held, is_first = bytearray(), True
    for piece in _plain_pieces(file, None, ManifestError):
        held += piece
        is_cut = len(held) >= size and (not is_first or json.detect_encoding(held).startswith("utf-8"))
        if is_cut and (end := held.rfind(b"\n", -len(piece)) + 1):
            block = bytes(memoryview(held)[:end])
            yield block.removeprefix(codecs.BOM_UTF8) if is_first else block
            held, is_first = held[end:], False
    if held:
        yield _as_utf8(bytes(held), file.location, ManifestError) if is_first else bytes(held)


def universal_lines(file: File) -> Iterator[str]:
    """The lines of `read_text`, with a line feed for any line end, from one block of the file at a time."""
    done = 0
    for block in utf8_blocks(file, _PIECE):
        try:
            lines = io.StringIO(block.decode(), newline=None).readlines()
        except UnicodeDecodeError as fault:
            before = _text_before(fault)
            raise ManifestError(_not_text(file.location, done + before.count(_newline_of(before)) + 1, fault)) from None
        done += len(lines)
        yield from lines


def decode_text(data: bytes, name: object, error: type[TarredError] = ManifestError) -> str:
    """The text of bytes that are at hand and not compressed. `name` says in a message where they are from."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as fault:
        before = _text_before(fault)
        raise error(_not_text(name, before.count(_newline_of(before)) + 1, fault)) from None


def stream_lines(member: Member, lines_before: int = 0) -> Iterator[str]:
    """Each line without its end, holding no more than a line and a piece of the file.

    Only a line feed ends a line (or a carriage return, in a file without any), so parallel files stay in step.
    """
    done, newline = lines_before, "\n"
    unended: list[str] = []
    try:
        pieces = plain(member.pieces(), str(member), limited=False)
        head = next(pieces, b"")
        encoding = json.detect_encoding(head)
        newline = _newline_of(head[:_NEWLINE_SAMPLE].decode(encoding, "ignore"))
        for text in codecs.iterdecode(itertools.chain([head], pieces), encoding):
            first, *others = text.split(newline)
            unended.append(first)
            if sum(map(len, unended)) > MOST_LINE_BYTES:
                raise ManifestError(f"{member}, line {done + 1} is longer than {MOST_LINE_BYTES >> 20} MiB. Split it.")
            if others:
                lines = ["".join(unended), *others[:-1]]
                unended = others[-1:]
                done += len(lines)
                yield from map(_trimmed, lines)
    except UnicodeDecodeError as fault:
        raise ManifestError(_not_text(member, done + _text_before(fault).count(newline) + 1, fault)) from None
    except Undecodable as fault:
        raise ManifestError(f"{member} cannot be read past line {done}: {fault}") from None
    if last := "".join(unended):
        yield _trimmed(last)


def _as_utf8(data: bytes, name: str, error: type[TarredError]) -> bytes:
    if json.detect_encoding(data).startswith("utf-8"):
        return data.removeprefix(codecs.BOM_UTF8)
    return decode_text(data, name, error).encode()


def _content(source: File | str, storage: Storage | None, error: type[TarredError]) -> bytes:
    return b"".join(_plain_pieces(source, storage, error))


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


def _trimmed(line: str) -> str:
    return line.removeprefix("\ufeff").rstrip("\r\n")  # `cat` leaves each part's byte-order mark in place.


def _text_before(fault: UnicodeDecodeError) -> str:
    return fault.object[: fault.start].decode(fault.encoding, "ignore")


def _not_text(name: object, line: int, fault: UnicodeDecodeError) -> str:
    return f"{name}, line {line} is not {fault.encoding.upper()}. Save the file as UTF-8."
