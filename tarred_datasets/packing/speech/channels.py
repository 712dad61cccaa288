"""Some channels of a file as a file of their own, since NeMo's layout has no place to choose them."""

import numpy as np

from tarred_datasets.audio.decode import decode, probe
from tarred_datasets.audio.encode import encode
from tarred_datasets.engine.deferred import realise
from tarred_datasets.errors import DecodeError, ManifestError
from tarred_datasets.packing.speech.conversion import bits_of, format_of
from tarred_datasets.storage.member import Member

_MOST_IN_FLAC = 8


def only_channels(member: Member, wanted: tuple[int, ...]) -> tuple[bytes, str] | None:
    """A lossless file and its extension, or None if the member has just those channels."""
    count = probe(member).channels
    if lacking := [channel for channel in wanted if channel not in range(count)]:
        raise ManifestError(f"{member} has {count} channel(s), counted from 0, and so no {lacking[0]!r}. Correct it.")
    if wanted == tuple(range(count)):
        return None
    clip, rate = decode(member)
    samples = realise(clip, np.float32)
    samples = samples.reshape(len(samples), -1)[:, wanted[0] if len(wanted) == 1 else list(wanted)]
    extension = "wav" if format_of(member) == "wav" or len(wanted) > _MOST_IN_FLAC else "flac"
    try:
        return encode(np.ascontiguousarray(samples), rate, extension, bits_of(member)), extension
    except ValueError as error:
        raise DecodeError(f"The channels of {member} cannot be stored: {error}. Convert the file.") from None
