"""Training a NeMo model on our loaders."""

import logging
import math
from collections.abc import Callable
from typing import Any

from omegaconf import open_dict

from tarred_datasets.config.build import from_config
from tarred_datasets.engine.context import Context
from tarred_datasets.engine.loader.loader import Loader
from tarred_datasets.errors import ConfigError
from tarred_datasets.trainers.lightning import ResumeCallback, add_callback

logger = logging.getLogger("tarred_datasets")

_DATA_KEYS = ("manifest_filepath", "input_cfg", "shar_path", "cuts_path")


def attach_to_nemo(
    model: Any,
    *,
    transform: Callable[[Any, Context], Any] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
) -> None:
    """Give a NeMo model our Loaders for its config's `train_ds`, `validation_ds` and `test_ds`.

    Call it before `trainer.fit(model)`. It also makes the run resumable in mid-epoch, and gives the learning-rate
    schedule the true number of steps. A `val_check_interval` that is longer than an epoch is counted across epochs.

    Args:
        model: A NeMo model that has its trainer. It is changed in place.
        transform: `transform(sample, context)` is given to every dataset, also those of validation and testing.
        collate_fn: `collate_fn(samples)` is given to every Loader, in place of the built-in collation.

    Raises:
        ConfigError: The model has no trainer, or `from_config` refuses a section.

    Example:
        ```python
        model = EncDecCTCModelBPE(cfg=cfg.model, trainer=trainer)
        td.attach_to_nemo(model)
        trainer.fit(model)
        ```
    """
    if not hasattr(model, "_trainer"):
        raise ValueError(f"attach_to_nemo takes a NeMo model, got {type(model).__name__}")
    if (trainer := model._trainer) is None:
        raise ConfigError("The model has no trainer. Build it with trainer=, or call model.set_trainer first.")
    if trainer.limit_train_batches == _nemos_own_length(model):
        trainer.limit_train_batches = 1.0
    is_prompted = model.cfg.get("prompt_format") and hasattr(model, "prompt")
    tokenizer = model.prompt if is_prompted else getattr(model, "tokenizer", None)
    for section, stage in (("train_ds", "train"), ("validation_ds", "validation"), ("test_ds", "test")):
        if model.cfg.get(section) and _names_data(model.cfg[section]):
            built = from_config(model.cfg, section, tokenizer=tokenizer, transform=transform, collate_fn=collate_fn)
            if isinstance(built, dict):
                setattr(model, f"_{stage}_names", [f"{name}_" for name in built])
                built = list(built.values())
            setattr(model, f"_{stage}_dl", built)
    model._validation_step_outputs = model._test_step_outputs = None  # NeMo shapes them by the number of loaders.
    add_callback(trainer, _Schedule())


def _names_data(section: Any) -> bool:
    """Tars with no key for a manifest hold their own transcripts. A null manifest means that there is no data."""
    if any(section.get(key) for key in _DATA_KEYS):
        return True
    return "manifest_filepath" not in section and bool(section.get("tarred_audio_filepaths"))


def _nemos_own_length(model: Any) -> int | None:
    """NeMo turns "all batches" into this count of its own loader's, which would cut our epochs short."""
    loader = model._train_dl
    if loader is None or not hasattr(loader.dataset, "__len__") or not model.cfg.train_ds.get("batch_size"):
        return None
    return math.ceil(len(loader.dataset) / int(model.world_size) / int(model.cfg.train_ds.batch_size))


class _Schedule(ResumeCallback):
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Runs once the ranks are known, and before the optimizer is built."""
        if stage == "fit" and pl_module._train_dl is not None:
            _count_scheduled_steps(trainer, pl_module)
            _validate_across_epochs(trainer, pl_module)


def _count_scheduled_steps(trainer: Any, model: Any) -> None:
    schedule = model.cfg.get("optim", {}).get("sched")
    ends_by_epochs = trainer.max_steps < 0 and (trainer.max_epochs or 0) > 0
    if schedule and not schedule.get("max_steps") and ends_by_epochs:
        batches, limit = len(model._train_dl), trainer.limit_train_batches
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
        with open_dict(schedule):
            schedule.max_steps = trainer.max_epochs * math.ceil(batches / trainer.accumulate_grad_batches)


def _validate_across_epochs(trainer: Any, model: Any) -> None:
    """A recipe for NeMo's endless loaders may validate less often than our epochs end, which Lightning refuses."""
    interval, loader = trainer.val_check_interval, model._train_dl
    is_ours = isinstance(loader, Loader)
    if is_ours and isinstance(interval, int) and trainer.check_val_every_n_epoch and interval > len(loader):
        trainer.check_val_every_n_epoch = None
        logger.info(
            "An epoch has %d batches, so val_check_interval=%d is counted across epochs.", len(loader), interval
        )
