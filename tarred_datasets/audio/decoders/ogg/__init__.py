"""Opus, Vorbis and FLAC in Ogg."""

from collections.abc import Sequence

import numpy as np

from tarred_datasets.audio.decoders.base import Recording, not_finite
from tarred_datasets.audio.decoders.ogg.links import Link, Part, count_links, survey
from tarred_datasets.audio.decoders.ogg.pages import MAGIC, Pages
from tarred_datasets.audio.decoders.ogg.stream import Stream
from tarred_datasets.audio.decoders.tags import after_leading_tags
from tarred_datasets.engine.deferred import Array, Deferred
from tarred_datasets.errors import DecodeError
from tarred_datasets.storage.member import Member


def open(member: Member, head: bytes) -> Recording | None:
    if start := after_leading_tags(member, head):
        head = member.peek(start, len(MAGIC))
    return OggRecording(member) if head.startswith(MAGIC) else None


class OggRecording(Recording):
    """One with a fault has no known length, and gives only parts that end before the fault."""

    def __init__(self, member: Member) -> None:
        self._links: Sequence[Link]
        self._member = member
        self._pages = Pages(member)
        stream = Stream(self._pages, 0)
        self._codec = stream.codec
        self.rate, self.channels = stream.codec.rate, stream.codec.channels
        sought = survey(stream)
        self._links, self._fault = ([sought], sought.fault) if sought else self._counted(stream)
        self.frames = None if self._fault else _length(self._links)

    @property
    def decoder(self) -> str:
        return self._codec.decoder

    def read(self, first: int, count: int) -> Deferred:
        if self._fault and first + count >= _length(self._links):
            raise self._fault
        parts = []
        start = 0
        for link in self._links:
            low, high = max(first - start, 0), min(first + count - start, link.frames)
            if low < high:
                part = link.part(low, high - low)
                if part is None:
                    self._count_after_all()
                    return self.read(first, count)
                parts.append(part)
            start += link.frames
        return OggSamples(parts, (count,) if self.channels == 1 else (count, self.channels))

    def _counted(self, stream: Stream) -> tuple[Sequence[Link], DecodeError | None]:
        """The links up to the first fault, and that."""
        links: list[Link] = []
        try:
            for link in count_links(stream):
                if (link.codec.rate, link.codec.channels) != (self.rate, self.channels):
                    return links, DecodeError(
                        f"{self._member} changes from {self.channels} channel(s) at {self.rate} Hz to "
                        f"{link.codec.channels} at {link.codec.rate} Hz after {_length(links) / self.rate:g} s. "
                        "Split the clip there, or convert it."
                    )
                links.append(link)
        except DecodeError as fault:
            return links, fault
        return links, None

    def _count_after_all(self) -> None:
        stated = _length(self._links)
        self._links, self._fault = self._counted(Stream(self._pages, 0))
        if not self._fault and (frames := _length(self._links)) != stated:
            raise DecodeError(
                f"{self._member} holds {frames} frames, and its timestamps state {stated}. "
                "Replace the clip, or encode it again with `ffmpeg -af aresample=async=1`."
            )


def _length(links: Sequence[Link]) -> int:
    return sum(link.frames for link in links)


class OggSamples(Deferred):
    """Packets that have been read and checked, and are yet to be decoded."""

    __slots__ = ("_parts", "shape")

    def __init__(self, parts: list[Part], shape: tuple[int, ...]) -> None:
        self._parts = parts
        self.shape = shape

    def write(self, out: Array) -> None:
        at = 0
        for codec, packets, skip, frames in self._parts:
            piece = out[at : at + frames]
            codec.decode(packets, skip, piece)
            if not np.isfinite(piece).all():
                raise not_finite(codec.member)
            at += frames
