"""Giving a Trainer our training and evaluation."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from tarred_datasets import arguments
from tarred_datasets.engine.loader.loader import Loader
from tarred_datasets.errors import ConfigError

try:
    import transformers
except ImportError as error:
    raise ImportError("This needs transformers: install the package's 'hf' extra.") from error

from tarred_datasets.trainers.hugging_face.checkpoints import Checkpointing
from tarred_datasets.trainers.hugging_face.evaluation import Evaluating
from tarred_datasets.trainers.hugging_face.loaders import Attachment
from tarred_datasets.trainers.hugging_face.losses import Weighing
from tarred_datasets.trainers.hugging_face.training import EpochCounter, Training

_OLDEST = (5, 6)  # Before 5.3 the loop has another shape, and 5.3 and 5.4 divide by the accumulation twice.
_FIRST_UNKNOWN = (6, 0)
_PARTS = (Checkpointing, Training, Evaluating, Weighing)


def attach_to_trainer(
    trainer: Any,
    *,
    inputs: Callable[[Any], Mapping[str, Any]] | None = None,
    eval_options: Mapping[str, Any] | None = None,
    strict: bool = True,
    **loader_options: Any,
) -> None:
    """Make a `Trainer` or `Seq2SeqTrainer` of transformers read our datasets, Mixes and Loaders.

    Training sees each sample once an epoch, and resumes on any world size and accumulation. Evaluation scores each
    sample once. Predictions come in the dataset's order, and `predict(...).keys` names them. The model gets a batch's
    `audio` as its main input, `tokens` as `labels`, and whatever else it takes by name.

    It needs the `hf` extra, with transformers 5.6 or a later 5.x.

    Args:
        trainer: The trainer, which is changed in place. Its datasets that are not ours are left to it.
        inputs: A function that makes a dict of each batch, before the names are changed for the model. It runs in the
            training process. NeMo's tuples need one.
        eval_options: The options of `Loader` that differ in evaluation, such as `features` without SpecAugment.
        strict: With False, a checkpoint of other data, or one that was saved without this function, goes on with the
            next epoch and is not refused.
        **loader_options: Any arguments of `Loader`, for training and evaluation. Their defaults come from the
            `TrainingArguments`.

    Raises:
        ConfigError: transformers has another version, or the trainer uses tensor, context or sequence parallelism.

    Example:
        ```python
        trainer = Seq2SeqTrainer(model, args, train_dataset=speech, eval_dataset=held_out)
        td.attach_to_trainer(trainer, batch_duration=300, features=td.WhisperLogMel())
        trainer.train()
        ```
    """
    _require_known_version()
    if not isinstance(trainer, transformers.Trainer):
        raise ValueError(f"trainer must be a Trainer of transformers, got {type(trainer).__name__}")
    if inputs is not None and not callable(inputs):
        raise ValueError(f"inputs must be a function from a batch to a dict, got {inputs!r}")
    _require_loader_options({**loader_options, **(eval_options or {})})
    if trainer.get_total_train_batch_size(trainer.args) != _data_parallel_batch_size(trainer):
        raise ConfigError(
            "attach_to_trainer gives each process batches of its own, but under tensor, context or sequence "
            "parallelism some must share them. Write the loop yourself, with td.Loader(group=the data-parallel group)."
        )
    if not isinstance(trainer, Training):
        original = type(trainer)
        trainer.__class__ = type(original.__name__, (*_PARTS, original), {"__module__": original.__module__})
        trainer.callback_handler.callbacks.insert(0, EpochCounter())  # First, since the others read the epoch.
    trainer.tarred = Attachment(loader_options, dict(eval_options or {}), inputs, strict)


def _require_known_version() -> None:
    """The Trainer has no public way to resume in mid-epoch, so we depend on the shape of its loop."""
    version = tuple(map(int, transformers.__version__.split(".")[:2]))
    if not _OLDEST <= version < _FIRST_UNKNOWN:
        wanted = "transformers>={}.{},<{}".format(*_OLDEST, _FIRST_UNKNOWN[0])
        raise ConfigError(f"attach_to_trainer needs {wanted}, but {transformers.__version__} is installed.")


def _require_loader_options(options: Mapping[str, Any]) -> None:
    known = list(inspect.signature(Loader).parameters)[1:]
    if unknown := [name for name in options if name not in known]:
        raise ValueError(f"{unknown[0]!r} is not an option of td.Loader. {arguments.nearest(unknown[0], known)}")


def _data_parallel_batch_size(trainer: Any) -> int:
    return int(trainer._train_batch_size * trainer.args.gradient_accumulation_steps * trainer.args.world_size)
