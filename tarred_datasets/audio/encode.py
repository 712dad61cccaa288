"""Samples to a file, whose bytes depend on nothing else."""

import io
import math
from typing import Any

import numpy as np
import soundfile

from tarred_datasets import arguments
from tarred_datasets.audio.decoders.ogg.pages import with_serial
from tarred_datasets.engine.deferred import Array

_LOSSY = {"ogg": ("OGG", "VORBIS"), "opus": ("OGG", "OPUS"), "mp3": ("MP3", "MPEG_LAYER_III")}
_PIECE = 1 << 16  # The Vorbis encoder puts a whole write on the stack.


def as_codec(name: str) -> str:
    """The extension for a codec, by libsndfile's name for it."""
    name = {"vorbis": "ogg", "sph": "nist"}.get(name := str(name).lower().lstrip("."), name)
    formats = {own.lower() for own in soundfile.available_formats() if soundfile.check_format(own, "PCM_16")}
    return arguments.one_of("force_codec", name, sorted(formats - {"raw", "sd2"} | _LOSSY.keys()))


def encode(samples: Array, rate: int, codec: str, bits: int = 16) -> bytes:
    """`bits` is 16, 24 or, for WAV in floats, 32. A `ValueError` says what the codec cannot hold."""
    container, subtype = _LOSSY.get(codec) or (codec.upper(), {16: "PCM_16", 24: "PCM_24", 32: "FLOAT"}[bits])
    if subtype.startswith("PCM"):
        scale = 2 ** (bits - 1)
        rounded = np.clip(np.rint(samples * np.float32(scale)), -scale, scale - 1)
        samples = rounded.astype(np.int16) if bits == 16 else rounded.astype(np.int32) << 8
    try:
        data = written(samples, rate, container, subtype)
    except soundfile.LibsndfileError as error:
        channels = math.prod(samples.shape[1:])
        raise ValueError(f"{codec} cannot hold {channels} channel(s) at {rate} Hz ({error.error_string})") from None
    if container == "OGG":
        return with_serial(data, 1)  # libsndfile draws one at random.
    if subtype == "FLOAT" and (peak := data.find(b"PEAK", 0, 128)) > 0:
        return b"".join([data[: peak + 12], bytes(4), memoryview(data)[peak + 16 :]])  # The time of writing.
    return data


def written(samples: Array, rate: int, container: str, subtype: str, **options: Any) -> bytes:
    """The file just as libsndfile writes it. `options` are those of `soundfile.SoundFile`."""
    file, channels = io.BytesIO(), math.prod(samples.shape[1:])
    with soundfile.SoundFile(file, "w", rate, channels, subtype, format=container, **options) as sound:
        for start in range(0, len(samples), _PIECE):
            sound.write(samples[start : start + _PIECE])
    return file.getvalue()
