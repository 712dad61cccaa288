import sys

import pytest
import torch
from helpers import assert_resumes, assert_same, corpus, noise, peer, tone

import tarred_datasets as td

LENGTHS = torch.tensor([16000, 7001, 330, 5])
AUDIO = torch.from_numpy(noise(4 * 16000)).reshape(4, -1)  # Its padding is not silent.


@pytest.mark.parametrize(
    "name",
    [
        "AudioToMelSpectrogramPreprocessor",
        pytest.param("KaldiFbank", marks=pytest.mark.slow),
        pytest.param("AudioToMFCCPreprocessor", marks=pytest.mark.slow),
    ],
)
def test_a_clips_features_do_not_depend_on_its_batch_mates(name):
    if "Mel" not in name:
        peer("torchaudio")
    module = getattr(td, name)().eval()
    together, frames = module(AUDIO, LENGTHS)
    assert together.isfinite().all()
    for row, (length, count) in enumerate(zip(LENGTHS, frames, strict=True)):
        alone, own = module(AUDIO[row : row + 1, :length], LENGTHS[row : row + 1])
        assert own == count
        assert_same(together[row, :, :count], alone[0, :, :count])
        assert not together[row, :, count:].any()


@pytest.mark.parametrize("options", [{}, {"exact_pad": True, "normalize": "all_features", "pad_value": -1}], ids=str)
def test_the_whole_batch_path_for_accelerators_agrees(options, monkeypatch):
    module = td.AudioToMelSpectrogramPreprocessor(**options).eval()
    expected = module(AUDIO, LENGTHS)
    monkeypatch.setattr("tarred_datasets.audio.features.mel.row_groups", lambda audio: [slice(None)])
    torch.testing.assert_close(module(AUDIO, LENGTHS), expected, rtol=0, atol=1e-4)


def test_log_mel_has_nemos_shape_and_finds_a_tone():
    module = td.AudioToMelSpectrogramPreprocessor(normalize=None)
    features, frames = module(input_signal=torch.from_numpy(tone(1, 974))[None], length=torch.tensor([16000]))
    assert (features.shape, frames.tolist(), int(features[0, :, 50].argmax())) == ((1, 64, 112), [100], 20)


@pytest.mark.parametrize("off", ["NA", "None", "none", "off", "", False])
def test_each_way_in_which_configs_turn_normalisation_off(off):
    plain, own = (td.AudioToMelSpectrogramPreprocessor(normalize=value).eval() for value in (None, off))
    assert_same(own(AUDIO, LENGTHS), plain(AUDIO, LENGTHS))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("normalize", True),
        ("normalize", {"fixed_mean": [0], "std": [1]}),
        ("window", "han"),
        ("log_zero_guard_type", "clip"),
        ("log_zero_guard_value", "epsilon"),
        ("mel_norm", "htk"),
        ("lowfreq", 8000),
    ],
    ids=str,
)
def test_a_wrong_choice_is_refused_when_log_mel_is_built(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        td.AudioToMelSpectrogramPreprocessor(**{name: value})


@pytest.mark.slow
def test_a_wrong_choice_is_refused_when_torchaudios_features_are_built():
    peer("torchaudio")
    with pytest.raises(ValueError, match=r"^window_type must be one of .*'hanning'"):
        td.KaldiFbank(window_type="hann")
    for name, value in [("window", "han"), ("norm", "orto"), ("lowfreq", 8000)]:
        with pytest.raises(ValueError, match=f"^{name} must be"):
            td.AudioToMFCCPreprocessor(**{name: value})
    for name, value in [("freq_width", 0.2), ("time_masks", 0.05)]:
        with pytest.raises(ValueError, match=f"^{name} must be a whole number"):
            td.SpectrogramAugmentation(freq_masks=1, **{name: value})


@pytest.mark.slow
def test_kaldi_features_are_torchaudios():
    kaldi = peer("torchaudio.compliance.kaldi")
    features, frames = td.KaldiFbank(num_mel_bins=40, window_type="hamming")(AUDIO, LENGTHS)
    assert_same(
        features[1, :, : frames[1]].T, kaldi.fbank(AUDIO[1:2, :7001] * 32768, num_mel_bins=40, window_type="hamming")
    )


@pytest.mark.slow
def test_specaugment_masks_bands_within_each_clip():
    peer("torchaudio")
    torch.manual_seed(0)
    ones, lengths = torch.ones(60, 20, 100), torch.full((60,), 50)
    masked = td.SpectrogramAugmentation(freq_masks=1, freq_width=5, time_masks=1, time_width=0.2)(ones, lengths) == 0
    assert not masked[:, :, 50:].any()
    assert (masked[:, :, :50].all(2).sum(1).max(), masked.all(1).sum(1).max()) == (5, 10)
    boxes = td.SpectrogramAugmentation(rect_masks=1, rect_freq=3, rect_time=2)
    assert (boxes(ones, lengths) == 0).sum((1, 2)).max() == 6
    assert ones.all()
    assert boxes.eval()(ones, lengths).all()


@pytest.mark.slow
def test_a_loader_computes_features_in_its_workers_and_resumes_them(tmp_path):
    peer("torchaudio")
    dataset, mel = corpus(tmp_path, [7], seconds=lambda i: 1 + i / 4).dataset(), td.AudioToMelSpectrogramPreprocessor()
    assert_resumes(dataset, batch_size=3, features=[mel, td.SpectrogramAugmentation(2, 2)])
    expected = [(*mel.eval()(*batch[:2]), *batch[2:]) for batch in td.Loader(dataset, batch_size=3)]
    assert_same(list(td.Loader(dataset, batch_size=3, num_workers=1, features=mel)), expected)
    with pytest.raises(ValueError, match="built for the dataset's 16000 Hz, got 8000"):
        td.Loader(dataset, batch_size=3, features=td.KaldiFbank(8000))


def test_without_torchaudio_the_error_says_how_to_mend_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchaudio", None)
    assert td.AudioToMelSpectrogramPreprocessor()(AUDIO, LENGTHS)[1].tolist() == [100, 43, 2, 0]
    for module in (td.KaldiFbank, td.AudioToMFCCPreprocessor, td.SpectrogramAugmentation):
        with pytest.raises(td.ConfigError, match="pip install --force-reinstall torch torchaudio"):
            module()
