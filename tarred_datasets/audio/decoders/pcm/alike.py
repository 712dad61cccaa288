"""A batch of mono WAV clips whose headers differ only in their sizes, as those of one corpus do.

Opening a short clip by itself costs half as much as reading it. Here one is opened, and the rest compared with it.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import repeat

from tarred_datasets.audio import kernel
from tarred_datasets.audio.decoders.base import HEAD, MAX_RATE, MAX_VALUES
from tarred_datasets.audio.decoders.pcm.wav import WavSamples, kernel_coding
from tarred_datasets.audio.decoders.pcm.wav_header import Wav, parse
from tarred_datasets.engine.deferred import Array, Stack
from tarred_datasets.errors import DecodeError
from tarred_datasets.storage.member import MARGIN
from tarred_datasets.storage.member_columns import MemberColumns


class AlikeWavs(Stack):
    """The first `lengths` frames of each member. `wav` describes one of them."""

    def __init__(self, members: MemberColumns, wav: Wav, lengths: list[int]) -> None:
        self._members, self._wav, self.lengths = members, wav, lengths

    def __getitem__(self, at: int) -> WavSamples:
        return WavSamples(self._members[at], self._wav, 0, self.lengths[at])

    def write(self, batch: Array, padding: float) -> None:
        descriptors = self._members.descriptors()
        if descriptors is None or not kernel.fills(batch):
            return self[0].write_batch(list(self), batch, padding)
        kernel.fill_rows(self, tuple(self._jobs(descriptors)), batch, padding)

    def _jobs(self, descriptors: list[int]) -> Iterator[kernel.Job]:
        members, coding, width = self._members, kernel_coding(self._wav), self._wav.encoding[1]
        used = [frames * width for frames in self.lengths]
        extents = zip(descriptors, members.starts, members.sizes, members.crcs, repeat(self._wav.start), used)
        return zip(extents, [(coding, frames, 0, 0, 0, 0) for frames in self.lengths], strict=True)


def open_alike(members: MemberColumns, durations: Sequence[float], rate: int) -> AlikeWavs | None:
    """What `decode` gives for each member and duration, if all are mono at `rate` and are wanted nearly whole."""
    first = members[0]
    head = first.peek(0, HEAD)
    try:
        wav = parse(first, head) if head.startswith(b"RIFF") else None
    except DecodeError:  # `decode` has the better message.
        return None
    if wav is None or (wav.channels, wav.rate) != (1, rate) or rate > MAX_RATE or wav.start > len(head):
        return None
    start, width = wav.start, wav.encoding[1]
    sizes = [size - start for size in members.sizes]
    if max(sizes) > MAX_VALUES or not _have_header(members, head[:start], sizes):
        return None
    lengths = []
    for size, duration in zip(sizes, durations, strict=True):
        frames = size // width
        length = int(duration * rate) if 0 < duration * rate < frames else frames
        if not length or size - length * width > MARGIN:
            return None
        lengths.append(length)
    return AlikeWavs(members, wav, lengths)


def _have_header(members: MemberColumns, header: bytes, sizes: list[int]) -> bool:
    """Whether each starts so, and states these bytes of samples. What passes so much is sound, though unchecked."""
    heads = members.heads(len(header))
    if heads is None or len(joined := b"".join(heads)) < len(heads) * len(header):
        return False
    # The size after "RIFF" is often wrong, and nothing depends on it.
    found = struct.iter_unpack(f"<4s4x{len(header) - 12}sI", joined)
    return list(found) == list(zip(repeat(b"RIFF"), repeat(header[8:-4]), sizes))
