"""Each perturbation's physical effect, measured."""

import numpy as np
import pytest
import torch
from helpers import RATE, assert_resumes, corpus, encode, noise, one_shard, tone, write_lines, write_tar

import tarred_datasets as td

TONE = tone(2)


def db(samples):
    return 10 * np.log10(np.mean(np.square(samples, dtype=float)))


def pitch(samples):
    return np.abs(np.fft.rfft(samples, 10 * RATE)).argmax() / 10


@pytest.fixture
def hear(tmp_path):
    """Apply one perturbation to `count` uses of a clip, through a dataset."""

    def hear(name, audio=TONE, count=1, line=None, **options):
        folder = tmp_path / f"clip{len(list(tmp_path.iterdir()))}"
        lines = [{"audio_filepath": "a.wav"} | (line or {})] * count
        augmentor = {name: {"prob": 1} | options}
        dataset = one_shard(
            folder, {"a.wav": encode(audio, subtype="FLOAT")}, lines, augmentor=augmentor, channel_selector=None
        )
        heard = [sample[0].numpy() for sample in dataset]
        assert max(map(len, heard)) <= dataset.featurizer.max_augmentation_length(len(audio) / RATE) * RATE + 1e-6
        return heard[0] if count == 1 else heard

    return hear


@pytest.fixture(params=["tarred", "loose"])
def bank(request, tmp_path):
    """Store clips to add, and return their manifest and tars."""

    def bank(*clips, rate=RATE):
        folder = tmp_path / f"bank{len(list(tmp_path.iterdir()))}"
        members = {f"n{index}.wav": encode(clip, rate, subtype="FLOAT") for index, clip in enumerate(clips)}
        lines = [
            {"audio_filepath": name, "duration": len(clip) / rate} for name, clip in zip(members, clips, strict=True)
        ]
        manifest = write_lines(folder / "m.json", lines)
        if request.param == "tarred":
            return {"manifest_path": manifest, "audio_tar_filepaths": write_tar(folder / "noise.tar", members)}
        for name, data in members.items():
            (folder / name).write_bytes(data)
        return {"manifest_path": manifest, "audio_tar_filepaths": None}

    return bank


def test_gain_covers_its_range_at_its_probability(hear):
    gains = np.array(
        [db(clip) - db(TONE) for clip in hear("gain", count=200, prob=0.7, min_gain_dbfs=3, max_gain_dbfs=9)]
    )
    assert 120 < np.count_nonzero(gains) < 160
    assert (gains[gains != 0].min(), gains.max()) == pytest.approx((3, 9), abs=0.3)


@pytest.mark.parametrize("rate", [0.8, 1.25])
def test_speed_moves_length_and_pitch_and_time_stretch_only_length(hear, rate):
    rates = {"min_speed_rate": rate, "max_speed_rate": rate}
    sped, stretched = hear("speed", sr=RATE, resample_type="kaiser_fast", **rates), hear("time_stretch", **rates)
    assert (len(sped), pitch(sped)) == pytest.approx((len(TONE) * rate, 440 / rate), abs=0.2)
    assert (len(stretched), pitch(stretched)) == pytest.approx((len(TONE) / rate, 440), abs=0.2)
    assert (db(sped), db(stretched)) == pytest.approx((db(TONE),) * 2, abs=1.5)


def test_speeds_come_from_a_grid_or_a_range(hear):
    assert {len(clip) for clip in hear("speed", count=30, num_rates=3)} == {28800, 32000, 35200}
    assert len({len(clip) for clip in hear("speed", count=10, num_rates=-1)}) == 10


def test_shift_silence_and_white_noise(hear):
    assert np.array_equal(hear("shift", min_shift_ms=5), np.append(TONE[80:], [0] * 80))
    assert np.array_equal(hear("shift", max_shift_ms=-5), np.append([0] * 80, TONE[:-80]))
    ends = {f"{bound}_{end}_silence_secs": s for bound in ("min", "max") for end, s in (("start", 0.5), ("end", 0.25))}
    assert np.array_equal(hear("silence", value=0.5, **ends), np.concatenate([[0.5] * 8000, TONE, [0.5] * 4000]))
    assert {round(db(clip - TONE)) for clip in hear("white_noise", count=20, min_level=-42, max_level=-40)} == {
        -42,
        -41,
    }


def test_random_segment_crops_pads_and_avoids_silence(hear):
    ramp = np.arange(RATE, dtype=np.float32)
    crops = hear("random_segment", ramp, 5, duration_sec=0.25)
    assert all(np.array_equal(crop, crop[0] + ramp[:4000]) for crop in crops)
    assert len({crop[0] for crop in crops}) == 5
    assert np.array_equal(hear("random_segment", duration_sec=3, pad_to_duration=True), np.append(TONE, [0] * RATE))
    half = np.append(TONE, np.zeros_like(TONE))
    assert min(map(db, hear("random_segment", half, 20, duration_sec=0.1, min_rms_db=-15, max_trials=50))) >= -15


@pytest.mark.parametrize("rate", [RATE, 8000])
def test_long_noise_is_cropped_at_the_snr(hear, bank, rate):
    added = [
        clip - TONE for clip in hear("noise", count=4, min_snr_db=12, max_snr_db=12, **bank(noise(9 * rate), rate=rate))
    ]
    assert [db(TONE) - db(part) for part in added] == pytest.approx([12] * 4, abs=0.15)
    assert len({part[100] for part in added}) == 4
    assert all(np.abs(part[-20:]).max() > 0 for part in added)


def test_short_noise_is_added_once_and_the_gain_is_capped(hear, bank):
    added = hear("noise", min_snr_db=6, max_snr_db=6, **bank(noise(4000))) - TONE
    first, last = np.flatnonzero(added)[[0, -1]]
    assert (last - first + 1, db(TONE) - db(added[first : last + 1])) == pytest.approx((4000, 6), abs=0.01)
    assert db(hear("noise", min_snr_db=0, max_snr_db=0, max_gain_db=0, **bank(tone(2, 99) / 99)) - TONE) < db(TONE) - 39
    assert np.array_equal(hear("noise", **bank(np.zeros(99))), TONE)


def test_noise_suits_any_channels_or_says_why_not(hear, bank):
    stereo = np.stack([TONE, TONE / 2], axis=1)
    added = hear("noise", stereo, min_snr_db=10, max_snr_db=10, **bank(noise(2 * RATE))) - stereo
    assert [db(TONE) - db(channel) for channel in added.T] == pytest.approx([10, 10], abs=0.01)
    with pytest.raises(td.DecodeError, match="has 3 channels, and the clip that it is for has 2"):
        hear("noise", stereo, **bank(noise(99, channels=3)))


def test_noise_norm_sets_both_levels_and_loops_with_a_gap(hear, bank):
    mixed = hear("noise_norm", tone(3), snr_samples=[7], norm_to_db=-25, **bank(noise(99), noise(RATE)))
    added = mixed - tone(3) * 10 ** ((-25 - db(tone(3))) / 20)
    assert db(added) == pytest.approx(-32, abs=0.01)
    assert np.abs(added[RATE : RATE + 4000]).max() < 1e-6
    assert np.allclose(added[:RATE], added[RATE + 4000 :][:RATE], atol=1e-6)


@pytest.mark.parametrize("shift", [False, True])
def test_impulse_convolves_and_scales_the_peak(hear, bank, shift):
    response, audio = np.zeros(900), noise(5000)
    response[[100, 800]] = 0.8, -0.3
    expected = np.convolve(audio, response)[100 * shift :][:5000]
    assert np.allclose(
        hear("impulse", audio, shift_impulse=shift, **bank(response)), expected / np.abs(expected).max(), atol=1e-5
    )


def test_rir_noise_aug_adds_a_room_bursts_and_the_background_of_the_clips_rate(hear, bank):
    room, low, high = bank(np.array([0, 0, 1.0])), bank(tone(3, 1000)), bank(tone(3, 3000))
    options = {"rir_manifest_path": room["manifest_path"], "rir_tar_filepaths": room["audio_tar_filepaths"]}
    for prefix in ("", "bg_"):
        options |= {
            f"{prefix}noise_manifest_paths": [low["manifest_path"], high["manifest_path"]],
            f"{prefix}noise_tar_filepaths": [low["audio_tar_filepaths"], high["audio_tar_filepaths"]],
            f"{prefix}orig_sample_rate": [8000, 16000],
        } | {f"{prefix}{bound}_snr_db": [20, 10] for bound in ("min", "max")}
    assert np.allclose(
        hear("rir_noise_aug", rir_prob=1, noise_prob=0, bg_noise_prob=0, **options), TONE / 0.3, atol=1e-4
    )
    for rate, hertz, snr in ((8000, 1000, 20), (44100, 3000, 10)):
        added = hear("rir_noise_aug", line={"orig_sample_rate": rate}, rir_prob=0, noise_prob=0, **options) - TONE
        assert (pitch(added), db(TONE) - db(added)) == pytest.approx((hertz, snr), abs=0.1)
    for clip in hear(
        "rir_noise_aug", count=5, rir_prob=0, bg_noise_prob=0, max_additions=1, max_duration=0.5, **options
    ):
        first, last = np.flatnonzero(clip - TONE)[[0, -1]]
        assert last - first < RATE / 2
        assert db(TONE) - db((clip - TONE)[first:last]) == pytest.approx(10, abs=0.3)


def test_transcoding_is_lossy_in_the_codecs_way(hear):
    def band(samples, low, high):
        return db(np.abs(np.fft.rfft(samples))[2 * low : 2 * high])

    audio = noise(2 * RATE)
    phone = hear("transcode_aug", audio, codecs=["g711"])
    losses = [band(audio, *edges) - band(phone, *edges) for edges in ((20, 100), (800, 1500), (4500, 8000))]
    assert (len(phone), losses[0] > 15, abs(losses[1]) < 0.5, losses[2] > 50) == (len(audio), True, True, True)
    ogg = hear("transcode_aug", TONE * 4, codecs=["ogg"])
    assert 15 < db(ogg) - db(ogg - TONE * 0.8 / 0.3) < 80
    with pytest.raises(td.ConfigError, match="amr-nb cannot be encoded in process"):
        hear("transcode_aug", codecs=["amr-nb"])
    with pytest.warns(UserWarning, match="uses only g711 and ogg"):
        hear("transcode_aug")


class Double:
    def __init__(self, times):
        self.times = times

    def perturb(self, segment):
        segment._samples = np.tile(segment.samples, self.times)

    def max_augmentation_length(self, length):
        return max(length * self.times, 0)


def test_the_padded_cap_holds_under_lengthening_and_a_resumed_run_hears_the_same(tmp_path, bank):
    td.register_perturbation("double", Double)
    config = {
        "speed": {"prob": 0.8, "max_speed_rate": 1.5},
        "time_stretch": {"prob": 0.5, "min_speed_rate": 0.7},
        "double": {"prob": 0.5, "times": 2},
        "silence": {"prob": 1, "max_end_silence_secs": 0.02},
        "noise": {"prob": 0.9} | bank(noise(RATE), noise(200)),
    }
    dataset = corpus(tmp_path / "data", [12, 8]).dataset(augmentor=td.process_augmentations(config), shuffle_n=1)
    loader = td.Loader(dataset, batch_duration=1)
    assert RATE / 2 < max(batch[0].numel() for _ in range(10) for batch in loader) <= RATE
    assert_resumes(dataset, batch_duration=2)


def test_outside_a_dataset_rng_seeds_the_draws_and_not_the_global_generator(tmp_path):
    (tmp_path / "a.wav").write_bytes(encode(TONE))
    before = np.random.get_state()[1].tolist()
    augmentors = [
        td.AudioAugmentor(td.process_augmentations({"gain": {"prob": 1, "rng": 3}}).perturbations, 1) for _ in "ab"
    ]
    heard = [[td.WaveformFeaturizer(augmentor=a).process(tmp_path / "a.wav") for _ in "12"] for a in augmentors]
    assert torch.equal(heard[0][1], heard[1][1])
    assert not torch.equal(*heard[0])
    assert np.random.get_state()[1].tolist() == before


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"gian": {"prob": 1}}, KeyError, "Did you mean 'gain'"),
        ({"gain": {}}, KeyError, "has no 'prob'"),
        ({"gain": {"prob": 2}}, ValueError, "prob must be a number from 0 to 1, got 2"),
        ({"gain": {"prob": 1, "min_gain_db": 1}}, td.ConfigError, "Did you mean 'min_gain_dbfs'"),
        ({"gain": {"prob": 1, "min_gain_dbfs": 11}}, td.ConfigError, "min_gain_dbfs <= max_gain_dbfs, got 11 and 10"),
        ({"noise": {"prob": 1}}, td.ConfigError, "a manifest path must be given"),
    ],
)
def test_a_wrong_config_is_named(config, error, message):
    with pytest.raises(error, match=message):
        td.process_augmentations(config)
