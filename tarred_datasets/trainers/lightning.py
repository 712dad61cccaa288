"""Resuming a Loader under Lightning."""

from typing import Any

from tarred_datasets.errors import ConfigError
from tarred_datasets.loader.loader import Loader
from tarred_datasets.plan.state import State

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ImportError as error:
    raise ImportError("This needs Lightning: install the package's 'lightning' extra.") from error


class ResumeCallback(Callback):
    """Makes a resumed run train on exactly the rest of its epoch, on any number of devices.

    Lightning ends a resumed epoch by its own count of batches, which is wrong once the Loader's length has changed, and
    it does not always restore the Loader's state. This keeps that state itself, and sets the count from it.
    """

    def __init__(self, strict: bool = True) -> None:
        self._strict = strict
        self._loader: Loader | None = None
        self._restored: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return self._restored or (self._loader.state_dict() if self._loader is not None else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Lightning's own copy would be loaded strictly. It serves only for a checkpoint without this callback.
        states = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).pop("combined_loader", None)
        self._restored = states[0] if states else None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader = trainer.train_dataloader
        if not isinstance(loader, Loader):
            raise ConfigError(f"ResumeCallback needs one td.Loader to train on, got {type(loader).__name__}.")
        self._loader = loader
        if self._restored:
            loader.load_state_dict(self._restored, self._strict)
            self._restored = loader.state_dict()
            state = State.from_dict(self._restored)
            # Stopped by max_steps or should_stop, Lightning counts the unfinished epoch as done.
            if state.history and len(loader) - loader.steps_left < trainer.num_training_batches:
                _set_counts(trainer.fit_loop.epoch_progress.current, state.epoch)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._restored or self._loader is None:
            return
        state, self._restored = self._restored, None
        done = 0
        if state["epoch"] >= trainer.current_epoch:
            self._loader.load_state_dict(state)  # Lightning has called set_epoch since.
            finished = state["epoch"] > trainer.current_epoch
            done = int(trainer.num_training_batches) if finished else len(self._loader) - self._loader.steps_left
        loop = trainer.fit_loop.epoch_loop
        _set_counts(loop.batch_progress.current, done)
        loop.batch_progress.is_last_batch = False
        loop.restarting = loop.restarting or done != 0


def _set_counts(tracker: Any, count: int) -> None:
    tracker.ready = tracker.started = tracker.processed = tracker.completed = count
