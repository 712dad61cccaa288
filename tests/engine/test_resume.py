"""G5."""

import contextlib
import json
import shutil

import pytest
from helpers import LABELS, ROOT, assert_resumes, corpus, flat, steps, write_lines

import tarred_datasets as td
from tarred_datasets.plan.planner import Planner
from tarred_datasets.plan.versions import PLANNERS


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return corpus(tmp_path_factory.mktemp("data"), [40, 25, 10])


def jitter(sample, context):
    return sample[0] + context.rng.random() + context.step, *sample[1:]


def after(loader, count):
    batches = iter(loader)
    return [next(batches)[4].tolist() for _ in range(count)], json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("caps", [{"batch_size": 8}, {"batch_duration": 0.5}], ids=str)
@pytest.mark.parametrize("strategy", ["scatter", "replicate"])
def test_the_same_set_up_goes_on_bit_for_bit(data, caps, strategy):
    assert_resumes(data.dataset(shuffle_n=1, transform=jitter, shard_strategy=strategy), rank=1, world_size=2, **caps)


def test_sixteen_changes_see_the_epoch_once_with_a_small_state_that_all_ranks_share(tmp_path):
    dataset, seen, state = corpus(tmp_path, [150] * 4).dataset(shuffle_n=1), [], None
    for change in range(17):
        world, caps = (
            change % 3 + 1,
            {"batch_size": 2 + change, "batch_duration": 0.25 + change / 64 if change % 2 else None},
        )
        loaders = [td.Loader(dataset, rank=rank, world_size=world, **caps) for rank in range(world)]
        for loader in loaders:
            loader.load_state_dict(state or loader.state_dict())
        ids, states = zip(*(after(loader, 1) for loader in loaders), strict=True)
        assert all(other == states[0] for other in states)
        seen, state = seen + flat(list(ids)), states[0]
    assert len(json.dumps(state)) < 2048
    loader = td.Loader(dataset, batch_size=50)
    loader.load_state_dict(state)
    assert sorted(seen + flat(steps(loader))) == list(range(600))
    assert (loader.epoch, loader.steps_left) == (1, 12)


def test_a_loaded_place_survives_a_peek_and_its_own_epoch_being_set(data):
    whole, (_, state) = (
        use(td.Loader(data.dataset(), batch_size=8, shuffle=True)) for use in (steps, lambda x: after(x, 3))
    )
    loader = td.Loader(data.dataset(), batch_size=8, shuffle=True)
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    next(iter(loader))
    loader.set_epoch(0)
    assert steps(loader) == whole[3:]
    loader.load_state_dict(state)
    loader.set_epoch(1)
    assert len(steps(loader)) == len(whole)


def test_a_resume_reads_no_consumed_audio(tmp_path):
    data = corpus(tmp_path, [8, 8])
    _, state = after(td.Loader(data.dataset(), batch_size=4), 2)
    data.tars[0].write_bytes(b"gone")
    loader = td.Loader(data.dataset(), batch_size=3)
    loader.load_state_dict(state)
    assert flat(steps(loader)) == list(range(8, 16))


def test_moved_data_is_accepted_and_other_data_is_refused(data, tmp_path):
    _, state = after(td.Loader(data.dataset(), batch_tokens=99), 2)
    moved = data._replace(tars=shutil.copytree(data.manifest.parent, tmp_path / "moved"), manifest=tmp_path / "m.json")
    unused = [data.lines[0] | {"duration": "99"}]
    write_lines(
        moved.manifest, [line | {"audio_filepath": f"/new/{line['audio_filepath']}"} for line in data.lines + unused]
    )
    td.Loader(moved.dataset(max_duration=5), batch_size=2).load_state_dict(state)

    write_lines(moved.manifest, [data.lines[0] | {"text": "changed"}, *data.lines[1:]])
    others = [moved.dataset(), data.dataset(max_duration=0.1), data.dataset().select(range(74, -1, -1))]
    for other in [*others, data.dataset(shard_strategy="replicate"), data.dataset(eos_id=3)]:
        loader = td.Loader(other, batch_size=2)
        with pytest.raises(td.StateError, match="strict=False"):
            loader.load_state_dict(state)
        loader.load_state_dict(state, strict=False)
        assert (loader.epoch, loader.steps_left) == (1, len(loader))


@pytest.mark.parametrize(
    "change", [{"version": 99}, {"planner": 99}, {"epoch": -1}, {"segments": [[1, 1, {"x": 1}]]}, {"segments": 3}]
)
def test_a_state_that_is_not_ours_is_refused(data, change):
    loader = td.Loader(data.dataset(), batch_size=2)
    for state in (loader.state_dict() | change, {}, None):
        with pytest.raises(td.StateError):
            loader.load_state_dict(state)


def test_a_run_keeps_the_planner_that_its_state_names(data, monkeypatch):
    class Backwards(Planner):
        def order(self, epoch, salt):
            return super().order(epoch, salt)[::-1].copy()

    newest = max(PLANNERS)
    _, state = after(td.Loader(data.dataset(), batch_size=25), 1)
    monkeypatch.setitem(PLANNERS, newest + 1, Backwards)
    loader = td.Loader(data.dataset(), batch_size=25)
    assert (loader.state_dict()["planner"], flat(steps(loader))) == (newest + 1, list(range(74, -1, -1)))
    loader.load_state_dict(state)
    assert (loader.state_dict()["planner"], flat(steps(loader))) == (newest, list(range(25, 75)))


def answered(folder, answer="amber", **others):
    return corpus(folder, [6, 6], extra=lambda index: {"answer": answer if index == 7 else "dune"} | others)


def under_text_field(data):
    files = {"manifest_filepath": str(data.manifest), "tarred_audio_filepaths": list(map(str, data.tars))}
    return td.from_config(files | {"use_lhotse": True, "text_field": "answer", "labels": LABELS, "batch_size": 2})


class Answers(td.TarredDataset):
    def __init__(self, folder):
        super().__init__()
        self.rows = self.rows_of(folder)

    def load(self, row, member, context):
        return context.line["answer"]

    def collate(self, samples, allocate):
        return samples


def declaring(dataset, columns):
    dataset.state_columns = columns
    return td.Loader(dataset, batch_size=2)


READERS = {
    "text_field": (under_text_field, False),
    "fields": (lambda data: td.Loader(data.dicts(fields=["answer"]), batch_size=2), False),
    "mix": (lambda data: td.Loader(td.Mix([data.dicts(fields=["answer"])] * 2), batch_size=2), False),
    "declared": (lambda data: declaring(Answers(data.manifest.parent), ["answer"]), False),
    "undeclared": (lambda data: td.Loader(Answers(data.manifest.parent), batch_size=2), True),
    "function": (lambda data: td.Loader(data.dicts(tokenizer=lambda line: [1]), batch_size=2), True),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_state_notices_the_columns_that_make_its_samples(tmp_path, reader):
    make, covers_all = READERS[reader]
    state = make(answered(tmp_path / "first", score=1)).state_dict()
    make(answered(tmp_path / "added", score=1, note="new")).load_state_dict(state)
    changed = make(answered(tmp_path / "changed", "grove", score=1))
    with pytest.raises(td.StateError, match=r"other values under 'answer'.*strict=False"):
        changed.load_state_dict(state)
    with pytest.raises(td.StateError, match="under 'score'") if covers_all else contextlib.nullcontext():
        make(answered(tmp_path / "rescored", score=2)).load_state_dict(state)


def test_a_state_of_format_2_still_resumes(tmp_path):
    stored = json.loads((ROOT / "tests/fixtures/state_v2.json").read_text())
    loader = td.Loader(answered(tmp_path / "same").dicts(fields=["answer"]), batch_duration=0.2, shuffle=True)
    loader.load_state_dict(stored["state"])
    assert [batch["key"] for batch in loader] == stored["rest"]
    with pytest.raises(td.StateError, match="under 'answer'"):
        READERS["fields"][0](answered(tmp_path / "changed", "grove")).load_state_dict(stored["state"])


def test_a_state_of_format_1_still_resumes(data):
    stored = json.loads((ROOT / "tests/fixtures/state_v1.json").read_text())
    loader = td.Loader(data.dataset(shuffle_n=1), batch_duration=0.4, rank=1, world_size=2)
    loader.load_state_dict(stored["state"])
    assert steps(loader) == stored["rest"]


@pytest.mark.parametrize(
    "settings",
    [{"batch_size": 2**40}, {"source_order": "fixed_order"}, {"source_batch_size": [1, 2]}, {"window": 2**70}],
    ids=str,
)
def test_a_state_with_odd_settings_works_or_is_a_state_error(tmp_path, settings):
    loader = td.Loader(corpus(tmp_path, [4]).dataset(), batch_size=1)
    next(iter(loader))
    state = loader.state_dict()
    state["segments"][0][2] |= settings
    if "batch_size" in settings:
        loader.load_state_dict(state)
        assert loader.steps_left == 0
    else:
        with pytest.raises(td.StateError):
            loader.load_state_dict(state)


@pytest.mark.parametrize("reader", ["declared", "undeclared", "function"])
def test_a_state_notices_a_column_that_is_gone(tmp_path, reader):
    make, _ = READERS[reader]
    state = make(answered(tmp_path / "first")).state_dict()
    with pytest.raises(td.StateError, match="under 'answer'"):
        make(corpus(tmp_path / "renamed", [6, 6], extra=lambda index: {"Answer": "dune"})).load_state_dict(state)


class Declaring(td.TarredAudioToCharDataset):
    state_columns = ("answer",)


class Loading(td.AudioDataset):
    def load(self, row, member, context):
        return super().load(row, member, context) | {"answer": context.line["answer"]}


@pytest.mark.parametrize(
    "make",
    [lambda data: Declaring(*data[:2], LABELS, 16000), lambda data: Loading(*data[:2], sample_rate=16000)],
)
def test_a_state_notices_what_a_subclass_reads(tmp_path, make):
    state = td.Loader(make(answered(tmp_path / "first")), batch_size=2).state_dict()
    with pytest.raises(td.StateError, match="under 'answer'"):
        td.Loader(make(answered(tmp_path / "changed", "grove")), batch_size=2).load_state_dict(state)


def test_a_misspelt_column_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match=r"No line has the 'anser' of state_columns. Did you mean 'answer'"):
        declaring(answered(tmp_path).dataset(), ["anser"]).state_dict()


def test_a_mix_resumes_when_one_more_source_gets_a_transform(tmp_path):
    data = answered(tmp_path)
    plain, transformed = data.dicts(), data.dicts(transform=lambda sample, context: sample)
    _, state = next(iter(loader := td.Loader(td.Mix([transformed, plain]), batch_size=4))), loader.state_dict()
    resumed = td.Loader(td.Mix([transformed, transformed]), batch_size=4)
    resumed.load_state_dict(state)
    assert resumed.steps_left == 5


@pytest.mark.parametrize("batch_size", [8, 5])
def test_a_count_past_the_end_of_the_epoch_is_warned_of(data, batch_size):
    state = after(td.Loader(data.dataset(), batch_size=8), 1)[1]
    state["segments"][0][0] = 11
    loader = td.Loader(data.dataset(), batch_size=batch_size)
    loader.load_state_dict(state)
    with pytest.warns(UserWarning, match="more batches than epoch 0 has"):
        assert (list(loader), loader.epoch) == ([], 1)


def test_an_epoch_as_large_as_a_clock_in_nanoseconds_is_resumed_or_refused(data):
    mix = td.Mix([data.dataset(), data.dataset()], [1, 2])
    loader, resumed = (td.Loader(mix, batch_size=8, shuffle=True) for _ in range(2))
    loader.set_epoch(10**18)
    batches, _ = after(loader, 3)
    resumed.load_state_dict(after(loader, 1)[1])
    assert after(resumed, 2)[0] == batches[1:]
    course = td.Loader(td.Mix({"a": data.dataset(), "b": data.dataset()}, [1, 2]), batch_size=8)
    with pytest.raises(ValueError, match="epoch must be at most"):
        course.set_epoch(10**18)
