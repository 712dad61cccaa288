"""`tarred bench`. Rates are checked on a simulated clock or against sleeps, which no load can make shorter."""

import ast
import dataclasses
import json
import logging
import multiprocessing
import os
import signal
import time
from types import SimpleNamespace

import pytest
import soundfile
from helpers import LABELS, RATE, ROOT, command, corpus, encode, loose, noise, write_lines, write_tar
from servers import Http

import tarred_datasets as td
from tarred_datasets.audio.augment.augmentor import AudioAugmentor
from tarred_datasets.engine.loader.feed import Delivery
from tarred_datasets.packing.executor import usable_cores
from tarred_datasets.tools.bench import stages, timing
from tarred_datasets.tools.bench.advice import advise
from tarred_datasets.tools.bench.contents import ClipFormat
from tarred_datasets.tools.bench.findings import Breakdown, Findings, Trial
from tarred_datasets.tools.bench.measure import default_workers, measure
from tarred_datasets.tools.bench.stages import Profile, Stage

TEXTS = ROOT / "tests/fixtures/runs_0.1.0/data"
NAP = 0.01

counts_reads = pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="the system does not count reads")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return corpus(tmp_path_factory.mktemp("data"), [12, 12], seconds=lambda index: 0.25)


def bench(*arguments):
    done = command("bench", "--seconds", 0.05, "--json", *arguments)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def per_sample(trial):
    return trial["per_second"] / trial["samples_per_second"]


def config_of(data, path, **keys):
    files = {"tarred_audio_filepaths": str(data.manifest.parent), "manifest_filepath": str(data.manifest)}
    section = {"is_tarred": True, "sample_rate": RATE, "labels": LABELS, "batch_size": 4} | files | keys
    return write_lines(path, [{"model": {"train_ds": section}}])


def test_speech_is_counted_in_seconds_for_each_count_of_workers(data):
    before = signal.getsignal(signal.SIGALRM)
    found = bench(data.manifest.parent, "--workers", "2,0", "--workers", 1, "--batch-size", 4)
    assert [trial["workers"] for trial in found["trials"]] == [0, 1, 2]
    for trial in found["trials"]:
        assert per_sample(trial) == pytest.approx(0.25)
        assert trial["samples_per_second"] == pytest.approx(4 * trial["batches_per_second"])
        assert trial["first_batch_seconds"] > 0
    assert (found["unit"], found["samples"], found["steps"], found["padding"]) == ("audio seconds", 24, 6, 0)
    assert sum(found["breakdown"]["stages"].values()) == pytest.approx(1)
    assert found["advice"][0].startswith("Use num_workers=")
    assert (multiprocessing.active_children(), signal.getsignal(signal.SIGALRM)) == ([], before)


def test_clips_without_a_manifest_are_measured_at_their_own_rate(tmp_path):
    members = {}
    for index, (rate, channels, kind) in enumerate([(8000, 1, "FLAC")] * 3 + [(44100, 2, "WAV")]):
        members[f"u{index}.json"] = b"{}"
        members[f"u{index}.{kind.lower()}"] = encode(noise(rate // 2, index, channels), rate, kind)
    found = bench(write_tar(tmp_path / "clips.tar", members), "--workers", 0)
    assert (found["sample_rate"], per_sample(found["trials"][0])) == (8000, pytest.approx(0.5))
    formats = [(own["decoder"].split()[0], own["rate"], own["channels"], own["share"]) for own in found["formats"]]
    assert formats == [
        ("FLAC", 8000, 1, pytest.approx(0.75, abs=0.15)),
        ("WAV", 44100, 2, pytest.approx(0.25, abs=0.15)),
    ]
    assert bench(tmp_path / "clips.tar", "--workers", 0, "--sample-rate", 22050)["sample_rate"] == 22050


def test_without_a_config_bad_clips_are_skipped_and_counted_unless_all_are_bad(tmp_path):
    def manifest_of(names):
        return write_lines(tmp_path / "m.json", [{"audio_filepath": name, "duration": 0.25} for name in names])

    bad = {f"bad{index}.wav": b"junk" * 99 for index in range(17)}
    for name, content in (bad | {"good.wav": encode(noise(2000), 8000)}).items():
        (tmp_path / name).write_bytes(content)
    found = bench(manifest_of([*bad, "good.wav"]), "--workers", 0)
    assert (found["skipped"], found["sample_rate"], per_sample(found["trials"][0])) == (17, 8000, pytest.approx(0.25))
    assert "cannot be decoded" in found["first_error"]
    done = command("bench", tmp_path / "m.json", "--workers", 0, "--seconds", 0.001, "--batch-size", 1)
    assert (done.exit_code, "`tarred verify` lists all" in done.stdout) == (0, True)
    for options in ((), ("--sample-rate", 8000)):
        done = command("bench", manifest_of(bad), "--workers", 0, *options)
        assert (done.exit_code, "cannot be decoded" in done.stderr) == (1, True)


def test_loose_files_are_read_and_their_padding_is_found(tmp_path):
    manifest = loose(tmp_path, ["a.wav", "b.wav", "c.wav"])
    found = bench(manifest, "--workers", 0)
    assert (found["padding"], per_sample(found["trials"][0])) == pytest.approx((1 / 3, 0.125), rel=0.05)
    assert "33% of each batch is padding. Use batch_duration" in found["advice"][-1]
    assert bench(manifest, "--workers", 0, "--batch-duration", 0.1)["padding"] == 0


@pytest.mark.parametrize(
    ("folder", "kind", "masks"),
    [
        ("text", td.TarredL2RLanguageModelingDataset, [1]),
        ("pairs", td.TarredTranslationDataset, [1, 3]),
        ("batches", td.TarredTranslationDataset, [1, 3]),
    ],
)
def test_text_is_counted_in_tokens_without_padding(folder, kind, masks):
    tokenizers = [SimpleNamespace(pad_id=0)] * len(masks)
    dataset = kind(None, TEXTS / folder / "metadata.json", *tokenizers)
    tokens = sum(float(batch[at].sum()) for batch in td.Loader(dataset, batch_size=1) for at in masks)
    found = bench(TEXTS / folder, "--workers", 0, *(() if folder == "batches" else ("--batch-size", 1000)))
    assert (found["dataset"], found["unit"], found["formats"]) == (kind.__name__, "tokens", [])
    assert per_sample(found["trials"][0]) == pytest.approx(tokens / len(dataset), rel=0.1)


def test_pairs_as_dicts_are_counted_in_tokens_of_both_sides(tmp_path):
    section = {"kind": "translation", "data": str(TEXTS / "pairs"), "batch_size": 1000}
    sizes = [len(pair["input_ids"]) + len(pair["labels"]) for pair in td.TranslationDataset(TEXTS / "pairs")]
    found = bench(write_lines(tmp_path / "pairs.yaml", [{"train_ds": section}]), "--workers", 0)
    assert (found["dataset"], found["unit"]) == ("TranslationDataset", "tokens")
    assert per_sample(found["trials"][0]) == pytest.approx(sum(sizes) / len(sizes), rel=0.1)


def test_a_config_is_measured_as_it_is_and_the_report_stays_text(data, tmp_path):
    config = config_of(data, tmp_path / "model.yaml", augmentor={"white_noise": {"prob": 1}})
    found = bench(config, "train_ds.batch_size=6", "--workers", 0, "--seconds", 0.3)
    assert (found["dataset"], found["caps"]) == ("TarredAudioToCharDataset", {"batch_size": 6})
    assert found["breakdown"]["stages"]["augmenting"] > 0

    sets = {"manifest_filepath": [str(loose(tmp_path, ["a.wav"]))] * 2, "name": ["\x1b[2J", "b"]}
    write_lines(config, [{"model": {"validation_ds": sets | {"sample_rate": RATE, "labels": LABELS, "batch_size": 1}}}])
    assert list(bench(config, "--section", "validation_ds", "--workers", 0)["loaders"]) == sets["name"]
    done = command("bench", config, "--section", "validation_ds", "--workers", 0, "--seconds", 0.05)
    assert "\\x1b[2J" in done.stdout and "\x1b" not in done.stdout + done.stderr
    for part in ("audio seconds/s", "first batch", "The data ran out", "Where the time goes", "100% WAV by"):
        assert part in done.stdout


def test_skipped_samples_earn_nothing_and_are_named_once(tmp_path):
    made = corpus(tmp_path, [2], seconds=lambda index: 0.25)
    write_tar(made.tars[0], {"u0.wav": encode(noise(4000)), "u1.wav": b"no audio"})
    config = config_of(made, tmp_path / "model.yaml", on_error="skip")
    done = command("bench", config, "--workers", 0, "--seconds", 0.05, "--json")
    (trial,) = json.loads(done.stdout)["trials"]
    assert trial["per_second"] == pytest.approx(0.25 * trial["batches_per_second"])
    assert (done.stderr.count("Skipped 'u1'"), logging.getLogger("tarred_datasets").filters) == (1, [])
    stopped = command("bench", config, "model.train_ds.on_error=raise", "--workers", 0)
    assert stopped.exit_code == 1 and "'u1.wav' in" in stopped.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["SPEECH", "--workers", "1,x"], "give counts from 0 to 512"),
        (["SPEECH", "--workers", "-1"], "give counts from 0 to 512"),
        (["SPEECH", "--seconds", "nan"], "--seconds must be a number above 0"),
        (["SPEECH", "--step-seconds", "-1"], "--step-seconds must be a number above 0"),
        (["SPEECH", "--batch-tokens", "99"], "needs a tokenizer"),
        (["SPEECH", "a=1"], "need a config"),
        (["model.yaml", "--batch-size", "2"], "such as train_ds.batch_size="),
        ([TEXTS / "text", "--sample-rate", "8000"], "holds text"),
        ([TEXTS / "batches", "--batch-size", "2"], "a whole batch already"),
        (["nowhere"], "nowhere"),
    ],
)
def test_bad_input_is_explained(data, arguments, message):
    done = command("bench", *(data.manifest.parent if own == "SPEECH" else own for own in arguments))
    assert done.exit_code and message in done.stderr


def nap(first, *others):
    time.sleep(NAP)
    return first


def nap_over_batch(signal, lengths):
    time.sleep(4 * NAP)
    return signal, lengths


@pytest.mark.parametrize(
    ("stage", "of_dataset", "of_loader"),
    [
        (Stage.USER, {"transform": nap}, {}),
        (Stage.USER, {}, {"collate_fn": lambda samples: list(map(nap, samples))}),
        (Stage.AUGMENTING, {"augmentor": AudioAugmentor([(1, SimpleNamespace(perturb=nap))])}, {}),
        (Stage.TOKENIZING, {"tokenizer": lambda line: nap([1, 2])}, {}),
        (Stage.FEATURES, {}, {"features": nap_over_batch}),
    ],
)
def test_a_slow_part_is_blamed_on_its_stage(data, stage, of_dataset, of_loader):
    found = measure(td.Loader(data.dicts(**of_dataset), batch_size=4, **of_loader), [], 0.3)
    assert found.breakdown.stages[stage] > 0.5
    assert found.breakdown.stages.get(Stage.WAITING, 0) < 0.2


@pytest.mark.parametrize(("stage", "kind", "rate"), [(Stage.RESAMPLING, "WAV", 44100), (Stage.DECODING, "OGG", 8000)])
def test_time_in_c_is_blamed_on_the_stage_that_called_it(tmp_path, stage, kind, rate):
    soundfile.write(tmp_path / "clip", noise(8000 * 20), 8000, format=kind)
    manifest = write_lines(tmp_path / "clips.json", [{"audio_filepath": "clip", "duration": 20}] * 4)
    found = measure(td.Loader(td.AudioDataset(manifest, sample_rate=rate), batch_size=1), [], 0.4)
    assert next(iter(found.breakdown.stages)) == stage


def test_the_kernels_time_is_split_by_a_plain_read_and_by_its_sleep():
    profile = Profile()
    profile.seconds |= {Stage.DECODING: 8, Stage.READING: 1, Stage.USER: 1}
    profile.asleep |= {Stage.DECODING: 3, Stage.READING: 0.5, Stage.USER: 1}
    by_kernel = {Stage.WAITING: 0.35, Stage.DECODING: 0.3, Stage.READING: 0.25, Stage.USER: 0.1}
    assert profile.shares(read_by_kernel=2) == pytest.approx(by_kernel)
    assert profile.shares(read_by_kernel=0)[Stage.DECODING] == pytest.approx(0.8)
    assert Stage.DECODING not in profile.shares(read_by_kernel=99)


@counts_reads
def test_a_slow_server_shows_in_the_first_read_and_flatters_no_count(tmp_path):
    corpus(tmp_path, [24] * 4, seconds=lambda index: 1)
    assert command("index", tmp_path).exit_code == 0
    with Http(tmp_path, delay=0.2) as server:
        found = bench(server.url + "/audio_{0..3}.tar", "--workers", "0,1", "--sample-rate", RATE, "--seconds", 0.2)
    assert found["first_read"]["cold"] > 0.5 and found["first_read"]["stages"]["waiting for storage"] > 0.3
    assert [trial["cold"] < 0.1 for trial in found["trials"]] == [True, True]
    assert any("The first read waited for storage" in advice for advice in found["advice"])


def test_on_data_larger_than_the_time_allows_no_sample_is_read_twice(tmp_path):
    seen = []

    def note(sample, context):
        seen.append(sample["key"])
        return nap(sample)

    loader = td.Loader(corpus(tmp_path, [300]).dicts(transform=note), batch_size=2, shuffle=True)
    found = measure(loader, [0], 0.1)
    assert (found.first_read, len(seen)) == (None, len(set(seen)))
    assert 8 <= len(seen) <= 30
    assert loader.state_dict() == td.Loader(loader.dataset, batch_size=2, shuffle=True).state_dict()


@pytest.mark.parametrize("batch_size", [1, 12])
def test_workers_never_seem_faster_than_their_work_allows(data, batch_size):
    found = measure(td.Loader(data.dicts(transform=nap), batch_size=batch_size), [0, 1], 0.2)
    assert [trial.samples_per_second < 1.2 / NAP for trial in found.trials] == [True, True]


def test_a_training_step_gives_the_share_that_it_waits(data):
    (trial,) = measure(td.Loader(data.dicts(transform=nap), batch_size=4), [0], 0.1, step_seconds=0.04).trials
    assert 0.04 * trial.batches_per_second <= trial.waited <= 1 - 0.04 * trial.batches_per_second


def simulated(clock, pipeline, slow_start):
    """Deliveries of workers that each take a second for a batch, the last of them starting late."""
    free = [0.0] * (pipeline.workers - 1) + [slow_start]
    while True:
        ready = []
        for taken in range(1, pipeline.steps + 1):
            while len(ready) < min(taken - 1 + pipeline.ahead, pipeline.steps):
                worker = len(ready) % pipeline.workers
                free[worker] = max(free[worker], clock.now) + 1
                ready.append(free[worker])
            clock.now = max(clock.now, ready[taken - 1])
            yield Delivery(None, 0, taken, pipeline.steps - taken)


@pytest.mark.parametrize("steps", [4, 8, 20, 24, 1000])
@pytest.mark.parametrize("slow_start", [0, 50])
def test_the_steady_rate_owes_nothing_to_batches_made_before_the_clock_started(monkeypatch, steps, slow_start):
    clock, pipeline = SimpleNamespace(now=0.0), timing.Pipeline(workers=4, prefetch=2, steps=steps)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    timed = timing.time_steady(simulated(clock, pipeline, slow_start), pipeline, seconds=0.5, step=0)
    assert (timed.first_batch, len(timed.deliveries) / timed.seconds) == (1, 4)


def test_the_default_counts_suit_the_cores_that_may_be_used(tmp_path, monkeypatch):
    assert [default_workers(1, 0), default_workers(6, 3)] == [[0, 1], [0, 1, 2, 3, 4, 6]]
    assert default_workers(200, 0)[-2:] == [16, 32]
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(8), raising=False)
    assert usable_cores(tmp_path) == 8
    for quota, cores in (("max 100000\n", 8), ("250000 100000\n", 3)):
        (tmp_path / "cpu.max").write_text(quota)
        assert usable_cores(tmp_path) == cores


def trials(*rates, waited=1.0, cold=0.0):
    return [Trial(workers, rate, 1, 1, 0.1, waited**workers, cold * workers) for workers, rate in enumerate(rates)]


def spent(stage):
    return Breakdown(1, 0, {stage: 0.6, Stage.OTHER: 0.4})


def only(decoder, rate=RATE, channels=1):
    return {ClipFormat(decoder, rate, channels): 1.0}


SOUND = Findings(
    *("AudioDataset", 9000, 300, RATE, {"batch_size": 30}, True, 0.05, "audio seconds", 3, "avx2", 0),
    *(trials(1), spent(Stage.DECODING), None, only("FLAC by the kernel")),
)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"trials": trials(9, 5, 10, 10.2)}, ["num_workers=2: more gave little"]),
        ({"trials": trials(9, 5, 6)}, ["num_workers=2, and try more"]),
        ({"trials": trials(9, 5, 6), "step_seconds": 1}, ["num_workers=0"]),
        ({"trials": trials(1, 2, 3, 4, cold=0.3), "steps": 2}, ["num_workers=3", "more data", "in a cache"]),
        (
            {"trials": trials(1, 2, 3, 4, waited=0.1), "step_seconds": 1, "kernel": None},
            ["num_workers=2: steps of 1 s"],
        ),
        ({"kernel": None, "formats": only("FLAC by dr_flac")}, ["Install a C compiler"]),
        ({"kernel": None, "formats": only("MP3 by libsndfile")}, ["--force-codec flac"]),
        ({"formats": only("Opus by libsndfile")}, ["libopus, or the av extra", "--force-codec flac"]),
        ({"breakdown": spent(Stage.RESAMPLING), "formats": only("WAV by x", 48000)}, ["OUT --sample-rate 16000"]),
        ({"breakdown": spent(Stage.MIXING), "formats": only("WAV by x", channels=2)}, ["OUT --mono"]),
        ({"breakdown": spent(Stage.WAITING)}, ["Waiting for storage takes 60%"]),
        ({"breakdown": spent(Stage.FEATURES)}, ["on the GPU"]),
        ({"padding": 0.4, "unit": "tokens"}, ["Use batch_tokens"]),
        ({"padding": 0.4, "caps": {"batch_duration": 60}}, ["Use bucketing=True"]),
        ({"padding": 0.4, "could_bucket": False}, []),
    ],
)
def test_advice_follows_from_the_measurements(changes, expected, monkeypatch):
    monkeypatch.delenv("TARRED_KERNEL", raising=False)
    for advice, part in zip(advise(dataclasses.replace(SOUND, **changes)), expected, strict=True):
        assert part in advice


def test_a_kernel_that_is_turned_off_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("TARRED_KERNEL", "off")
    (advice,) = advise(dataclasses.replace(SOUND, kernel=None))
    assert "Unset TARRED_KERNEL" in advice


def test_every_function_that_the_profiler_knows_by_name_exists():
    names = [
        ".".join([*path.relative_to(ROOT).with_suffix("").parts, node.name]).replace(".__init__.", ".")
        for path in (ROOT / "tarred_datasets").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.FunctionDef)
    ]
    known = [stages._PACKAGE + own for own in (*stages._STAGES, *stages._CALLS_USERS)]
    known += [own for own in (*stages._LEFT_OUT, stages._OUTERMOST) if own.startswith(stages._PACKAGE)]
    assert [own for own in known if not any(name.startswith(own) for name in names)] == []
