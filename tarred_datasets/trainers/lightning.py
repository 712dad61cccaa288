"""Loaders under Lightning."""

from collections.abc import Callable
from typing import Any

from tarred_datasets.config.build import from_config
from tarred_datasets.config.document import Document
from tarred_datasets.engine.context import Context
from tarred_datasets.engine.loader.loader import Loader
from tarred_datasets.errors import ConfigError
from tarred_datasets.plan.state import State

try:
    from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
except ImportError as error:
    raise ImportError("This needs Lightning: install the package's 'lightning' extra.") from error


class ResumeCallback(Callback):
    """Makes a resumed Lightning run train on exactly the rest of its epoch, on any number of devices.

    Lightning ends a resumed epoch by its own count of batches, which is wrong once the Loader's length has changed, and
    it does not always restore the Loader's state. This keeps that state itself, and sets the count from it.

    It needs the `lightning` extra, and one `Loader` to train on. Lightning calls its methods, so you need not.

    Args:
        strict: With False, a checkpoint of other data goes on with the next epoch and is not refused.

    Example:
        ```python
        trainer = lightning.Trainer(max_epochs=10, callbacks=[td.ResumeCallback()])
        trainer.fit(model, td.Loader(dataset, batch_size=16, shuffle=True), ckpt_path="last")
        ```
    """

    def __init__(self, strict: bool = True) -> None:
        self._strict = strict
        self._loader: Loader | None = None
        self._restored: dict[str, Any] | None = None

    @property
    def state_key(self) -> str:
        """The name under which a checkpoint holds the Loader's state."""
        return "tarred_datasets.ResumeCallback"  # Also for subclasses, so that any of them resumes any checkpoint.

    def state_dict(self) -> dict[str, Any]:
        """The training Loader's state, for a checkpoint. It is empty before any is loaded or training has begun."""
        return self._restored or (self._loader.state_dict() if self._loader is not None else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep a state until training starts.

        Args:
            state_dict: The Loader's state, from a checkpoint.
        """
        self._restored = state_dict

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Note in the checkpoint that the epoch is unfinished, if training stopped within it.

        When `max_steps` or `should_stop` ends a run, Lightning would count that epoch as done.

        Args:
            trainer: The trainer that is saving.
            pl_module: Not used.
            checkpoint: The checkpoint, which is changed in place.
        """
        loader = self._loader
        if loader is None or loader.epoch >= trainer.current_epoch or not State.from_dict(loader.state_dict()).is_begun:
            return
        if len(loader) - loader.steps_left < trainer.num_training_batches:
            begun, done = loader.epoch + 1, loader.epoch
            counts = {"ready": begun, "started": begun, "processed": done, "completed": done}
            checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"] = counts

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Take over Lightning's own copy of the Loader's state, which it would load strictly.

        That copy is used only for a checkpoint that was saved without this callback.

        Args:
            trainer: Not used.
            pl_module: Not used.
            checkpoint: The checkpoint, from which that copy is removed.
        """
        states = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).pop("combined_loader", None)
        self._restored = states[0] if states else None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Find the training Loader, and load any restored state into it.

        Args:
            trainer: The trainer, which must train on one `Loader`.
            pl_module: Not used.
        """
        loader = trainer.train_dataloader
        if not isinstance(loader, Loader):
            raise ConfigError(f"ResumeCallback needs one td.Loader to train on, got {type(loader).__name__}.")
        self._loader = loader
        if self._restored:
            counted, saved_epoch = len(loader), self._restored["epoch"]
            loader.load_state_dict(self._restored, self._strict)
            if len(loader) != counted:  # A Mix with other weights has its length only once it knows its places.
                _count_batches_again(trainer, len(loader))
            if loader.epoch < saved_epoch:  # A finished run by steps has been given more steps.
                counts: Any = trainer.fit_loop.epoch_progress.current
                counts.ready = counts.started = counts.processed = counts.completed = loader.epoch
            self._restored = loader.state_dict()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """In the first epoch after a resume, set Lightning's count of batches from the Loader's place.

        Args:
            trainer: The trainer whose count is set.
            pl_module: Not used.
        """
        if not self._restored or self._loader is None:
            return
        state, self._restored = self._restored, None
        done = 0
        if state["epoch"] >= trainer.current_epoch:
            self._loader.load_state_dict(state)  # Lightning has called set_epoch since.
            finished = state["epoch"] > trainer.current_epoch
            done = int(trainer.num_training_batches) if finished else len(self._loader) - self._loader.steps_left
        loop = trainer.fit_loop.epoch_loop
        counts: Any = loop.batch_progress.current
        counts.ready = counts.started = counts.processed = counts.completed = done
        loop.batch_progress.is_last_batch = False
        loop.restarting = loop.restarting or done != 0


def _count_batches_again(trainer: Any, length: int) -> None:
    """Renew all that Lightning has worked out from the Loader's length, which it asks for before any callback runs."""
    loop, limit = trainer.fit_loop, trainer.limit_train_batches
    loop.max_batches = min(length, limit) if isinstance(limit, int) else max(int(length * limit), 1)
    loop._combined_loader.limits = loop.max_batches
    iter(loop._data_fetcher)
    if not isinstance(trainer.val_check_interval, int | None):
        trainer.val_check_batch = max(int(loop.max_batches * trainer.val_check_interval), 1)


class DataModule(LightningDataModule):
    """A Lightning data module with the Loaders of a config's `train_ds`, `validation_ds` and `test_ds`.

    It adds a `ResumeCallback` to the trainer, and needs the `lightning` extra. Its arguments hold for all three
    sections, so `transform` changes the validation and test samples too.

    Args:
        config: A config in any form that `from_config` takes.
        transform: `transform(sample, context)` is given to every dataset.
        collate_fn: `collate_fn(samples)` is given to every Loader.
        **options: The other keyword arguments of `from_config`, such as `tokenizer` and `overrides`.

    Example:
        ```python
        trainer.fit(model, datamodule=td.DataModule("asr.yaml", overrides=["train_ds.batch_duration=30"]))
        ```
    """

    def __init__(
        self,
        config: Any,
        *,
        transform: Callable[[Any, Context], Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._config = config
        self._options: dict[str, Any] = options | {"transform": transform, "collate_fn": collate_fn}
        self._loaders: dict[str, Any] = {}

    def setup(self, stage: str) -> None:
        """Add a `ResumeCallback` to the trainer, unless it has one. Lightning calls this.

        Args:
            stage: Lightning's stage. Only `"fit"` has an effect.
        """
        if stage == "fit" and self.trainer is not None:
            add_callback(self.trainer, ResumeCallback())

    def train_dataloader(self) -> Any:
        """The Loader of `train_ds`, which is built once."""
        return self._loader("train_ds")

    def val_dataloader(self) -> Any:
        """The Loader of `validation_ds`, or a dict of several by name. Without that section, an empty list."""
        return self._loader("validation_ds")

    def test_dataloader(self) -> Any:
        """The Loader of `test_ds`, or a dict of several by name. Without that section, an empty list."""
        return self._loader("test_ds")

    def _loader(self, section: str) -> Any:
        if section not in self._loaders:
            self._loaders[section] = self._build(section)
        return [] if self._loaders[section] is None else self._loaders[section]

    def _build(self, section: str) -> Any:
        """None for a validation or test section that the config lacks."""
        overrides = self._options.get("overrides", ())
        if section != "train_ds" and not Document(self._config, overrides).has(section):
            return None
        return from_config(self._config, section, **self._options)


def add_callback(trainer: Any, callback: ResumeCallback) -> None:
    """Put `callback` first, in place of any plainer `ResumeCallback`, unless the trainer has one of its class.

    It is only as strict as the one that it replaces.
    """
    if not any(isinstance(present, type(callback)) for present in trainer.callbacks):
        callback._strict = all(own._strict for own in [callback, *trainer.callbacks] if isinstance(own, ResumeCallback))
        others = [other for other in trainer.callbacks if not isinstance(other, ResumeCallback)]
        trainer.callbacks[:] = [callback, *others]
