"""Prompted multitask models, beside NeMo's own loader and in its own model."""

import dataclasses
import sys
from pathlib import Path

import pytest
import torch
from helpers import peer, train_tokenizer
from omegaconf import OmegaConf
from prompted import model_config, prompt_fields, prompted_source, tokenizer_section

import tarred_datasets as td
from tarred_datasets.datasets.speech.line_costs import LineCost
from tarred_datasets.datasets.speech.prompts import Prompts
from tarred_datasets.plan.course import sizes
from tarred_datasets.text.any_tokenizer import definition
from tarred_datasets.text.tokenizers import parser_of

pytestmark = pytest.mark.filterwarnings("ignore")
SECTION = {"use_lhotse": True, "batch_size": 4, "num_workers": 0, "text_field": "answer", "shuffle": False}


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        ({"prompt_format": "canary"}, {}, r"needs NeMo's formatter.*Install nemo_toolkit"),
        ({}, {"prompt_format": "canary2"}, r"needs NeMo's formatter"),
        ({"prompt_format": "llama3"}, {}, "'llama3' is not supported, nor are speech language models"),
        ({"prompt_format": "canary"}, {"features": True}, "makes its own features"),
        ({"prompt_format": "canary"}, {"use_lhotse": False}, "needs use_lhotse: true"),
    ],
)
def test_what_a_prompted_config_needs_is_said(monkeypatch, model, keys, message):
    monkeypatch.setitem(sys.modules, "nemo.collections.common.prompts", None)
    with pytest.raises(td.ConfigError, match=message):
        td.from_config(model | {"train_ds": SECTION | {"manifest_filepath": "train.json"} | keys})


@pytest.fixture
def config(tmp_path):
    peer("nemo")
    train = SECTION | prompted_source(tmp_path / "a")
    return model_config(tokenizer_section(tmp_path), "canary2") | {"train_ds": train}


def model_of(config, trainer=None):
    return peer("nemo.collections.asr.models").EncDecMultiTaskModel(OmegaConf.create(config), trainer)


def tagged_sources(folder):
    """The lines of the first have no prompt of their own, and those of the second have one that tags beat."""
    bare = prompted_source(folder / "b", "b", lambda index: {"answer": "dune coast" if index else ""})
    tags = {"source_lang": "de", "target_lang": "de", "taskname": "asr", "pnc": "yes", "lang": "en", "itn": "yes"}
    sources = [bare | {"tags": tags}, prompted_source(folder / "c", "c") | {"tags": {"source_lang": "de"}}]
    group = [source | {"type": "nemo_tarred"} for source in sources]
    return {"input_cfg": [{"type": "group", "input_cfg": group, "tags": {"pnc": "no", "lang": "de"}}]}


def tensors(batch):
    return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch) if field.name != "cuts"}


def described(cut):
    """All but what NeMo adds to a line: where it was read, its tokens, and the copy of `taskname`."""
    added = [
        "manifest_origin",
        "tar_origin",
        "input_ids",
        "context_ids",
        "answer_ids",
        "mask",
        "task",
        "dataloading_info",
    ]
    cut = getattr(cut, "first_non_padding_cut", cut)  # NeMo's shorter cuts come padded.
    (supervision,) = cut.supervisions
    custom = {key: value for key, value in cut.custom.items() if key not in added}
    return type(cut), cut.duration, cut.num_samples, cut.sampling_rate, supervision.text, supervision.language, custom


def rows(loader):
    """Each clip's row of every field, without padding, by the clip's name."""
    found = {}
    for batch in loader:
        for at, cut in enumerate(batch.cuts):
            names = ("audio", "transcript", "prompt", "prompted_transcript")
            fields = [getattr(batch, name)[at, : getattr(batch, f"{name}_lens")[at]].tolist() for name in names]
            found[cut.id.rpartition("/")[2].removesuffix(".wav")] = (*fields, described(cut))
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("prompt_format", "aggregate"), [("canary", True), ("canary2", True), ("canary2", False)])
def test_batches_are_those_of_nemos_loader(config, tmp_path, prompt_format, aggregate):
    config |= {"prompt_format": prompt_format, "tokenizer": tokenizer_section(tmp_path, aggregate)}
    config["train_ds"] |= {"force_finite": True, "lang_field": "target_lang", "batch_size": 12}
    model = model_of(config)
    (theirs,) = model.train_dataloader()
    for loader in (td.from_config(config), td.from_config(model.cfg, tokenizer=model.tokenizer)):
        (ours,) = loader
        order = [[f"{cut.id}.wav" for cut in ours.cuts].index(cut.id) for cut in theirs.cuts]
        assert (type(ours), type(ours.cuts)) == (type(theirs), type(theirs.cuts))
        in_order = {name: field[order] for name, field in tensors(ours).items()}
        torch.testing.assert_close(in_order, tensors(theirs), rtol=0, atol=0)
        assert [described(ours.cuts[at]) for at in order] == list(map(described, theirs.cuts))

    def both(keys):
        section = config["train_ds"] | keys
        ours = rows(td.from_config(config | {"train_ds": section}))
        assert ours == rows(model._setup_dataloader_from_config(OmegaConf.create(section))), keys
        return ours

    assert len(both(tagged_sources(tmp_path) | {"prompt_format": prompt_format})) == 24
    # With the format in the section, NeMo counts the prompt too.
    for keys, counted in (({}, 1), ({"prompt_format": prompt_format}, 3)):
        low, *_, middle, high = sorted({len(row[counted]) for row in both(keys).values()})
        bins = {"bucket_duration_bins": [[0.5, low], [0.5, middle], [0.75, high]], "bucket_batch_size": [3, 2, 1]}
        for limits in (
            bins,
            bins | {"bucketing_2d_strict_mode": False, "max_tps": 2 * middle},
            {"min_tps": 2 * middle},
        ):
            assert 0 < len(both(keys | limits)) < 12, limits


@pytest.mark.slow
def test_a_batch_holds_one_two_dimensional_bucket(config):
    config["train_ds"]["prompt_format"] = "canary2"
    counts = sorted({len(row[3]) for row in rows(td.from_config(config)).values()})
    bins = {"bucket_duration_bins": [[1, counts[1]], [1, counts[-1]]], "bucket_batch_size": [3, 2]}
    for batch in td.from_config(config | {"train_ds": config["train_ds"] | bins}):
        (is_short,) = set((batch.prompted_transcript_lens <= counts[1]).tolist())
        assert len(batch.audio) <= (3 if is_short else 2)


@pytest.mark.slow
def test_tokens_are_counted_again_only_when_they_may_have_changed(config, tmp_path, monkeypatch):
    calls, count = [], Prompts.count
    monkeypatch.setattr(Prompts, "count", lambda *arguments: calls.append(1) or count(*arguments))

    def counted(tags, **model):
        source = {key: config["train_ds"][key] for key in ("manifest_filepath", "tarred_audio_filepaths")}
        sources = [source | {"type": "nemo_tarred", "tags": tags}]
        calls.clear()
        section = SECTION | {"input_cfg": sources, "prompt_format": "canary2", "batch_tokens": 80}
        assert all(
            own.prompted_transcript.numel() <= 80 for own in td.from_config(config | model | {"train_ds": section})
        )
        return len(calls)

    assert [counted({}), counted({}), counted({"note": "x"}), counted({"decodercontext": "dune"})] == [12, 0, 0, 12]
    assert counted({}, tokenizer=tokenizer_section(tmp_path, aggregate=False)) == 12


@pytest.mark.slow
def test_nemos_tokenizers_are_known_by_their_data_so_that_plain_asr_keeps_its_counts_too(config, tmp_path):
    def known(**settings):
        return definition(parser_of(kind(str(model), **settings)))

    kind, model = peer("nemo.collections.common.tokenizers").SentencePieceTokenizer, train_tokenizer(tmp_path / "plain")
    first = known()
    assert first
    assert known() == first != known(legacy=True, special_tokens=["<a>"])
    train_tokenizer(tmp_path / "plain", vocab_size=41)
    assert known() != first
    kind = type("Own", (kind,), {"__module__": __name__})
    assert known() is None


@pytest.mark.slow
def test_large_data_is_planned_without_a_count_for_every_row_in_memory(config, monkeypatch):
    monkeypatch.setattr(sizes, "LARGE", 1)
    monkeypatch.delattr(LineCost, "column")
    config["train_ds"] |= {"prompt_format": "canary2", "batch_tokens": 80}
    shapes = [batch.prompted_transcript.shape for batch in td.from_config(config)]
    assert sum(shape[0] for shape in shapes) == 12
    assert max(shape.numel() for shape in shapes) <= 80


@pytest.mark.slow
def test_a_format_of_ones_own_comes_with_its_formatter(config):
    class Own(peer("nemo.collections.common.prompts.canary2").Canary2PromptFormatter):
        NAME = "own"

        def encode_dialog(self, turns):
            turns[0]["slots"]["itn"] = "yes"
            return super().encode_dialog(turns)

    tokenizer = model_of(config).tokenizer
    batch = next(iter(td.from_config(config | {"prompt_format": "own"}, tokenizer=Own(tokenizer))))
    assert (batch.prompt == tokenizer.spl_token_to_id("itn")).sum() == 4


@pytest.mark.slow
def test_a_cut_has_the_length_of_the_augmented_clip(config):
    config["train_ds"] |= {"perturb_speed": True, "truncate_duration": 0.5}
    batch = next(iter(td.from_config(config)))
    assert [cut.num_samples for cut in batch.cuts] == batch.audio_lens.tolist()


@pytest.mark.slow
def test_a_line_that_makes_no_prompt_is_named_or_skipped(config, tmp_path):
    def load(name, change, **keys):
        source = prompted_source(tmp_path / name, fields=lambda index: prompt_fields(index) | change(index))
        return td.from_config(config | {"train_ds": SECTION | source | keys})

    with pytest.raises(td.ManifestError, match=r"line 1 makes no canary2 prompt.*source_lang.*as tags"):
        load("all", lambda index: {"source_lang": None})
    with pytest.raises(td.ManifestError, match=r"line 6 makes no canary2 prompt.*'xx'"):
        list(load("one", lambda index: {"target_lang": "xx"} if index == 5 else {}))
    assert len(rows(load("skip", lambda index: {"pnc": 7} if index == 0 else {}, on_error="skip"))) == 11
    manifest = Path(config["train_ds"]["manifest_filepath"])
    manifest.write_text(manifest.read_text().replace('"text"', '"words"'))
    with pytest.warns(UserWarning, match="has a transcript under 'text'.*answer"):
        td.from_config(config, overrides=["train_ds.text_field=null"])
    switches = rows(load("switch", lambda index: {"pnc": index % 2 == 0}))
    assert switches == rows(load("text", lambda index: {}))


@pytest.mark.slow
def test_what_the_formatter_cannot_use_is_refused(config):
    with pytest.raises(td.ConfigError, match=r"prompt_defaults does not fit the format 'canary2'.*'task'"):
        td.from_config(config | {"prompt_defaults": [{"role": "user", "slots": {"task": "asr"}}]})
    with pytest.raises(td.ConfigError, match="enable_chunking=True"):
        td.from_config(config, overrides=["+train_ds.enable_chunking=true"])
    with pytest.raises(td.ConfigError, match="needs one of NeMo's tokenizers"):
        td.from_config(
            config, tokenizer=td.SentencePieceTokenizer(f"{config['tokenizer']['langs']['en']['dir']}/tokenizer.model")
        )
    config["tokenizer"]["custom_tokenizer"]["_target_"] = "mine.CanaryTokenizer"
    with pytest.raises(td.ConfigError, match=r"'mine\.CanaryTokenizer' cannot be loaded"):
        td.from_config(config)


def quieter(sample, context):
    sample["cut"].heard_as = context.line["pnc"]
    return sample | {"audio": sample["audio"] / 2}


@pytest.mark.slow
def test_transforms_work_in_fresh_workers(config, tmp_path):
    plain = next(iter(td.from_config(config)))
    keys = {"num_workers": 1, "multiprocessing_context": "spawn"}
    batch = next(iter(td.from_config(config | {"train_ds": config["train_ds"] | keys}, transform=quieter)))
    torch.testing.assert_close(tensors(batch), tensors(plain) | {"audio": plain.audio / 2})
    assert [cut.heard_as for cut in batch.cuts] == ["yes", "no", "yes", "no"]
    with pytest.raises(ValueError, match="custom fields, or give a collate_fn"):
        list(td.from_config(config, transform=lambda sample, context: sample | {"more": 1}))


@pytest.mark.slow
def test_a_state_notices_a_tag_that_changes_the_prompts(config, tmp_path):
    def load(**tags):
        sources = tagged_sources(tmp_path) if not (tmp_path / "b").exists() else config["train_ds"]
        config["train_ds"] = SECTION | sources
        sources["input_cfg"][0]["tags"] = tags
        return td.from_config(config)

    state = load().state_dict()
    load(note="x").load_state_dict(state)
    with pytest.raises(td.StateError, match=r"tags\.timestamp"):
        load(timestamp="yes").load_state_dict(state)


@pytest.mark.slow
def test_a_model_trains_validates_and_resumes(config, tmp_path):
    lightning = peer("lightning.pytorch")
    dynamic = {"batch_size": None, "batch_duration": 2.5, "shuffle": True, "num_workers": 1, "prompt_format": "canary2"}
    config["validation_ds"] = config["train_ds"] | {"defer_setup": True, "lang_field": "target_lang"}
    config["train_ds"] = SECTION | tagged_sources(tmp_path) | dynamic

    class Log(lightning.Callback):
        def __init__(self):
            self.keys, self.losses = [], []

        def on_train_batch_end(self, trainer, model, outputs, batch, index):
            self.keys.append([cut.id for cut in batch.cuts])
            self.losses.append(float(outputs["loss"]))

    def fit(checkpoint=None):
        log = Log()
        saver = lightning.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
        options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        trainer = lightning.Trainer(max_epochs=3, log_every_n_steps=4, callbacks=[log, saver], **options)
        torch.manual_seed(0)
        model = model_of(config, trainer)
        td.attach_to_nemo(model)
        trainer.fit(model, ckpt_path=checkpoint)
        assert trainer.global_step == model.lr_schedulers().max_steps == 3 * len(model._train_dl)
        return log, trainer.callback_metrics

    whole, metrics = fit()
    assert whole.losses[-1] < 0.8 * whole.losses[0]
    assert {"val_loss", "val_wer", "val_bleu"} <= metrics.keys()
    resumed, _ = fit(tmp_path / "step=2.ckpt")
    assert resumed.keys == whole.keys[2:]
