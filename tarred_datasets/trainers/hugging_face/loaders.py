"""The Loaders that a Trainer's arguments ask for."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from transformers import DataCollatorWithPadding, default_data_collator

from tarred_datasets.engine.dataset import Dataset
from tarred_datasets.engine.loader.loader import Loader

_CAPS = ("batch_size", "batch_duration", "batch_tokens", "bucket_batch_size")


class Attachment(NamedTuple):
    """The arguments of `attach_to_trainer`, which a Trainer keeps as `tarred`."""

    options: dict[str, Any]
    eval_options: dict[str, Any]
    inputs: Callable[[Any], Mapping[str, Any]] | None
    strict: bool


def is_ours(data: object) -> bool:
    return isinstance(data, Dataset | Loader)


def training_loader(trainer: Any, data: Dataset | Loader) -> Loader:
    if isinstance(data, Loader):
        return data
    args, given = trainer.args, trainer.tarred.options
    defaults = _defaults(trainer, data, given, trainer._train_batch_size) | {
        "shuffle": args.train_sampling_strategy != "sequential",
        "bucketing": True if args.train_sampling_strategy == "group_by_length" else None,
        "drop_last": args.dataloader_drop_last,
        "persistent_workers": args.dataloader_persistent_workers,
    }
    if "group" not in given:
        defaults |= {"rank": args.process_index, "world_size": args.world_size}
    return Loader(data, **defaults | given)


def evaluation_loader(trainer: Any, data: Dataset | Loader) -> Loader:
    if isinstance(data, Loader):
        return data
    given = trainer.tarred.options | trainer.tarred.eval_options
    return Loader(data, **_defaults(trainer, data, given, trainer.args.eval_batch_size) | given)


def _defaults(trainer: Any, dataset: Dataset, given: Mapping[str, Any], batch_size: int) -> dict[str, Any]:
    args = trainer.args
    has_cap = dataset.engine_traits.whole_batches or any(given.get(cap) is not None for cap in _CAPS)
    return {
        "batch_size": None if has_cap else batch_size,
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "num_workers": args.dataloader_num_workers,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
        "pin_memory": args.dataloader_pin_memory and args.device.type == "cuda",
        "collate_fn": _chosen_collator(trainer),
    }


def _chosen_collator(trainer: Any) -> Any:
    """The `data_collator`, unless it is one that the Trainer falls back on."""
    collator = trainer.data_collator
    if collator is default_data_collator:
        return None
    if type(collator) is DataCollatorWithPadding and collator == DataCollatorWithPadding(trainer.processing_class):
        return None
    if getattr(collator, "__module__", "").startswith("transformers."):  # These fail on strings, such as `key`.
        return trainer._get_collator_with_removed_columns(collator)
    return collator
