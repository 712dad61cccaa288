"""FLAC, through the kernel where it is mono of up to 16 bits, and otherwise through dr_flac."""

import numpy as np
from miniaudio import ffi, lib

from tarred_datasets.audio import kernel
from tarred_datasets.audio.decoders.base import Recording
from tarred_datasets.audio.decoders.flac.header import Flac, bare_start, parse
from tarred_datasets.audio.decoders.flac.seeking import Blocks
from tarred_datasets.engine.deferred import Array, Deferred
from tarred_datasets.errors import DecodeError
from tarred_datasets.storage.member import Member

_MOST_PER_BYTE = 64  # Only silence packs tighter.
_PIECE = 1 << 16
_CHECKED_WHOLE = 1 << 20  # Bytes: about a minute of speech.
_SMALL_PART = 4  # A quarter of the file, or less.


def open(member: Member, head: bytes) -> Recording | None:
    flac = parse(member, head)
    return flac and FlacRecording(member, flac)


class FlacRecording(Recording):
    __slots__ = ("_flac", "_member", "channels", "frames", "rate")
    frames: int

    def __init__(self, member: Member, flac: Flac) -> None:
        self._member, self._flac = member, flac
        self.rate, self.channels = flac.rate, flac.channels
        self.frames = flac.frames or Blocks(member, flac).frames

    @property
    def decoder(self) -> str:
        return f"FLAC by {'the kernel' if kernel.variant() and _is_covered(self._flac) else 'dr_flac'}"

    def read(self, first: int, count: int) -> Deferred:
        member, flac = self._member, self._flac
        if not first and (count == self.frames or self.frames - count < flac.least_block):
            clip = FlacSamples(member, flac, flac.start, member.size, self.frames, 0, count)
        else:
            low, high = Blocks(member, flac).around(first, count)
            if not member.is_fetched and member.size > max(_CHECKED_WHOLE, _SMALL_PART * (high.at - low.at)):
                member = member.unchecked()  # Each block has a CRC, which spares reading minutes for a few seconds.
            clip = FlacSamples(member, flac, low.at, high.at, high.position - low.position, first - low.position, count)
        if count * flac.channels > _MOST_PER_BYTE * clip.size:
            # A batch is sized by the claim, so one that is hard to believe is tested first, keeping no samples.
            clip.write_without_kernel(np.empty((0, flac.channels), np.float32))
        return clip


class FlacSamples(kernel.KernelClip):
    """`count` frames, after `skip`, of the `total` that the whole stream or a run of its blocks must have.

    All of those are decoded. dr_flac passes over a damaged block in silence, and only the total gives it away.
    """

    __slots__ = ("_flac", "_skip", "_total")

    def __init__(self, member: Member, flac: Flac, start: int, stop: int, total: int, skip: int, count: int) -> None:
        self.member, self.start, self.size = member, start, stop - start
        self.shape = (count,) if flac.channels == 1 else (count, flac.channels)
        self.work = (kernel.FLAC, count, flac.bits, flac.rate, skip, total) if _is_covered(flac) else None
        self._flac, self._total, self._skip = flac, total, skip

    def write_without_kernel(self, out: Array) -> None:
        member, blocks = self.member, self.member.read(self.start, self.size)
        if self.start == self._flac.start:
            whole = Blocks(Member.of_bytes(blocks, str(member)), self._flac._replace(start=0))
            whole.check_end()
            blocks = blocks[whole.start :]
        found = _decode(bare_start(self._flac) + blocks, self._skip, out, self._total + 1, member)
        if found > self._total:
            raise DecodeError(
                f"{member} holds more than the frames that its FLAC headers state, as when files are joined. "
                "Split it, or encode it again."
            )
        if found < self._total:
            raise DecodeError(
                f"{member} gives {found} of the {self._total} frames that its FLAC headers state for bytes "
                f"{self.start} to {self.start + self.size}. The clip is damaged or cut; replace it. "
                "If it was cut on purpose, encode it again, so that its header is right."
            )


def _is_covered(flac: Flac) -> bool:
    return flac.channels == 1 and flac.bits <= 16


def _decode(stream: bytes, skip: int, out: Array, most: int, member: Member) -> int:
    """Fill `out` with what follows `skip` frames. Return the frames of the whole stream, counted up to `most`."""
    decoder = lib.ma_dr_flac_open_memory(stream, len(stream), ffi.NULL)
    if not decoder:
        raise DecodeError(f"{member} has damaged FLAC metadata. Replace the clip.")

    def read(into: Array) -> int:
        return int(lib.ma_dr_flac_read_pcm_frames_f32(decoder, len(into), ffi.from_buffer("float[]", into)))

    def pass_over(frames: int) -> int:
        scratch, done = np.empty((min(frames, _PIECE), *out.shape[1:]), np.float32), 0
        while done < frames and (count := read(scratch[: frames - done])):
            done += count
        return done

    try:
        return pass_over(skip) + read(out) + pass_over(most - skip - len(out))
    finally:
        lib.ma_dr_flac_close(decoder)
