"""What Lhotse writes is read as Lhotse reads it. Run with Lhotse 2 on the path, this covers its indexed Shar too."""

import inspect

import numpy as np
import pytest
import soundfile
from helpers import RATE, noise, peer

import tarred_datasets as td

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def lhotse():
    return peer("lhotse")


@pytest.fixture(scope="module")
def cuts(lhotse, tmp_path_factory):
    """Whole and truncated cuts, of one channel, of some of a file's, and of a file for each."""
    folder, random = tmp_path_factory.mktemp("lhotse"), np.random.default_rng(0)

    def recorded(name, seed, channels=1, frames=2 * RATE):
        soundfile.write(folder / name, noise(frames, seed, channels), RATE)
        return lhotse.Recording.from_file(folder / name)

    wide, pair = recorded("wide.flac", 1, 3), recorded("left.wav", 2)
    right = lhotse.AudioSource("file", [1], recorded("right.wav", 3).sources[0].source)
    pair = lhotse.fastcopy(pair, sources=[*pair.sources, right], channel_ids=[0, 1])
    wholes = [recorded("mono.wav", 0).to_cut(), wide.to_cut(), wide.to_cut().with_channels([0, 2]), pair.to_cut()]
    wholes += [*wide.to_cut().to_mono(), *pair.to_cut().to_mono()]
    made = []
    for number, whole in enumerate(wholes):
        said = {"channel": whole.channel, "language": "fr", "speaker": f"s{number}", "custom": {"mood": "calm"}}
        whole.supervisions = [
            lhotse.SupervisionSegment(f"{number}-{at}", whole.recording_id, start, 0.2, text=f"été {at}", **said)
            for at, start in enumerate([0.6, 0.9][: 1 + number % 2])
        ]
        whole.custom = {"target": recorded(f"target{number}.wav", 10 + number), "score": number / 2}
        start, duration = random.uniform(0, 0.5), random.uniform(1.1, 1.4)
        part = lhotse.fastcopy(whole, start=start, duration=duration)
        made += [whole.with_id(f"whole.{number}"), part.with_id(f"part/{number}")]
    return lhotse.CutSet(made)


def assert_as_lhotse(data, theirs, further=("target",), atol=0):
    audio = {"audio": "audio_filepath"} | {name: name for name in further}
    fields = ["text", "lang", "speaker", "mood", "score", "supervisions"]
    rate = next(iter(theirs)).sampling_rate  # Lhotse may store Opus at 48 kHz.
    ours = td.AudioDataset(data, sample_rate=rate, audio=audio, fields=fields, channel_selector=None)
    for sample, cut in zip(ours, theirs, strict=True):
        spoken = cut.supervisions
        assert [sample["key"], *(sample[name] for name in fields)] == [
            cut.id,
            " ".join(one.text for one in spoken),
            spoken[0].language,
            spoken[0].speaker,
            spoken[0].mood,
            cut.score,
            [one.to_dict() for one in spoken],
        ]
        for name in audio:
            expected = cut.load_audio() if name == "audio" else cut.load_custom(name)
            np.testing.assert_allclose(sample[name], expected.T.squeeze(), rtol=0, atol=atol, err_msg=cut.id)


@pytest.mark.parametrize("name", ["cuts.jsonl", "cuts.jsonl.gz", "cuts.json", "cuts.json.gz"])
def test_cuts_over_files(cuts, tmp_path, name):
    cuts.to_file(tmp_path / name)
    assert_as_lhotse(tmp_path / name, cuts)


@pytest.mark.parametrize(("form", "atol"), [("wav", 0), ("flac", 0), ("mp3", 1e-4), ("opus", 1e-3)])
@pytest.mark.parametrize("shard_size", [5, None])
def test_a_shar(lhotse, cuts, tmp_path, form, atol, shard_size):
    # MP3 has at most two channels, and Lhotse rounds a part's length anew at the rate that it gives Opus.
    fits = {"mp3": lambda cut: cut.num_channels < 3, "opus": lambda cut: not cut.start}
    cuts = cuts.filter(fits.get(form, lambda cut: True)).to_eager()
    cuts.to_shar(tmp_path, {"recording": form, "target": "flac", "score": "jsonl"}, shard_size=shard_size)
    assert_as_lhotse(tmp_path, lhotse.CutSet.from_shar(in_dir=tmp_path), () if form == "opus" else ["target"], atol)


def test_an_indexed_shar(lhotse, cuts, tmp_path):
    if "compress_jsonl" not in inspect.signature(cuts.to_shar).parameters:
        pytest.skip("needs Lhotse 2")
    cuts.to_shar(tmp_path, {"recording": "flac", "target": "wav", "score": "jsonl"}, shard_size=5, compress_jsonl=False)
    assert list(tmp_path.glob("*.idx"))
    assert_as_lhotse(tmp_path, cuts)


def test_fields_that_were_added_to_a_shar_later(lhotse, cuts, tmp_path):
    bare = lhotse.CutSet([lhotse.fastcopy(cut, custom=None) for cut in cuts])
    bare.to_shar(tmp_path, {"recording": "flac"}, shard_size=5)
    more = lhotse.CutSet([cut.with_custom("vector", None).attach_tensor("vector", np.ones(3)) for cut in cuts])
    more.to_shar(tmp_path, {"target": "wav", "score": "jsonl", "vector": "numpy"}, shard_size=5, include_cuts=False)
    assert_as_lhotse(tmp_path, lhotse.CutSet.from_shar(in_dir=tmp_path))


def test_unaligned_custom_recordings_and_their_channels(lhotse, cuts, tmp_path):
    wide = next(cut.recording for cut in cuts if cut.num_channels == 3)
    more = {"voice": wide, "voice_unaligned": True, "far": wide, "far_channel_selector": [2]}
    cuts = lhotse.CutSet([lhotse.fastcopy(cut, custom=cut.custom | more) for cut in cuts])
    cuts.to_file(tmp_path / "cuts.jsonl")
    assert_as_lhotse(tmp_path / "cuts.jsonl", cuts, ("voice", "far"))


def test_what_lhotse_computes_on_the_fly_is_refused_by_name(lhotse, cuts, tmp_path):
    one = cuts[0]
    kinds = {"MixedCut": one.pad(3), "Speed": one.perturb_speed(1.1), "Resample": one.resample(8000)}
    for name, cut in kinds.items():
        lhotse.CutSet([cut]).to_file(tmp_path / f"{name}.jsonl")
        with pytest.raises(td.ManifestError, match=f"line 1: .* {name}"):
            td.AudioDataset(tmp_path / f"{name}.jsonl", sample_rate=RATE)
