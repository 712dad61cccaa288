"""Reading a member or a file that holds tokens. Positions count from its first token."""

from functools import cached_property

import numpy as np
from zlib_ng.zlib_ng import crc32

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.catalogs.tokens.part_table import DTYPES, NONE, PartFacts
from tarred_datasets.engine.deferred import Array
from tarred_datasets.errors import DecodeError, ShardError
from tarred_datasets.formats import by_extension
from tarred_datasets.formats.npy import narrowest, read_npy
from tarred_datasets.formats.tokens.arrays import HEAD, tokens_in
from tarred_datasets.formats.tokens.decoding import checksum_of, decode, plain_content
from tarred_datasets.formats.tokens.megatron import MegatronIndex
from tarred_datasets.formats.tokens.options import TokenOptions
from tarred_datasets.formats.tokens.shortcuts import Shortcut, can_follow
from tarred_datasets.formats.tokens.values import DocumentId, TokenDocuments
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member, Span

_FIRST_SCAN, _MOST_SCAN = 1 << 12, 1 << 22  # Tokens that are searched at once for a separator.


def opened(span: Span, files: OpenFiles) -> Member:
    return Member(files, span.file, span.name, span.start, span.size, span.crc)


class TokenPart:
    """Tokens that lie in one piece. They are one document, or the rows of a matrix."""

    def __init__(self, span: Span, facts: PartFacts) -> None:
        self.span = span
        self.facts = facts
        self._dtype = DTYPES[facts.dtype]
        self._is_head_in_doubt = span.crc is not None and span.file.origin is not None

    def read(self, start: int, stop: int, files: OpenFiles) -> Array:
        member, size = opened(self.span, files), self._dtype.itemsize
        if self._is_head_in_doubt:
            self._confirm_head(member)
        return tokens_in(member.read(self.facts.offset + start * size, (stop - start) * size), self._dtype, member)

    def mask(self, start: int, stop: int, files: OpenFiles) -> Array | None:
        return None

    def overlapping(self, start: int, stop: int, files: OpenFiles) -> tuple[int | None, Ints]:
        """The number of the document with token `start`, if known, and the borders from it to the one with the last."""
        width = self.facts.width or self.facts.tokens
        return start // width, np.arange(start // width, ceil_div(stop, width) + 1) * width

    def starting(self, start: int, stop: int, files: OpenFiles) -> Ints:
        """The borders of the documents that start in the range. An empty document repeats one."""
        borders = self.overlapping(start, stop, files)[1]
        return borders[np.searchsorted(borders, start) :]

    def id_of(self, document: int, files: OpenFiles) -> DocumentId:
        return None

    def _confirm_head(self, member: Member) -> None:
        """It was fetched unchecked when it was indexed, since a check takes the whole member."""
        if crc32(member.read(0, HEAD)) != self.facts.checksum:
            raise ShardError(f"The header of {member} arrived damaged when it was indexed. Run `tarred cache --clear`.")
        self._is_head_in_doubt = False


class SeparatedPart(TokenPart):
    """A vector whose documents end with `eos_id`. They are found by reading it, so their numbers are not known."""

    def __init__(self, span: Span, facts: PartFacts, eos_id: int) -> None:
        super().__init__(span, facts)
        self._eos_id = eos_id

    def overlapping(self, start: int, stop: int, files: OpenFiles) -> tuple[int | None, Ints]:
        first = self._border_before(start, files)
        inner = self._borders_after(start, stop - 1, files)
        return None if first else 0, np.concatenate([[first], inner, [self._border_after(stop - 1, files)]])

    def starting(self, start: int, stop: int, files: OpenFiles) -> Ints:
        starts = self._borders_after(max(start - 1, 0), stop - 1, files)
        if start == 0:
            starts = np.concatenate([[0], starts])
        return np.append(starts, self._border_after(stop - 1, files)) if len(starts) else starts

    def _borders_after(self, start: int, stop: int, files: OpenFiles) -> Ints:
        """The position after each separator in the range."""
        found = [np.zeros(0, np.int64)]
        for at in range(start, stop, _MOST_SCAN):
            found.append(at + 1 + np.flatnonzero(self.read(at, min(at + _MOST_SCAN, stop), files) == self._eos_id))
        return np.concatenate(found)

    def _border_before(self, token: int, files: OpenFiles) -> int:
        step = _FIRST_SCAN
        while token > 0:
            if len(found := self._borders_after(max(token - step, 0), token, files)):
                return int(found[-1])
            token, step = token - step, min(2 * step, _MOST_SCAN)
        return 0

    def _border_after(self, token: int, files: OpenFiles) -> int:
        step, end = _FIRST_SCAN, self.facts.tokens
        while token < end:
            if len(found := self._borders_after(token, min(token + step, end), files)):
                return int(found[0])
            token, step = token + step, min(2 * step, _MOST_SCAN)
        return end


class MegatronPart(TokenPart):
    def __init__(self, span: Span, facts: PartFacts, index: Span) -> None:
        super().__init__(span, facts)
        self._index = index

    def overlapping(self, start: int, stop: int, files: OpenFiles) -> tuple[int | None, Ints]:
        return MegatronIndex(opened(self._index, files), self.span.size).overlapping(start, stop)


class PackedPart(TokenPart):
    """A chunk of our own packs, with the members beside it that have its borders, and may have a mask and IDs."""

    def __init__(self, span: Span, facts: PartFacts, borders: Span, mask: Span | None, ids: Span | None) -> None:
        super().__init__(span, facts)
        self._borders_span, self._mask_span, self._ids_span = borders, mask, ids
        self._borders: Ints | None = None
        self._bits: Array | None = None
        self._ids: list[DocumentId] | None = None

    def overlapping(self, start: int, stop: int, files: OpenFiles) -> tuple[int | None, Ints]:
        return _overlapping(self._all_borders(files), start, stop)

    def mask(self, start: int, stop: int, files: OpenFiles) -> Array | None:
        if self._mask_span is None:
            return None
        if self._bits is None:
            bits = read_npy(opened(self._mask_span, files))
            if bits.dtype != np.uint8 or len(bits) != ceil_div(self.facts.tokens, 8):
                raise self._misfit("mask", files)
            self._bits = bits
        bools = np.unpackbits(self._bits[start // 8 : ceil_div(stop, 8)]).view(bool)
        return bools[start % 8 :][: stop - start]

    def id_of(self, document: int, files: OpenFiles) -> DocumentId:
        if self._ids_span is None:
            return None
        if self._ids is None:
            ids = by_extension.decode("json", opened(self._ids_span, files))
            if not isinstance(ids, list) or len(ids) != len(self._all_borders(files)) - 1:
                raise self._misfit("IDs", files)
            self._ids = ids
        return self._ids[document]

    def _all_borders(self, files: OpenFiles) -> Ints:
        if self._borders is None:
            borders = read_npy(opened(self._borders_span, files)).astype(np.int64)
            if len(borders) < 2 or borders[0] or borders[-1] != self.facts.tokens or (np.diff(borders) < 0).any():
                raise self._misfit("borders", files)
            self._borders = borders
        return self._borders

    def _misfit(self, what: str, files: OpenFiles) -> DecodeError:
        return DecodeError(f"{opened(self.span, files)} does not fit its {what}. Pack the text again.")


class DecodedPart(TokenPart):
    """It is decoded when first needed, and then kept. Tokens that lie in one piece are read without that."""

    def __init__(self, span: Span, facts: PartFacts, lengths: Ints, places: Ints, options: TokenOptions) -> None:
        super().__init__(span, facts)
        self._is_head_in_doubt = False
        self._lengths, self._places = lengths, places
        self._options = options
        self._documents: TokenDocuments | None = None

    def read(self, start: int, stop: int, files: OpenFiles) -> Array:
        if self.facts.offset != NONE:
            return super().read(start, stop, files)
        return (self._documents or self._decoded(files, in_full=bool(self.facts.masked))).tokens[start:stop]

    def mask(self, start: int, stop: int, files: OpenFiles) -> Array | None:
        mask = (self._documents or self._decoded(files, in_full=True)).mask if self.facts.masked else None
        return None if mask is None else mask[start:stop]

    def overlapping(self, start: int, stop: int, files: OpenFiles) -> tuple[int | None, Ints]:
        return _overlapping(self._borders, start, stop)

    def id_of(self, document: int, files: OpenFiles) -> DocumentId:
        if not self.facts.has_ids:
            return None
        ids = (self._documents and self._documents.ids) or self._decoded(files, in_full=True).ids
        return ids[document] if ids else None

    @cached_property
    def _borders(self) -> Ints:
        return np.concatenate([[0], np.cumsum(self._lengths)])

    def _decoded(self, files: OpenFiles, in_full: bool) -> TokenDocuments:
        """A shortcut gives the tokens alone, without a mask or IDs."""
        member = opened(self.span, files)
        content = plain_content(member)
        if in_full or not can_follow(self.facts.source):
            tokens, _, mask, ids = decode(member, content, self._options)
        else:
            shortcut = Shortcut(self.facts.source, self._places.tolist())
            tokens, mask, ids = shortcut.follow(content, self._lengths, self._dtype), None, None
        tokens = narrowest(tokens)
        if checksum_of(tokens, mask) != self.facts.checksum:
            raise ShardError(f"{member} no longer gives the tokens that it gave when it was indexed. Restore it.")
        self._documents = TokenDocuments(tokens, self._lengths, mask, ids)
        return self._documents


def _overlapping(borders: Ints, start: int, stop: int) -> tuple[int, Ints]:
    first = int(np.searchsorted(borders, start, "right")) - 1
    return first, borders[first : np.searchsorted(borders, stop) + 1]
