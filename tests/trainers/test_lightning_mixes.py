"""Lightning on mixes that change, and on runs by steps."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from helpers import LABELS, RATE, corpus, peer
from made_up import made_up
from omegaconf import OmegaConf

import tarred_datasets as td

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def trainer_with(callback, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return peer("lightning").Trainer(
        accelerator="cpu", callbacks=[callback], num_sanity_val_steps=0, **quiet, **options
    )


def fit(data, path, *, stop=None, strict=True, **options):
    """Go on from `path` if it exists, and save there after `stop` batches or at the end."""
    seen = SimpleNamespace(batches=[], epochs=[], validated=[])

    class Module(peer("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def transfer_batch_to_device(self, batch, *_):
            return batch

        def training_step(self, batch):
            seen.batches.append(batch)
            seen.epochs.append(self.current_epoch)
            return self.weight

        def on_train_batch_end(self, *_):
            if len(seen.batches) == stop:
                self.trainer.save_checkpoint(path)
                raise InterruptedError

        def validation_step(self, batch):
            seen.validated.append(len(seen.batches))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = trainer_with(td.ResumeCallback(strict), **options)
    loaders = [data, td.Loader(made_up("v", 1, 2), batch_size=2)] if isinstance(data, td.Loader) else [data]
    with contextlib.suppress(InterruptedError):
        trainer.fit(Module(), *loaders, ckpt_path=path if path.exists() else None)
        trainer.save_checkpoint(path)
    return seen


def saved_state(path):
    return torch.load(path, weights_only=False)["callbacks"]["tarred_datasets.ResumeCallback"]


def mixed(weights, **options):
    mix = td.Mix({"a": made_up("a", 4, 31), "b": made_up("b", 3, 17)}, weights, **options)
    return td.Loader(mix, batch_duration=60, shuffle=True)


@pytest.mark.parametrize("stop", ["early", "late", "last batch", "epoch end", "max_steps"])
@pytest.mark.parametrize("epoch_size", [None, 60, 250])
def test_a_mix_resumed_with_other_weights_trains_on_what_the_loader_gives(tmp_path, stop, epoch_size):
    path, length = tmp_path / "last.ckpt", len(mixed([3, 1]))
    batches = {"early": 3, "late": length - 2, "last batch": length}.get(stop)
    fit(mixed([3, 1]), path, stop=batches, **{"max_steps": 5} if stop == "max_steps" else {"max_epochs": 1})
    alone, expected = mixed([1, 4], epoch_size=epoch_size), []
    alone.load_state_dict(saved_state(path))
    while (epoch := alone.epoch) < 3:
        expected += [(epoch, batch) for batch in alone]

    seen = fit(mixed([1, 4], epoch_size=epoch_size), path, max_epochs=3)
    assert list(zip(seen.epochs, seen.batches, strict=True)) == expected
    ends = {epoch: number for number, (epoch, _) in enumerate(expected, 1)}
    assert set(ends.values()) == set(seen.validated) - {0}


def by_steps(steps, caps):
    return td.Loader(mixed([3, 1]).dataset, steps=steps, shuffle=True, **caps)


@pytest.mark.parametrize("caps", [{"batch_size": 8}, {"batch_duration": 60}], ids=str)
def test_a_run_by_steps_resumes_midway(tmp_path, caps):
    runs = [fit(by_steps(50, caps), tmp_path / "last.ckpt", stop=stop, max_epochs=1) for stop in (7, 30, None)]
    assert [batch for run in runs for batch in run.batches] == list(by_steps(50, caps))
    assert runs[-1].validated == [13]


@pytest.mark.parametrize("stop", [7, 20, None])
def test_a_run_by_steps_can_be_made_longer(tmp_path, stop):
    path, caps = tmp_path / "last.ckpt", {"batch_size": 8}
    head = fit(by_steps(20, caps), path, stop=stop, max_steps=20)
    assert head.batches + fit(by_steps(50, caps), path, max_steps=50).batches == list(by_steps(50, caps))


@pytest.fixture
def section(tmp_path):
    parts = [corpus(tmp_path / name, [12], prefix=name) for name in "ab"]
    return {
        "manifest_filepath": [str(part.manifest) for part in parts],
        "tarred_audio_filepaths": [str(part.tars[0]) for part in parts],
        "is_tarred": True,
        "is_concat": True,
        "sample_rate": RATE,
        "labels": LABELS,
        "batch_size": 4,
        "concat_sampling_technique": "random",
        "concat_sampling_probabilities": [0.5, 0.5],
    }


def test_a_data_module_keeps_the_trainers_lenient_callback(section, tmp_path):
    path, changed = tmp_path / "last.ckpt", section | {"concat_sampling_probabilities": [0.25, 0.75]}
    fit(td.DataModule({"train_ds": section}), path, stop=2, max_epochs=1)
    with pytest.raises(td.StateError, match="strict=False"):
        fit(td.DataModule({"train_ds": changed}), path, max_epochs=1)
    assert len(fit(td.DataModule({"train_ds": changed}), path, strict=False, max_epochs=1).batches) == 4


@pytest.mark.parametrize("strict", [True, False])
def test_attach_to_nemo_is_as_strict_as_the_trainers_callback(section, strict):
    saved = td.from_config(section)
    saved.skip(2)
    config = OmegaConf.create({"train_ds": section | {"concat_sampling_probabilities": [0.25, 0.75]}})
    model = SimpleNamespace(_trainer=trainer_with(td.ResumeCallback(strict)), _train_dl=None, cfg=config)
    td.attach_to_nemo(model)
    (callback,) = (own for own in model._trainer.callbacks if isinstance(own, td.ResumeCallback))
    callback.load_state_dict(saved.state_dict())
    running = SimpleNamespace(train_dataloader=model._train_dl)
    with pytest.raises(td.StateError) if strict else contextlib.nullcontext():
        callback.on_train_start(running, model)
    assert model._train_dl.steps_left == (6 if strict else 4)


@pytest.mark.parametrize(("interval", "expected"), [(4, [4, 10, 16]), (10, [10, 20])])
def test_attach_to_nemo_counts_a_long_validation_interval_across_epochs(section, interval, expected):
    validated = []

    class Model(peer("lightning").LightningModule):
        cfg = OmegaConf.create({"train_ds": section})
        _train_dl = None

        def training_step(self, batch):
            return torch.zeros((), requires_grad=True)

        def validation_step(self, batch):
            validated.append(self.global_step)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0)

    model = Model()
    model.trainer = trainer_with(td.ResumeCallback(), max_steps=20, val_check_interval=interval)
    with pytest.raises(ValueError, match="takes a NeMo model, got Trainer"):
        td.attach_to_nemo(model.trainer)
    td.attach_to_nemo(model)
    assert len(model._train_dl) == 6
    model.trainer.fit(model, model._train_dl, [[0]])
    assert validated == expected
