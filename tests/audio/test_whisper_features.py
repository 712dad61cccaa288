import pickle

import numpy as np
import pytest
import torch
from helpers import RATE, corpus, peer, tone

import tarred_datasets as td
from tarred_datasets.audio.features.whisper import WhisperLogMel

FULL = 30 * RATE
# Around the borders of a frame and of its window, and where the end's reflection begins to show.
LENGTHS = [0, 1, 119, 120, 121, 160, 161, 200, 201, 5 * RATE, FULL - 361, FULL - 200, FULL - 41, FULL - 1, FULL]


def batch_of(clips, padding=0.0):
    rows = [torch.as_tensor(np.asarray(clip, np.float32)) for clip in clips]
    return torch.nn.utils.rnn.pad_sequence(rows, True, padding), torch.tensor([len(row) for row in rows])


def hiss(samples, level=0.1):
    return np.random.default_rng(samples).normal(0, level, samples).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("n_mels", [80, 128])
def test_features_and_frames_are_those_of_transformers(n_mels):
    extractor = peer("transformers").WhisperFeatureExtractor(feature_size=n_mels)
    click_at_the_end = np.r_[np.zeros(RATE), 1]
    clips = [*map(hiss, LENGTHS), np.zeros(RATE), np.zeros(FULL), hiss(RATE, 1e-5), tone(2), click_at_the_end]
    theirs = extractor(clips, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
    features, frames = WhisperLogMel(n_mels)(*batch_of(clips))
    torch.testing.assert_close(features, theirs.input_features, atol=1e-3, rtol=0)
    assert frames.tolist() == theirs.attention_mask.sum(1).tolist()


def test_a_clip_gives_what_it_gives_when_padded_to_30_seconds_whatever_lies_beside_it():
    mel, clips = WhisperLogMel(), list(map(hiss, LENGTHS))
    padded, _ = mel(*batch_of([np.pad(clip, (0, FULL - len(clip))) for clip in clips]))
    audio, lengths = batch_of(clips, padding=0.5)
    torch.testing.assert_close(mel(audio, lengths)[0], padded, atol=1e-4, rtol=0)
    together = torch.empty_like(padded)
    mel._fill(together, audio, lengths)  # As on a GPU.
    torch.testing.assert_close(together, padded, atol=1e-4, rtol=0)
    assert audio[0].eq(0.5).all()


def test_silence_is_the_lowest_value():
    features, frames = WhisperLogMel(128)(torch.zeros(2, 161), torch.tensor([161, 0]))
    torch.testing.assert_close(features, torch.full((2, 128, 3000), -1.5))
    assert frames.tolist() == [2, 0]


def test_autocast_and_pickling_change_nothing():
    mel, batch = WhisperLogMel(), batch_of([hiss(RATE)])
    with torch.autocast("cpu"):
        features, _ = pickle.loads(pickle.dumps(mel))(*batch)
    assert features.equal(mel(*batch)[0])
    assert not mel.state_dict()


def test_a_longer_clip_is_refused_but_longer_padding_is_not():
    audio = torch.zeros(1, FULL + 1)
    assert WhisperLogMel()(audio, torch.tensor([FULL]))[1].tolist() == [3000]
    with pytest.raises(ValueError, match=r"a clip has 30\.000 s \(480001\).*max_duration=30"):
        WhisperLogMel()(audio, torch.tensor([FULL + 1]))


def test_the_loader_makes_them_in_its_workers(tmp_path):
    data = corpus(tmp_path, [4])
    [plain] = td.Loader(data.dicts(), batch_size=4)
    [batch] = td.Loader(data.dicts(), batch_size=4, features=WhisperLogMel(), num_workers=1)
    features, frames = WhisperLogMel()(plain["audio"], plain["audio_lengths"])
    torch.testing.assert_close(batch["audio"], features)
    assert (batch["audio_lengths"].tolist(), batch["text"]) == (frames.tolist(), plain["text"])
    narrow = td.AudioDataset(data.tars, data.manifest, sample_rate=8000)
    with pytest.raises(ValueError, match="8000 Hz, got 16000 Hz"):
        td.Loader(narrow, batch_size=4, features=WhisperLogMel())
