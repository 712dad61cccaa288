"""Every kind of tag and padding, at either end of every common format, leaves the samples as they are."""

import struct

import numpy as np
import pytest
from helpers import RATE, encode, noise

import tarred_datasets as td
from tarred_datasets.audio.decode import decode
from tarred_datasets.engine.deferred import realise
from tarred_datasets.storage.member import Member


def id3(size, footer=False):
    fields = bytes([4 if footer else 3, 0, 0x10 * footer, *(size >> shift & 0x7F for shift in (21, 14, 7, 0))])
    return b"ID3" + fields + b"TIT2".ljust(size, b"\1") + (b"3DI" + fields) * footer


def ape(size, header):
    item = struct.pack("<II", size, 0) + b"Title\0" + b"v" * size
    framing = [b"APETAGEX" + struct.pack("<4I8x", 2000, len(item) + 32, 1, flags << 29) for flags in (5, 4 * header)]
    return framing[0] * header + item + framing[1]


ID3V1 = b"TAG" + b"title".ljust(125, b"\0")
BEFORE = {
    "two ID3": id3(50) + id3(60, footer=True),
    "padded ID3": id3(50) + bytes(100),
    "APE": ape(20, header=True),
    "zeros": bytes(64),
}
AFTER = {
    "extended ID3v1": b"TAG+".ljust(227) + ID3V1,
    "long ID3": id3(3000, footer=True),
    "long APE": ape(3000, header=True),
    "bare APE": ape(20, header=False),
    "bare APE that starts with a zero": ape(256, header=False) + ID3V1,
    "Lyrics3": b"LYRICSBEGININD0000210000021LYRICS200" + ID3V1,
}
CLIP = noise(RATE) / 2
WAV = encode(CLIP)
FILES = {
    "WAV": WAV,
    "WAV from a pipe": WAV[:4] + b"\xff" * 4 + WAV[8:40] + b"\xff" * 4 + WAV[44:],
    "AIFF": encode(CLIP, format="AIFF"),
    "FLAC": encode(CLIP, format="FLAC"),
    "Vorbis": encode(CLIP, format="OGG", subtype="VORBIS"),
    "MP3": encode(CLIP, format="MP3", subtype="MPEG_LAYER_III"),
}


def samples(data, offset=0):
    return realise(decode(Member.of_bytes(data, "clip"), offset)[0], np.float32)


@pytest.mark.parametrize("tag", [*BEFORE, *AFTER])
@pytest.mark.parametrize("name", FILES)
def test_a_tag_changes_no_sample(name, tag):
    tagged = BEFORE.get(tag, b"") + FILES[name] + AFTER.get(tag, b"")
    expected = samples(FILES[name])
    assert len(expected) == RATE
    assert np.array_equal(samples(tagged), expected)
    assert np.array_equal(samples(tagged, 0.5), expected[RATE // 2 :])


@pytest.mark.parametrize("tag", BEFORE)
@pytest.mark.parametrize("name", [name for name in FILES if "pipe" not in name])
def test_a_cut_is_seen_behind_tags(name, tag):
    with pytest.raises(td.DecodeError):
        samples(BEFORE[tag] + FILES[name][:-40])


@pytest.mark.parametrize("tag", AFTER)
def test_tags_do_not_hide_a_joined_file(tag):
    with pytest.raises(td.DecodeError, match="joined"):
        samples(WAV + WAV + AFTER[tag])
