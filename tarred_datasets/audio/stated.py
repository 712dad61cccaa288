"""What the header of a clip shows, for the checks that do not decode it all."""

import contextlib
import math
from typing import NamedTuple

from tarred_datasets.audio.decode import Probe, decode, open_recording, peek_header, probe
from tarred_datasets.audio.decoders.base import HEAD
from tarred_datasets.audio.decoders.pcm import extent, headers
from tarred_datasets.errors import DecodeError, NoFrames
from tarred_datasets.storage.member import Member

TOLERANCE = 0.1
"""By so many seconds a clip may differ from its stated duration, for rounding and an encoder's padding."""


class Stated(NamedTuple):
    """`probe` is None where the header gives no length. With a `fault`, some part of the file cannot be read."""

    member: Member
    probe: Probe | None
    fault: DecodeError | None = None

    @classmethod
    def of(cls, member: Member) -> "Stated":
        head = member.peek(0, HEAD)
        header = headers.parse(member, head)
        if header is None:
            return cls(member, peek_header(member, head))
        samples = extent.measure(member, header)
        return cls(member, probe(member), None if samples.is_sound else samples.fault(member))

    def tried(self) -> "Stated":
        """Where the header gives no length, open the clip, and decode its first frame if that gives none either."""
        if self.probe:
            return self
        try:
            with contextlib.closing(open_recording(self.member)) as recording:
                if recording.frames or (recording.frames is None and len(recording.read(0, 1))):
                    return self
        except DecodeError as error:
            return self._replace(fault=error)
        return self._replace(fault=NoFrames(f"{self.member} has no frames."))

    def check(self, offset: float, duration: float) -> None:
        """Raise if the header shows that this part cannot be read. In doubt it is tried, so that loading agrees."""
        if self.fault or (self.probe and is_empty(self.probe, offset, duration)):
            decode(self.member, offset, duration)


def is_empty(clip: Probe, offset: float, duration: float) -> bool:
    """Whether a part of a clip has no frame. An `offset` or `duration` of 0 or NaN is none."""
    return offset * clip.rate >= clip.frames or 0 < duration * clip.rate < 1


def confirm_duration(member: Member, seconds: float) -> None:
    """Raise if reading just so many seconds of a clip, which nobody has measured, would lose more than `TOLERANCE`."""
    with contextlib.closing(open_recording(member)) as recording:
        last = math.ceil((seconds + TOLERANCE) * recording.rate)
        is_longer = len(recording.read(last, 1)) > 0 if recording.frames is None else recording.frames > last
    if is_longer:
        raise DecodeError(
            f"{member} is {probe(member).seconds:g} s long, but its duration is stated as {seconds:g} s. Correct that, "
            'or leave such clips out with on_error="skip".'
        )
