"""Uncompressed WAV, which needs no decoder: find the samples, and scale them into place."""

from typing import Any

import numpy as np

from tarred_datasets.audio import kernel
from tarred_datasets.audio.decoders.base import Recording, not_finite
from tarred_datasets.audio.decoders.pcm.wav_header import FLOAT, PCM, Wav, parse, past_held
from tarred_datasets.engine.deferred import Array, Deferred
from tarred_datasets.storage.member import Member

_PIECE = 1 << 16  # Values converted at a time: both passes over them then stay in the CPU's cache.

# (format, bytes per value) -> (the kernel's coding, type of the values, factor that brings them into [-1, 1))
_ENCODINGS: dict[tuple[int, int], tuple[int, np.dtype[Any], np.float32 | None]] = {
    (PCM, 1): (kernel.U8, np.dtype("u1"), np.float32(2**-7)),
    (PCM, 2): (kernel.S16, np.dtype("<i2"), np.float32(2**-15)),
    (PCM, 3): (kernel.S24, np.dtype("<i4"), np.float32(2**-31)),
    (PCM, 4): (kernel.S32, np.dtype("<i4"), np.float32(2**-31)),
    (FLOAT, 4): (kernel.F32, np.dtype("<f4"), None),
    (FLOAT, 8): (kernel.F64, np.dtype("<f8"), None),
}


def open(member: Member, head: bytes) -> Recording | None:
    wav = parse(member, head)
    return wav and WavRecording(member, wav)


def kernel_coding(wav: Wav) -> int:
    return _ENCODINGS[wav.encoding][0]


class WavRecording(Recording):
    __slots__ = ("_member", "_wav", "channels", "frames", "rate")

    def __init__(self, member: Member, wav: Wav) -> None:
        self._member, self._wav = member, wav
        self.rate, self.channels, self.frames, _, _, _ = wav

    @property
    def decoder(self) -> str:
        return f"WAV by {'the kernel' if kernel.variant() else 'NumPy'}"

    def read(self, first: int, count: int) -> Deferred:
        if first + count > self._wav.held:
            raise past_held(self._member, self._wav)
        return WavSamples(self._member, self._wav, first, count)


class WavSamples(kernel.KernelClip):
    __slots__ = ("_encoding",)

    def __init__(self, member: Member, wav: Wav, first: int, frames: int) -> None:
        _, channels, _, start, encoding, _ = wav
        self.member = member
        self.start = start + first * channels * encoding[1]
        self.size = frames * channels * encoding[1]
        self.shape = (frames,) if channels == 1 else (frames, channels)
        self.work = kernel_coding(wav), frames * channels, 0, 0, 0, 0
        self._encoding = encoding

    def write_without_kernel(self, out: Array) -> None:
        _, dtype, scale = _ENCODINGS[self._encoding]
        width = self._encoding[1]
        flat = out if out.ndim == 1 else out.reshape(-1)
        for number, raw in enumerate(self.member.borrow_pieces(self.start, self.size, _PIECE * width)):
            piece = flat[number * _PIECE : (number + 1) * _PIECE]
            if width == 3:
                wide = np.zeros((len(piece), 4), np.uint8)
                wide[:, 1:] = raw.reshape(-1, 3)
                raw = wide.reshape(-1)
            if scale is None:
                with np.errstate(over="ignore", invalid="ignore"):  # What float32 cannot hold is reported below.
                    piece[:] = raw.view(dtype)
                continue
            # A cast and then a product in place beat NumPy's mixed-type product, which goes through a buffer.
            piece[:] = raw.view(dtype)
            if width == 1:
                piece -= 128
            piece *= scale
        if scale is None and not np.isfinite(flat).all():
            raise not_finite(self.member)
