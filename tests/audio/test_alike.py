"""A batch of WAV clips with one header is read as columns. It must equal its clips read one by one."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import LABELS, RATE, assert_same, encode, noise, one_shard, write_lines, write_tar

import tarred_datasets as td
from tarred_datasets.audio import kernel
from tarred_datasets.audio.decoders.pcm.alike import AlikeWavs

ODD_CLIPS = [
    lambda clip: encode(clip, subtype="PCM_24"),
    lambda clip: encode(clip, rate=8000),
    lambda clip: encode(np.stack([clip, -clip / 2], axis=1)),
    lambda clip: encode(clip, format="FLAC"),
    lambda clip: encode(clip) + b"TAG".ljust(128),
    lambda clip: b"RIFF\0\0\0\0" + encode(clip)[8:],
    lambda clip: encode(clip)[:-100],
    lambda clip: encode(clip)[:20],
    lambda clip: encode(clip[:0]),
]
TEXTS = ["plain words", "It's", "a", "two  spaces", " edge", "", "2 digits, é"]


def dataset_of(folder, clips, lines, kind=td.TarredAudioToCharDataset, **options):
    write_tar(folder / "audio_0.tar", {f"{number}.wav": clip for number, clip in enumerate(clips)})
    write_lines(folder / "manifest.json", [{"audio_filepath": f"{n}.wav", **line} for n, line in enumerate(lines)])
    return kind(str(folder / "audio_0.tar"), str(folder / "manifest.json"), LABELS, RATE, **options)


@pytest.mark.filterwarnings("ignore:Characters")
@pytest.mark.parametrize("seed", range(30))
def test_a_batch_equals_its_clips_read_one_by_one(tmp_path, seed):
    rng = random.Random(seed)
    subtype = rng.choice(["PCM_16", "PCM_16", "PCM_U8", "PCM_24", "FLOAT"])
    clips, lines = [], []
    for number in range(24):
        clip = noise(rng.choice([300, 4001, 70_000]), number)
        clips.append(rng.choice(ODD_CLIPS)(clip) if rng.random() < 0.15 else encode(clip, subtype=subtype))
        seconds = len(clip) / RATE
        duration = rng.choice([seconds] * 6 + [round(seconds, 2), seconds + 1, seconds / 3, 1e-6, None])
        text = rng.choice(TEXTS[:3] if rng.random() < 0.8 else TEXTS)
        lines.append({"duration": duration, "text": text, "offset": 0.005 * (rng.random() < 0.05)})
    options = {"on_error": "skip", "return_sample_id": seed % 2 == 0, "pad_id": 7}
    singly = td.Loader(dataset_of(tmp_path, clips, lines, transform=lambda sample, _: sample, **options), batch_size=3)
    expected = list(singly)
    together = td.Loader(dataset_of(tmp_path, clips, lines, **options), batch_size=3)
    with mock.patch.object(kernel, "variant", kernel.variant if seed % 3 else lambda: None):
        assert_same(list(together), expected)
    assert together.stats.skipped == singly.stats.skipped


def test_plain_clips_are_not_opened_one_by_one(tmp_path):
    members = {f"{n}.wav": encode(noise(500 + n, n)) for n in range(8)}
    with mock.patch.object(AlikeWavs, "write", autospec=True, side_effect=AlikeWavs.write) as write:
        assert len(list(td.Loader(one_shard(tmp_path, members, members), batch_size=4))) == write.call_count == 2


def test_a_subclass_that_collates_is_given_a_list(tmp_path):
    class LongestFirst(td.TarredAudioToCharDataset):
        def collate(self, samples, allocate):
            samples.sort(key=lambda sample: -len(sample[0]))
            return super().collate(samples, allocate)

    clips, lines = [encode(noise(100 + n)) for n in range(3)], [{"duration": 1, "text": "a"}] * 3
    (batch,) = td.Loader(dataset_of(tmp_path, clips, lines, LongestFirst), batch_size=3)
    assert torch.equal(batch[1], torch.tensor([102, 101, 100]))
