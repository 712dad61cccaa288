"""`AudioDataset(frame_labels=...)`. The audio is a staircase, so that each sample tells which label it lies under."""

import math

import numpy as np
import pytest
import torch
from helpers import RATE, assert_covers_and_resumes, assert_same, encode, write_lines, write_tar

import tarred_datasets as td

COUNT = 100
UNITS = list(range(1, COUNT + 1))


def stairs(rate=50):
    return (1 + np.arange(round(COUNT / rate * RATE)) * rate // RATE) / 256


def labelled(folder, lines, rate=50, samples=None, **options):
    samples = stairs(rate) if samples is None else samples
    write_tar(folder / "audio_0.tar", {"a.wav": encode(samples)})
    shared = {"audio_filepath": "a.wav", "duration": len(samples) / RATE, "units": UNITS}
    write_lines(folder / "tarred_audio_manifest.json", [shared | line for line in lines])
    return td.AudioDataset(folder, sample_rate=RATE, **{"frame_labels": {"units": rate}} | options)


def heard(sample, rate=50):
    """The step of the staircase in the middle of each label's time."""
    audio, hop = sample["audio"].numpy(), RATE / rate
    middles = (np.arange(math.ceil(len(audio) / hop - 1e-9)) + 0.5) * hop
    return audio[np.minimum(middles.astype(int), len(audio) - 1)] * 256


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (UNITS, torch.tensor(UNITS)),
        (" ".join(map(str, UNITS)) + " \n", torch.tensor(UNITS)),
        ("0.5 1e0 " * 50, torch.tensor([0.5, 1] * 50, dtype=torch.float64)),
        ([[unit, 0] for unit in UNITS], torch.tensor([[unit, 0] for unit in UNITS])),
        ([True, False] * 50, torch.tensor([True, False] * 50)),
    ],
)
@pytest.mark.parametrize("beside", [{}, {"other": "text"}])  # A column of two types takes Python's parser.
def test_numbers_rows_and_text_give_arrays(tmp_path, stored, expected, beside):
    dataset = labelled(tmp_path, [{"units": stored, "other": 1}, {"units": stored} | beside])
    assert_same(dataset[1]["units"], expected)
    (batch,) = td.Loader(dataset.windows(1.5).select([0, 1]), batch_size=2)
    assert batch["units_lengths"].tolist() == [75, 25]
    assert_same([batch["units"][0], batch["units"][1, :25]], [expected[:75], expected[75:]])


@pytest.mark.parametrize("rate", [50, 75, 12.5, 22050 / 256, 29.97])
def test_labels_stay_with_their_audio_through_crops_and_windows(tmp_path, rate):
    dataset = labelled(tmp_path, [{}] * 8, rate)
    for sample in [*dataset.crops(0.4), *dataset.windows(0.3001, 0.2111), *dataset.windows(0.8).crops(0.4)]:
        assert sample["units"].tolist() == pytest.approx(heard(sample, rate), abs=1 if rate % 0.5 else 0)
    assert {len(sample["units"]) for sample in dataset.crops(0.4)} == {math.ceil(0.4 * rate)}


def test_a_crop_starts_where_the_labels_of_all_fields_do(tmp_path):
    dataset = labelled(tmp_path, [{"slow": list(range(40))}] * 20, frame_labels={"units": 50, "slow": 20})
    for sample in dataset.crops(0.5):
        assert round(sample["offset"] * RATE) % 1600 == 0
        assert sample["slow"][0] == round(sample["offset"] * 20)
        assert sample["units"][0] == 1 + round(sample["offset"] * 50)


def test_labels_count_from_the_lines_own_offset(tmp_path):
    dataset = labelled(tmp_path, [{"offset": 0.5, "duration": 1, "units": UNITS[25:75]}])
    for sample in [*dataset, *dataset.crops(0.2), *dataset.windows(0.3)]:
        assert sample["units"].tolist() == heard(sample).tolist()


def test_trim_cuts_at_a_labels_start(tmp_path):
    samples = stairs()
    samples[:9600] = samples[22400:] = 0
    sample = labelled(tmp_path, [{}], samples=samples, trim=True)[0]
    audible = heard(sample) > 0
    assert 40 == audible.sum() < len(sample["units"]) < 50
    assert sample["units"][audible].tolist() == UNITS[30:70]
    assert int(np.flatnonzero(sample["audio"])[0]) % 320 == 0


@pytest.mark.parametrize(
    "augmentor",
    [
        {"speed": {"prob": 1, "min_speed_rate": 0.7, "max_speed_rate": 1.4, "num_rates": -1}},
        {"shift": {"prob": 1, "min_shift_ms": -200, "max_shift_ms": 200}},
        {"silence": {"prob": 1, "max_start_silence_secs": 0.3, "max_end_silence_secs": 0.3}},
        {"random_segment": {"prob": 1, "duration_sec": 0.5}, "speed": {"prob": 1}},
        {"random_segment": {"prob": 1, "duration_sec": 3, "pad_to_duration": True}},
    ],
)
def test_labels_follow_the_augmentor_and_added_audio_gets_the_padding(tmp_path, augmentor):
    dataset = labelled(tmp_path, [{}] * 8, augmentor=augmentor, pad_values={"units": 0})
    for sample in [*dataset, *dataset.crops(1)]:
        # A label's middle may fall on the edge of a step, and the resampler rings at both ends.
        off_by = np.abs(sample["units"].numpy() - heard(sample))[:-1]
        assert off_by.max() < 1.2
        assert np.median(off_by) < 0.05


def test_labels_follow_a_stretch_that_keeps_the_pitch(tmp_path):
    burst = np.where(np.arange(2 * RATE) // 8000 == 2, np.sin(np.arange(2 * RATE) / 3) / 2, 0)
    faster = {"time_stretch": {"prob": 1, "min_speed_rate": 1.25, "max_speed_rate": 1.25}}
    sample = labelled(tmp_path, [{"units": [0] * 50 + [1] * 25 + [0] * 25}], samples=burst, augmentor=faster)[0]
    assert sample["units"].tolist() == [0] * 40 + [1] * 20 + [0] * 20
    energy = sample["audio"].reshape(80, 320).square().sum(1)
    assert energy[sample["units"] == 1].sum() > 0.95 * energy.sum()


def test_what_labels_cannot_follow_is_refused_by_name(tmp_path):
    class Own:
        def perturb(self, segment):
            pass

    with pytest.raises(td.ConfigError, match="'Own' cannot be used with frame_labels"):
        labelled(tmp_path, [{}], augmentor=Own())
    with pytest.raises(td.ConfigError, match=r"'silence' adds audio .* pad_values=\{'units': -100\}"):
        labelled(tmp_path, [{}], augmentor={"silence": {"prob": 0.5}})


def test_a_count_that_is_off_by_a_models_edge_is_kept_whole_and_filled_in_a_part(tmp_path):
    dataset = labelled(tmp_path, [{"units": UNITS[:-1]}])
    assert dataset[0]["units"].tolist() == UNITS[:-1]
    assert dataset.windows(1)[1]["units"].tolist() == [*UNITS[50:-1], 99]


@pytest.mark.parametrize(
    ("units", "message"),
    [
        (UNITS[:50], "line 2 has 50 labels under 'units', but 2 s at 50 a second need 100"),
        (UNITS * 2, "line 2 has 200 labels"),
        (None, "line 2 has 0 labels"),
        ("1 two", "line 2, 'units': .*two"),
    ],
)
def test_a_wrong_count_or_value_names_its_line(tmp_path, units, message):
    sound = "1 " * COUNT if isinstance(units, str) else UNITS
    with pytest.raises(td.ManifestError, match=message):
        list(labelled(tmp_path, [{"units": sound}, {"units": units}]).crops(0.1))


@pytest.mark.parametrize(
    ("lines", "frame_labels", "message"),
    [
        ([{}], ["units"], "frame_labels must be a dict"),
        ([{}], {"units": 0}, "must be a number above 0"),
        ([{}], {"unit": 50}, "Did you mean 'units'"),
        ([{}], {"duration": 50}, "frame labels of one form"),
        ([{}, {"units": "1 2"}], {"units": 50}, "frame labels of one form"),
    ],
)
def test_wrong_arguments_are_refused(tmp_path, lines, frame_labels, message):
    with pytest.raises((ValueError, td.TarredError), match=message):
        labelled(tmp_path, lines, frame_labels=frame_labels)


def test_labelled_crops_resume_and_a_state_notices_other_labels(tmp_path):
    dataset = labelled(tmp_path / "first", [{}] * 9, augmentor={"speed": {"prob": 0.5}})
    assert_covers_and_resumes(dataset.crops(0.2), [f"a#{at}" for at in range(9)], batch_size=2)
    other = labelled(tmp_path / "second", [{"units": UNITS[::-1]}] * 9, augmentor={"speed": {"prob": 0.5}})
    with pytest.raises(td.TarredError, match="other values under 'units'"):
        td.Loader(other, batch_size=2).load_state_dict(td.Loader(dataset, batch_size=2).state_dict())


def test_joined_labels_are_cut_too(tmp_path):
    side = write_lines(tmp_path / "side" / "codes.jsonl", [{"key": "a", "codes": UNITS}])
    dataset = labelled(tmp_path, [{}], frame_labels=None).crops(0.5).join(side, frame_labels={"codes": 50})
    assert dataset[0]["codes"].tolist() == heard(dataset[0]).tolist()


@pytest.mark.parametrize("units", [UNITS, " ".join(map(str, UNITS))])
def test_saved_windows_have_their_own_labels(tmp_path, units):
    labelled(tmp_path, [{"units": units, "duration": None}]).windows(0.8).save_manifest(path := tmp_path / "saved.json")
    saved = td.AudioDataset(tmp_path / "audio_0.tar", path, sample_rate=RATE, frame_labels={"units": 50})
    assert [sample["units"].tolist() for sample in saved] == [UNITS[:40], UNITS[40:80], UNITS[80:]]
