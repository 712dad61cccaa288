"""`AudioDataset(audio=...)`, and clips that have a file for each channel."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import LABELS, RATE, assert_covers_and_resumes, assert_same, encode, noise, write_lines, write_tar
from servers import Http

import tarred_datasets as td

PAIR = {"noisy": "audio_filepath", "clean": "target_filepath"}
LINE = {"audio_filepath": "a.wav", "target_filepath": "b.wav", "duration": 1}


def tarred(folder, clips, lines, **options):
    """A clip is its samples, or already encoded."""
    write_tar(
        folder / "audio_0.tar", {name: own if isinstance(own, bytes) else encode(own) for name, own in clips.items()}
    )
    write_lines(folder / "tarred_audio_manifest.json", lines)
    return td.AudioDataset(folder, sample_rate=RATE, **options)


def as_files(folder, clips, lines, **options):
    for name, samples in clips.items():
        (folder / name).write_bytes(encode(samples))
    return td.AudioDataset(write_lines(folder / "loose.json", lines), sample_rate=RATE, **options)


def packed(folder, clips, lines, **options):
    as_files(folder, clips, [line | {"text": "a"} for line in lines])
    td.pack(folder / "loose.json", folder / "packed", num_shards=1)
    return td.AudioDataset(folder / "packed", sample_rate=RATE, fields=[], **options)


def twins(count):
    """Pairs whose clean clip is the negative of the noisy one."""
    clips = {
        f"{kind}{at}.wav": sign * noise(4000 + 500 * at, at)
        for at in range(count)
        for kind, sign in [("n", 1), ("c", -1)]
    }
    lines = [
        {"audio_filepath": f"n{at}.wav", "target_filepath": f"c{at}.wav", "duration": (4000 + 500 * at) / RATE}
        for at in range(count)
    ]
    return clips, lines


def chord(rate, seconds=1):
    times = np.arange(int(seconds * rate)) / rate
    return sum(0.1 * np.sin(2 * np.pi * hertz * times) for hertz in (211, 1307, 3001)).astype(np.float32)


@pytest.mark.parametrize("layout", [tarred, as_files, packed])
def test_a_batch_has_each_clip_and_parts_are_cut_from_all_alike(tmp_path, layout):
    pairs = layout(tmp_path, *twins(3), audio=PAIR)
    assert_same(
        pairs.get("n1"), {"noisy": torch.tensor(noise(4500, 1)), "clean": -torch.tensor(noise(4500, 1)), "key": "n1"}
    )
    for dataset in [pairs, pairs.crops(0.1), pairs.windows(0.1)]:
        for batch in td.Loader(dataset, batch_size=3):
            assert batch.keys() - {"offset"} == {"noisy", "noisy_lengths", "clean", "clean_lengths", "key"}
            assert torch.equal(batch["noisy"], -batch["clean"])
            assert torch.equal(batch["noisy_lengths"], batch["clean_lengths"])


def test_cropped_pairs_cover_and_resume(tmp_path):
    crops = tarred(tmp_path, *twins(9), audio=PAIR).crops(0.3)
    assert_covers_and_resumes(crops, [f"n{at}" for at in range(9)], batch_duration=0.7)


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 48000])
def test_clips_at_other_rates_line_up_to_the_sample(tmp_path, rate):
    clips = {"a.wav": encode(chord(RATE), subtype="FLOAT"), "b.wav": encode(chord(rate), rate, subtype="FLOAT")}
    pairs = tarred(tmp_path, clips, [LINE | {"offset": 0.12345, "duration": 0.7}] * 4, audio=PAIR)
    for sample in [*pairs, *pairs.crops(0.1001), *pairs.windows(0.2003)]:
        torch.testing.assert_close(sample["clean"], sample["noisy"], rtol=0, atol=1e-3)


def test_a_clip_with_a_place_of_its_own_runs_along_if_it_is_as_long(tmp_path):
    clips = {"a.wav": noise(RATE), "b.wav": np.concatenate([noise(8000, 1), noise(RATE), noise(8000, 2)])}
    crop = tarred(tmp_path, clips, [LINE | {"target_offset": 0.5, "target_duration": 1}], audio=PAIR).crops(0.1)[0]
    assert_same(crop["clean"], crop["noisy"])
    td.AudioDataset(tmp_path, sample_rate=RATE).windows(0.4).save_manifest(tmp_path / "windows.json")
    saved = td.AudioDataset(tmp_path / "audio_0.tar", tmp_path / "windows.json", sample_rate=RATE, audio=PAIR)
    assert_same([own["clean"] for own in saved], list(torch.tensor(clips["a.wav"]).split(6400)))


@pytest.mark.parametrize(
    ("own", "frames"),
    [
        ({"reference_duration": 0.25}, slice(4000)),
        ({"reference_duration": 0}, slice(None)),
        ({"reference_offset": 1}, slice(RATE, None)),
    ],
)
def test_a_reference_of_another_length_is_neither_cropped_nor_changed(tmp_path, own, frames):
    clips, audio = (
        {"a.wav": noise(RATE), "r.wav": noise(24000, 1)},
        {"audio": "audio_filepath", "voice": "reference_filepath"},
    )
    slower = {"speed": {"prob": 1, "min_speed_rate": 2, "max_speed_rate": 2}}
    dataset = tarred(tmp_path, clips, [LINE | {"reference_filepath": "r.wav"} | own], audio=audio, augmentor=slower)
    sample = dataset.crops(0.1)[0]
    assert len(sample["audio"]) == 3200
    assert_same(sample["voice"], torch.tensor(clips["r.wav"][frames]))


@pytest.mark.parametrize("frames", [4000, 24000])
def test_a_file_of_another_length_is_read_whole_with_a_warning(tmp_path, frames):
    dataset = tarred(tmp_path, {"a.wav": noise(RATE), "b.wav": noise(frames, 1)}, [LINE], audio=PAIR)
    with pytest.warns(UserWarning, match="line 1 is .* read whole.*'target_duration'"):
        assert len(dataset.crops(0.1)[0]["clean"]) == frames


def test_a_codecs_padding_is_evened_out_but_a_short_partner_is_an_error(tmp_path):
    clips = {"a.wav": noise(RATE), "b.wav": noise(RATE - 100), "c.wav": noise(8000)}
    pairs = tarred(
        tmp_path, clips, [LINE, LINE | {"target_filepath": "c.wav", "offset": 0.25, "duration": 0.75}], audio=PAIR
    )
    assert_same(pairs[0]["clean"], torch.tensor(np.pad(clips["b.wav"], (0, 100))))
    with pytest.raises(td.DecodeError, match=r"c\.wav.* gives 0.25 s where the first clip of .*line 2 gives 0.75 s"):
        pairs[1]


@pytest.mark.parametrize(
    "augmentor",
    [
        {"speed": {"prob": 1, "min_speed_rate": 0.8, "max_speed_rate": 0.9}},
        {"time_stretch": {"prob": 1, "min_speed_rate": 1.2, "max_speed_rate": 1.3}},
        {"shift": {"prob": 1, "min_shift_ms": 3}},
        {"silence": {"prob": 1, "min_start_silence_secs": 0.1, "max_start_silence_secs": 0.2}},
        {"random_segment": {"prob": 1, "duration_sec": 0.1}, "speed": {"prob": 1}},
    ],
)
def test_all_clips_follow_a_change_of_timing_and_only_the_main_one_gets_the_rest(tmp_path, augmentor):
    same = {"clean": "target_filepath", "noisy": "audio_filepath"}
    half = {"gain": {"prob": 1, "min_gain_dbfs": -20, "max_gain_dbfs": -20}}
    sample = tarred(tmp_path, *twins(1), audio=same, augmentor=augmentor | half)[0]
    torch.testing.assert_close(sample["noisy"], -0.1 * sample["clean"], rtol=0, atol=1e-5)
    assert not torch.equal(sample["clean"], torch.tensor(-noise(4000)))


def test_one_clip_named_twice_makes_a_pair_with_the_augmentor(tmp_path):
    audio, hiss = {"noisy": "audio_filepath", "clean": "audio_filepath"}, {"white_noise": {"prob": 1}}
    sample = tarred(tmp_path, *twins(1), audio=audio, augmentor=hiss)[0]
    assert_same(sample["clean"], torch.tensor(noise(4000)))
    assert 0 < (sample["noisy"] - sample["clean"]).abs().max() < 0.05


def test_trim_cuts_all_clips_where_the_main_one_is_silent(tmp_path):
    loud = np.concatenate([np.zeros(6000), noise(4000), np.zeros(6000)]).astype(np.float32)
    sample = tarred(tmp_path, {"a.wav": loud, "b.wav": noise(RATE, 1)}, [LINE], audio=PAIR, trim=True).windows(1)[0]
    part = slice(start := int(sample["offset"] * RATE), start + len(sample["noisy"]))
    assert 4000 < start < 6000 < 10000 < part.stop < 12000
    assert_same([sample["noisy"], sample["clean"]], [torch.tensor(loud[part]), torch.tensor(noise(RATE, 1)[part])])


def test_a_perturbation_of_ones_own_is_refused_by_name_but_crops_take_it(tmp_path):
    class Reverse:
        def perturb(self, segment):
            segment._samples = segment._samples[::-1]

    with pytest.raises(td.ConfigError, match="'Reverse' cannot be used with the several clips"):
        tarred(tmp_path, *twins(1), audio=PAIR, augmentor=td.AudioAugmentor([(0.5, Reverse())]))
    assert_same(
        tarred(tmp_path, *twins(1), augmentor=Reverse()).crops(1)[0]["audio"], torch.tensor(noise(4000)).flip(0)
    )


@pytest.mark.parametrize("layout", [tarred, as_files, packed])
def test_a_list_of_paths_is_a_clip_with_those_channels(tmp_path, layout):
    clips = {f"{name}.wav": noise(RATE, seed) for seed, name in enumerate("abcd")}
    lines = [
        LINE | {"audio_filepath": ["a.wav", "b.wav"], "target_filepath": ["c.wav", "d.wav"]},
        LINE | {"audio_filepath": "d.wav"},
    ]
    a, b, c, d = map(torch.tensor, clips.values())
    sample = layout(tmp_path, clips, lines, audio=PAIR, channel_selector=None).windows(0.5).get("a@0.5-1")
    assert_same([sample["noisy"], sample["clean"]], [torch.stack([a, b], 1)[8000:], torch.stack([c, d], 1)[8000:]])


def test_every_speech_dataset_reads_a_file_for_each_channel(tmp_path):
    clips = {"a.wav": noise(RATE), "b.wav": noise(RATE, 1), "short.wav": noise(100)}
    lines = [
        {"audio_filepath": paths, "duration": 1, "text": "a"} for paths in (["a.wav", "b.wav"], "b.wav", ["b.wav"])
    ]
    a, b, _ = map(torch.tensor, clips.values())
    (batch,) = td.Loader(tarred(tmp_path, clips, lines), batch_size=3)
    assert_same(batch["audio"], torch.stack([(a + b) / 2, b, b]))
    chars = td.TarredAudioToCharDataset(
        tmp_path / "audio_0.tar", tmp_path / "tarred_audio_manifest.json", LABELS, RATE, channel_selector=1
    )
    assert_same(chars[0][0], b)
    with pytest.raises(td.DecodeError, match=r"short\.wav.*Give the channels of a clip the same length"):
        tarred(tmp_path / "uneven", clips, [lines[0] | {"audio_filepath": ["a.wav", "short.wav"]}])[0]


def test_a_channel_is_chosen_only_from_further_clips_that_have_several(tmp_path):
    stereo = noise(RATE, channels=2)
    sample = tarred(tmp_path, {"a.wav": stereo, "b.wav": noise(RATE)}, [LINE], audio=PAIR, channel_selector=1)[0]
    assert_same([sample["noisy"], sample["clean"]], [torch.tensor(stereo[:, 1]), torch.tensor(noise(RATE))])


@pytest.mark.parametrize(
    ("selector", "expected"),
    [("average", lambda x: (x[:, 2] + x[:, 0]) / 2), (1, lambda x: x[:, 0]), (None, lambda x: x[:, [2, 0]])],
)
def test_the_selector_counts_among_the_channels_that_a_line_names(tmp_path, selector, expected):
    samples = noise(RATE, channels=3)
    dataset = tarred(tmp_path, {"a.wav": samples}, [LINE | {"_channels": [2, 0]}], channel_selector=selector)
    (batch,) = td.Loader(dataset, batch_size=1)
    assert_same(batch["audio"][0], expected(torch.tensor(samples)))


def test_a_catalog_gives_further_clips_and_channels_as_members(tmp_path):
    clips = {name: encode(noise(1000, seed)) for seed, name in enumerate(["audio.0", "audio.1", "clean"])}
    write_tar(tmp_path / "all.tar", clips)

    class Own(td.Catalog):
        def shards(self):
            return self.find(tmp_path, ".tar")

        def table(self, shard):
            return pa.table({"file_id": ["a"]})

        def members(self, shard, row):
            return self.tar(self.shards()[0])

    mean = torch.tensor((noise(1000, 0) + noise(1000, 1)) / 2)
    assert_same(next(iter(td.Loader(td.AudioDataset(Own(), sample_rate=RATE), batch_size=1)))["audio"][0], mean)
    sample = td.AudioDataset(Own(), sample_rate=RATE, audio={"noisy": "audio_filepath", "clean": "clean"})[0]
    assert_same(sample, {"noisy": mean, "clean": torch.tensor(noise(1000, 2)), "key": "a"})
    with pytest.raises(td.ManifestError, match=r"no clip under 'claen'.*Did you mean 'clean'"):
        td.AudioDataset(Own(), sample_rate=RATE, audio={"clean": "claen"})[0]


def test_further_clips_are_fetched_ahead_and_checked(tmp_path):
    local = packed(tmp_path, *twins(3), audio=PAIR)
    with Http(tmp_path / "packed") as server:
        paths = f"{server.url}/audio_0.tar", f"{server.url}/tarred_audio_manifest.json"
        remote = td.AudioDataset(*paths, sample_rate=RATE, fields=[], audio=PAIR)
        assert_same(list(td.Loader(remote, batch_size=2)), list(td.Loader(local, batch_size=2)))
        assert td.Loader(remote, batch_size=2).plan().bytes == sum(map(len, map(encode, twins(3)[0].values())))
    tar = tmp_path / "packed" / "audio_0.tar"
    data, clean = bytearray(tar.read_bytes()), encode(-noise(4500, 1))
    data[data.index(clean) + 100] ^= 1
    tar.write_bytes(data)
    with pytest.raises(td.ShardError, match="checksum"):
        list(td.Loader(td.AudioDataset(tmp_path / "packed", sample_rate=RATE, audio=PAIR), batch_size=2))


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        (None, td.ManifestError, "line 2 has no clip under 'target_filepath'"),
        (3, td.ManifestError, "line 2 has 3 under 'target_filepath'"),
        ("gone.wav", td.ShardError, "line 2 lists 'gone.wav'.* no such member"),
        ("clean/a.wav", td.ShardError, "line 2 lists 'clean/a.wav'.* no such member"),
    ],
)
def test_a_line_without_its_further_clip_is_an_error_or_is_skipped(tmp_path, target, error, message):
    clips, lines = {"a.wav": noise(RATE), "b.wav": noise(RATE)}, [LINE, LINE | {"target_filepath": target}]
    with pytest.raises(error, match=message):
        list(tarred(tmp_path, clips, lines, audio=PAIR))
    loader = td.Loader(tarred(tmp_path, clips, lines, audio=PAIR, on_error="skip"), batch_size=2)
    assert [batch["key"] for batch in loader] == [["a#0"]]
    assert len(list(tarred(tmp_path, clips, lines))) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"audio": ["target_filepath"]}, "audio must be a dict"),
        ({"audio": {"clean": "target_path"}}, "'target_path' that audio names. Did you mean 'target_filepath'"),
        ({"audio": {"key": "target_filepath"}}, "calls a clip 'key'"),
        ({"audio": {"duration": "target_filepath"}, "fields": ["duration"]}, "The field 'duration' has the name"),
    ],
)
def test_wrong_arguments_are_refused(tmp_path, options, message):
    with pytest.raises((ValueError, td.TarredError), match=message):
        tarred(tmp_path, *twins(1), **options)


def test_a_state_notices_other_clips_and_a_mix_needs_the_same_names(tmp_path):
    clips, lines = twins(2)
    pairs = tarred(tmp_path / "first", clips, lines, audio=PAIR)
    swapped = tarred(tmp_path / "second", clips, [line | {"target_filepath": "c0.wav"} for line in lines], audio=PAIR)
    single = tarred(tmp_path / "third", clips, lines)
    for other in (swapped, single):
        with pytest.raises(td.TarredError, match=r"other (samples|values under 'target_filepath')"):
            td.Loader(other, batch_size=1).load_state_dict(td.Loader(pairs, batch_size=1).state_dict())
    with pytest.raises(ValueError, match="clean"):
        td.Mix([pairs, single])


def test_saved_windows_leave_a_reference_voice_whole(tmp_path):
    clips = {"a.wav": noise(RATE, 1), "b.wav": noise(RATE, 2), "v.wav": noise(2 * RATE, 3)}
    audio = PAIR | {"voice": "reference_filepath"}
    windows = tarred(tmp_path, clips, [LINE | {"reference_filepath": "v.wav"}], audio=audio).windows(0.5)
    windows.save_manifest(tmp_path / "saved.json")
    again = td.AudioDataset(tmp_path / "audio_0.tar", tmp_path / "saved.json", sample_rate=RATE, audio=audio)
    with pytest.warns(UserWarning, match="so it is read whole"):
        wanted = [[own[name] for name in audio] for own in windows]
    assert_same([[own[name] for name in audio] for own in again], wanted)


@pytest.mark.parametrize(
    ("line", "same_as"),
    [({"audio_filepath": ["l.wav", "r.wav"]}, "both.wav"), ({"audio_filepath": "both.wav", "_channels": [1]}, "r.wav")],
)
def test_noise_has_the_channels_that_its_line_gives(tmp_path, line, same_as):
    both = noise(RATE, 1, channels=2)
    clips = {"l.wav": both[:, 0], "r.wav": both[:, 1], "both.wav": both, "a.wav": noise(RATE // 2, 2)}

    def with_noise(name, noise_line):
        manifest = write_lines(tmp_path / name, [noise_line | {"duration": 1}])
        augmentor = {"noise": {"prob": 1, "manifest_path": str(manifest), "min_snr_db": 0, "max_snr_db": 0}}
        speech = as_files(tmp_path, clips, [{"audio_filepath": "a.wav", "duration": 0.5}], augmentor=augmentor)
        return speech[0]["audio"]

    torch.testing.assert_close(with_noise("given.json", line), with_noise("one.json", {"audio_filepath": same_as}))


def test_encoded_noise_refuses_a_file_for_each_channel(tmp_path):
    clips = {"l.wav": noise(RATE, 1), "r.wav": noise(RATE, 2)}
    tarred(tmp_path, clips, [{"audio_filepath": list(clips), "duration": 1}])
    with pytest.raises(td.ConfigError, match="line 1 is not one file's channels"):
        next(td.AugmentationDataset(tmp_path / "tarred_audio_manifest.json", tmp_path / "audio_0.tar"))
