"""Token files that are decoded whole: pickles, files of `torch.save`, JSON, and whatever is compressed."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from tarred_datasets.errors import DecodeError
from tarred_datasets.formats import by_extension, signatures
from tarred_datasets.formats.npy import read_array
from tarred_datasets.formats.text_files import decode_text, stream_lines
from tarred_datasets.formats.tokens import names
from tarred_datasets.formats.tokens.arrays import HEAD, describe_array, tokens_in
from tarred_datasets.formats.tokens.options import TokenOptions
from tarred_datasets.formats.tokens.pickled import unpickle_tokens
from tarred_datasets.formats.tokens.values import TokenDocuments, documents_of, documents_of_records
from tarred_datasets.storage.fetch.compression import Undecodable, codec_of, plain
from tarred_datasets.storage.member import MOST_READ, Member

_NPY_OF_OBJECTS = re.compile(rb"\x93NUMPY.{4,6}\{'descr': '\|O'[^\n]*\n", re.DOTALL)  # A pickle follows.
_LARGE_JSON = 16 << 20
_VALUE_START = re.compile(r"[^\s\ufeff]")  # `cat` leaves each part's byte-order mark in place.


def is_compressed(head: bytes) -> bool:
    """gzip's mark alone is the token 35615 as uint16, so its method and flags have to fit too."""
    codec = codec_of(head)
    return head[2:3] == b"\x08" and head[3:4] < b"\x20" if codec == "gzip" else bool(codec)


def is_decoded_whole(head: bytes) -> bool:
    """Whether a file that is named as an array is something else: pickles and tensors are often saved as `.bin`."""
    is_pickle = signatures.binary_kind(head) in (signatures.PICKLE, signatures.TORCH) or _NPY_OF_OBJECTS.match(head)
    return bool(is_pickle) or is_compressed(head)


def check_first_line(member: Member, options: TokenOptions) -> None:
    """Raise if a large file of JSON lines starts with something other than tokens, before all of it is read."""
    if member.size < _LARGE_JSON or names.suffix_of(member.name or member.file.location) not in names.JSONS:
        return
    try:
        line = next(stream_lines(member), "")
        value = json.loads(line)
    except (ValueError, RecursionError):  # It is not in lines, or decoding it will say what is wrong.
        return
    documents_of(value, member, len(line), options)


def decode(member: Member, data: bytes, options: TokenOptions) -> TokenDocuments:
    """The documents in a member's `plain_content`, with their tokens in the type that the file has."""
    suffix = names.suffix_of(member.name or member.file.location)
    kind = signatures.binary_kind(data[:HEAD])
    content = member.holding(data)
    if kind == signatures.TORCH or (suffix in names.TENSORS and not kind):
        value = by_extension.decode("pt", content, options.trust_pickle)
    elif kind == signatures.PICKLE or (suffix in names.PICKLES and not kind):
        value = unpickle_tokens(content, options.trust_pickle)
    elif suffix in names.JSONS and not kind:
        return _from_json(decode_text(data, member, DecodeError), member, suffix in names.JSON_LINES, options)
    elif ragged := _NPY_OF_OBJECTS.match(data):
        value = unpickle_tokens(member.holding(data[ragged.end() :]), options.trust_pickle)
    elif array := describe_array(content, data[:HEAD], options.dtype):
        value = tokens_in(content.read(array.offset, array.tokens * array.dtype.itemsize), array.dtype, member)
        value = value.reshape(-1, array.width) if array.width else value
    else:
        value = read_array(content)
    return documents_of(value, member, len(data), options)


def plain_content(member: Member) -> bytes:
    data = member.read()
    if not is_compressed(data):
        return data
    pieces, size = [], 0
    try:
        for piece in plain(iter([data]), str(member)):
            pieces.append(piece)
            size += len(piece)
            if size > MOST_READ:
                raise DecodeError(f"{member} decompresses to more than {MOST_READ >> 30} GiB. Split it.")
    except Undecodable as error:
        raise DecodeError(str(error)) from None
    return b"".join(pieces)


def checksum_of(narrow_tokens: NDArray[Any], mask: NDArray[np.bool_] | None) -> int:
    """Unlike one of the file, it depends on neither a pickle's protocol nor the time in a gzip header."""
    checksum = crc32(narrow_tokens.astype(narrow_tokens.dtype.newbyteorder("<"), copy=False))
    return checksum if mask is None else crc32(np.packbits(mask), checksum)


def _from_json(text: str, member: Member, has_lines: bool, options: TokenOptions) -> TokenDocuments:
    """A `.json` may have a value on each line too, and a `.jsonl` may have been indented."""
    values = _json_values(text, member)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and not (has_lines and _is_one_document(first[0])):
        return documents_of(first[0], member, len(text), options)
    return documents_of_records(itertools.chain(first, values), member, len(text), options)


def _is_one_document(value: Any) -> bool:
    return not (isinstance(value, list) and value and isinstance(value[0], dict))


def _json_values(text: str, member: Member) -> Iterator[Any]:
    decoder, at = json.JSONDecoder(), 0
    while found := _VALUE_START.search(text, at):
        try:
            value, at = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            raise DecodeError(f"{member} is not sound JSON ({error!s:.200}). Write it again.") from None
        yield value
