import json
import unicodedata

import pytest
import torch
from helpers import LABELS, RATE, assert_same, corpus, encode, noise, one_shard, write_lines, write_tar

import tarred_datasets as td


def clip(frames):
    return encode(noise(frames))


def lengths(dataset):
    return [int(sample[1]) for sample in dataset]


def dataset(tars, manifests, **options):
    return td.TarredAudioToCharDataset(tars, manifests, LABELS, RATE, **options)


@pytest.mark.parametrize("shard_id", [{}, {"shard_id": 0}])
def test_lines_find_their_members(tmp_path, shard_id):
    members = {
        "README": b"text",
        "./v1.2_u 0.wav": clip(1),
        "._v1.2_u 0.wav": b"side file",
        "s1/u.wav": clip(2),
        "s2/u.wav": clip(3),
        "other.txt": b"sidecar",
        "other.flac": encode(noise(4), format="FLAC"),
        "a-subway.wav": clip(5),
        "own-sub1.wav": clip(6),
        "own.wav": clip(7),
        unicodedata.normalize("NFD", "é.wav"): clip(8),
        "unlisted.wav": clip(9),
    }
    names = ["v1.2_u 0.wav", "/data/s1/u.wav", "C:\\data\\s2\\u.wav", "x/other.wav", "a-subway.wav", "own-sub1.wav"]
    names += ["own-sub2.wav", "é.wav"]
    assert lengths(one_shard(tmp_path, members, [{"audio_filepath": name} | shard_id for name in names])) == [
        *range(1, 9)
    ]


def test_every_segment_of_a_file_is_a_sample(tmp_path):
    audio = noise(RATE)
    names = ["x.wav", "x-sub1.wav", "x.wav", "x-sub7.wav"]
    lines = [{"audio_filepath": name, "offset": i / 4, "duration": 0.25} for i, name in enumerate(names)]
    samples = one_shard(tmp_path, {"x.wav": encode(audio)}, lines)
    assert_same(torch.cat([sample[0] for sample in samples]), torch.from_numpy(audio))
    assert_same(samples.get("x-sub7"), samples[3])


@pytest.mark.parametrize(
    ("members", "names"),
    [(["s1/u.wav", "s2/u.wav"], ["u.wav"]), (["u.wav"], ["a/u.wav", "b/u.wav"]), (["u.wav"] * 2, ["u.wav"])],
)
def test_an_ambiguous_match_is_an_error(tmp_path, members, names):
    with pytest.raises(td.ShardError, match=r"manifest.json, line 1 lists .*ambiguous"):
        list(one_shard(tmp_path, [(name, clip(1)) for name in members], names))


def test_one_name_in_two_shards_needs_a_shard_id(tmp_path):
    tars = [write_tar(tmp_path / f"audio_{i}.tar", {"x.wav": clip(i + 1)}) for i in range(2)]
    line = {"audio_filepath": "x.wav", "duration": None}
    assert lengths(dataset(tars, write_lines(tmp_path / "m.json", [line | {"shard_id": i} for i in (1, 0)]))) == [1, 2]
    with pytest.raises(td.ShardError, match=r"line 1: 'x.wav' is ambiguous.*audio_0.tar and .*audio_1.tar"):
        dataset(tars, write_lines(tmp_path / "n.json", [line]))


@pytest.mark.parametrize("shard_ids", [True, False])
def test_shard_ids_and_names_are_scoped_to_their_manifest(tmp_path, shard_ids):
    parts = [corpus(tmp_path / f"b{i}", [2, 1], seconds=lambda _, i=i: i / 8, shard_ids=shard_ids) for i in (1, 2)]
    both = dataset(f"{tmp_path}/b{{1,2}}/audio_{{0..1}}.tar", ",".join(str(part.manifest) for part in parts))
    assert lengths(both) == [2000] * 3 + [4000] * 3


def test_sharded_manifests_need_no_process_group(tmp_path):
    data = corpus(tmp_path, [2, 3])
    for shard in range(2):
        write_lines(
            tmp_path / f"sharded_manifests/manifest_{shard}.json", [x for x in data.lines if x["shard_id"] == shard]
        )
    sharded = dataset(tmp_path, f"{tmp_path}/sharded_manifests/manifest__OP_0..1_CL_.json", shard_manifests=True)
    assert_same(list(sharded), list(dataset(tmp_path, data.manifest)))


def test_rows_follow_the_shards_and_ids_follow_the_manifest(tmp_path):
    data = corpus(tmp_path, [2, 2, 2])
    some = dataset([data.tars[2], data.tars[0]], data.manifest, return_sample_id=True)
    assert [sample[4] for sample in some] == [4, 5, 0, 1]
    assert len(some) == 4
    assert some.stats.filtered == {"shard_not_given": 2}
    assert some.get_manifest_sample(5).audio_file == "u5.wav"


def test_renamed_tars_are_joined_by_name(tmp_path):
    data = corpus(tmp_path, [2, 2])
    renamed = [tar.rename(tmp_path / f"part-{number + 1}.tar") for number, tar in enumerate(data.tars)]
    assert [sample[4] for sample in dataset(renamed, data.manifest, return_sample_id=True)] == [0, 1, 2, 3]


def test_a_shard_is_indexed_only_when_it_is_read(tmp_path):
    samples = corpus(tmp_path, [2, 2, 2]).dataset(cache_dir=tmp_path / "cache")
    assert not list(tmp_path.glob("cache/index/*.arrow"))
    assert samples[3][4] == 3
    assert len(list(tmp_path.glob("cache/index/*.arrow"))) == 1


def test_a_parse_function_reads_any_line_format(tmp_path):
    data = corpus(tmp_path, [3])
    (tmp_path / "list.txt").write_text("".join(f"{x['audio_filepath']}|{json.dumps(x['text'])}\n" for x in data.lines))

    def parse(line, path):
        assert path == str(tmp_path / "list.txt")
        name, text = line.split("|")
        return {"audio_file": name, "duration": None, "text": json.loads(text), "offset": None, "token_labels": None}

    parsed = dataset(data.tars, tmp_path / "list.txt", manifest_parse_func=parse)
    assert_same(list(parsed), list(dataset(data.tars, data.manifest)))


def test_construction_fails_on_a_missing_shard_or_no_lines(tmp_path):
    data = corpus(tmp_path, [2])
    with pytest.raises(td.ShardError, match=r"audio_1\.tar"):
        dataset(f"{tmp_path}/audio_{{0..1}}.tar", data.manifest)
    with pytest.raises(td.ManifestError, match=r"No line of .* is left \(left out: \{'min_duration': 2\}\)"):
        data.dataset(min_duration=5)


def two_corpora(folder, names_of, tar_name="{corpus}/audio_{shard}.tar"):
    """A clip's length tells its corpus, its shard and its place. Returns the tars, each corpus's lines, and those."""
    tars, lines, frames = [], {}, []
    for number, (name, names) in enumerate(names_of.items()):
        lines[name] = []
        for shard in range(2):
            own = {f"{shard}{base}.wav": 100 * number + 10 * shard + at + 1 for at, base in enumerate(names)}
            path = folder / tar_name.format(corpus=name, shard=shard)
            tars.append(write_tar(path, {member: clip(size) for member, size in own.items()}))
            lines[name] += [
                {"audio_filepath": member, "duration": None, "shard_id": shard, "text": "a" * size}
                for member, size in own.items()
            ]
            frames += own.values()
    return tars, lines, frames


def assert_each_has_its_own_clip(tars, manifests, frames):
    samples = td.AudioDataset(tars, manifests, sample_rate=RATE)
    assert [(len(sample["audio"]), len(sample["text"])) for sample in samples] == [(size, size) for size in frames]


@pytest.mark.parametrize("tar_name", ["{corpus}/audio_{shard}.tar", "tars/{corpus}_{shard}.tar"])
@pytest.mark.parametrize(
    "places",
    [("m/1.json", "m/2.json"), ("x/m.json", "y/m.json"), ("a/m.json", "y/m.json"), ("a/one.json", "a/two.json")],
)
def test_corpora_with_equal_names_pair_with_their_manifests_in_order(tmp_path, places, tar_name):
    tars, lines, frames = two_corpora(tmp_path, {"a": "xy", "b": "xy"}, tar_name)
    manifests = [write_lines(tmp_path / place, own) for place, own in zip(places, lines.values(), strict=True)]
    assert_each_has_its_own_clip(tars, manifests, frames)


@pytest.mark.parametrize("names_of", [{"a": "xy", "b": "xyz"}, {"a": "xyw", "b": "xyz"}, {"a": "xyz", "b": "xy"}])
def test_names_that_tell_the_corpora_apart_beat_the_order(tmp_path, names_of):
    tars, lines, frames = two_corpora(tmp_path, names_of)
    assert_each_has_its_own_clip(tars, [write_lines(tmp_path / f"m/{n}.json", lines[n]) for n in "ba"], frames)


def test_series_of_manifests_pair_with_corpora(tmp_path):
    tars, lines, frames = two_corpora(tmp_path, {"a": "xy", "b": "xy"})
    halves = [(f"m/{n}_{half}.json", lines[n][half::2]) for n in "ab" for half in range(2)]
    manifests = [write_lines(tmp_path / place, own) for place, own in [*halves, ("m/b_2.json", [])]]
    samples = td.AudioDataset(tars, manifests, sample_rate=RATE)
    assert sorted((len(sample["audio"]), len(sample["text"])) for sample in samples) == [(n, n) for n in frames]


def test_one_manifest_of_two_such_corpora_has_to_name_the_tars(tmp_path):
    tars, lines, frames = two_corpora(tmp_path, {"a": "xyw", "b": "xyz"})
    with pytest.raises(td.ShardError, match=r"line 1: '0x.wav' is ambiguous.*Its shard_id does not tell them apart"):
        dataset(tars, write_lines(tmp_path / "both.json", lines["a"] + lines["b"]))
    named = [line | {"_tar": f"{n}/audio_{line['shard_id']}.tar"} for n in "ab" for line in lines[n]]
    assert_each_has_its_own_clip(tars, write_lines(tmp_path / "named.json", named), frames)


@pytest.mark.parametrize("parts", [1, 2], ids=["a manifest for each corpus", "one for each tar"])
def test_durations_refute_a_wrong_order_of_corpora(tmp_path, parts):
    tars, manifests = [], []
    for name, frames in (("a", RATE // 4), ("b", RATE // 2)):
        tars += [write_tar(tmp_path / f"{name}/audio_{n}.tar", {f"{n}.wav": clip(frames)}) for n in range(2)]
        lines = [{"audio_filepath": f"{n}.wav", "duration": frames / RATE, "text": name} for n in range(2)]
        manifests += [write_lines(tmp_path / f"m/{name}_{n}.json", lines[n::parts]) for n in range(parts)]
    assert lengths(dataset(tars, manifests)) == [RATE // 4] * 2 + [RATE // 2] * 2
    with pytest.raises(td.ShardError, match=r"b_0\.json, line 1 goes with .*a/audio_0\.tar by the order.*b/audio_0"):
        dataset(tars, manifests[parts:] + manifests[:parts])


def test_durations_that_fit_no_corpus_leave_the_order_alone(tmp_path):
    tars, lines, frames = two_corpora(tmp_path, {"a": "xy", "b": "xy"})
    manifests = [write_lines(tmp_path / f"m/{n}.json", [line | {"duration": 9} for line in lines[n]]) for n in "ab"]
    assert lengths(dataset(tars, manifests)) == frames


@pytest.mark.parametrize("file", ["m.json", "metadata.jsonl"])
def test_several_manifests_as_data_each_bring_the_tars_beside_them(tmp_path, file):
    _, lines, frames = two_corpora(tmp_path, {"a": "xy", "b": "xy"})
    manifests = [write_lines(tmp_path / name / file, lines[name]) for name in "ab"]
    for data in (manifests, f"{tmp_path}/{{a,b}}/{file}", f"{tmp_path}/*/{file}"):
        assert_each_has_its_own_clip(data, None, frames)
