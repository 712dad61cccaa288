"""`attach_to_trainer`, with tiny models of transformers."""

import importlib
import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_same, corpus, peer, read_lines, torchrun

import tarred_datasets as td

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
COUNT = 23
KEYS = [f"u{index}" for index in range(COUNT)]
CUTS = (2, 10, 12)  # Within an epoch, with fewer batches left of it than a step takes, and at its end.
SAVING = {"save_strategy": "steps", "save_steps": 1}


@pytest.fixture(scope="module")
def transformers():
    peer("accelerate")
    return peer("transformers")


@pytest.fixture(scope="module")
def runs(transformers):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "tests/trainers")
        yield importlib.import_module("hugging_face_runs")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return corpus(tmp_path_factory.mktemp("speech"), [12, 8, 3]).manifest.parent


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("tokens"), np.random.default_rng(0)
    documents = [rng.integers(1, 32, size).tolist() for size in rng.integers(2, 12, 30)]
    (folder / "shard_0.pkl").write_bytes(pickle.dumps(documents))
    return td.TokenDataset(folder, 12, packing="documents")


@pytest.fixture(scope="module")
def two_ranks(runs, data, tmp_path_factory):
    """The folder of a run on two ranks, and each rank's results."""
    run, alone = tmp_path_factory.mktemp("run"), tmp_path_factory.mktemp("alone")
    runs.train_and_log(data, alone, 1)
    for step in CUTS:
        shutil.copytree(alone / f"checkpoint-{step}", run / f"alone-{step}/checkpoint-{step}")
        shutil.copy(alone / "seen-1-0.jsonl", run / f"alone-{step}")
    ended = torchrun(2, runs.__file__, data, run, check=False)
    assert (run / "checkpoint-4").exists(), ended
    return run, [pickle.loads((run / f"results-{rank}.pkl").read_bytes()) for rank in range(2)]


def rates(trainer):
    return [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]


def test_two_ranks_predict_what_one_does_even_with_fewer_samples_than_ranks(runs, data, two_ranks, tmp_path):
    alone = runs.scores(data, tmp_path)
    assert [keys for keys, *_ in alone] == [KEYS, ["u7"]]
    assert [scores for scores, _ in two_ranks[1]] == [alone, alone]


def test_a_step_weighs_each_label_alike_however_it_is_split(runs, data, two_ranks, tmp_path):
    whole = runs.one_step(data, tmp_path, 11, 1)
    for split in runs.one_step(data, tmp_path, 4, 3), two_ranks[1][0][1]:
        torch.testing.assert_close(split[1], whole[1], atol=1e-5, rtol=1e-4)
    assert runs.one_step(data, tmp_path, 4, 3)[0] == pytest.approx(whole[0])


def test_a_batch_without_labels_adds_nothing(runs, tmp_path):
    def train(batch_size, accumulation):
        sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
        trainer = runs.make(runs.llama(), tmp_path / "run", rows, rows, optim="sgd", max_steps=1, **sizes)
        trainer.args.per_device_eval_batch_size = batch_size
        return trainer.train().training_loss, trainer.evaluate()["eval_loss"]

    (tmp_path / "shard_0.pkl").write_bytes(pickle.dumps([list(range(13))]))
    rows = td.TokenDataset(tmp_path / "shard_0.pkl", 12, packing="documents")
    assert sorted(int(rows[at]["labels"].ne(-100).sum()) for at in range(2)) == [0, 11]
    assert train(1, 2) == pytest.approx(train(2, 1))


def test_a_killed_run_goes_on_with_other_ranks_and_accumulation(runs, data, two_ranks):
    run = two_ranks[0]
    before = [line for path in run.glob("seen-2-*") for line in read_lines(path) if line[0] < 4]
    trainer = runs.train_and_log(data, run, 3)
    seen = [(epoch, key) for _, epoch, key in before + read_lines(run / "seen-1-0.jsonl")]
    assert sorted(seen) == sorted((epoch, key) for epoch in range(2) for key in KEYS)
    assert (trainer.state.epoch, trainer.state.global_step, trainer.state.max_steps) == (2, 7, 7)
    # Epochs of three steps become epochs of four, of which three are left.
    assert rates(trainer) == pytest.approx([0.01 * left for left in (1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 2 / 8, 1 / 8)])


@pytest.mark.parametrize("step", CUTS)
def test_a_run_goes_on_with_more_ranks(two_ranks, step):
    run = two_ranks[0] / f"alone-{step}"
    before = [line for line in read_lines(run / "seen-1-0.jsonl") if line[0] < step]
    after = [line for rank in range(2) for line in read_lines(run / f"seen-2-{rank}.jsonl")]
    assert sorted((epoch, key) for _, epoch, key in before + after) == sorted((e, k) for e in range(2) for k in KEYS)
    last = step + {2: 3, 10: 1, 12: 0}[step] + 3  # An epoch of twelve steps has become one of three.
    state = json.loads((run / f"checkpoint-{last}/trainer_state.json").read_text())
    assert (state["epoch"], state["max_steps"]) == (2, last)
    later = [entry["learning_rate"] for entry in state["log_history"]][-3:]
    assert later == pytest.approx([0.01 * left / 6 for left in (3, 2, 1)])


@pytest.mark.parametrize("length", [{"num_train_epochs": 2}, {"num_train_epochs": 1.5}, {"max_steps": 7}], ids=str)
@pytest.mark.parametrize("kind", ["speech", "tokens"])
def test_each_checkpoint_resumes_to_the_weights_of_an_unbroken_run(runs, data, tokens, tmp_path, kind, length):
    def train(run, checkpoint):
        if kind == "speech":
            model, dataset = runs.whisper(dropout=0.1), runs.speech(data)
        else:
            model, dataset = (
                runs.llama(attention_dropout=0.1),
                td.Mix({"a": tokens, "b": tokens}, [1, 2], epoch_size=23),
            )
        sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3, "logging_steps": 1}
        trainer = runs.make(model, run, dataset, warmup_steps=2, **sizes, **SAVING, **length)
        trainer.train(checkpoint)
        steps = [(own["step"], own["epoch"], own["loss"]) for own in trainer.state.log_history if "loss" in own]
        return model.state_dict(), steps, rates(trainer)

    whole = train(tmp_path / "whole", None)
    assert len(whole[1]) == {2: 6, 1.5: 5, 7: 7}[next(iter(length.values()))]
    for step in (1, 3, 4, len(whole[1])):  # Within an epoch, at its end, in the next, and when all is done.
        resumed = train(tmp_path / "resumed", tmp_path / f"whole/checkpoint-{step}")
        assert_same(resumed[0], whole[0])
        assert resumed[1:] == whole[1:]


def test_max_steps_and_the_schedule_hold_when_the_batches_change(runs, tokens, tmp_path):
    runs.make(runs.llama(), tmp_path, tokens, max_steps=8, logging_steps=1, **SAVING).train()
    loader = td.Loader(tokens, batch_size=2)
    trainer = runs.make(runs.llama(), tmp_path, loader, max_steps=8, gradient_accumulation_steps=2, logging_steps=1)
    trainer.train(tmp_path / "checkpoint-1")
    assert rates(trainer) == pytest.approx([0.01 * (8 - step) / 8 for step in range(8)])
    assert loader.epoch == 1


def test_epochs_are_counted_when_a_callback_ends_one_early(runs, transformers, data, tmp_path):
    class Impatient(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            epochs.append(state.epoch)
            control.should_epoch_stop = state.global_step == 1

    epochs = []
    runs.make(runs.whisper(), tmp_path, runs.speech(data), num_train_epochs=2, given={"callbacks": [Impatient]}).train()
    assert epochs == pytest.approx([1 / 3, 4 / 3, 5 / 3, 2])


def test_a_checkpoint_that_was_cut_short_is_passed_over(runs, tokens, tmp_path):
    def train(checkpoint):
        best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "save_total_limit": 2}
        trainer = runs.make(runs.llama(), tmp_path, tokens, tokens, max_steps=4, **best, **SAVING)
        trainer.train(checkpoint)
        return trainer.model.state_dict()

    whole = train(None)
    assert len(list(tmp_path.glob("checkpoint-*/tarred_datasets.json"))) == 2
    (tmp_path / "checkpoint-4/trainer_state.json").write_text('{"best')
    with pytest.raises(td.StateError, match="resume_from_checkpoint=True for the newest"):
        train(tmp_path / "checkpoint-4")
    with pytest.warns(UserWarning, match="checkpoint-4 was not saved to its end"):
        assert_same(train(True), whole)


def test_a_checkpoint_within_a_step_does_not_count_its_batches(runs, transformers, tokens, tmp_path):
    class Preempted(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1:
                trainer._save_checkpoint(trainer.model, None)

    trainer = runs.make(runs.llama(), tmp_path, tokens, enable_jit_checkpoint=True, given={"callbacks": [Preempted()]})
    trainer.train()
    resumed = runs.make(runs.llama(), tmp_path, tokens)
    resumed.train(True)
    assert_same(resumed.model.state_dict(), trainer.model.state_dict())


def test_a_checkpoint_of_other_data_or_without_a_state_needs_strict_false(runs, data, tmp_path):
    def train(dataset, **options):
        trainer = runs.make(runs.whisper(), tmp_path, dataset, options=options, num_train_epochs=2)
        return trainer.train(tmp_path / "checkpoint-1").global_step

    runs.make(runs.whisper(), tmp_path, runs.speech(data), max_steps=1, **SAVING).train()
    fewer = runs.speech(data).select(range(16))
    for message in "pass strict=False", "saved without attach_to_trainer":
        with pytest.raises(td.StateError, match=message):
            train(fewer)
        assert train(fewer, strict=False) == 1 + 2
        (tmp_path / "checkpoint-1/tarred_datasets.json").unlink(missing_ok=True)


def test_the_first_version_of_the_stored_state_resumes(runs, data, tmp_path):
    runs.make(runs.whisper(), tmp_path, runs.speech(data), max_steps=1, **SAVING).train()
    stored = tmp_path / "checkpoint-1/tarred_datasets.json"
    shutil.copy(ROOT / "tests/fixtures/trainer_v1.json", stored)
    loader = td.Loader(runs.speech(data), batch_size=5, features=runs.frames)
    assert runs.make(runs.whisper(), tmp_path, loader, num_train_epochs=1).train(True).global_step == 1 + 3
    stored.write_text(json.dumps({"version": 2}))
    with pytest.raises(td.StateError, match="from a later release"):
        runs.make(runs.whisper(), tmp_path, loader).train(True)


def test_the_loss_of_an_evaluation_is_the_mean_over_all_labels(runs, tokens, tmp_path):
    model = runs.llama(initializer_range=1.0)
    whole = next(iter(td.Loader(tokens, batch_size=len(tokens), shuffle=False)))
    ready = td.Loader(tokens, batch_size=5, shuffle=True, drop_last=True, steps=2)
    sets = {"plain": tokens, "ready": ready, "mix": td.Mix([tokens, tokens])}
    trainer = runs.make(model, tmp_path, held_out=sets, per_device_eval_batch_size=3)
    metrics, expected = trainer.evaluate(), model(**whole, use_cache=False).loss.item()
    assert [metrics[f"eval_{name}_loss"] for name in sets] == pytest.approx([expected] * 3)
    assert np.array_equal(trainer.predict(ready).label_ids, whole["labels"])
    with pytest.raises(td.ConfigError, match="scores each sample once"):
        trainer.evaluate(td.Mix([tokens, tokens], [1, 3]))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_ctc_model_gets_waveforms_with_a_mask_and_each_clip_counts_alike(
    runs, transformers, data, tmp_path, reduction
):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    convolution = {"conv_dim": [8], "conv_kernel": [4], "conv_stride": [4], "feat_extract_norm": "layer"}
    config = transformers.Wav2Vec2Config(**sizes, **convolution, vocab_size=33, pad_token_id=32)
    config.ctc_loss_reduction = reduction
    model, speech = transformers.Wav2Vec2ForCTC(config).eval(), runs.speech(data)
    each = [model(speech[at]["audio"][None], labels=speech[at]["tokens"][None]).loss.item() for at in range(COUNT)]
    trainer = runs.make(model, tmp_path, options={"batch_duration": 0.3}, kind=transformers.Trainer)
    assert trainer.evaluate(speech)["eval_loss"] == pytest.approx(np.mean(each), rel=1e-4)


@pytest.mark.parametrize("settings", [{}, {"remove_unused_columns": False}], ids=str)
def test_the_model_gets_its_own_names_and_no_others(runs, data, tmp_path, settings):
    model, calls, speech = runs.whisper(), [], runs.speech(data, fields=["text", "duration"])
    model.register_forward_pre_hook(lambda _, __, given: calls.append(given), with_kwargs=True)
    runs.make(model, tmp_path, **settings).predict(speech.select([1, 10]))
    assert set(calls[0]) == {"input_features", "attention_mask", "labels", *(["duration"] if settings else [])}
    short, long = (speech[at]["tokens"][1:].tolist() for at in (1, 10))
    assert calls[0]["labels"].tolist() == [short + [-100] * (len(long) - len(short)), long]


@pytest.mark.parametrize("by_batch", [False, True])
def test_metrics_get_the_key_of_each_row_and_no_stand_in_for_an_unreadable_clip(runs, data, tmp_path, by_batch):
    def unreadable(sample, context):
        if sample["key"] in ("u2", "u4", "u5"):
            raise td.DecodeError("It is damaged.")
        return sample

    def collect(prediction, compute_result=True):
        for key, labels in zip(prediction.keys, prediction.label_ids.tolist(), strict=True):
            rows.append((key, [label for label in labels if label != -100]))
        return {"rows": len(rows)} if compute_result else None

    rows, speech = [], runs.speech(data, transform=unreadable, on_error="skip")
    given = {"compute_metrics": collect, "preprocess_logits_for_metrics": lambda logits, _: logits[0].argmax(-1)}
    trainer = runs.make(
        runs.whisper(), tmp_path, given=given, per_device_eval_batch_size=2, batch_eval_metrics=by_batch
    )
    assert trainer.evaluate(speech)["eval_rows"] == COUNT - 3
    assert rows == [(key, speech.get(key)["tokens"][1:].tolist()) for key in KEYS if key not in ("u2", "u4", "u5")]


def test_an_encoder_decoder_can_smooth_its_labels(runs, data, tmp_path):
    plain, smoothed = (runs.make(runs.whisper(), tmp_path, label_smoothing_factor=own) for own in (0, 1e-6))
    expected = plain.evaluate(runs.speech(data))["eval_loss"]
    assert smoothed.evaluate(runs.speech(data))["eval_loss"] == pytest.approx(expected, rel=1e-4)


def test_a_classifier_gets_the_field_label_in_the_order_of_the_dataset(runs, transformers, tmp_path):
    folder = corpus(tmp_path, [9], extra=lambda index: {"label": index % 2}).manifest.parent
    model = transformers.WhisperForAudioClassification(runs.whisper().config)
    trainer = runs.make(model, tmp_path / "run", options={"batch_duration": 0.2}, eval_do_concat_batches=False)
    speech = runs.speech(folder, fields=["label"])  # Its tokens are not the labels of this model.
    apart = trainer.predict(speech)
    assert np.concatenate(apart.label_ids).tolist() == [int(key[1:]) % 2 for key in apart.keys]
    trainer.args.eval_do_concat_batches = True
    logits, labels, _ = trainer.predict(speech)
    assert (logits.shape, labels.tolist()) == ((9, 2), [index % 2 for index in range(9)])


def test_a_collator_and_a_loss_of_the_users_are_used(runs, transformers, tokens, tmp_path):
    def collate(samples):
        return transformers.default_data_collator(samples) | {"note": "not for the model"}

    def loss(outputs, labels, num_items_in_batch):
        counts.append(int(num_items_in_batch))
        return outputs.logits.sum() / num_items_in_batch

    counts, given = [], {"data_collator": collate, "compute_loss_func": loss}
    runs.make(runs.llama(), tmp_path, tokens, given=given, num_train_epochs=1).train()
    assert sum(counts) == sum(int(tokens[at]["labels"].ne(-100).sum()) for at in range(len(tokens)))


def test_other_datasets_are_left_to_the_trainer(runs, tokens, tmp_path):
    rows = [tokens[at] for at in range(len(tokens))]
    trainer = runs.make(runs.llama(), tmp_path, rows, rows, max_steps=2, **SAVING)
    assert trainer.train().global_step == 2
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.evaluate(tokens)["eval_loss"], rel=0.01)


def test_what_cannot_work_is_refused(runs, transformers, data, tmp_path, monkeypatch):
    trainer = runs.make(runs.whisper(), tmp_path, options={"features": None})
    with pytest.raises(td.ConfigError, match="the batch has waveforms"):
        trainer.predict(runs.speech(data))
    with pytest.raises(td.ConfigError, match=r"takes 4 mels.*WhisperLogMel\(4\)"):
        runs.make(runs.whisper(), tmp_path, options={"features": td.WhisperLogMel(128)}).predict(runs.speech(data))
    with pytest.raises(td.ConfigError, match="needs each batch as a dict, got a tuple"):
        trainer.predict(td.TarredAudioToCharDataset(data, data / "tarred_audio_manifest.json", ["a"], 16000))
    with pytest.raises(td.ConfigError, match="takes none of"):
        runs.make(runs.llama(), tmp_path).predict(td.AudioDataset(data, sample_rate=16000))
    with pytest.raises(td.ConfigError, match=r"needs labels to train.*tokenizer="):
        runs.make(runs.whisper(), tmp_path, td.AudioDataset(data, sample_rate=16000)).train()
    with pytest.raises(ValueError, match="Did you mean 'batch_duration'"):
        td.attach_to_trainer(trainer, eval_options={"batch_durations": 3})
    monkeypatch.setattr("tarred_datasets.trainers.hugging_face.attach.transformers.__version__", "4.57.6")
    with pytest.raises(td.ConfigError, match=r"needs transformers>=5\.\d+,<6, but 4\.57\.6"):
        td.attach_to_trainer(trainer)


def test_the_example_of_the_manual_runs(transformers, tmp_path, monkeypatch):
    (tmp_path / "manifests").symlink_to(ROOT / "manifests")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec((ROOT / "docs/hugging-face.md").read_text().split("```py\n")[1].split("```")[0], names)
    assert names["trainer"].state.global_step == 4
