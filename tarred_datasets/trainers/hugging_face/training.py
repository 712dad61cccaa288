"""The Trainer's epochs and steps, counted by where the Loader stands and not by the steps taken so far."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer, TrainerCallback

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.engine.loader.loader import Loader
from tarred_datasets.errors import ConfigError
from tarred_datasets.trainers.hugging_face.inputs import ModelInputs
from tarred_datasets.trainers.hugging_face.loaders import is_ours, training_loader
from tarred_datasets.trainers.hugging_face.losses import LossUnit


@dataclass(frozen=True)
class TrainingRun:
    """One call of `train`. All steps are optimizer steps.

    Say that 30 steps have been taken at 100 to an epoch, and the run goes on with 50 to an epoch, on twice the ranks.
    Then `first_step` is 30, `position` is 15, `epoch_steps` is 50, and `scheduled_epoch_steps` stays 100.
    """

    loader: Loader
    inputs: ModelInputs
    first_step: int
    position: int
    epoch_steps: int
    scheduled_epoch_steps: int

    def scheduled(self, step: int) -> float:
        """The step at which the first set-up would have come as far through the data."""
        return (self.position + step - self.first_step) * self.scheduled_epoch_steps / self.epoch_steps


class EpochCounter(TrainerCallback):  # type: ignore[misc]
    """Corrects `state.epoch`, for which the Trainer takes the rest of a resumed epoch as the whole."""

    def on_epoch_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        if isinstance(train_dataloader, Loader):
            self._epoch = train_dataloader.epoch

    def on_step_end(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        if isinstance(loader := train_dataloader, Loader):
            done = 1 if loader.epoch > self._epoch else max(1 - loader.steps_left / len(loader), 0)
            state.epoch = float(self._epoch + done)


class Training(Trainer):  # type: ignore[misc]
    tarred_run: TrainingRun | None = None

    def get_train_dataloader(self) -> Any:
        if is_ours(self.train_dataset):
            return training_loader(self, self.train_dataset)
        return super().get_train_dataloader()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        earlier, self.tarred_run, self.loss_unit = self.tarred_run, None, None
        if not isinstance(dataloader, Loader):
            return super().set_initial_training_values(args, dataloader)
        if earlier is not None and earlier.loader is dataloader:  # As for any Trainer, a new call starts again.
            dataloader.set_epoch(0)
        run = self.tarred_run = self._begin_run(dataloader)
        # Under DataParallel, a loss is a mean of means.
        self.loss_unit = None if self.has_own_loss() or args.n_gpu > 1 else LossUnit(self)

        _, _, examples, samples, batch_size, batches, max_steps = super().set_initial_training_values(args, dataloader)
        steps_left = max(max_steps - (run.first_step if args.max_steps > 0 else run.position), 0)
        epochs = dataloader.epoch
        if steps_left:
            epochs = max(ceil_div(run.position + steps_left, run.epoch_steps), dataloader.epoch + 1)
        return epochs, run.epoch_steps, examples, samples, batch_size, batches, run.first_step + steps_left

    def _begin_run(self, loader: Loader) -> TrainingRun:
        first_step, scheduled_epoch_steps = self.restore_loader(loader)
        batches, batches_left = len(loader), loader.plan().steps
        counts = self.accelerator.gather(torch.tensor([[batches, batches_left]], device=self.args.device))
        if (counts != counts[0]).any():
            raise ConfigError(
                f"The ranks have {counts[:, 1].tolist()} batches to train on, so some would wait for ever. Give them "
                "the same data and options, and leave equal_steps=True."
            )
        accumulation = self.args.gradient_accumulation_steps
        epoch_steps = ceil_div(batches, accumulation)
        position = (loader.epoch + 1) * epoch_steps - ceil_div(batches_left, accumulation)
        inputs = ModelInputs(self, training=True)
        return TrainingRun(loader, inputs, first_step, position, epoch_steps, scheduled_epoch_steps or epoch_steps)

    def create_scheduler(self, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        """A run by epochs keeps the schedule of its first set-up, and goes through it at the pace of the data."""
        run = self.tarred_run
        if run is None or self.args.max_steps > 0 or self.lr_scheduler is not None:
            return super().create_scheduler(num_training_steps, *args, **kwargs)
        scheduled_steps = math.ceil(self.args.num_train_epochs * run.scheduled_epoch_steps)
        scheduler = super().create_scheduler(scheduled_steps, *args, **kwargs)
        if isinstance(scheduler, LambdaLR):
            scheduler.lr_lambdas = [_paced(factor, run) for factor in scheduler.lr_lambdas]
        return scheduler

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        counted = super()._init_training_state(*args, **kwargs)
        return counted if self.tarred_run is None else (self.tarred_run.loader.epoch, 0)

    def _run_epoch(self, **given: Any) -> None:
        if (run := self.tarred_run) is not None:
            run.loader.set_epoch(given["epoch"])
            batches = given["steps_in_epoch"] = run.loader.plan().steps
            given["num_update_steps_per_epoch"] = ceil_div(batches, self.args.gradient_accumulation_steps)
        super()._run_epoch(**given)
        if run is not None and not self.control.should_training_stop:
            run.loader.set_epoch(given["epoch"] + 1)  # A callback may have ended this one early.

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        if self.tarred_run is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        batches, count = super().get_batch_samples(map(self.tarred_run.inputs, epoch_iterator), num_batches, device)
        self.weigh_step(batches)
        return batches, count


def _paced(factor: Callable[[Any], float], run: TrainingRun) -> Callable[[int], float]:
    return lambda step: factor(max(run.scheduled(step), 0))
