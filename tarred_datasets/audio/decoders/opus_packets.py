"""How long an Opus packet lasts (RFC 6716, 3.1), whatever container it is in."""

TICKS_PER_SECOND = 48000

# A packet's first byte holds a configuration in its top five bits, and in the low two a code for its count of frames.
_FRAME_TICKS = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4
TICKS_BY_FIRST_BYTE = [_FRAME_TICKS[byte >> 3] * (1, 2, 2, 0)[byte & 3] for byte in range(256)]
"""0 where the second byte holds the count."""


def packet_ticks(packet: bytes) -> int:
    """0 if it states no frames."""
    if ticks := TICKS_BY_FIRST_BYTE[packet[0]]:
        return ticks
    return _FRAME_TICKS[packet[0] >> 3] * (packet[1] & 0x3F) if len(packet) > 1 else 0
